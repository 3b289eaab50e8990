"""Whether a table's first row is a header, when it does not have all the usual names."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from reprotrain import ReprotrainError

from .fields import Cells, Field, are_numbers, folded
from .scripts import by_character

_LANGUAGES = set(
    "ar cs de en es fi fr hi it ja ko nl pl pt ro ru sv tr zh arabic chinese czech dutch english "
    "french german hindi italian japanese korean polish portuguese russian spanish".split()
)
_FEWEST = 10  # rows, to tell what is usual
_USUAL = 0.95


def is_header(
    path: Path, first: list[str], below: Sequence[Cells], fields: Sequence[Field]
) -> bool:
    """Two signs make it one, and with a single sign the file is refused."""
    pairs = list(zip(first, below, strict=False))
    are_short = all(len(cell.split()) <= 4 for cell in first)
    has_name = are_short and any(f._replace(column=None).find(first) is not None for f in fields)
    has_sentence = any(cell.rstrip().endswith((".", "!")) for cell in first)
    is_strange = not has_sentence and any(is_stranger(cell, cells) for cell, cells in pairs)
    tops_numbers = any(
        len(cells) > 1 and are_numbers(cells) and not re.search(r"\d", cell) and (cell or not at)
        for at, (cell, cells) in enumerate(pairs)
    )
    names_languages = len(first) > 1 and all(folded(cell) in _LANGUAGES for cell in first)
    # Pandas numbers the columns that have no names.
    counts = [cell for cell in first if cell] == [*map(str, range(max(2, sum(map(bool, first)))))]
    if names_languages or counts or (are_short and tops_numbers) or (has_name and is_strange):
        return True
    if has_name or is_strange or tops_numbers:
        raise unsure(path, first)
    return False


def unsure(path: Path, first: list[str]) -> ReprotrainError:
    return ReprotrainError(
        f"{path}: cannot tell whether the first row, {[cell[:80] for cell in first[:12]]}, is a "
        "header. Set data.header=true or data.header=false."
    )


def is_stranger(cell: str, others: Cells) -> bool:
    """Tell whether it alone does not recur in its column: as a whole, or with any of its words."""

    def words(text: str) -> set[str]:
        return {piece for w in re.findall(r"\w+", text[:500].lower()) for piece in by_character(w)}

    def stands_alone(own: set[str], rest: Iterable[set[str]]) -> bool:
        rows = list(rest)
        counts = collections.Counter(item for row in rows for item in row)
        recurring = sum(any(counts[item] > 1 for item in row) for row in rows)
        return bool(own) and own.isdisjoint(counts) and recurring >= _USUAL * len(rows)

    if not any(map(str.isalpha, cell)):
        return False
    if len(others) < _FEWEST:  # then only a word above sentences stands out
        return len(words(cell)) == 1 and min(map(len, map(words, others)), default=0) > 2
    as_a_whole = stands_alone({cell.strip()}, ({other.strip()} for other in others))
    return as_a_whole or stands_alone(words(cell), map(words, others))
