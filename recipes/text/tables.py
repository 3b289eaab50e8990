"""The one reader of tables: it finds the delimiter and the header, and reads a file once."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError
from reprotrain.log import warn_once
from reprotrain.pipes import is_open_pipe

from . import objects
from .cache import Notes
from .config import TableConfig
from .fields import Field, folded, places_of, usual_width
from .rows import BLANKS, MAX_COLUMNS, BadRow, Lines, Row, read_rows, suffix_of, too_wide

DELIMITERS = "\t", ",", ";", "|"
_SPELLED = {"tab": "\t", "space": " "}
_LANGUAGES = set(
    "ar cs de en es fi fr hi it ja ko nl pl pt ro ru sv tr zh arabic chinese czech dutch english "
    "french german hindi italian japanese korean polish portuguese russian spanish".split()
)
_SAMPLE, _TITLE_ROWS = 200, 10


class Merit(NamedTuple):
    """Of a delimiter, with what counts most first."""

    reveals_header: bool
    is_blank: bool
    evenness: float  # the share of rows that have the usual width, if that is most of them
    is_tab: bool
    is_usual: bool  # for the file's suffix


def is_table(path: Path) -> bool:
    return suffix_of(path) in (".csv", ".tsv", ".tab", *objects.SUFFIXES)


def best_merit(lines: Lines, fields: Sequence[Field]) -> Merit:
    return max(_merit(lines, fields, mark) for mark in DELIMITERS)


def read_table(
    file: Path | Lines, fields: Sequence[Field], config: TableConfig, notes: Notes | None = None
) -> objects.Numbered:
    """Yield each record's line and fields. Values are text, except JSON's lists and objects."""
    lines = file if isinstance(file, Lines) else Lines(file, config.encoding)
    path, notes = lines.path, {} if notes is None else notes
    if objects.holds_them(lines):
        yield from objects.fields_of(path, objects.read(lines), fields, notes)
        return
    marks = [_SPELLED.get(config.delimiter, config.delimiter)] if config.delimiter else DELIMITERS
    table = Table(lines, fields, marks, config.header)
    header = table.header.cells if table.header else None
    places = places_of(path, fields, header, [row.cells for row in table.sample], config.header)
    table.note(notes, dict(zip((field.key for field in fields), places, strict=True)))
    for line, cells, _ in (row for row in table.rows if row.is_filled):
        if table.width == 1 and not header:  # lines of plain text, whatever commas they hold
            cells = [table.delimiter.join(cells)]
        if any(map(str.strip, cells[table.width :])):
            raise ReprotrainError(
                f"{path}, line {line}: {len(cells)} fields, where {table.width} are expected. "
                f"A text that holds {table.delimiter!r} must be in double quotes."
            )
        yield line, [cells[at] if at is not None and at < len(cells) else "" for at in places]


class Table:
    """A file's `rows` below its `header`, empty ones included. `sample` has the first others."""

    def __init__(
        self, lines: Lines, fields: Sequence[Field], marks: Sequence[str], has_header: bool | None
    ) -> None:
        path, fields = lines.path, [field for field in fields if not field.is_optional]
        self.delimiter = mark = max(marks, key=lambda mark: _merit(lines, fields, mark))
        most = 10 * _SAMPLE if mark == BLANKS else _SAMPLE  # such rows are single words
        count = len(lines.sample(most)) if is_open_pipe(path) else most
        rows, ahead = itertools.tee(read_rows(lines, mark))
        if not (sample := list(_first(ahead, count))):
            raise ReprotrainError(f"{path} is empty.")
        if line := next((row.line for row in sample if len(row.cells) > MAX_COLUMNS), None):
            raise too_wide(path, line)
        header = None if has_header is False else _header(sample, fields, mark)
        first = sample[0].cells
        names_languages = len(first) > 1 and all(folded(cell) in _LANGUAGES for cell in first)
        if header is None and (has_header or (names_languages and BLANKS not in marks)):
            header = sample[0]
        if header and header is not sample[0] and mark != BLANKS:
            warn_once(f"{path}: the header is on line {header.line}; what is above is passed over.")
        if header is sample[-1]:  # a pipe's first row may come later
            sample += _first(ahead, 1)
        self.header, start = header, header.line + 1 if header else sample[0].line
        self.sample = [row for row in sample if row.line >= start]
        self.width = len(header.cells) if header else usual_width([r.cells for r in self.sample])
        body = (r for r in rows if r.line >= start and not (header and r.cells == header.cells))
        self.rows = (row.in_columns(self.width) for row in body) if header else body

    def note(self, notes: Notes, places: dict[str, int | None]) -> None:
        notes["columns"] = {
            key: f"'{self.header.cells[at][:40]}'" if self.header else f"column {at + 1}"
            for key, at in places.items()
            if at is not None
        }


def _merit(lines: Lines, fields: Sequence[Field], mark: str) -> Merit:
    rows: list[Row] = []
    with contextlib.suppress(BadRow):
        rows.extend(_first(read_rows(lines, mark, only_ahead=True), _SAMPLE))
    cells = [row.cells for row in rows if not row.text.startswith("#")]
    width = usual_width(cells)
    even = [*map(len, cells)].count(width) / len(cells) if width >= max(2, len(fields)) else 0.0
    even, is_named = even if even > 0.5 else 0.0, _header(rows, fields, mark) is not None
    is_usual = mark in (BLANKS, "\t" if suffix_of(lines.path) in (".tsv", ".tab") else ",")
    return Merit(is_named, mark == BLANKS and even > 0, even, mark == "\t" and even > 0, is_usual)


def _first(rows: Iterator[Row], count: int) -> Iterator[Row]:
    """For Excel, the first line may name the delimiter."""
    kept = (r for r in rows if r.is_filled and (r.line, r.cells[0][:4].lower()) != (1, "sep="))
    return itertools.islice(kept, count)


def _header(rows: list[Row], fields: Sequence[Field], mark: str) -> Row | None:
    wanted = [f for f in fields if not isinstance(f.column, int)]
    wanted = wanted or [f._replace(column=None) for f in fields]
    labels = [field for field in wanted if field.is_label and mark == BLANKS]
    rows = [row for row in rows if not row.text.startswith(("# ", "#\t", "-DOCSTART-"))]
    tops = rows[:_TITLE_ROWS]
    if labels:  # among words and their tags, only the first row, or the first with tabs
        tops = tops[:1] + [row for row in tops if "\t" in row.text][:1]
    for top in tops:
        if all(field.find(top.cells) is not None for field in wanted):
            # The word "word" may have the tag "entity", but then other words have that tag too.
            tags = [slice(at, at + 1) for f in labels if (at := f.find(top.cells)) is not None]
            others = [row.cells for row in rows if row.cells != top.cells]
            if not any(cells[tag] == top.cells[tag] for tag in tags for cells in others):
                return top
    return None
