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
_LEAD = 1.2  # times the confidence of any encoding that would give another text
_NOT_ASCII = bytes(range(128, 256))


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines without their ends. The file may be gzipped, and "-" is stdin.

    Only LF and CRLF end a line, so U+2028, U+0085 or a stray CR cannot shift parallel
    files against each other. A file whose only line ends are CRs is split at those.
    """
    return itertools.chain.from_iterable(read_batches(path, encoding))


def read_batches(
    path: Path, encoding: str | None, content: bytes | None = None
) -> Iterator[list[str]]:
    """Yield the lines that each read completes: many of a file, of a pipe those that came.

    `content` is a part of the file that has been read already, and stands for all of it.
    """
    blocks = _blocks(path) if content is None else iter([content])
    count, rest, end = 0, "", ""
    try:
        for text in filter(None, _decoded(blocks, encoding, path)):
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
            "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252."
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
    first = next(blocks, b"")
    encoding = encoding or _encoding_of(first, path)
    "".encode(encoding)  # refuses a codec that is not for text
    return codecs.iterdecode(itertools.chain([first], blocks), encoding)


def _encoding_of(block: bytes, path: Path) -> str:
    """Take chardet's answer where it is sure enough, or else UTF-8, which names a line at fault."""
    block = block.rstrip(_NOT_ASCII) or block  # a read may end within a character
    if block.isascii() and b"\0" not in block:
        return "utf-8"
    era, size = chardet.EncodingEra.MODERN_WEB, len(block)
    best, *others = chardet.detect_all(
        block, prefer_superset=True, encoding_era=era, max_bytes=size
    )
    if (encoding := best["encoding"]) is None:
        raise ReprotrainError(
            f"{path} is not text, but binary data such as an archive or an old spreadsheet. "
            "Unpack it, or save it as .xlsx, CSV or text."
        )
    if encoding.lower().startswith("utf"):
        return encoding
    text = block.decode(encoding, "replace")
    close = (each["encoding"] for each in others if _LEAD * each["confidence"] > best["confidence"])
    has_rival = any(other and block.decode(other, "replace") != text for other in close)
    as_utf8 = block.decode(errors="replace").split("\n")
    if has_rival or any(not line.isascii() and "\ufffd" not in line for line in as_utf8):
        return "utf-8"
    warn_once(f"{path} is not UTF-8. Reading it as {encoding}; data.encoding names another.")
    return encoding
