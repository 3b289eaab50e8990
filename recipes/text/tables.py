"""The one reader of tables: it finds the delimiter and the header, and reads a file once."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError
from reprotrain.log import warn_once
from reprotrain.pipes import is_open_pipe

from . import headers, objects
from .cache import Notes
from .config import TableConfig
from .fields import Cells, Field, described, places_of, unread
from .rows import BLANKS, MAX_COLUMNS, BadRow, Lines, Row, read_rows, suffix_of, too_wide

DELIMITERS = "\t", ",", ";", "|"
_SPELLED = {"tab": "\t", "space": " "}
_FOR_THE_DELIMITER, _SAMPLE, _TITLE_ROWS = 200, 2000, 10  # rows


class Merit(NamedTuple):
    """Of a delimiter, with what counts most first."""

    reveals_header: bool
    is_blank: bool
    evenness: float  # the share of rows that have the usual width, if that is most of them
    is_tab: bool
    is_usual: bool  # for the file's suffix


def is_table(path: Path) -> bool:
    return suffix_of(path) in (".csv", ".tsv", ".tab", ".xlsx", *objects.SUFFIXES)


def best_merit(lines: Lines, fields: Sequence[Field]) -> Merit:
    return max(_merit(lines, fields, mark) for mark in DELIMITERS)


def delimiters_of(config: TableConfig, usual: Sequence[str] = DELIMITERS) -> Sequence[str]:
    return [_SPELLED.get(config.delimiter, config.delimiter)] if config.delimiter else usual


def read_table(
    file: Path | Lines,
    fields: Sequence[Field],
    config: TableConfig,
    notes: Notes | None = None,
    keeps_empty: bool = False,
) -> objects.Numbered:
    """Yield each record's line and fields. Values are text, except JSON's lists and objects."""
    lines = file if isinstance(file, Lines) else Lines(file, config.encoding, config.sheet)
    path, notes = lines.path, {} if notes is None else notes
    if objects.holds_them(lines):
        yield from objects.fields_of(path, objects.read(lines), fields, notes)
        return

    def guess(first: list[str], below: Sequence[Cells]) -> bool:
        return headers.is_header(path, first, below, fields)

    table = Table(lines, fields, delimiters_of(config), config.header, guess)
    if not table.sample:
        raise ReprotrainError(f"{path} has no rows of data.")
    places = places_of(path, fields, table.names, _columns(table.sample, table.width))
    notes.update(columns=described(fields, places, table.names), unread=unread(places, table.names))
    empty: list[Row] = []  # which count only if a row follows them
    for row in table.all_rows if keeps_empty else table.rows:
        if not row.is_filled:
            is_a_row = table.width in (1, len(row.cells)) or suffix_of(path) == ".xlsx"
            empty += [row] if keeps_empty and is_a_row else []
            continue
        yield from ((each.line, [""] * len(fields)) for each in empty)
        empty, cells = [], row.cells
        if table.width == 1 and not table.header:  # lines of plain text, whatever commas they hold
            cells = [table.delimiter.join(cells)]
        if any(map(str.strip, cells[table.width :])):
            raise ReprotrainError(
                f"{path}, line {row.line}: {len(cells)} fields, where {table.width} are expected. "
                f"A text that holds {table.delimiter!r} must be in double quotes."
            )
        yield row.line, [objects.joined(cells[at] for at in p if at < len(cells)) for p in places]


class Table:
    """A file's `rows` below its `header`, empty ones included. `sample` has the first others.

    `guess` is asked about a first row that lacks the fields' names, given the columns below it.
    """

    def __init__(
        self,
        lines: Lines,
        fields: Sequence[Field],
        marks: Sequence[str],
        has_header: bool | None,
        guess: Callable[[list[str], Sequence[Cells]], bool] = lambda *_: False,
    ) -> None:
        path, fields = lines.path, [field for field in fields if not field.is_optional]
        marks = [","] if suffix_of(path) == ".xlsx" else marks
        self.delimiter = mark = max(marks, key=lambda mark: _merit(lines, fields, mark))
        count = len(lines.sample(_SAMPLE)) if is_open_pipe(path) else _SAMPLE
        rows, ahead = itertools.tee(read_rows(lines, mark))
        if not (sample := list(_first(ahead, count))):
            raise ReprotrainError(f"{path} is empty.")
        if line := next((row.line for row in sample if len(row.cells) > MAX_COLUMNS), None):
            raise too_wide(path, line)
        header = None if has_header is False else _header(sample, fields, mark)
        if header is None and has_header is not False:
            width = _usual_width([row.cells for row in sample])
            full = (r for r in sample[:_TITLE_ROWS] if sum(map(bool, r.cells)) >= min(2, width))
            top = next(full, sample[0])  # a title has one cell
            below = [row for row in sample if row.line > top.line and row.cells != top.cells]
            header = top if has_header or guess(top.cells, _columns(below, width)) else None
        if header and header is not sample[0] and mark != BLANKS:
            warn_once(f"{path}: the header is on line {header.line}; what is above is passed over.")
        if header is sample[-1]:  # a pipe's first row may come later
            sample += _first(ahead, 1)
        self.header, start = header, header.line + 1 if header else sample[0].line
        self.sample = [row for row in sample if row.line >= start]
        self.width = len(header.cells) if header else _usual_width([r.cells for r in self.sample])
        self.names = header.cells if header else [""] * self.width
        self.all_rows = (row for row in rows if row.line >= start)  # a repeated header too
        body = (row for row in self.all_rows if not (header and row.cells == header.cells))
        self.rows = (row.in_columns(self.width) for row in body) if header else body


def _columns(rows: Sequence[Row], width: int) -> list[Cells]:
    columns = itertools.zip_longest(*(row.cells[:width] for row in rows), [""] * width)
    return [[cell for cell in cells if cell and cell.strip()] for cells in columns]


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def _merit(lines: Lines, fields: Sequence[Field], mark: str) -> Merit:
    rows: list[Row] = []
    with contextlib.suppress(BadRow):
        rows.extend(_first(read_rows(lines, mark, only_ahead=True), _FOR_THE_DELIMITER))
    cells = [row.cells for row in rows if not row.text.startswith("#")]
    width = _usual_width(cells)
    even = [*map(len, cells)].count(width) / len(cells) if width >= max(2, len(fields)) else 0.0
    even, is_named = even if even > 0.5 else 0.0, _header(rows, fields, mark) is not None
    is_usual = mark in (BLANKS, "\t" if suffix_of(lines.path) in (".tsv", ".tab") else ",")
    return Merit(is_named, mark == BLANKS and even > 0, even, mark == "\t" and even > 0, is_usual)


def _first(rows: Iterator[Row], count: int) -> Iterator[Row]:
    """For Excel, the first line may name the delimiter."""
    kept = (r for r in rows if r.is_filled and (r.line, r.cells[0][:4].lower()) != (1, "sep="))
    return itertools.islice(kept, count)


def _header(rows: list[Row], fields: Sequence[Field], mark: str) -> Row | None:
    wanted = [f for f in fields if not re.fullmatch(r"[\d+ ]+", str(f.column))]
    wanted = wanted or [f._replace(column=None) for f in fields]
    labels = [field for field in wanted if field.is_label and mark == BLANKS]
    rows = [row for row in rows if not row.text.startswith(("# ", "#\t", "-DOCSTART-"))]
    tops = rows[:_TITLE_ROWS]
    if labels:  # among words and their tags, only the first row, or the first with tabs
        tops = tops[:1] + [row for row in tops if "\t" in row.text][:1]
    for top in tops:
        if all(field.places(top.cells) for field in wanted):
            # The word "word" may have the tag "entity", but then other words have that tag too.
            tags = [slice(at, at + 1) for f in labels if (at := f.find(top.cells)) is not None]
            others = [row.cells for row in rows if row.cells != top.cells]
            if not any(cells[tag] == top.cells[tag] for tag in tags for cells in others):
                return top
    return None
