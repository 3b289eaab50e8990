"""TREC's markup for documents and topics."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, too_long

from ..text.rows import Lines

Entry = tuple[int, str, str]  # line, id, text
# A search for the end stops at the next start, so that many without an end take no longer.
_NOT_TEXT = re.compile(r"<(docno|docid|dochdr|author|bib)>(?:(?!</?\1>).)*+</\1>", re.I | re.S)
_MARKUP = re.compile(r"<!--(?:(?!-->|<!--).)*+-->|</?[A-Za-z][^<>]*>|&(?:hyph|blank);", re.S)


def has_tag(lines: Lines, tag: str) -> bool:
    opening = re.compile(rf"\s*(<[^<>]*>\s*)*<{tag}[\s>]", re.I)
    return any(opening.match(line[:10_000]) for line in lines.sample(20))


def documents(lines: Lines) -> Iterator[Entry]:
    for line, _, block in _blocks(lines, "doc"):
        body = _MARKUP.sub(" ", _NOT_TEXT.sub(" ", block))
        yield line, _id(block, "docno", lines.path, line), html.unescape(body)


def topics(lines: Lines, tag: str) -> Iterator[Entry]:
    """`<top>` with `<num>` and `<title>`, or `<topic number=...>` with `<query>`."""
    path = lines.path
    for line, opening, block in _blocks(lines, tag):  # closing tags of fields are optional
        field = "title" if tag == "top" or "<query>" not in block.lower() else "query"
        if not (title := re.search(rf"<{field}>\s*(?:Topic:)?([^<]*)", block, re.I)):
            raise ReprotrainError(f"{path}, line {line}: this topic has no <title> or <query>.")
        number = re.search(r"""\snumber=["']?([^\s"'>]+)""", opening)
        yield line, number[1] if number else _id(block, "num", path, line), html.unescape(title[1])


def _blocks(lines: Lines, tag: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line, the opening tag and the content of each."""
    held: list[str] | None = None
    path, start, size, opening = lines.path, 0, 0, ""
    for number, line in enumerate(lines, 1):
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
    if not (found := re.search(rf"<{tag}>\s*+(?:Number:)?\s*+([^<\s]+)", block, re.I)):
        raise ReprotrainError(f"{path}, line {line}: there is no <{tag}>.")
    return found[1]
