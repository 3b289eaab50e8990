"""What a cell says of an example's labels, and whether a file's labels can be meant."""

import collections
import contextlib
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from reprotrain import ReprotrainError

from ..text.fields import listed_in
from ..text.vocabulary import normalized
from . import label_lines
from .config import LabelledConfig

Labels = dict[str, float]
_ONE_HOT = {"0", "1", "0.0", "1.0", "False", "True"}
_FOOTER = 3  # rows
_FEWEST = 20  # rows, to tell what is usual


def labels_in(cell: Any, config: LabelledConfig, where: str) -> Labels:
    if isinstance(cell, str) and _is_json(cell, config):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell, parse_int=str, parse_float=str)  # numbers keep their spelling
    if isinstance(cell, str):
        names = cell.split(config.separator) if config.multilabel else label_lines.in_cell(cell)
        cell = listed_in(cell) or names
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        scores = dict.fromkeys(cell, 1.0) if isinstance(cell, list) else cell
        labels = {normalized(str(k).strip()): float(v) for k, v in scores.items() if str(k).strip()}
        is_one_hot = 0 < len(labels) < len(cell) and {*labels} <= _ONE_HOT
        if all(0 <= score <= 1 for score in labels.values()) and not is_one_hot:
            return {_plainly(k): v for k, v in labels.items()} if config.ignore_case else labels
    raise ReprotrainError(
        f"{where}: a label is a name, a list of names (and not of a 0 or 1 for each), or an object "
        f"of names and scores from 0 to 1, not {reprlib.repr(cell)}."
    )


def _is_json(cell: str, config: LabelledConfig) -> bool:
    """With `multilabel=false`, "[0, 10]" is the name of a class, such as a range."""
    is_numbers = config.multilabel is not False and re.fullmatch(r"\s*\[[\d\s,.]*\]\s*", cell)
    return bool(is_numbers or cell == "[]" or re.match(r'\s*[\[{]\s*"', cell))


def census(
    rows: Iterable[tuple[int, Labels]], config: LabelledConfig
) -> tuple[list[str], bool, str]:
    """Return the labels, whether an example may have several, and any reason to refuse them."""
    counts, first, total = collections.Counter[str](), dict[str, int](), 0
    last = collections.deque[tuple[int, Labels]](maxlen=_FOOTER)
    for line, labels in rows:
        counts.update({label: score > 0 for label, score in labels.items()})
        last.append((line, labels))
        total += 1
        if abs(math.fsum(labels.values()) - 1) > 0.02:
            first.setdefault("several" if labels else "none", line)
    return sorted(counts), bool(first), next(_doubts(counts, total, first, last, config), "")


def _doubts(
    counts: dict[str, int],
    total: int,
    first: dict[str, int],
    last: Iterable[tuple[int, Labels]],
    config: LabelledConfig,
) -> Iterator[str]:
    if "several" in first and config.multilabel is False:
        yield f"line {first['several']}: with data.multilabel=false, labels must add up to 1."
    if [*first] == ["none"] and config.multilabel is None:
        yield (
            f"line {first['none']} has no label, and no row has several. Set data.multilabel=false "
            "to skip such rows, or data.multilabel=true to learn that they have none."
        )
    for mark in (",", ";", "|") if config.multilabel is None else ():
        for label in counts:
            if mark in label and {*map(str.strip, label.split(mark))} <= counts.keys():
                yield (
                    f"'{label}' may be one label or several. Set data.multilabel=false, "
                    f"or data.multilabel=true \"data.separator='{mark}'\"."
                )
    yield from unlike_in_case(counts, config)
    if total < _FEWEST:
        return
    if len(counts) > total / 2 and config.label is None:
        yield f"{total:,} texts have {len(counts):,} labels. Name their column with data.label."
    if {*counts} <= _ONE_HOT and min(counts.values(), default=0) == total and "several" in first:
        yield "all texts have the same labels. A list holds labels, not a 0 or 1 for each."
    once = [label for label, count in counts.items() if count == 1]
    below = [line for line, labels in last if labels.keys() & once]
    if once and len(below) == len(once) and all(label[0].isdigit() for label in once):
        yield (
            f"only the last rows, from line {below[0]}, have labels that occur once, and those are "
            f"numbers: {once}. If that is a total, delete it. If it is an example, move it up."
        )


def unlike_in_case(labels: Iterable[str], config: LabelledConfig) -> Iterator[str]:
    spellings: dict[str, str] = {}
    for label in labels if config.ignore_case is None else ():
        if (other := spellings.setdefault(_plainly(label), label)) != label:
            yield (
                f"'{other}' and '{label}' may be one label or two. Set data.ignore_case=true for "
                "one, or data.ignore_case=false."
            )


def _plainly(label: str) -> str:
    """Less what differs between people who type the same: case, width, a full stop or a .0."""
    return re.sub(r"\.0?$", "", unicodedata.normalize("NFKC", label).lower()) or label
