"""BLEU and chrF, by sacrebleu, in the form that suits the target language."""

from collections.abc import Mapping
from typing import Any


def metrics_of(trainer: Any, target: Mapping[str, Any]) -> dict[str, Any]:
    """Return sacrebleu's metrics by name, for the language of the target's vocabulary."""
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    config, one_reference = trainer.config, [["a"]]  # a signature says how many there are
    tokenizer = "none" if config.data.tokenized else target.get("bleu", "13a")
    lowercase = config.vocabulary.lowercase
    return {
        "bleu": BLEU(lowercase, force=True, tokenize=tokenizer, references=one_reference),
        "chrf": CHRF(lowercase=lowercase, references=one_reference),
    }


def signatures(trainer: Any, target: Mapping[str, Any]) -> dict[str, str]:
    """What a paper should quote beside each score."""
    return {name: str(each.get_signature()) for name, each in metrics_of(trainer, target).items()}


def with_signatures(trainer: Any, assets: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the assets, with the signatures for `inspect` to show."""
    return {**assets, "_provenance_": signatures(trainer, assets["target"])}
