"""Documents and queries, each an id and a text: from TREC's markup, a table or plain lines."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines
from reprotrain.log import log

from ..text.tables import TEXT_NAMES, Field, is_table, read_table
from . import trec
from .config import CollectionConfig
from .trec import Entry

_ID_NAMES = ("id", "_id", "docno", "docid", "doc_id", "pid", "qid", "query_id")
_TEXT_NAMES = (*TEXT_NAMES, "contents", "title")
_SAMPLE = 200
_NUMBERED = re.compile(r"\s*(\d+)(?::\s*|\.?\s+)(\S.*)")  # `2:french lick`, `2 french lick`


def read_documents(files: list[Path], config: CollectionConfig) -> Iterator[tuple[Path, Entry]]:
    """Among several files, one of plain text is one document, named as the file is."""
    marked = {path for path in files if trec.has_tag(_sample(path, config), "doc")}
    plain = {p for p in files if len(files) > 1 and p not in marked and not _has_ids(p, config)}
    for path in files:
        if path in marked:
            yield from ((path, entry) for entry in trec.documents(path, config.encoding))
        elif path not in plain:
            yield from ((path, entry) for entry in _read_rows(path, config, ""))
        elif len(plain) == len(files):
            name = _checked(Path(path.name.removesuffix(".gz")).stem, path, 1)
            yield path, (1, name, "\n".join(read_lines(path, config.encoding)))
        else:
            log.warning(f"{path} holds no documents with ids, and is passed over.")


def read_queries(path: Path, config: CollectionConfig, by_position: bool) -> dict[str, str]:
    sample = _sample(path, config)
    tag = next((tag for tag in ("top", "topic") if trec.has_tag(sample, tag)), None)
    entries = trec.topics(path, tag, config.encoding) if tag else _read_rows(path, config, "query_")
    texts: dict[str, str] = {}
    for position, (line, name, text) in enumerate(entries, 1):
        name = str(position) if by_position else name
        if name in texts:
            raise ReprotrainError(f"{path}, line {line}: a second query is called '{name}'.")
        texts[name] = " ".join(text.split())
    return texts


def _sample(path: Path, config: CollectionConfig) -> list[str]:
    return [*itertools.islice(filter(str.strip, read_lines(path, config.encoding)), _SAMPLE)]


def _has_ids(path: Path, config: CollectionConfig) -> bool:
    sample = _sample(path, config)
    tabbed = bool(sample) and all(re.match(r"\S+\t", line) for line in sample)
    return is_table(path) or _is_json(sample) or tabbed


def _is_json(sample: list[str]) -> bool:
    return bool(sample and re.match(r'\s*\{\s*".*\}\s*$', sample[0]))


def _read_rows(path: Path, config: CollectionConfig, prefix: str) -> Iterator[Entry]:
    name = Field(f"data.{prefix}id", getattr(config, f"{prefix}id"), _ID_NAMES)
    text = Field(f"data.{prefix}text", getattr(config, f"{prefix}text"), _TEXT_NAMES)
    sample = _sample(path, config)
    first = sample[0].split("\t") if sample else []
    named = len(first) > 1 and any(f.find(first) is not None for f in (name, text))
    if is_table(path) or _is_json(sample) or named:
        return _read_table(path, name, text, config)
    if sample and re.match(r"\s*(<\?xml|<\w[^<>]*>\s*$|\.I \d)", sample[0]):
        raise ReprotrainError(
            f"{path} begins with `{sample[0][:40]}`, which is no markup that is read here. "
            "Give TREC's <DOC> or <top> blocks, or a table of id and text."
        )
    return _read_plain(path, sample, config)


def _read_table(path: Path, name: Field, text: Field, config: CollectionConfig) -> Iterator[Entry]:
    def first_row(*fields: Field) -> list[str] | None:
        with contextlib.suppress(ReprotrainError, StopIteration):
            return next(read_table(path, fields, config))[1]
        return None

    texts = [text]
    if isinstance(text.column, str) and "+" in text.column and not first_row(name, text):
        parts = map(str.strip, text.column.split("+"))
        texts = [text._replace(column=int(part) if part.isdigit() else part) for part in parts]
    elif text.column is None and text.key == "data.text":
        row = first_row(name, text, text._replace(column="title"))
        if row and row[1] != row[2]:
            log.warning(f"{path}: the column `title` is not read. See data.text=title+text.")
    for line, (found, *cells) in read_table(path, [name, *texts], config):
        yield line, _checked(found, path, line), " ".join(cells)


def _read_plain(path: Path, sample: list[str], config: CollectionConfig) -> Iterator[Entry]:
    """A line is known by what stands before its tab, or by a number that all lines begin with."""
    numbers = [int(found[1]) for line in sample if (found := _NUMBERED.match(line))]
    numbered = len(numbers) == len(sample) > 2 and numbers == sorted(set(numbers))
    for line, row in enumerate(read_lines(path, config.encoding), 1):
        name, tab, text = row.partition("\t")
        if tab and row.strip():
            yield line, _checked(name, path, line), text
        elif numbered and (found := _NUMBERED.match(row)):
            yield line, found[1], found[2]
        elif row.strip():
            yield line, str(line), row


def _checked(name: str, path: Path, line: int) -> str:
    if len(name.split()) != 1:
        raise ReprotrainError(f"{path}, line {line}: an id is one word, and '{name[:60]}' is not.")
    return name.strip()
