"""`inputs.jsonl` lists what the user's code has read in training, and what their loop has changed.

A data set may be a million files, so this list is appended to, and is in no checkpoint.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from .files import Appender
from .shapes import fits

ABSENT, WRITTEN = "absent", "written by the run"  # in the place of a digest
LoopChanges = dict[int, dict[str, str | None]]  # by epoch, the rows that the body has changed


class Input(NamedTuple):
    name: str  # a file's path as the program gave it, or "$" and a variable's name
    digest: str
    stamp: str | None = None  # of a file: its size and times
    is_held: bool = False  # the program holds the file's path, and may or may not read it


def read_inputs(path: Path) -> tuple[dict[str, Input], LoopChanges]:
    """Read the file. A later line overrules an earlier one, and a cut one is passed over."""
    inputs: dict[str, Input] = {}
    changes: LoopChanges = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            entry = json.loads(line)
            if "epoch" in entry and fits(entry["rows"], dict[str, str | None]):
                changes[int(entry["epoch"])] = entry["rows"]
            elif fits([entry["name"], entry["digest"]], list[str]) and entry["name"]:
                inputs[entry["name"]] = Input(**entry)
        except (ValueError, TypeError, KeyError, RecursionError):
            continue
    return inputs, changes


class InputsFile(Appender):
    def add(self, inputs: Iterable[Input]) -> None:
        self._add(each._asdict() for each in inputs)

    def add_loop_changes(self, epoch: int, rows: Mapping[str, str | None]) -> None:
        self._add([{"epoch": epoch, "rows": rows}])

    def _add(self, entries: Iterable[Mapping[str, object]]) -> None:
        """Append lines, each after a line break that ends any which a kill has cut short."""
        self.append("".join(f"\n{json.dumps(entry)}" for entry in entries).encode())
