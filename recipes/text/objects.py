"""Tables whose records name their own fields: JSON Lines, a JSON array, and Parquet."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, too_long

from . import parquet
from .cache import Notes
from .fields import Field
from .rows import Lines, suffix_of

SUFFIXES = ".jsonl", ".ndjson", ".json", ".parquet"
Numbered = Iterator[tuple[int, Any]]  # by line, or else by position


def holds_them(lines: Lines) -> bool:
    by_suffix = suffix_of(lines.path) in SUFFIXES
    return by_suffix or bool(re.match(r'\s*\{\s*".*\}\s*$', "".join(lines.sample(1))))


def read(lines: Lines) -> Numbered:
    if suffix_of(path := lines.path) == ".parquet":
        return enumerate(parquet.records(path), 1)
    if not (first := lines.sample(1)):
        raise ReprotrainError(f"{path} is empty.")
    if suffix_of(path) == ".json" and first[0].lstrip().startswith("["):
        return enumerate(parsed(path, 1, "\n".join(lines)), 1)
    return on_lines(path, lines)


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
    for line, record in records:
        if isinstance(record, dict) and isinstance(record.get("translation"), dict):
            record = record["translation"]
        if not isinstance(record, dict):
            raise ReprotrainError(f"{path}, line {line}: expected a JSON object with named fields.")
        names, values = list(record), []
        for field in fields:
            if (at := field.find(names)) is not None:
                notes.setdefault("columns", {}).setdefault(field.key, f"'{names[at][:40]}'")
            elif not (field.is_optional or (field.is_label and line > 1)):
                raise field.missing(f"{path}, line {line}", names)
            values.append(value := _as_text(None if at is None else record[names[at]]))
            if not (isinstance(value, str) or field.is_label or field.is_optional):
                raise ReprotrainError(f"{path}, line {line}: {field.key} must name text.")
            if len(value) > MAX_RECORD:
                raise too_long(path, line)
        yield line, values


def _as_text(value: Any) -> Any:
    if isinstance(value, str):  # JSON can spell half a surrogate pair, which no encoder takes
        return value.encode(errors="replace").decode().replace("\r\n", "\n")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else value
