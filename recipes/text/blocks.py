"""Reading a large file at any place, without what comes before."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_batches

READ_AT_ONCE = 256 << 20  # bytes that are quick to read before the first step
_BLOCK = 1 << 15  # bytes that are read at one place
_PROBES = 1000


def is_plain(path: Path, encoding: str | None) -> bool:
    """Whether the file is UTF-8 with lines, which can be entered at any byte."""
    with open(path, "rb") as file:
        start = file.read(_BLOCK)
    is_packed = start.startswith(b"\x1f\x8b") or b"\0" in start
    is_utf8 = (encoding or "").lower().replace("_", "-") in ("utf-8", "utf8")
    return is_utf8 and not is_packed and (b"\n" in start or b"\r" not in start)


def count_blocks(path: Path) -> int:
    return -(-path.stat().st_size // _BLOCK)


def block_of(path: Path, number: int) -> list[str]:
    """The lines that begin within a block."""
    with open(path, "rb") as file:
        if number:
            file.seek(number * _BLOCK - 1)
            file.readline(_BLOCK + 1)
        start = file.tell()
        data = file.read(max(0, (number + 1) * _BLOCK - start))
        if data and not data.endswith(b"\n"):
            data += file.readline(MAX_RECORD)
    return _lines_in(data, path, start)


def lines_from(path: Path, start: int) -> Iterator[tuple[str, int]]:
    """Each line from a byte on, with the byte at which the next begins."""
    with open(path, "rb") as file:
        file.seek(start)
        while data := file.readline(MAX_RECORD + 1):
            yield " ".join(_lines_in(data, path, start)), (start := start + len(data))


def digest_of(paths: Sequence[Path]) -> str:
    """Of the files' sizes, and of their bytes: all of them, or else blocks spread evenly."""
    sizes = [path.stat().st_size for path in paths]
    digest, total = xxhash.xxh3_64(str(sizes).encode()), sum(sizes)
    stride = _BLOCK if total <= READ_AT_ONCE else total // _PROBES
    for path, size, end in zip(paths, sizes, itertools.accumulate(sizes), strict=True):
        first = 0 if total <= READ_AT_ONCE else (size - end) % stride
        if first < size:
            with open(path, "rb") as file:
                for place in range(first, size, stride):
                    file.seek(place)
                    digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def _lines_in(data: bytes, path: Path, start: int) -> list[str]:
    if len(data) > MAX_RECORD:
        raise ReprotrainError(
            f"{path} has a line of over {MAX_RECORD:,} bytes after byte {start:,}. Break it up."
        )
    try:
        return [line for lines in read_batches(path, "utf-8", data) for line in lines]
    except ReprotrainError as error:
        error.add_note(f"Lines are counted from byte {start:,}.")
        raise
