"""Spans from BIO and BIOES tags, and their F1."""

import re
from collections.abc import Sequence

Span = tuple[int, int, str]  # first word, one past the last, kind


def spans_of(tags: Sequence[str]) -> list[Span]:
    """As conlleval reads them: an I- that continues nothing opens a span. A plain tag is a span."""
    spans: list[Span] = []
    open_kind = None
    for place, tag in enumerate(tags):
        mark, kind = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("S", tag)
        if mark in "IEL" and kind == open_kind:
            spans[-1] = spans[-1][0], place + 1, kind
        elif tag != "O":
            spans.append((place, place + 1, kind))
        open_kind = kind if mark in "BI" else None
    return spans


def scores(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> dict[str, float]:
    """Score (predicted, gold) tags of each sentence."""
    hits = given = wanted = right = words = 0
    for predicted, gold in pairs:
        found, due = set(spans_of(predicted)), set(spans_of(gold))
        hits, given, wanted = hits + len(found & due), given + len(found), wanted + len(due)
        right, words = right + sum(map(str.__eq__, predicted, gold)), words + len(gold)
    return {
        "accuracy": right / words,
        "f1": 2 * hits / max(1, given + wanted),
        "precision": hits / max(1, given),
        "recall": hits / max(1, wanted),
    }
