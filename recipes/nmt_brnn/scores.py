"""BLEU and chrF, by sacrebleu, in the form that suits the target language."""

from collections.abc import Mapping, Sequence
from typing import Any

from reprotrain.findings import Findings, Mistake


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


def findings(rows: Sequence[tuple[str, str, str]], metrics: Mapping[str, Any]) -> Findings:
    """Of each source, translation and reference. The worst have the lowest chrF."""
    bleu, sums, mistakes = metrics["bleu"], [], []
    for source, given, due in rows:
        own = bleu.corpus_score([given], [[due]])
        sums.append([*own.counts, *own.totals, own.sys_len, own.ref_len])
        if (likeness := metrics["chrf"].sentence_score(given, [due]).score) < 100:
            mistakes.append(Mistake(-likeness, {"text": source, "due": due, "given": given}))

    def score(totals: Any) -> float:
        *grams, given, due = map(int, totals)
        return float(bleu.compute_bleu(grams[:4], grams[4:], given, due, "exp").score)

    return Findings("bleu", sums, score, mistakes)


def signatures(trainer: Any, target: Mapping[str, Any]) -> dict[str, str]:
    """What a paper should quote beside each score."""
    return {name: str(each.get_signature()) for name, each in metrics_of(trainer, target).items()}


def with_signatures(trainer: Any, assets: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the assets, with the signatures for `inspect` to show."""
    return {**assets, "_provenance_": signatures(trainer, assets["target"])}
