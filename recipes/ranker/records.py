"""Documents and queries, each an id and a text: from TREC's markup, a table or plain lines."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines
from reprotrain.log import warn_once

from ..text import objects
from ..text.accounting import is_few
from ..text.cache import Notes
from ..text.fields import TEXT_NAMES, Field
from ..text.rows import Lines
from ..text.tables import is_table, read_table
from . import trec
from .config import CollectionConfig
from .trec import Entry

_ID_NAMES = ("id", "_id", "docno", "docid", "doc_id", "pid", "qid", "query_id")
_TITLE = Field("data.text, first,", None, ["title"], is_optional=True)
_SAMPLE = 200
_NUMBERED = re.compile(r"\s*(\d{1,30})(?::\s*|\.?\s+)(\S.*)")  # `2:french lick`, `2 french lick`


def read_documents(
    files: list[Path], config: CollectionConfig, notes: Notes
) -> Iterator[tuple[Path, Entry]]:
    """Among several files, one of plain text is one document, named as the file is."""
    plain = []
    for path in files:
        lines = Lines(path, config.encoding, config.sheet)
        tabbed = {bool(re.match(r"\S+\t", line)) for line in lines.sample(_SAMPLE)} == {True}
        if trec.has_tag(lines, "doc"):
            yield from ((path, entry) for entry in trec.documents(lines))
        elif len(files) == 1 or tabbed or is_table(path) or objects.holds_them(lines):
            yield from ((path, entry) for entry in _entries(lines, config, "", notes))
        else:
            plain.append(path)
    for path in plain:
        if len(plain) == len(files):
            name = _checked(Path(path.name.removesuffix(".gz")).stem, path, 1)
            yield path, (1, name, "\n".join(read_lines(path, config.encoding)))
        else:
            warn_once(f"{path} holds no documents with ids, and is passed over.")


def queries_in(lines: Lines, config: CollectionConfig) -> Iterator[Entry]:
    tag = next((tag for tag in ("top", "topic") if trec.has_tag(lines, tag)), None)
    entries = trec.topics(lines, tag) if tag else _entries(lines, config, "query_", {})
    return ((line, name, " ".join(text.split())) for line, name, text in entries)


def named(path: Path, queries: Iterable[Entry], by_position: bool) -> Iterator[tuple[str, str]]:
    seen = set[str]()
    for position, (line, name, text) in enumerate(queries, 1):
        if (name := str(position) if by_position else name) in seen:
            raise ReprotrainError(f"{path}, line {line}: a second query is called '{name}'.")
        seen.add(name)
        yield name, text


def read_queries(path: Path, config: CollectionConfig, by_position: bool) -> dict[str, str]:
    return dict(named(path, queries_in(Lines(path, config.encoding), config), by_position))


def _entries(lines: Lines, config: CollectionConfig, prefix: str, notes: Notes) -> Iterator[Entry]:
    name = Field(f"data.{prefix}id", getattr(config, f"{prefix}id"), _ID_NAMES)
    usual = (*TEXT_NAMES, "contents", "title")
    text = Field(f"data.{prefix}text", getattr(config, f"{prefix}text"), usual, is_text=True)
    first = "".join(lines.sample(1))
    is_header = "\t" in first and any(
        f.find(first.split("\t", 99)) is not None for f in (name, text)
    )
    if is_table(lines.path) or objects.holds_them(lines) or is_header:
        return _of_table(lines, name, text, config, notes)
    if re.match(r"\s*(<\?xml|<\w[^<>]*>\s*$|\.I \d)", first):
        raise ReprotrainError(
            f"{lines.path} begins with `{first[:40]}`, which is no markup that is read here. "
            "Give TREC's <DOC> or <top> blocks, or a table of id and text."
        )
    return _of_plain(lines)


def _of_table(
    lines: Lines, name: Field, text: Field, config: CollectionConfig, notes: Notes
) -> Iterator[Entry]:
    """Unless a column is named, a document's title goes before its text."""
    titles = [_TITLE] if config.titles and text.column is None and text.key == "data.text" else []
    empty, total = list[int](), 0
    for line, (found, own, *title) in read_table(lines, [name, text, *titles], config, notes):
        parts = [part for part in title if isinstance(part, str) and part != own]
        yield line, _checked(found, lines.path, line), objects.joined([*parts, own])
        empty += [] if own or any(parts) else [line]
        total += 1
    if not is_few(len(empty), total, config.max_skipped):
        raise ReprotrainError(
            f"{lines.path}: {len(empty):,} of {total:,} texts are empty, the first on line "
            f"{empty[0]}. See {text.key}. To go on with them, set data.max_skipped=1."
        )


def _of_plain(lines: Lines) -> Iterator[Entry]:
    """A line is known by what stands before its tab, or by a number that all lines begin with."""
    sample = lines.sample(_SAMPLE)
    numbers = [int(found[1]) for line in sample if (found := _NUMBERED.match(line))]
    numbered = len(numbers) == len(sample) > 2 and numbers == sorted(set(numbers))
    for line, row in enumerate(lines, 1):
        name, tab, text = row.partition("\t")
        if tab and row.strip():
            yield line, _checked(name, lines.path, line), text
        elif numbered and (found := _NUMBERED.match(row)):
            yield line, found[1], found[2]
        elif row.strip():
            yield line, str(line), row


def _checked(name: str, path: Path, line: int) -> str:
    if len(name.split()) != 1:
        raise ReprotrainError(f"{path}, line {line}: an id is one word, and '{name[:60]}' is not.")
    return name.strip()
