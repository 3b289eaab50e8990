"""Tokenised text as memory-mapped arrays, cached by content.

The cache only saves time. An entry that is missing or damaged is made again.
"""

import contextlib
import functools
import importlib.metadata
import json
import os
import shutil
import tempfile
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from reprotrain import ReprotrainError
from reprotrain.log import log

from .rows import suffix_of

Notes = dict[str, Any]  # what a reader found on the way; its "warnings" are logged at each use
_FLUSH = 1 << 20


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reprotrain")
    folder = Path(os.environ.get("REPROTRAIN_CACHE") or usual).expanduser().absolute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else _stand_in()


@functools.cache
def _stand_in() -> Path:
    log.warning(
        "The cache folder is not writable, so a temporary one is used. See REPROTRAIN_CACHE."
    )
    return Path(tempfile.mkdtemp(prefix="reprotrain-cache-"))


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a private name for a file or folder, and give it its real one once it is whole."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        os.replace(partial, path)
    except OSError as error:
        if not (path.is_dir() and partial.is_dir()):  # else another process was quicker
            raise ReprotrainError(
                f"Could not write {path}: {error.strerror}. See REPROTRAIN_CACHE."
            ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True) if partial.is_dir() else partial.unlink(
            missing_ok=True
        )


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
    except OSError as error:
        raise ReprotrainError(f"Cannot read {path}: {error.strerror}.") from None
    return hasher.hexdigest()


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths, end to end."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> NDArray[Any]:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)


@dataclass(frozen=True)
class Arrays:
    columns: list[Ragged]
    notes: Notes
    digest: str  # of the columns: equal for a file however it was saved


def cached(
    files: Sequence[Path], how: Any, types: str, rows: Callable[[Notes], Iterable[Sequence[Any]]]
) -> Arrays:
    """Return the columns that `rows` makes from `files`, in the way that `how` describes.

    `types` has one code of the `array` module for each column. With none, only the notes
    are kept.
    """
    contents = [(file_digest(path), suffix_of(path)) for path in files]  # a suffix picks a reader
    key = json.dumps([_code_digest(), contents, how, types], default=repr)
    folder = cache_folder() / "tokens" / xxhash.xxh3_128_hexdigest(key.encode())
    if (meta := _read_meta(folder)) is None:
        shutil.rmtree(folder, ignore_errors=True)
        with publishing(folder) as partial:
            meta = _write(partial, types, rows)
    for warning in meta["notes"].get("warnings", []) if types else ():
        log.warning(f"{files[0]}: {warning}")
    columns = [
        Ragged(_map(folder / f"{i}.values", code), _map(folder / f"{i}.offsets", "q"))
        for i, code in enumerate(types)
    ]
    return Arrays(columns, meta["notes"], xxhash.xxh3_64_hexdigest(repr(meta["files"]).encode()))


def remembered(files: Sequence[Path], how: Any, make: Callable[[], Any]) -> Any:
    """Cache a JSON value, such as a vocabulary."""

    def rows(notes: Notes) -> list[Any]:
        notes["value"] = make()
        return []

    return cached(files, how, "", rows).notes["value"]


def _write(folder: Path, types: str, rows: Callable[[Notes], Iterable[Sequence[Any]]]) -> Notes:
    folder.mkdir()
    notes: Notes = {}
    columns = [(array(code), array("q", [0]), [0]) for code in types]

    def flush() -> None:
        for i, (values, offsets, written) in enumerate(columns):
            written[0] += len(values)
            for name, buffer in (("values", values), ("offsets", offsets)):
                with open(folder / f"{i}.{name}", "ab") as file:
                    buffer.tofile(file)
                del buffer[:]

    for row in rows(notes):
        for (values, offsets, written), items in zip(columns, row, strict=True):
            values.extend(items)
            offsets.append(written[0] + len(values))
        if len(columns[0][0]) + len(columns[0][1]) > _FLUSH:
            flush()
    flush()
    meta = {"notes": notes, "files": {f.name: file_digest(f) for f in sorted(folder.iterdir())}}
    text = json.dumps(meta).encode()
    (folder / "meta").write_bytes(xxhash.xxh3_64_digest(text) + text)
    return json.loads(text)  # type: ignore[no-any-return]


def _read_meta(folder: Path) -> Notes | None:
    try:
        content = (folder / "meta").read_bytes()
        meta: Notes = json.loads(content[8:])
        whole = content[:8] == xxhash.xxh3_64_digest(content[8:])
        return (
            meta
            if whole and all(file_digest(folder / f) == d for f, d in meta["files"].items())
            else None
        )
    except (OSError, ValueError, ReprotrainError):
        return None


def _map(path: Path, code: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, code, "r")) if path.stat().st_size else np.empty(0, code)


@functools.cache
def _code_digest() -> list[str]:
    """Any change to the code that reads or tokenises starts new entries."""
    import reprotrain.lines

    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(reprotrain.lines.__file__)]
    libraries = ("regex", "sentencepiece", "bm25s", "PyStemmer")
    versions = [
        d.version for name in libraries for d in importlib.metadata.distributions(name=name)
    ]
    return [*map(file_digest, files), *versions]


class Skipped:
    """Collects the lines that a reader passes over, for one warning."""

    def __init__(self, notes: Notes, reason: str) -> None:
        self.notes, self.reason, self.count = notes, reason, 0
        self.first: list[int] = []

    def add(self, line: int) -> None:
        self.count += 1
        self.first += [line] * (self.count <= 10)

    def report(self) -> None:
        if self.count:
            lines = ", ".join(f"line {n}" for n in self.first) + ", ..." * (self.count > 10)
            self.notes["skipped"] = self.notes.get("skipped", 0) + self.count
            self.notes.setdefault("warnings", []).append(
                f"skipped {self.count:,} {self.reason}: {lines}."
            )
