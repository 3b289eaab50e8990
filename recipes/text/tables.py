"""Reading named columns from CSV, TSV, JSON Lines or JSON."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines
from reprotrain.log import log

from .config import Column, TableConfig
from .rows import Row, read_rows, sample, suffix_of

Record = tuple[int, list[Any]]  # a line number, and a value for each field
TEXT_NAMES = (
    "text",
    "sentence",
    "utterance",
    "content",
    "body",
    "document",
    "message",
    "review",
    "comment",
    "tweet",
    "query",
    "question",
    "input",
)
_LANGUAGES = set(
    "ar cs de en es fi fr hi it ja ko nl pl pt ro ru sv tr zh arabic chinese czech dutch english "
    "french german hindi italian japanese korean polish portuguese russian spanish".split()
)
_SAMPLE, _TITLE_ROWS = 200, 10


class Field(NamedTuple):
    key: str  # the setting that names its column
    column: Column
    names: tuple[str, ...]  # the usual ones, best first
    is_label: bool = False

    def find(self, header: Sequence[str]) -> int | None:
        if isinstance(self.column, int):
            return self.column - 1 if 0 < self.column <= len(header) else None
        folded = [_folded(cell) for cell in header]
        wanted = self.names if self.column is None else [_folded(self.column)]
        return next((folded.index(name) for name in wanted if name in folded), None)


def is_table(path: Path) -> bool:
    return suffix_of(path) in (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json")


def read_table(path: Path, fields: Sequence[Field], config: TableConfig) -> Iterator[Record]:
    """Yield each record's fields. Values are text, except JSON's lists and objects."""
    first = next((line for line in read_lines(path, config.encoding) if line.strip()), None)
    if first is None:
        raise ReprotrainError(f"{path} is empty.")
    if suffix_of(path) in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*".*\}\s*$', first):
        lines = read_lines(path, config.encoding)
        if suffix_of(path) == ".json" and first.lstrip().startswith("["):  # numbered as records
            return _fields_of(path, enumerate(_parse(path, 1, "\n".join(lines)), 1), fields)
        return read_json_lines(path, lines, fields)
    return _read_delimited(path, fields, config)


def read_json_lines(path: Path, lines: Iterable[str], fields: Sequence[Field]) -> Iterator[Record]:
    records = ((n, _parse(path, n, text)) for n, text in enumerate(lines, 1) if text.strip())
    return _fields_of(path, records, fields)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _fields_of(
    path: Path, records: Iterable[tuple[int, Any]], fields: Sequence[Field]
) -> Iterator[Record]:
    for line, record in records:
        if isinstance(record, dict) and isinstance(record.get("translation"), dict):
            record = record["translation"]
        if not isinstance(record, dict):
            raise ReprotrainError(f"{path}, line {line}: expected a JSON object with named fields.")
        places = [field.find(list(record)) for field in fields]
        for field, place in zip(fields, places, strict=True):
            if place is None and not (field.is_label and line > 1):
                raise _no_column(f"{path}, line {line}", field, list(record))
        values = list(record.values())
        found = [None if place is None else values[place] for place in places]
        for field, value in zip(fields, found, strict=True):
            if isinstance(value, list | dict) and not field.is_label:
                raise ReprotrainError(
                    f"{path}, line {line}: the field for {field.key} must be text."
                )
        yield line, [_as_text(value) for value in found]


def _parse(path: Path, line: int, text: str) -> Any:
    try:  # numbers keep their spelling, as they do in CSV
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise ReprotrainError(
            f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). "
            "JSON Lines has one whole object on each line."
        ) from None


def _as_text(value: Any) -> Any:
    if isinstance(value, str):  # JSON can spell half a surrogate pair, which no encoder takes
        return value.encode(errors="replace").decode().replace("\r\n", "\n")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else value


def _read_delimited(path: Path, fields: Sequence[Field], config: TableConfig) -> Iterator[Record]:
    delimiter, rows = _choose_delimiter(path, fields, config)
    header = _find_header(rows, fields) if config.header is not False else None
    if header is None and rows and (config.header or _names_languages(rows[0][1])):
        header = rows[0]
    body = [cells for line, cells in rows if header is None or line > header[0]]
    places = _places(path, fields, header and header[1], body, config.header)
    width = len(header[1]) if header else _usual_width(body)
    if header and rows[0][0] < header[0]:
        log.warning(
            f"{path}: the header is on line {header[0]}; what stands above it is passed over."
        )
    for line, cells in read_rows(path, config.encoding, delimiter, judged=config.lines_to_judge):
        if header and (line <= header[0] or cells == header[1]):
            continue
        if width == 1 and not header:  # lines of plain text, whatever commas they hold
            cells = [delimiter.join(cells)]
        if any(map(str.strip, cells[width:])):
            raise ReprotrainError(
                f"{path}, line {line}: {len(cells)} fields, where {width} are expected. "
                f"A text that holds {delimiter!r} must be in double quotes."
            )
        yield line, [cells[place] if place < len(cells) else "" for place in places]


def _choose_delimiter(
    path: Path, fields: Sequence[Field], config: TableConfig
) -> tuple[str, list[Row]]:
    """Prefer the delimiter that reveals a header, then the one that gives even rows."""
    options = [config.delimiter.replace("tab", "\t")] if config.delimiter else ["\t", ",", ";", "|"]
    usual = "\t" if suffix_of(path) in (".tsv", ".tab") else ","

    def merit(option: tuple[str, list[Row]]) -> tuple[bool, float, bool, bool]:
        delimiter, rows = option
        widths = [len(cells) for _, cells in rows]
        width = _usual_width([cells for _, cells in rows])
        even = widths.count(width) / len(widths) if width > 1 else 0.0
        named = _find_header(rows, fields) is not None
        even = even if even > 0.5 else 0.0
        return named, even, delimiter == "\t" and even > 0, delimiter == usual

    encoding, judged = config.encoding, config.lines_to_judge
    delimiter, _ = max(
        ((d, sample(path, encoding, d, _SAMPLE, judged)) for d in options), key=merit
    )
    # Read again, so that a fault which ended the sample is reported.
    return delimiter, list(
        itertools.islice(read_rows(path, encoding, delimiter, None, judged), _SAMPLE)
    )


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def _find_header(rows: list[Row], fields: Sequence[Field]) -> Row | None:
    named = [field for field in fields if not isinstance(field.column, int)]
    usual = [field._replace(column=None) for field in fields]
    return next(
        (r for r in rows[:_TITLE_ROWS] if all(f.find(r[1]) is not None for f in named or usual)),
        None,
    )


def _names_languages(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(_folded(cell) in _LANGUAGES for cell in cells)


def _places(
    path: Path,
    fields: Sequence[Field],
    header: list[str] | None,
    body: list[list[str]],
    stated: bool | None,
) -> list[int]:
    """The position of each field's column."""
    if not body:
        raise ReprotrainError(f"{path} has no rows of data.")
    first = header or body[0]
    if header is not None:
        places = [field.find(header) for field in fields]
        for place in places:
            if place is not None and [*map(_folded, header)].count(_folded(header[place])) > 1:
                raise ReprotrainError(
                    f"{path} has two columns called '{header[place]}'. Rename one."
                )
    else:
        widest = max(body, key=len)
        places = [f.find(widest) if isinstance(f.column, int) else None for f in fields]
    open_fields = [field for field, place in zip(fields, places, strict=True) if place is None]
    filled = sorted(
        {i for cells in body for i, cell in enumerate(cells) if cell.strip()} - set(places)
    )
    if header is None and len(filled) > len(open_fields):  # a row that is too wide is named later
        filled = [place for place in filled if place < _usual_width(body)]
    if len(fields) == 1 and open_fields and header is None and _usual_width(body) == 1:
        filled = [0]
    if open_fields and (
        len(filled) != len(open_fields) or any(f.column is not None for f in open_fields)
    ):
        raise _no_column(
            str(path),
            next((f for f in open_fields if f.find(first) is None), open_fields[0]),
            first,
        )
    if len(open_fields) == 2 and open_fields[1].is_label:  # the column with the shorter cells
        filled.sort(
            key=lambda i: -sum(len(c) for c in {cells[i] for cells in body if i < len(cells)})
        )
    rest = iter(filled)
    found = [next(rest) if place is None else place for place in places]
    if header is None and stated is None and _looks_like_header(fields, found, body):
        raise ReprotrainError(
            f"{path}: cannot tell whether the first row, {first}, is a header. "
            "Set data.header=true or data.header=false."
        )
    return found


def _looks_like_header(fields: Sequence[Field], places: list[int], body: list[list[str]]) -> bool:
    first, rest = body[0], body[1:]
    if not rest or not all(
        re.fullmatch(r"[^\W\d][\w .-]{0,24}", cell.strip()) for cell in first if cell
    ):
        return False
    if any(field._replace(column=None).find(first) is not None for field in fields):
        return True
    for field, place in zip(fields, places, strict=True):
        cell, below = first[place : place + 1], [row[place] for row in rest if place < len(row)]
        if field.is_label and cell and cell[0] in below:
            return False
    longer = sum(len(" ".join(row).split()) > 2 * len(fields) for row in rest) > 0.9 * len(rest)
    return longer and all(len(cell.split()) <= 2 for cell in first)


def _no_column(where: str, field: Field, found: Sequence[str]) -> ReprotrainError:
    wanted = (
        f"'{field.column}'" if field.column is not None else f"such as {', '.join(field.names[:3])}"
    )
    return ReprotrainError(
        f"{where}: found no column {wanted} in {[cell[:40] for cell in found[:12]]}. "
        f"Set {field.key} to its name, or to its position from 1."
    )
