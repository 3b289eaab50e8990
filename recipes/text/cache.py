"""Tokenised text as memory-mapped arrays, cached by content.

The cache only saves time. An entry that is missing or damaged is made again.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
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
from reprotrain.lines import read_lines
from reprotrain.log import log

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
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise ReprotrainError(f"Cannot read {path}: {error.strerror}.") from None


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
    key: Any, types: Iterable[str], rows: Callable[[Notes], Iterable[Sequence[Any]]]
) -> Arrays:
    """Return the columns that `rows` makes, kept under a key of JSON's types. Use it by `Corpus`.

    `types` has one code of the `array` module for each column. With none, only the notes are kept.
    """
    types = list(types)
    name = xxhash.xxh3_128_hexdigest(json.dumps([_code_digest(), key]).encode())
    folder = cache_folder() / "tokens" / name
    if (meta := _read_meta(folder)) is None:
        shutil.rmtree(folder, ignore_errors=True)
        with publishing(folder) as partial:
            meta = _write(partial, types, rows)
    columns = [
        Ragged(_map(folder / f"{i}.values", code), _map(folder / f"{i}.offsets", "q"))
        for i, code in enumerate(types)
    ]
    return Arrays(columns, meta["notes"], xxhash.xxh3_64_hexdigest(repr(meta["files"]).encode()))


class _Column:
    """One column as it is written: its values and their offsets, each in a file of its own."""

    def __init__(self, stem: Path, code: str) -> None:
        self.stem, self.values, self.offsets, self.size = stem, array(code), array("q", [0]), 0

    def append(self, items: Iterable[Any]) -> None:
        before = len(self.values)
        self.values.extend(items)
        self.size += len(self.values) - before
        self.offsets.append(self.size)
        if len(self.values) + len(self.offsets) > _FLUSH:
            self.flush()

    def flush(self) -> None:
        for suffix, buffer in ((".values", self.values), (".offsets", self.offsets)):
            with open(self.stem.with_suffix(suffix), "ab") as file:
                buffer.tofile(file)
            del buffer[:]


def _write(
    folder: Path, types: list[str], rows: Callable[[Notes], Iterable[Sequence[Any]]]
) -> Notes:
    folder.mkdir()
    notes: Notes = {}
    columns = [_Column(folder / str(number), code) for number, code in enumerate(types)]
    for row in rows(notes):
        for column, items in zip(columns, row, strict=True):
            column.append(items)
    for column in columns:
        column.flush()
    meta = {"notes": notes, "files": {f.name: file_digest(f) for f in sorted(folder.iterdir())}}
    text = json.dumps(meta).encode()
    (folder / "meta").write_bytes(xxhash.xxh3_64_digest(text) + text)
    return json.loads(text)  # type: ignore[no-any-return]


def _read_meta(folder: Path) -> Notes | None:
    try:
        content = (folder / "meta").read_bytes()
        meta: Notes = json.loads(content[8:])
        whole = content[:8] == xxhash.xxh3_64_digest(content[8:])
        whole = whole and all(file_digest(folder / f) == d for f, d in meta["files"].items())
        return meta if whole else None
    except (OSError, ValueError, ReprotrainError):
        return None


def _map(path: Path, code: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, code, "r")) if path.stat().st_size else np.empty(0, code)


@functools.cache
def _code_digest() -> list[str]:
    """Any change to the code that reads or tokenises starts new entries."""
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(inspect.getfile(read_lines))]
    libraries = ("chardet", "openpyxl", "regex", "sentencepiece", "bm25s", "PyStemmer")
    versions = [
        d.version for name in libraries for d in importlib.metadata.distributions(name=name)
    ]
    return [*map(file_digest, files), *versions]
