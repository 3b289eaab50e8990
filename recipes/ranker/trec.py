"""TREC's markup for documents and topics."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

Entry = tuple[int, str, str]  # line, id, text


def has_tag(lines: list[str], tag: str) -> bool:
    return any(re.match(rf"\s*(<[^<>]*>\s*)*<{tag}[\s>]", line, re.I) for line in lines[:20])


def documents(path: Path, encoding: str | None) -> Iterator[Entry]:
    for line, _, block in _blocks(path, "doc", encoding):
        body = re.sub(r"<(docno|docid|dochdr|author|bib)>.*?</\1>", " ", block, flags=re.I | re.S)
        body = re.sub(r"<!--.*?-->|</?[A-Za-z][^<>]*>|&(?:hyph|blank);", " ", body, flags=re.S)
        yield line, _id(block, "docno", path, line), html.unescape(body)


def topics(path: Path, tag: str, encoding: str | None) -> Iterator[Entry]:
    """`<top>` with `<num>` and `<title>`, or `<topic number=...>` with `<query>`."""
    for line, opening, block in _blocks(path, tag, encoding):  # closing tags of fields are optional
        field = "title" if tag == "top" or "<query>" not in block.lower() else "query"
        if not (title := re.search(rf"<{field}>\s*(?:Topic:)?([^<]*)", block, re.I)):
            raise ReprotrainError(f"{path}, line {line}: this topic has no <title> or <query>.")
        number = re.search(r"""\snumber=["']?([^\s"'>]+)""", opening)
        yield line, number[1] if number else _id(block, "num", path, line), html.unescape(title[1])


def _blocks(path: Path, tag: str, encoding: str | None) -> Iterator[tuple[int, str, str]]:
    """Yield the line, the opening tag and the content of each."""
    held: list[str] | None = None
    start, size, opening = 0, 0, ""
    for number, line in enumerate(read_lines(path, encoding), 1):
        for place, part in enumerate(re.split(rf"(</?{tag}(?:\s[^<>]*)?>)", line, flags=re.I)):
            if place % 2 and (part[1] == "/") == (held is None):
                raise ReprotrainError(
                    f"{path}, line {number}: {part} is out of place. Is a tag missing?"
                )
            if place % 2 and held is None:
                held, start, size, opening = [], number, 0, part
            elif place % 2 and held is not None:
                yield start, opening, "\n".join(held)
                held = None
            elif held is not None:
                held.append(part)
                if (size := size + len(part)) > MAX_RECORD:
                    raise too_long(path, start)
    if held is not None:
        raise ReprotrainError(f"{path}, line {start}: <{tag}> is never closed.")


def _id(block: str, tag: str, path: Path, line: int) -> str:
    if not (found := re.search(rf"<{tag}>\s*(?:Number:)?\s*([^<\s]+)", block, re.I)):
        raise ReprotrainError(f"{path}, line {line}: there is no <{tag}>.")
    return found[1]
