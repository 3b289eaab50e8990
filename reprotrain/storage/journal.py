"""The journal has a line of JSON for each step.

Without one, two runs that end differently cannot say where they parted. It has no timings, so equal
runs have equal files, and a resume first cuts off the steps that it is about to make again.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ..log import log
from .files import Appender, finite, replace_file, writing

Record = dict[str, Any]
_NUMBERS = {int, float, type(None)}
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def line_of(record: Record) -> bytes:
    try:
        return _encode(record).encode() + b"\n"
    except ValueError:
        return _encode(finite(record)).encode() + b"\n"


def scalars_of(record: Record) -> dict[str, float]:
    """Return the numbers of a step that can be plotted."""
    own = {name: record[name] for name in ("loss", "grad_norm", "lr")}
    return {name: v for name, v in (own | record.get("metrics", {})).items() if v is not None}


def chained(digest: str, line: bytes) -> str:
    """Return the digest of a journal after one more line. Checkpoints hold it."""
    return xxhash.xxh3_64_hexdigest(digest.encode() + line)


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[Record, bytes]]:
    """Yield the readable records, with their lines, from a place in the file."""
    if path.is_file():
        with open(path, "rb") as file:
            file.seek(offset)
            for line in file:
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if line.endswith(b"\n") and _is_a_record(record):
                    yield record, line


def _is_a_record(record: Any) -> bool:
    match record:
        case {"step": int(), "weights": str(), "loss": loss, "grad_norm": norm, "lr": rate}:
            if isinstance(metrics := record.get("metrics", {}), dict):
                return {*map(type, (loss, norm, rate, *metrics.values()))} <= _NUMBERS
    return False


def read(path: Path, offset: int = 0) -> Iterator[Record]:
    return (record for record, _ in read_lines(path, offset))


def digest_up_to(path: Path, step: int) -> str:
    lines = (line for record, line in read_lines(path) if record["step"] <= step)
    return functools.reduce(chained, lines, "")


# In the order in which a step computes them, so the first that differs is the earliest cause.
_STAGES = {
    "batch": "the batch",
    "loss": "the loss",
    "grad_norm": "the update (its gradient)",
    "lr": "the update (its learning rate)",
    "weights": "the update",
    "loss_scale": "the update (its loss scale)",
    "metrics": "the logged metrics",
    "epoch": "the epoch",
}


class Divergence(NamedTuple):
    """Names the first place at which two runs have other bits."""

    step: int
    what: str
    values: str = ""
    field: str | None = None  # of the journal, if it shows there

    def __str__(self) -> str:
        place = f"step {self.step}, in {self.what}"
        return f"{place}: {self.values}" if self.values else place


def divergence_of(a: Record, b: Record) -> Divergence | None:
    """Compare two lines of one step."""
    for field, what in _STAGES.items():
        if a.get(field) != b.get(field):
            return Divergence(a["step"], what, f"{a.get(field)} against {b.get(field)}", field)
    return None


class Journal(Appender):
    def __init__(self, path: Path, step: int, size: int) -> None:
        """Open the journal, cut back to the checkpoint at `step`, when it had `size` bytes."""
        self.tail: list[tuple[Record, bytes]] = []  # the steps that a kill had left after it
        with writing(path):
            if _ends_with_step(path, step, size):
                self.tail = [*read_lines(path, size)] if step else []
            else:
                kept = [line for record, line in read_lines(path) if record["step"] <= step]
                if len(kept) < step:
                    log.warning(f"{path} lacks {step - len(kept)} of the first {step} steps.")
                replace_file(path, kept)
                size = path.stat().st_size
        super().__init__(path, size)
        self._start = size

    def cut_back(self, size: int, *, with_tail: bool) -> None:
        """Drop the lines since the journal had `size` bytes, and perhaps put the tail back."""
        self._file.truncate(size)
        self.size = size
        if with_tail:
            self.append(b"".join(line for _, line in self.tail)[size - self._start :])


def _ends_with_step(path: Path, step: int, size: int) -> bool:
    """Tell whether `step` ends at byte `size`. One line is read, however long the journal is."""
    if not step:
        return True
    if not path.exists() or path.stat().st_size < size:
        return False
    with open(path, "rb") as file:
        file.seek(start := max(0, size - (1 << 16)))
        tail = file.read(size - start)
    return tail.endswith(b"\n") and tail.split(b"\n")[-2].startswith(b'{"step": %d,' % step)
