"""The journal: a line of JSON for each step.

Without one, two runs that end differently cannot say where they parted. It has no timings, so equal
runs have equal files, and a resume first cuts off the steps that it is about to make again.
"""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from ..log import log
from .files import Appender, finite, replace_text, writing

Record = dict[str, Any]
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def line_of(record: Record) -> bytes:
    try:
        return _encode(record).encode() + b"\n"
    except ValueError:
        return _encode(finite(record)).encode() + b"\n"


def scalars_of(record: Record) -> dict[str, float]:
    """What there is to plot of a step."""
    values = {name: record[name] for name in ("loss", "grad_norm", "lr")} | record.get(
        "metrics", {}
    )
    return {name: value for name, value in values.items() if value is not None}


def chained(digest: str, line: bytes) -> str:
    """The digest of a journal after one more line. Checkpoints hold it."""
    return xxhash.xxh3_64_hexdigest(digest.encode() + line)


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[Record, bytes]]:
    """Yield the readable records, with their lines, from a place in the file."""
    if path.exists():
        with open(path, "rb") as file:
            file.seek(offset)
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                    yield record, line


def read(path: Path, offset: int = 0) -> Iterator[Record]:
    return (record for record, _ in read_lines(path, offset))


def digest_up_to(path: Path, step: int) -> str:
    lines = (line for record, line in read_lines(path) if record["step"] <= step)
    return functools.reduce(chained, lines, "")


def agree(a: Any, b: Any) -> bool:
    """Whether two recorded values are the same.

    The first release added a loss's terms by `sum`, whose last bit follows Python's version.
    That is far below a float32's, and reaches no weight.
    """
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(agree(a[name], b[name]) for name in a)
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-14) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def first_difference(path: Path, lines: Mapping[int, bytes]) -> int | None:
    """The first of these steps for which the journal has other values.

    Only the fields that both sides have are compared, so a later release may add one.
    """
    if not lines:
        return None
    last = max(lines)
    for stored in read(path):
        if stored["step"] > last:
            break
        computed = json.loads(lines.get(stored["step"], "{}"))
        if not all(agree(computed[key], stored[key]) for key in computed.keys() & stored.keys()):
            return int(stored["step"])
    return None


class Journal(Appender):
    def __init__(self, path: Path, step: int, size: int) -> None:
        """Open the journal, cut back to the checkpoint at `step`, when it had `size` bytes."""
        with writing(path):
            if not _ends_with_step(path, step, size):
                kept = [line for record, line in read_lines(path) if record["step"] <= step]
                if len(kept) < step:
                    log.warning(f"{path} lacks {step - len(kept)} of the first {step} steps.")
                replace_text(path, b"".join(kept).decode())
                size = path.stat().st_size
        super().__init__(path, size)


def _ends_with_step(path: Path, step: int, size: int) -> bool:
    """Look at one line, so that resuming takes the same time after a million steps."""
    if not step:
        return True
    if not path.exists() or path.stat().st_size < size:
        return False
    with open(path, "rb") as file:
        file.seek(start := max(0, size - (1 << 16)))
        tail = file.read(size - start)
    return tail.endswith(b"\n") and tail.split(b"\n")[-2].startswith(b'{"step": %d,' % step)
