"""`epoch-records.jsonl` has a line for each epoch and each validation.

If each checkpoint listed all earlier epochs, a run's size would grow with the square of its length.
So a checkpoint holds only the few records that still decide something, and the whole list is here.
Training never reads it: a line that is lost costs a row in a table, and no bit of a result.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import xxhash

from .checkpoint import Checkpoint, Damaged, list_checkpoints, plain_floats
from .files import Appender, replace_file
from .folder import RunFolder

Kind = Literal["epochs", "validations"]
_KINDS = get_args(Kind)


class Records(NamedTuple):
    epochs: list[Any]
    validations: list[Any]


def read_records(folder: RunFolder, progress: Mapping[str, Any]) -> Records:
    """Return all that a run had recorded when it reached `progress`."""
    found: dict[str, dict[int, Any]] = {kind: {} for kind in _KINDS}
    for kind, record in _whole_lines(folder.records):
        found[kind][record["step"]] = record
    records = _up_to(progress, found)
    if lacks_epochs(records):  # each checkpoint has the records of its own time
        for path in list_checkpoints(folder.checkpoints):
            with contextlib.suppress(Damaged):
                stored = Checkpoint(path).progress()
                for kind in _KINDS:
                    lasting = (r for r in stored[kind] if _is_lasting(r, stored))
                    found[kind] |= {record["step"]: record for record in lasting}
        records = _up_to(progress, found)
    return records


def lasting_records(folder: RunFolder, progress: Mapping[str, Any]) -> Records:
    """Return those records that a longer run would have too."""
    lists = read_records(folder, progress)
    return Records(*([r for r in each if _is_lasting(r, progress)] for each in lists))


def lacks_epochs(records: Records) -> int:
    return int(records.epochs[-1]["index"]) - len(records.epochs) if records.epochs else 0


class RecordsFile(Appender):
    def __init__(self, path: Path, records: Records, progress: Mapping[str, Any]) -> None:
        """Open the file, with just the records so far."""
        in_time = sorted(
            (record["step"], kind == "epochs", _line(kind, record))
            for kind, each in zip(_KINDS, records, strict=True)
            for record in each
            if _is_lasting(record, progress)
        )
        text = b"".join(line for _, _, line in in_time)
        if not path.is_file() or path.read_bytes() != text:
            replace_file(path, [text])
        super().__init__(path)

    def add(self, kind: Kind, record: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        if _is_lasting(record, progress):
            self.append(_line(kind, record))


def _is_lasting(record: Mapping[str, Any], progress: Mapping[str, Any]) -> bool:
    """Tell whether an extended run would keep a record. Only checkpoints hold the others."""
    is_cut = progress["cut"] and record.get("index") == progress["epoch"]
    return not (is_cut or record.get("extra"))


def _up_to(progress: Mapping[str, Any], found: Mapping[str, dict[int, Any]]) -> Records:
    lists = []
    for kind in _KINDS:
        held = {record["step"]: record for record in progress.get(kind, [])}
        last, every = max(held, default=0), found[kind] | held
        lists.append([every[step] for step in sorted(every) if step <= last])
    return Records(*lists)


def _line(kind: str, record: Mapping[str, Any]) -> bytes:
    from .encoding import encode  # which imports torch, as no reader of this file needs to

    entry = {"of": kind, **encode(dict(record), kind, {})}
    return json.dumps(entry | {"checksum": _checksum(entry)}).encode() + b"\n"


def _whole_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with contextlib.suppress(ValueError, RecursionError):
            entry = json.loads(line)
            if isinstance(entry, dict) and entry.pop("checksum", None) == _checksum(entry):
                yield entry.pop("of"), plain_floats(entry)


def _checksum(entry: Mapping[str, Any]) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(entry).encode())
