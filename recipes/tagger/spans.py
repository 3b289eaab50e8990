"""Spans from BIO, BIOES, BILOU and BMES tags, and their F1."""

import re
from collections.abc import Collection, Sequence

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


def scores(
    pairs: Sequence[tuple[Sequence[str], Sequence[str]]], labels: Collection[str] = ()
) -> dict[str, float]:
    """Score (predicted, gold) tags of each sentence. `labels` are the tags of training."""
    scheme = scheme_of({*labels, *(tag for pair in pairs for tags in pair for tag in tags)})
    hits = given = wanted = right = words = 0
    for predicted, gold in pairs:
        found, due = set(spans_of(predicted, scheme)), set(spans_of(gold, scheme))
        hits, given, wanted = hits + len(found & due), given + len(found), wanted + len(due)
        right, words = right + sum(map(str.__eq__, predicted, gold)), words + len(gold)
    return {
        "accuracy": right / words,
        "f1": 2 * hits / max(1, given + wanted),
        "precision": hits / max(1, given),
        "recall": hits / max(1, wanted),
    }
