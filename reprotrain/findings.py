"""Where a model goes wrong: its scores by class, what it confuses, and its worst examples.

One score says neither how sure it is nor what to mend. A recipe gives what it found for each
example, and all the rest follows from that here.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import order
from .tables import format_number, format_table

Confusion = Mapping[tuple[str | None, str | None], int]  # by the class due and the class given
COLUMNS = ("precision", "recall", "f1", "examples")
_RESAMPLES = 1000
_MOST_ROWS, _MOST_EXAMPLES, _LONGEST = 30, 5, 300  # in a terminal; the last in characters


class Mistake(NamedTuple):
    badness: float
    texts: Mapping[str, str]  # such as the input, the answer that was due, and the one given


@dataclass(frozen=True)
class Findings:
    """`sums` has a row for each example. `score` gives the metric from the total of such rows."""

    metric: str
    sums: Any
    score: Callable[[Any], float]
    mistakes: Sequence[Mistake]
    confusion: Confusion = field(default_factory=dict)

    def interval(self) -> tuple[float, float]:
        """Return the middle 95% of the scores of test sets that are drawn from this one."""
        sums, scores = np.asarray(self.sums, np.float64), []
        for number in range(_RESAMPLES):
            drawn = order.draws(len(sums), "bootstrap", number) % len(sums)
            scores.append(self.score(np.bincount(drawn.astype(int), minlength=len(sums)) @ sums))
        low, high = np.quantile(scores, [0.025, 0.975])
        return float(low), float(high)

    def headline(self) -> str:
        whole = self.score(np.sum(self.sums, 0, np.float64))
        value, low, high = (format_number(float(each)) for each in (whole, *self.interval()))
        count = len(self.sums)
        return f"{self.metric} {value}, 95% interval {low} to {high}, over {count:,} examples"

    def classes(self) -> list[list[Any]]:
        """Return a row of `COLUMNS` for each class, the weakest first."""
        rows = ([name, *scores] for name, scores in by_class(self.confusion).items())
        return sorted(rows, key=lambda row: row[3])

    def worst(self, count: int) -> list[dict[str, str]]:
        ranked = sorted(self.mistakes, key=lambda mistake: -mistake.badness)[:count]
        return [{name: _shortened(text) for name, text in each.texts.items()} for each in ranked]

    def __str__(self) -> str:
        parts = [self.headline(), *filter(None, [class_table(class_metrics(self.confusion))])]
        wrong = collections.Counter({k: n for k, n in self.confusion.items() if k[0] != k[1]})
        pairs = [[*pair, count] for pair, count in wrong.most_common(_MOST_EXAMPLES)]
        parts += [format_table([["due", "given", "times"], *pairs])] if pairs else []
        examples = [format_table(texts.items()) for texts in self.worst(_MOST_EXAMPLES)]
        return "\n\n".join([*parts, *["The worst examples:"] * bool(examples), *examples])


def by_class(confusion: Confusion) -> dict[str, tuple[float, float, float, int]]:
    """Return `COLUMNS` for each class. None stands for nothing due, or nothing given."""
    due, given = collections.Counter[Any](), collections.Counter[Any]()
    for (wanted, found), count in confusion.items():
        due[wanted] += count
        given[found] += count
    table = {}
    for name in sorted({*due, *given} - {None}):
        hits = confusion.get((name, name), 0)
        precision, recall = hits / max(1, given[name]), hits / max(1, due[name])
        table[name] = precision, recall, 2 * hits / (given[name] + due[name]), due[name]
    return table


def class_metrics(confusion: Confusion) -> dict[str, float]:
    """Return the same under names such as "recall:spam"."""
    rows = by_class(confusion).items()
    return {f"{k}:{name}": v for name, row in rows for k, v in zip(COLUMNS, row, strict=True)}


def class_table(metrics: Mapping[str, float]) -> str:
    """Show those metrics: all of a few classes, or the weakest of many."""
    names = [name.removeprefix("f1:") for name in metrics if name.startswith("f1:")]
    note = f"\nThese are the weakest of {len(names)} classes." if len(names) > _MOST_ROWS else ""
    names = sorted(names, key=lambda name: metrics[f"f1:{name}"])[:10] if note else names
    rows = [[name, *(metrics[f"{column}:{name}"] for column in COLUMNS)] for name in names]
    return format_table([["class", *COLUMNS], *rows]) + note if rows else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."
