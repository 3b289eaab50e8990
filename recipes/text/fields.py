"""What a recipe asks of a table, and which of its columns that is.

A column is known by a setting, by a usual name, or by being the only one that could be meant. If
two could be meant, the file is refused with both.
"""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError

from .config import Column
from .scripts import UNSPACED

TEXT_NAMES = (
    *("text", "sentence", "utterance", "content", "body", "document", "message", "review"),
    *("comment", "tweet", "query", "question", "input"),
)
Cells = Sequence[str]  # a column's first values, less the empty ones
Places = list[list[int]]  # each field's columns: none if it is absent, several if they are joined
_LONGEST_NAME = 40  # characters that a message shows


class Field(NamedTuple):
    key: str  # the setting that names its column
    column: Column
    names: Sequence[str]  # the usual ones, best first
    is_label: bool = False  # its values recur, and in JSON they may be lists or objects
    is_optional: bool = False
    is_loose: bool = False  # only a name's letters and digits count
    is_text: bool = False  # it holds running text

    def find(self, header: Sequence[str]) -> int | None:
        """A nested field also answers to the last part of its name, if that is safe to take."""
        if isinstance(self.column, int):
            return self.column - 1 if 0 < self.column <= len(header) else None
        cells = [re.sub(r"[\W_]", "", c) if self.is_loose else c for c in map(folded, header)]
        is_wrapped = len({cell.partition(".")[0] for cell in cells}) == 1
        may_be_nested = self.is_text or self.column is not None or is_wrapped
        ends = [re.sub(r"^([^\W\d]\w*\.)+(?=\w+$)", "", cell) for cell in cells] * may_be_nested
        wanted = self.names if self.column is None else [folded(self.column)]
        found = (among.index(name) for among in (cells, ends) for name in wanted if name in among)
        return next(found, None)

    def places(self, header: Sequence[str]) -> list[int]:
        """`title+text` names two columns, unless one has that very name."""
        if (place := self.find(header)) is not None or "+" not in str(self.column):
            return [] if place is None else [place]
        parts = map(str.strip, str(self.column).split("+"))
        found = [self._replace(column=int(p) if p.isdecimal() else p).find(header) for p in parts]
        return [] if None in found else [at for at in found if at is not None]

    def missing(self, where: object, found: Sequence[str]) -> ReprotrainError:
        wanted = f"'{self.column}'" if self.column else f"such as {', '.join(self.names[:3])}"
        alone = " There is only one column: see data.delimiter." if len(found) == 1 else ""
        return ReprotrainError(
            f"{where}: found no column {wanted} in {[cell[:80] for cell in found[:30]]}. "
            f"Set {self.key} to its name, or to its position from 1.{alone}"
        )


def text_field(column: Column) -> Field:
    return Field("data.text", column, TEXT_NAMES, is_text=True)


def places_of(
    path: Path, fields: Sequence[Field], names: Sequence[str], columns: Sequence[Cells]
) -> Places:
    """Find each field's columns. Without a header, the names are empty."""
    places = [field.places(names) for field in fields]
    for name in (names[at] for each in places for at in each):
        if name and [*map(folded, names)].count(folded(name)) > 1:
            raise ReprotrainError(f"{path} has two columns called '{name}'. Rename one.")
    left = [at for at, cells in enumerate(columns) if cells and not any(at in p for p in places)]
    unnamed = [n for n, field in enumerate(fields) if not places[n] and not field.is_optional]
    if unnamed:
        lacking = [fields[n] for n in unnamed]
        left = _likely(lacking, left, names, columns)
        in_a_list = any(re.search(r"\.\d+\.", names[at]) for at in left)  # so one of many
        if len(left) != len(unnamed) or in_a_list or any(field.column for field in lacking):
            shown = names if any(names) else [cells[0] if cells else "" for cells in columns]
            raise min(lacking, key=lambda field: not field.column).missing(path, shown)
        if len(left) == 2 and lacking[1].is_label:  # the column with the shorter cells
            left.sort(key=lambda at: -sum(map(len, set(columns[at]))))
        for number in unnamed:
            places[number] = [left.pop(0)]
    # A label may be spelled out beside its number, as in `label_text`.
    labels = tuple(names[p[0]] for f, p in zip(fields, places, strict=True) if f.is_label and p)
    others = {names[at]: columns[at] for at in left if not names[at].startswith(labels)}
    for field, found in zip(fields, places, strict=True):
        if field.is_text and field.column is None and found:
            _check_no_rival(path, field, names[found[0]], columns[found[0]], others)
    return places


