"""These functions write files so that a crash leaves the old content or the new, never a part."""

import contextlib
import errno
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from ..errors import ReprotrainError


def write_synced(path: Path, chunks: Iterable[Any]) -> str:
    """Write buffers to a file, sync it, and return its checksum."""
    hasher = xxhash.xxh3_128()
    with open(path, "wb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            file.write(chunk)
        file.flush()
        _sync(file.fileno())
    return hasher.hexdigest()


def chunks_of(path: Path | str) -> Iterator[bytes]:
    """Yield a file in pieces that are small enough for `malloc` to reuse their memory."""
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 16), b"")


def checksum(path: Path | str) -> str:
    """Return a file's checksum. `hashlib` would load OpenSSL, and delay the light commands."""
    return checksum_of(chunks_of(path))


def checksum_of(chunks: Iterable[Any]) -> str:
    """Return the checksum of the file that these buffers would make."""
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def sync_folder(path: Path) -> None:
    """Make a folder's entries durable. A network file system that cannot does so by itself."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where that only hands the data to the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # a network share has no such call
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def wait_until_seen(path: Path, seconds: float = 120) -> None:
    """Wait for another host's file. NFS remembers for up to a minute that it was not there."""
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            raise ReprotrainError(
                f"Another process has written {path}, but this one cannot see it. "
                "All hosts must share run.dir."
            )
        time.sleep(0.2)


def replace_file(path: Path, chunks: Iterable[Any]) -> None:
    """Write a file under another name, sync it, and rename it."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            write_synced(partial, chunks)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)


def replace_text(path: Path, text: str) -> None:
    replace_file(path, [text.encode(errors="backslashreplace")])


def replace_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(finite(value), indent=2, ensure_ascii=False) + "\n")


def finite(value: Any) -> Any:
    """Make a value fit for any JSON reader: NaN and the infinities become null."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Appender:
    """Appends lines to a file, after cutting it back to `size` bytes if that is given."""

    def __init__(self, path: Path, size: int | None = None) -> None:
        self.path = path
        with writing(path):
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            self.size = self._file.tell() if size is None else size
            if self._file.tell() != self.size:
                self._file.truncate(self.size)

    def append(self, line: bytes) -> None:
        self.size += len(line)
        try:  # and not within `writing`, which each step would pay for
            while line:
                line = line[self._file.write(line) :]
        except OSError:
            with writing(self.path):
                raise

    def sync(self) -> None:
        with writing(self.path):
            _sync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an error that says what to do."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = "Make room, as a lower checkpoint.keep does," if is_full else "Mend the cause"
        raise ReprotrainError(
            f"Could not write {path}: {error.strerror or error}. What was stored before is whole. "
            f"{cure} and run the same command again."
        ) from error
