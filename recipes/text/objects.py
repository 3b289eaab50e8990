"""Tables whose records name their own fields: JSON, JSON Lines, and Parquet."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, too_long
from reprotrain.pipes import is_open_pipe

from . import typed_tables
from .cache import Notes
from .fields import Field, described, folded, places_of, unread
from .rows import Lines, suffix_of

SUFFIXES = ".jsonl", ".ndjson", ".json", ".parquet"
Numbered = Iterator[tuple[int, Any]]  # by line, or else by position
Route = tuple[str | int, ...]  # the keys and positions that lead to a nested value
SAMPLE = 200  # records
_DEEPEST, _MOST_ITEMS = 8, 20  # how far names are looked for: levels, and a list's objects


def holds_them(lines: Lines) -> bool:
    by_suffix = suffix_of(lines.path) in SUFFIXES
    return by_suffix or bool(re.match(r'\s*\{\s*".*\}\s*$', "".join(lines.sample(1))))


def read(lines: Lines) -> Numbered:
    """The content tells JSON Lines from one value, whatever the suffix says."""
    if suffix_of(path := lines.path) == ".parquet":
        return enumerate(typed_tables.parquet_records(path), 1)
    if not (first := lines.sample(2)):
        raise ReprotrainError(f"{path} is empty.")
    is_one_value = first[0].lstrip().startswith("[") or first[0].strip() == "{"
    if not is_one_value and (len(first) > 1 or is_open_pipe(path)):
        return on_lines(path, lines)
    whole = parsed(path, 1, "\n".join(lines))
    columns = whole.values() if isinstance(whole, dict) else ()
    if columns and all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in columns):
        index = dict.fromkeys(row for column in columns for row in column)  # as pandas saves it
        whole = [{name: column.get(row) for name, column in whole.items()} for row in index]
    return enumerate(whole if isinstance(whole, list) else [whole], 1)


def on_lines(path: Path, lines: Iterable[str]) -> Numbered:
    return ((n, parsed(path, n, text)) for n, text in enumerate(lines, 1) if text.strip())


def parsed(path: Path, line: int, text: str) -> Any:
    try:  # numbers keep their spelling, as they do in CSV
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except RecursionError:
        raise ReprotrainError(f"{path}, line {line}: the JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise ReprotrainError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). "
            "JSON Lines has one whole object on each line."
        ) from None


def fields_of(path: Path, records: Numbered, fields: Sequence[Field], notes: Notes) -> Numbered:
    if first := list(itertools.islice(records, 1 if is_open_pipe(path) else SAMPLE)):
        routes = routes_to(path, first, fields, notes)
        yield from values_at(path, itertools.chain(first, records), fields, routes)


def routes_to(
    path: Path, first: Iterable[tuple[int, Any]], fields: Sequence[Field], notes: Notes
) -> list[list[Route]]:
    """Find the fields in the first records, as among a table's columns."""
    columns: dict[Route, list[str]] = {}
    for line, record in first:
        for route, value in _nested(_checked(path, line, record), ()):
            text = _as_text(value)
            columns.setdefault(route, []).extend([text] if isinstance(text, str) and text else [])
    outer = {route[:-1] for route in columns}  # which hold other fields, and so no text
    others = [field for field in fields if not field.is_text]
    routes = [
        route
        for route in sorted(columns, key=len)
        if route not in outer or any(f.find([".".join(map(str, route))]) == 0 for f in others)
    ]
    names = [".".join(map(str, route)) for route in routes]
    places = places_of(path, fields, names, [columns[route] for route in routes])
    notes.update(columns=described(fields, places, names), unread=unread(places, names))
    return [[routes[at] for at in each] for each in places]


def values_at(
    path: Path, records: Numbered, fields: Sequence[Field], routes: list[list[Route]]
) -> Numbered:
    for line, record in records:
        values, record = [], _checked(path, line, record)
        for field, own in zip(fields, routes, strict=True):
            if field.is_optional and not any(_at(record, route) for route in own):
                late = (key for key in record if folded(key) in field.names)  # the first lacked it
                own = [(key,) for key in itertools.islice(late, 1)]
            found = [_as_text(_at(record, route)) for route in own]
            is_text = all(isinstance(each, str) for each in found)
            if not (is_text or (len(found) == 1 and (field.is_label or field.is_optional))):
                raise ReprotrainError(f"{path}, line {line}: {field.key} must name text.")
            values.append(joined(found) if is_text else found[0])
            if len(values[-1]) > MAX_RECORD:
                raise too_long(path, line)
        yield line, values


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _checked(path: Path, line: int, record: Any) -> Any:
    if not isinstance(record, dict):
        raise ReprotrainError(f"{path}, line {line}: expected a JSON object with named fields.")
    return record


def _nested(value: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    items: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else ()
    if isinstance(value, list):
        items = (item for item in enumerate(value[:_MOST_ITEMS]) if isinstance(item[1], dict))
    for key, item in items if len(route) < _DEEPEST else ():
        yield (*route, key), item
        yield from _nested(item, (*route, key))


def _at(value: Any, route: Route) -> Any:
    try:
        for key in route:
            value = None if isinstance(value, str) else value[key]
    except (LookupError, TypeError):
        return None
    return value


def _as_text(value: Any) -> Any:
    if isinstance(value, str):  # JSON can spell half a surrogate pair, which no encoder takes
        return value.encode(errors="replace").decode().replace("\r\n", "\n")
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return "" if value is None else value
