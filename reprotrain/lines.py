"""Reading the lines of a text file, once and as they come. Every reader starts here."""

import codecs
import contextlib
import gzip
import io
import itertools
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from .errors import ReprotrainError
from .log import warn_once

MAX_RECORD = 16_000_000  # characters in one line or field: five times War and Peace
_MAX_PACKING = 100  # times that a stretch may be as large as its packed form. Text packs to a third
_STRETCH = 32 << 20
_BLOCK = 1 << 20


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines without their ends. The file may be gzipped, and "-" is stdin.

    Only LF and CRLF end a line, so U+2028, U+0085 or a stray CR cannot shift parallel
    files against each other. A file whose only line ends are CRs is split at those.
    """
    return itertools.chain.from_iterable(read_batches(path, encoding))


def read_batches(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """Yield the lines that each read completes: many of a file, of a pipe those that came."""
    count, rest, end = 0, "", ""
    try:
        for text in filter(None, _decoded(_blocks(path), encoding, path)):
            if not end:
                ends_in_crs = text.count("\r") > 1 + text.endswith("\r\n")
                end = "\r" if ends_in_crs and "\n" not in text.rstrip("\n") else "\n"
            lines = (rest + text).split(end)
            if len(longest := max(lines, key=len)) > MAX_RECORD:
                raise too_long(path, count + 1 + lines.index(longest))
            rest, count = lines.pop(), count + len(lines)
            yield [line.rstrip("\r\n").removeprefix("\ufeff") for line in lines]
    except UnicodeError as error:
        before = getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
        raise ReprotrainError(
            f"{path}, line {count + before + 1}: this cannot be decoded ({error}). "
            "Save the file as UTF-8, or set data.encoding."
        ) from None
    except LookupError:
        raise ReprotrainError(f"There is no text encoding called '{encoding}'.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ReprotrainError(f"Cannot read {path}: {reason}.") from None
    if rest := rest.removeprefix("\ufeff"):
        yield [rest.rstrip("\r\n")]


def too_long(path: Path, line: int) -> ReprotrainError:
    return ReprotrainError(
        f"{path}, line {line}: one record is longer than the limit of {MAX_RECORD:,} characters. "
        "Look for a quote that is never closed, or break the text into lines."
    )


def check_packing(path: Path, packed: int, unpacked: int) -> None:
    if unpacked >= _STRETCH and unpacked > _MAX_PACKING * packed:
        raise ReprotrainError(
            f"{path} unpacks to over {_MAX_PACKING} times its size, which is the limit. "
            "If it is what you mean to read, unpack it first."
        )


def _blocks(path: Path) -> Iterator[bytes]:
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path, "rb"))
        blocks = iter(lambda: file.read1(_BLOCK), b"")
        if not (first := next(blocks, b"")).startswith(b"\x1f\x8b"):
            yield from itertools.chain([first], blocks)
            return
        packed = file if file.seekable() else io.BytesIO(first + file.read())
        start = packed.seek(-len(first), io.SEEK_CUR) if file.seekable() else 0
        unpacked = stack.enter_context(gzip.open(packed))
        while stretch := unpacked.read(_STRETCH):
            check_packing(path, packed.tell() - start, len(stretch))
            start = packed.tell()
            yield from (stretch[at : at + _BLOCK] for at in range(0, len(stretch), _BLOCK))


def _decoded(blocks: Iterator[bytes], encoding: str | None, path: Path) -> Iterator[str]:
    """Decode the blocks. The first that is not plain ASCII decides the encoding."""
    for block in blocks:
        if encoding is None and block.isascii() and b"\0" not in block:
            yield block.decode()
        else:
            # A read may end within that first character.
            while b"\n" not in block[-4:] and len(block) <= _BLOCK and (more := next(blocks, b"")):
                block += more
            encoding = encoding or _encoding_of(block, path)
            "".encode(encoding)  # refuses a codec that is not for text
            yield from codecs.iterdecode(itertools.chain([block], blocks), encoding)


def _encoding_of(block: bytes, path: Path) -> str:
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(block, prefer_superset=True, encoding_era=era, max_bytes=len(block))
    if (encoding := found["encoding"]) is None:
        raise ReprotrainError(
            f"{path} is not text, but binary data such as a spreadsheet or an archive. "
            "Unpack it, or save it as CSV or text."
        )
    if not encoding.lower().startswith("utf"):
        warn_once(f"{path} is not UTF-8. Reading it as {encoding}, a guess; see data.encoding.")
    return encoding
