"""Accuracy, F1, and the table by label."""

import statistics
from collections.abc import Mapping, Sequence

from torch import Tensor

from reprotrain.tables import format_table

_COLUMNS = ("precision", "recall", "f1", "examples")
_SHOWN = 30


def scores(chosen: Tensor, gold: Tensor, labels: Sequence[str]) -> dict[str, float]:
    """Score two masks of [examples, labels + 1]. The last column is for unseen labels.

    Accuracy needs all of an example's labels right. `f1` is the mean over the labels
    that occur or are chosen.
    """
    hits, given, wanted = (mask.sum(0).tolist() for mask in (chosen & gold, chosen, gold))
    table = {
        label: (hit / max(1, n), hit / max(1, due), 2 * hit / (n + due), due)
        for label, hit, n, due in zip([*labels, "(unseen)"], hits, given, wanted, strict=True)
        if n + due
    }
    return {
        "accuracy": int((chosen == gold).all(1).sum()) / len(gold),
        "f1": statistics.fmean([row[2] for row in table.values()] or [0.0]),
        "micro_f1": 2 * sum(hits) / max(1, sum(given) + sum(wanted)),
        **{
            f"{k}:{label}": v
            for label, row in table.items()
            for k, v in zip(_COLUMNS, row, strict=True)
        },
    }


def label_table(metrics: Mapping[str, float]) -> str:
    labels = [name.removeprefix("f1:") for name in metrics if name.startswith("f1:")]
    note = ""
    if len(labels) > _SHOWN:
        note = f"\nThese are the weakest of {len(labels)} labels. result.json has them all."
        labels = sorted(labels, key=lambda label: metrics[f"f1:{label}"])[:10]
    rows = [[label, *(metrics[f"{column}:{label}"] for column in _COLUMNS)] for label in labels]
    return format_table([["label", *_COLUMNS], *rows]) + note
