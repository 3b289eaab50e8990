"""Reading the lines of a text file, as people really save it. Every reader starts here."""

import codecs
import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .errors import ReprotrainError
from .log import log

MAX_RECORD = 16_000_000  # characters in one line or field: five times War and Peace
_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}
_warned: set[str] = set()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines without their ends. The file may be gzipped, and "-" is stdin.

    Only LF and CRLF end a line, so U+2028, U+0085 or a stray CR cannot shift parallel
    files against each other. A file whose only line ends are CRs is split at those.
    """
    with _opened(path) as binary:
        encoding = encoding or _detect(binary, path)
        number = 0
        try:
            text = io.TextIOWrapper(binary, encoding, newline="\n")
            start = text.read(_BLOCK)
            old_mac = "\n" not in start.rstrip("\n") and start.count("\r") > 1 + start.endswith(
                "\r\n"
            )
            text.seek(0)
            text.reconfigure(newline="\r" if old_mac else "\n")
            while line := text.readline(MAX_RECORD + 2):
                if line == "\ufeff":  # an empty file, as Notepad saves it
                    return
                number += 1
                line = line.rstrip("\r\n").removeprefix("\ufeff")
                if len(line) > MAX_RECORD:
                    raise too_long(path, number)
                yield line
        except UnicodeError as error:
            raise ReprotrainError(
                f"{path} is not {encoding} text after line {number} ({error}). "
                "Save it as UTF-8, or set data.encoding."
            ) from None
        except LookupError:
            raise ReprotrainError(f"There is no text encoding called '{encoding}'.") from None


def too_long(path: Path, line: int) -> ReprotrainError:
    return ReprotrainError(
        f"{path}, line {line}: one record is longer than the limit of {MAX_RECORD:,} characters. "
        "Look for a quote that is never closed, or break the text into lines."
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with contextlib.ExitStack() as stack:
            file: Any = (
                sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path, "rb"))
            )
            if str(path) == "-" or not file.seekable():
                file = io.BytesIO(file.read())
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield stack.enter_context(gzip.open(file)) if zipped else file
    except (OSError, EOFError, zlib.error) as error:
        raise ReprotrainError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None


def _detect(file: IO[bytes], path: Path) -> str:
    start = file.read(4096)
    file.seek(0)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for mark, kind in _NOT_TEXT.items():
        if start.startswith(mark) and (len(mark) > 4 or b"\0" in start):
            raise ReprotrainError(
                f"{path} is {kind}, not text. Unpack it, or save it as CSV or text."
            )
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 16:  # UTF-16 without its mark has zeros on one side only
        if min(even, odd) > max(even, odd) / 8:
            raise ReprotrainError(f"{path} holds binary data, not text.")
        return "utf-16-le" if odd > even else "utf-16-be"
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        while block := file.read(_BLOCK):
            decoder.decode(block)
            line += block.count(b"\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return _legacy_encoding(file, path, line + error.object.count(b"\n", 0, error.start))
    finally:
        file.seek(0)
    return "utf-8"


def _legacy_encoding(file: IO[bytes], path: Path, line: int) -> str:
    """Accept Windows-1252 only where the file looks like Western text and like nothing else."""
    unlike_1252 = re.compile(
        rb"[\x81\x8d\x8f\x90\x9d]"  # not in the code page
        rb"|[\xc0-\xff]{4}"  # a word of another script
        rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"  # UTF-8, so the file is mixed
        rb"|[a-z][\x80\x87-\x8b\x8e\x9f\xa1-\xa5\xb1\xb3\xb9\xbe\xbf][a-z]"  # other code pages
    )
    file.seek(0)
    while block := file.read(_BLOCK):
        if unlike_1252.search(block):
            raise ReprotrainError(
                f"{path}, line {line}: this is not UTF-8, and the encoding cannot be told. "
                "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1251."
            )
    if str(path) not in _warned:
        _warned.add(str(path))
        log.warning(
            f"{path} is not UTF-8 (line {line}). Reading it as Windows-1252; see data.encoding."
        )
    return "cp1252"
