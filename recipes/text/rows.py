"""Splitting a file into rows of cells."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_batches, too_long
from reprotrain.pipes import is_open_pipe

from .typed_tables import sheet_lines

BLANKS = "blanks"  # as a delimiter: tabs in a line that has any, and else spaces
MAX_COLUMNS = 100_000
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_WELL_QUOTED = re.compile(rf'(?:{_QUOTED}|[^"\t]*+)(?:\t(?:{_QUOTED}|[^"\t]*+))*+')


class Row(NamedTuple):
    line: int  # where it starts
    cells: list[str]
    text: str = ""  # its line, with BLANKS

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.cells))

    def in_columns(self, width: int) -> "Row":
        """Several tabs count as one, unless a row with empty cells then has the right width."""
        if self.text and len(self.cells) < width == len(cells := self.text.split("\t")):
            return self._replace(cells=[unquoted(cell.strip(" \r")) for cell in cells])
        return self


class BadRow(ReprotrainError):
    """Under another delimiter, the file may be sound."""


def too_wide(path: Path, line: int) -> BadRow:
    return BadRow(f"{path}, line {line}: the limit is {MAX_COLUMNS:,} columns.")


class Lines:
    """A file that is read once, and whose next lines can be looked at to tell its format."""

    def __init__(self, path: Path, encoding: str | None, sheet: str | None = None) -> None:
        self.path, self._held = path, list[str]()
        others = {".parquet": iter(()), ".xlsx": sheet_lines(path, sheet)}
        self._batches = others.get(suffix_of(path), read_batches(path, encoding))

    def ahead(self) -> Iterator[str]:
        """Up to about `MAX_RECORD` characters, and of an open pipe only what has come."""
        return itertools.chain.from_iterable(self._pieces_ahead())

    def _pieces_ahead(self) -> Iterator[list[str]]:
        room, place = MAX_RECORD, 0
        while True:
            while not (piece := self._held[place : place + 1024]):
                may_block = place and is_open_pipe(self.path)
                if room < 0 or may_block or (batch := next(self._batches, None)) is None:
                    return
                self._held += batch
            room -= sum(map(len, piece)) + 32 * len(piece)  # the shortest line has its cost too
            place += len(piece)
            yield piece

    def sample(self, count: int) -> list[str]:
        return [*itertools.islice(filter(str.strip, self.ahead()), count)]

    def take_held(self) -> list[str]:
        held, self._held = self._held, []
        return held

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self.take_held(), itertools.chain.from_iterable(self._batches))


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(lines: Lines, delimiter: str, only_ahead: bool = False) -> Iterator[Row]:
    """Empty rows come too. With `only_ahead`, the lines can still be read afterwards."""
    start, quoted = 1, None if delimiter == "\t" else True
    if delimiter == BLANKS:
        quoted = _are_words_quoted(lines.sample(2000))
    while quoted is None and (quoted := _is_tsv_quoted(lines.ahead())) is None:
        if only_ahead or not (held := lines.take_held()):  # so far it has not mattered
            break
        yield from _split(lines.path, held, delimiter, False, start)
        start += len(held)
    rest = lines.ahead() if only_ahead else lines
    yield from _split(lines.path, rest, delimiter, bool(quoted), start)


def between_blanks(text: str) -> list[str]:
    text = text.strip(" \t\r")
    cells = text.split("\t" if "\t" in text else " ", MAX_COLUMNS)
    return [word for cell in cells if (word := cell.strip(" "))]


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell[2:] and re.fullmatch(_QUOTED, cell) else cell


def _split(path: Path, lines: Iterable[str], mark: str, quoted: bool, start: int) -> Iterator[Row]:
    if mark == BLANKS:
        rows = (Row(n, between_blanks(text), text) for n, text in enumerate(lines, start))
        return (r._replace(cells=[*map(unquoted, r.cells)]) for r in rows) if quoted else rows
    if quoted:
        return _by_csv(path, lines, mark, start)
    return (Row(n, text.split(mark, MAX_COLUMNS)) for n, text in enumerate(lines, start))


def _by_csv(path: Path, lines: Iterable[str], delimiter: str, first: int) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))

    def whole() -> Iterator[str]:
        for number, line in enumerate(lines, first):
            if number == start and line.partition('"')[0].count(delimiter) > MAX_COLUMNS:
                raise too_wide(path, start)  # before the time is spent on splitting it
            yield line.replace("\r", " ") + "\n"

    reader = csv.reader(whole(), delimiter=delimiter, strict=True, skipinitialspace=True)
    start = first
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise too_wide(path, start)
            yield Row(start, cells)
            start = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise BadRow(*too_long(path, start).args) from None
        raise BadRow(
            f"{path}, line {start}: "
            f"a quote opens a field and does not close it properly ({error}). "
            'In CSV, put quotes around the whole field and double those inside: "He said ""hi""".'
        ) from None


def _is_tsv_quoted(lines: Iterable[str]) -> bool | None:
    """Tell a spreadsheet's TSV, which quotes as CSV does, from one whose quotes are text."""
    pending, quotes, needed, lines_with = list[str](), 0, False, set[bool]()
    usual = 0  # tabs in the last row of one line
    for line in lines:
        pending.append(line)
        if (quotes := quotes + line.count('"')) % 2:
            continue
        if quotes:
            record = "\n".join(pending)
            tabs = {x.count("\t") for x in pending if x.strip()}
            rows_of_their_own = len(pending) > 1 and min(tabs) >= max(1, usual)
            if rows_of_their_own or not _WELL_QUOTED.fullmatch(record):
                return False
            fields = re.findall(_QUOTED, record)
            needed = needed or any(re.search('["\t\n]', field[1:-1]) for field in fields)
        lines_with.update([bool(quotes)] if line.strip() else [])
        usual = line.count("\t") if line.strip() and len(pending) == 1 else usual
        pending, quotes = [], 0
    return False if pending else needed or lines_with == {True} or None


def _are_words_quoted(lines: list[str]) -> bool:
    """Whether every row's last cell is in quotes, or every cell that holds one."""
    rows = [between_blanks(line) for line in lines if not line.startswith(("#", "-DOCSTART-"))]
    with_quotes = [cell for row in rows for cell in row if '"' in cell]
    if not with_quotes or any(unquoted(cell) == cell for cell in with_quotes):
        return False
    return all(row[-1].startswith('"') for row in rows) or '""""' in with_quotes
