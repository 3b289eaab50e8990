"""BLEU and chrF, by sacrebleu, in the form that suits the target language."""

from collections.abc import Mapping
from typing import Any

from ..layers.editions import is_corrected


def metrics_of(trainer: Any, target: Mapping[str, Any]) -> dict[str, Any]:
    """Edition 1 has BLEU alone, and splits every language as a Western one."""
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    config, one_reference = trainer.config, [["a"]]  # a signature says how many there are
    tokenizer = "none" if config.data.tokenized else target.get("bleu", "13a")
    lowercase = config.vocabulary.lowercase
    bleu = {"bleu": BLEU(lowercase, force=True, tokenize=tokenizer, references=one_reference)}
    chrf = {"chrf": CHRF(lowercase=lowercase, references=one_reference)}
    return bleu | chrf if is_corrected(trainer) else bleu


def signatures(trainer: Any, target: Mapping[str, Any]) -> dict[str, str]:
    """What a paper should quote beside each score."""
    return {name: str(each.get_signature()) for name, each in metrics_of(trainer, target).items()}


def with_signatures(trainer: Any, assets: Mapping[str, Any]) -> Mapping[str, Any]:
    if not is_corrected(trainer):
        return assets
    return {**assets, "_provenance_": signatures(trainer, assets["target"])}
