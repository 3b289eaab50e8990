"""Spans from BIO, BIOES, BILOU and BMES tags, and their F1."""

import collections
import re
from collections.abc import Collection, Sequence

from reprotrain.findings import Confusion, Findings, Mistake, class_metrics

Tags = tuple[Sequence[str], Sequence[str]]  # a sentence's, as predicted and as due
Span = tuple[int, int, str]  # first word, one past the last, kind
Scheme = dict[str, tuple[str, str]]  # each tag's mark and kind


def scheme_of(tags: Collection[str]) -> Scheme:
    """Read a whole tag set, since "B" or "S_PL" alone may as well be a part of speech.

    A tag outside any scheme is a span of one word, and has the mark "".
    """
    outside = {"O"} if "O" in tags else {"0", "o"}
    inside = [tag for tag in tags if tag not in outside]
    begins = any(tag.startswith("B") for tag in inside)
    if begins and all(re.fullmatch("[BIMESLU]([-_].+)?", tag) for tag in inside):
        return {tag: ("O", "") if tag in outside else (tag[0], tag[2:]) for tag in tags}
    marked = {tag: (tag[0], tag[2:]) for tag in tags if re.match("[BIESLU]-", tag)}
    return {tag: ("O", "") if tag == "O" else marked.get(tag, ("", tag)) for tag in tags}


def spans_of(tags: Sequence[str], scheme: Scheme) -> list[Span]:
    """As conlleval reads them: an I- that continues nothing opens a span."""
    spans: list[Span] = []
    open_kind = None
    for place, (mark, kind) in enumerate(scheme[tag] for tag in tags):
        if mark in ("I", "M", "E", "L") and kind == open_kind:
            spans[-1] = spans[-1][0], place + 1, kind
        elif mark != "O":
            spans.append((place, place + 1, kind))
        open_kind = kind if mark in ("B", "I", "M") else None
    return spans


def scores(pairs: Sequence[Tags], labels: Collection[str] = ()) -> dict[str, float]:
    """Score (predicted, gold) tags of each sentence. `labels` are the tags of training."""
    sums, confusion = _compared(pairs, labels)
    return _scores_of([sum(column) for column in zip(*sums, strict=True)]) | class_metrics(
        confusion
    )


def findings(
    words: Sequence[list[str]], pairs: Sequence[Tags], labels: Collection[str], metric: str
) -> Findings:
    (sums, confusion), mistakes = _compared(pairs, labels), []
    for own, (given, due), (*_, right, count) in zip(words, pairs, sums, strict=True):
        wrong = [at for at in range(count) if given[at] != due[at]]
        shown = [" ".join(f"{own[at]}/{tags[at]}" for at in wrong) for tags in (due, given)]
        texts = dict(zip(("text", "due", "given"), (" ".join(own), *shown), strict=True))
        mistakes += [Mistake(count - right, texts)] if wrong else []
    metric = metric if metric in _scores_of(sums[0]) else "f1"
    return Findings(metric, sums, lambda totals: _scores_of(totals)[metric], mistakes, confusion)


def _compared(pairs: Sequence[Tags], labels: Collection[str]) -> tuple[list[list[int]], Confusion]:
    """Count each sentence's hits, and which kind of span was given where which was due."""
    scheme = scheme_of({*labels, *(tag for pair in pairs for tags in pair for tag in tags)})
    sums, confusion = [], collections.Counter[tuple[str | None, str | None]]()
    for predicted, gold in pairs:
        found, due = ({s[:2]: s[2] for s in spans_of(tags, scheme)} for tags in (predicted, gold))
        confusion.update((due.get(place), found.get(place)) for place in due | found)
        hits, right = len(found.items() & due.items()), sum(map(str.__eq__, predicted, gold))
        sums.append([hits, len(found), len(due), right, len(gold)])
    return sums, confusion


def _scores_of(totals: Sequence[float]) -> dict[str, float]:
    hits, given, wanted, right, words = totals
    return {
        "accuracy": right / words,
        "f1": 2 * hits / max(1, given + wanted),
        "precision": hits / max(1, given),
        "recall": hits / max(1, wanted),
    }
