"""Lines with only a space between the label and the text: fastText's, and `LABEL text`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from reprotrain import ReprotrainError

from ..text import objects
from ..text.cache import Notes
from ..text.fields import Field
from ..text.rows import Lines
from ..text.tables import best_merit, is_table
from .config import LabelledConfig

MARKED = re.compile(r"(?<!\S)__label__(\S+)\s*")
_CELL = r" *__label__[^\s,;|]+(?: +__label__[^\s,;|]+)*+"
_IN_A_CELL = re.compile(rf"^{_CELL}([\t,;|]| +[,;|][^,;|]*$)|[\t,;|]{_CELL}\s*$")


def holds_them(lines: Lines, fields: Sequence[Field], config: LabelledConfig) -> bool:
    """A table is one even if its labels have fastText's prefix."""
    if config.delimiter or config.text or config.text_pair or config.label or config.header:
        return config.delimiter == "space"
    if objects.holds_them(lines) or not (sample := [x[:10_000] for x in lines.sample(200)]):
        return False
    if 2 * sum(bool(MARKED.search(x) and not _IN_A_CELL.search(x)) for x in sample) > len(sample):
        return not best_merit(lines, fields).reveals_header
    if is_table(lines.path) or (best := best_merit(lines, fields)).reveals_header or best.evenness:
        return False
    firsts, lasts = ({line.split()[at] for line in sample} for at in (0, -1))
    may_end_in_one = 1 < sum(any(map(str.isalnum, word)) for word in lasts) <= len(firsts)
    if 2 * len(firsts) > len(sample) or may_end_in_one:
        raise ReprotrainError(
            f"{lines.path}: found no columns of texts and labels. Put a tab between them and set "
            "data.delimiter to it, or to `space` if each line begins with its label."
        )
    return True


def in_cell(cell: str) -> list[str]:
    return cell.split() if re.fullmatch(_CELL, cell.strip()) else [cell]


def read(lines: Lines, notes: Notes) -> Iterator[tuple[int, list[Any]]]:
    is_marked = any(map(MARKED.search, lines.sample(200)))
    notes["columns"] = {"data.label": "each __label__" if is_marked else "the first word"}
    for number, line in enumerate(lines, 1):
        if is_marked and line.strip():
            yield number, [MARKED.sub("", line).strip(), MARKED.findall(line) or ""]
        elif words := line.split(None, 1):
            yield number, ["".join(words[1:]), words[0]]
