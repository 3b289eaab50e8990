"""TREC's formats and their tabular cousins: documents, queries, judgements and runs."""

import html
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

from ..text.tables import TEXT_NAMES, Field, is_table, read_table
from .config import CollectionConfig

Entry = tuple[int, str, str]  # line, id, text
Scores = dict[str, dict[str, float]]  # by query, then by document
_ID_NAMES = ("id", "_id", "docno", "docid", "doc_id", "pid", "qid", "query_id")


def read_documents(path: Path, config: CollectionConfig) -> Iterator[Entry]:
    if not _has_tag(path, "doc", config):
        yield from _read_columns(path, config, "")
        return
    for line, block in _blocks(path, "doc", config):
        body = re.sub(r"<(docno|docid|dochdr|author|bib)>.*?</\1>", " ", block, flags=re.I | re.S)
        yield (
            line,
            _id(block, "docno", path, line),
            html.unescape(re.sub(r"</?[A-Za-z][^<>]*>", " ", body)),
        )


def read_queries(path: Path, config: CollectionConfig) -> Iterator[Entry]:
    if not _has_tag(path, "top", config):
        yield from _read_columns(path, config, "query_")
        return
    for line, block in _blocks(path, "top", config):  # the fields' closing tags are optional
        if not (title := re.search(r"<title>\s*(?:Topic:)?([^<]*)", block, re.I)):
            raise ReprotrainError(f"{path}, line {line}: this topic has no <title>.")
        yield line, _id(block, "num", path, line), html.unescape(title[1])


def read_judgements(path: Path, encoding: str | None) -> Scores:
    """Rows of `query 0 document grade`, or of `query document grade`."""
    return _read_scores(path, encoding, {4: (2, 3), 3: (1, 2)}, "query 0 document grade")


def read_run(path: Path, encoding: str | None) -> Scores:
    return _read_scores(path, encoding, {6: (2, 4)}, "query Q0 document rank score name")


def run_lines(query: str, scores: Mapping[str, float]) -> list[str]:
    ranked = sorted(
        scores.items(), key=lambda item: item[::-1], reverse=True
    )  # as trec_eval breaks ties
    return [
        f"{query} Q0 {name} {rank} {score!r} reprotrain"
        for rank, (name, score) in enumerate(ranked, 1)
    ]


def _has_tag(path: Path, tag: str, config: CollectionConfig) -> bool:
    start = [*itertools.islice((x for x in read_lines(path, config.encoding) if x.strip()), 20)]
    return any(re.match(rf"\s*(<[^<>]*>\s*)*<{tag}[\s>]", line, re.I) for line in start)


def _blocks(path: Path, tag: str, config: CollectionConfig) -> Iterator[tuple[int, str]]:
    held: list[str] | None = None
    start = size = 0
    for number, line in enumerate(read_lines(path, config.encoding), 1):
        for place, part in enumerate(re.split(rf"(</?{tag}(?:\s[^<>]*)?>)", line, flags=re.I)):
            if place % 2 and (part[1] == "/") == (held is None):
                raise ReprotrainError(
                    f"{path}, line {number}: {part} is out of place. Is a tag missing?"
                )
            if place % 2 and held is None:
                held, start, size = [], number, 0
            elif place % 2 and held is not None:
                yield start, "\n".join(held)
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


def _read_columns(path: Path, config: CollectionConfig, prefix: str) -> Iterator[Entry]:
    """An id and a text in each row. Plain lines are numbered from 1."""
    lines = enumerate(read_lines(path, config.encoding), 1)
    if not is_table(path):
        for line, row in lines:
            name, tab, text = row.partition("\t")
            if row.strip():
                yield (line, _checked(name, path, line), text) if tab else (line, str(line), row)
        return
    usual = {f"{prefix}id": _ID_NAMES, f"{prefix}text": (*TEXT_NAMES, "contents", "title")}
    fields = [Field(f"data.{key}", getattr(config, key), names) for key, names in usual.items()]
    for line, (name, text) in read_table(path, fields, config):
        yield line, _checked(name, path, line), text


def _checked(name: str, path: Path, line: int) -> str:
    if len(name.split()) != 1:
        raise ReprotrainError(f"{path}, line {line}: an id is one word, and '{name[:60]}' is not.")
    return name.strip()


def _read_scores(
    path: Path, encoding: str | None, layouts: Mapping[int, tuple[int, int]], form: str
) -> Scores:
    scores: Scores = {}
    rows = ((n, _cells(line)) for n, line in enumerate(read_lines(path, encoding), 1))
    for index, (line, cells) in enumerate(row for row in rows if row[1]):
        try:
            document, value = (cells[place] for place in layouts[len(cells)])
            if index == 0 and not any(map(str.isdigit, "".join(cells))):  # a header
                continue
            if not math.isfinite(score := float(value)):
                raise ValueError
        except (KeyError, ValueError):
            raise ReprotrainError(
                f"{path}, line {line}: expected `{form}`, not `{' '.join(cells)[:80]}`."
            ) from None
        scores.setdefault(cells[0], {})[document] = score
    if not scores:
        raise ReprotrainError(f"{path} is empty.")
    return scores


def _cells(line: str) -> list[str]:
    cells = line.split() if len(line.split()) > 2 else re.split(r"\s*[,;]\s*", line.strip())
    return [cell.strip('"') for cell in cells] if any(cells) else []