def _likely(
    fields: Sequence[Field], left: list[int], names: Sequence[str], columns: Sequence[Cells]
) -> list[int]:
    """Drop the columns that cannot be meant and, while too many are left, those that hardly can."""
    if not all(field.is_text or field.is_label for field in fields):
        return left
    may_recur = any(field.is_label for field in fields)  # as a `class_id` does
    ids = (at for at in left if is_an_id(names[at]))
    left = sorted({*left} - {at for at in ids if not may_recur or _are_distinct(columns[at])})
    tests: list[Callable[[Cells], bool]] = [lambda c: not (are_numbers(c) and _are_distinct(c))]
    if not may_recur:
        tests = [lambda cells: not are_numbers(cells), lambda cells: not _is_notice(cells)]
        tests += [_is_prose] * any(names)  # without a header, a comma may have cut a text in two
    for test in tests:
        left = [at for at in left if test(columns[at])] if len(left) > len(fields) else left
    return left


def _check_no_rival(
    path: Path, field: Field, name: str, cells: Cells, others: Mapping[str, Cells]
) -> None:
    if folded(name).split(".")[-1] == field.names[0]:
        return
    are_names = all(cell.isascii() and " " not in cell.strip() for cell in cells)  # as of files
    for other, theirs in others.items():
        may_be_text = _is_prose(theirs) or (
            are_names and not (are_numbers(theirs) or is_an_id(other))
        )
        if may_be_text and 4 * len(theirs) >= len(cells):
            both = shlex.quote(f"{field.key}={name}+{other}")
            raise ReprotrainError(
                f"{path}: the text may be in '{name}', in '{other}', or in both. Set {field.key} "
                f"to one of them, or join them, as in {both}."
            )


def is_an_id(name: str) -> bool:
    return bool(re.search(r"(^|[_.])(id|idx|uid|index)$", folded(name)))


def are_numbers(cells: Cells) -> bool:
    return bool(cells) and all(re.fullmatch(r"[-+]?\d+", cell.strip()[:100]) for cell in cells)


def _are_distinct(cells: Cells) -> bool:
    return len({*cells}) == len(cells)


def _is_notice(cells: Cells) -> bool:
    """Tell whether all begin alike, as a column of licences does."""
    return len(cells) > 1 and len(os.path.commonprefix(list(cells))) >= 20


def _is_prose(cells: Cells) -> bool:
    """Tell whether they have three words on average, and fewer numbers than a date has."""
    text = " ".join(cell[:200] for cell in cells)
    are_words = [any(map(str.isalpha, piece)) for piece in text.split()]
    words = sum(are_words) + len(UNSPACED.findall(text)) / 2  # without spaces, two characters
    return words >= max(3 * len(cells), 2 * are_words.count(False))


def described(fields: Sequence[Field], places: Places, names: Sequence[str]) -> dict[str, str]:
    """Say which column each field was found in."""
    shown = [f"'{n[:_LONGEST_NAME]}'" if n else f"column {at}" for at, n in enumerate(names, 1)]
    pairs = zip(fields, places, strict=True)
    return {field.key: " and ".join(shown[at] for at in found) for field, found in pairs if found}


def unread(places: Places, names: Sequence[str]) -> list[str]:
    """The columns that no field takes, nor any part of."""
    outer = [name.partition(".")[0][:_LONGEST_NAME] for name in names]
    used = {outer[at] for each in places for at in each}
    return [name for name in dict.fromkeys(outer) if name and name not in used]


def listed_in(cell: str) -> list[str] | None:
    """The strings of a list as Python, NumPy or JSON spells it, which is what pandas saves."""
    quoted = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
    if not re.fullmatch(rf"\s*[\[(](?:\s*(?:{quoted})\s*,?)++\s*[\])]\s*", cell):
        return None
    return [re.sub(r"""\\(['"\\])""", r"\1", item[1:-1]) for item in re.findall(quoted, cell)]


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name[:1000].strip().casefold())
