"""What a recipe asks of a table: its fields, each known by a setting and by some usual names."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError

from .config import Column

TEXT_NAMES = (
    *("text", "sentence", "utterance", "content", "body", "document", "message", "review"),
    *("comment", "tweet", "query", "question", "input"),
)


class Field(NamedTuple):
    key: str  # the setting that names its column
    column: Column
    names: Sequence[str]  # the usual ones, best first
    is_label: bool = False  # its values recur, and in JSON they may be lists or objects
    is_optional: bool = False
    is_loose: bool = False  # only a name's letters and digits count

    def find(self, header: Sequence[str]) -> int | None:
        if isinstance(self.column, int):
            return self.column - 1 if 0 < self.column <= len(header) else None
        cells = [re.sub(r"[\W_]", "", c) if self.is_loose else c for c in map(folded, header)]
        wanted = self.names if self.column is None else [folded(self.column)]
        return next((cells.index(name) for name in wanted if name in cells), None)

    def missing(self, where: object, found: Sequence[str]) -> ReprotrainError:
        wanted = f"'{self.column}'" if self.column else f"such as {', '.join(self.names[:3])}"
        alone = " There is only one column: see data.delimiter." if len(found) == 1 else ""
        return ReprotrainError(
            f"{where}: found no column {wanted} in {[cell[:40] for cell in found[:12]]}. "
            f"Set {self.key} to its name, or to its position from 1.{alone}"
        )


def places_of(
    path: Path,
    fields: Sequence[Field],
    header: list[str] | None,
    body: list[list[str]],
    has_header: bool | None,
) -> list[int | None]:
    """The position of each field's column. Those that are not named share what columns are left."""
    if not body:
        raise ReprotrainError(f"{path} has no rows of data.")
    first, width = header or body[0], usual_width(body)
    names = header or [""] * max(map(len, body))
    places = [field.find(names) for field in fields]
    for name in (header[place] for place in places if header and place is not None):
        if [*map(folded, names)].count(folded(name)) > 1:
            raise ReprotrainError(f"{path} has two columns called '{name}'. Rename one.")
    unnamed = [n for n, field in enumerate(fields) if places[n] is None and not field.is_optional]
    filled = {at for cells in body for at, cell in enumerate(cells[: len(names)]) if cell.strip()}
    left = sorted(filled - {*places})
    if not header and len(left) > len(unnamed):  # a row that is too wide is named later
        left = [place for place in left if place < width]
    if unnamed and (len(left) != len(unnamed) or any(fields[n].column for n in unnamed)):
        lacking = [fields[n] for n in unnamed]
        raise min(lacking, key=lambda field: field.find(first) is not None).missing(path, first)
    if len(unnamed) == 2 and fields[unnamed[1]].is_label:  # the column with the shorter cells
        left.sort(key=lambda at: -sum(map(len, {cells[at] for cells in body if at < len(cells)})))
    for number, place in zip(unnamed, left, strict=False):
        places[number] = place
    found = {at: field for at, field in zip(places, fields, strict=True) if at is not None}
    if not header and has_header is None and _looks_like_header(found, body[0], body[1:]):
        raise ReprotrainError(
            f"{path}: cannot tell whether the first row, {first}, is a header. "
            "Set data.header=true or data.header=false."
        )
    return places


def _looks_like_header(fields: dict[int, Field], first: list[str], rest: list[list[str]]) -> bool:
    if not rest or not all(re.fullmatch(r"[^\W\d][\w .-]{0,24}", c.strip()) for c in first if c):
        return False
    if any(field._replace(column=None).find(first) is not None for field in fields.values()):
        return True
    labels = [slice(at, at + 1) for at, field in fields.items() if field.is_label]
    if any(row[label] == first[label] != [] for label in labels for row in rest):
        return False
    longer = sum(len(" ".join(row).split()) > 2 * len(fields) for row in rest) > 0.9 * len(rest)
    return longer and all(len(cell.split()) <= 2 for cell in first)


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name[:1000].strip().casefold())
