"""Accuracy, F1, and where the classifier goes wrong."""

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from reprotrain.findings import Confusion, Findings, Mistake, class_metrics

_UNSEEN = "(unseen)"


def scores(chosen: Tensor, gold: Tensor, labels: Sequence[str]) -> dict[str, float]:
    """Score two masks of [examples, labels + 1]. The last column is for unseen labels.

    Accuracy needs all of an example's labels right. `f1` is the mean over the labels
    that occur or are chosen.
    """
    totals = _sums(chosen, gold).sum(0, np.int64)
    return _scores_of(totals) | class_metrics(_confusion(chosen, gold, labels))


def findings(
    chosen: Tensor, gold: Tensor, misses: Tensor, texts: Sequence[str], labels: Any, metric: str
) -> Findings:
    """`misses` says how far each example's scores are from its targets."""
    metric = metric if metric in ("accuracy", "micro_f1") else "f1"
    rows = zip(misses.tolist(), texts, _names(gold, labels), _names(chosen, labels), strict=True)
    mistakes = [
        Mistake(miss, {"text": text, "due": ", ".join(due), "given": ", ".join(given)})
        for miss, text, due, given in rows
        if due != given
    ]
    sums, confusion = _sums(chosen, gold), _confusion(chosen, gold, labels)
    return Findings(metric, sums, lambda totals: _scores_of(totals)[metric], mistakes, confusion)


def _sums(chosen: Tensor, gold: Tensor) -> Any:
    """For each example: 1, whether it is right, each label's hit, and how often it is named."""
    given, due = chosen.numpy().astype(np.int8), gold.numpy().astype(np.int8)
    is_right = (given == due).all(1, keepdims=True)
    return np.hstack([np.ones_like(is_right), is_right, given & due, given + due])


def _scores_of(totals: Any) -> dict[str, float]:
    hits, named = np.split(totals[2:], 2)
    each = (2 * hits[named > 0] / named[named > 0]).tolist() or [0.0]
    return {
        "accuracy": float(totals[1] / totals[0]),
        "f1": statistics.fmean(each),
        "micro_f1": float(2 * hits.sum() / max(1, named.sum())),
    }


def _confusion(chosen: Tensor, gold: Tensor, labels: Sequence[str]) -> Confusion:
    """Of several labels, those that were missed are paired with those given in their place."""
    pairs = collections.Counter[Any]()
    for due, given in zip(_names(gold, labels), _names(chosen, labels), strict=True):
        pairs.update((label, label) for label in due if label in given)
        missed, extra = ([x for x in a if x not in b] for a, b in ((due, given), (given, due)))
        pairs.update(itertools.zip_longest(missed, extra))
    return pairs


def _names(mask: Tensor, labels: Sequence[str]) -> Iterator[list[str]]:
    names = [*labels, _UNSEEN]
    return ([names[at] for at in np.flatnonzero(row)] for row in mask.numpy())
