"""Splitting a delimited file into rows of cells."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

Row = tuple[int, list[str]]  # the line where it starts, and its cells
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_WELL_QUOTED = re.compile(rf'(?:{_QUOTED}|[^"\t]*)(?:\t(?:{_QUOTED}|[^"\t]*))*')


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(
    path: Path,
    encoding: str | None,
    delimiter: str,
    quoted: bool | None = None,
    judged: int | None = None,
) -> Iterator[Row]:
    """Yield the rows that hold anything. `judged` limits the lines that decide on `quoted`."""
    if quoted is None:
        quoted = delimiter != "\t" or _tsv_is_quoted(path, encoding, judged)
    lines = read_lines(path, encoding)
    rows = (
        _quoted_rows(path, lines, delimiter)
        if quoted
        else enumerate((x.split(delimiter) for x in lines), 1)
    )
    for line, cells in rows:
        if any(map(str.strip, cells)) and not (line == 1 and cells[0].lower().startswith("sep=")):
            yield line, cells


def _quoted_rows(path: Path, lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    reader = csv.reader(
        (line.replace("\r", " ") + "\n" for line in lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=True,
    )
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(path, start) from None
        raise ReprotrainError(
            f"{path}, line {start}: "
            f"a quote opens a field and does not close it properly ({error}). "
            'In CSV, put quotes around the whole field and double those inside: "He said ""hi""".'
        ) from None


def _tsv_is_quoted(path: Path, encoding: str | None, judged: int | None) -> bool:
    """Tell a spreadsheet's TSV, which quotes as CSV does, from one whose quotes are text."""
    pending: list[str] = []
    needed, all_quoted, quotes, size = False, True, 0, 0
    for number, line in enumerate(read_lines(path, encoding)):
        if judged is not None and number >= judged and not pending:
            break
        pending.append(line)
        quotes, size = quotes + line.count('"'), size + len(line)
        if quotes % 2:
            if size > MAX_RECORD:
                return False
            continue
        record = "\n".join(pending)
        if quotes:
            rows_of_their_own = len(pending) > 1 and all("\t" in x for x in pending if x.strip())
            if rows_of_their_own or not _WELL_QUOTED.fullmatch(record):
                return False
            needed = needed or any(
                re.search('["\t\n]', f[1:-1]) for f in re.findall(_QUOTED, record)
            )
        elif record.strip():
            all_quoted = False
        pending, quotes, size = [], 0, 0
    return not pending and (needed or all_quoted)


def sample(
    path: Path, encoding: str | None, delimiter: str, count: int, judged: int | None = None
) -> list[Row]:
    """The first rows under a delimiter that may be wrong, as far as they can be read."""
    rows: list[Row] = []
    try:
        quoted = (
            None
            if delimiter == "\t"
            and "\t" in "".join(itertools.islice(read_lines(path, encoding), count))
            else True
        )
        rows.extend(itertools.islice(read_rows(path, encoding, delimiter, quoted, judged), count))
    except ReprotrainError:
        pass
    return rows
