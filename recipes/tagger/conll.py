"""Tagged sentences: from CoNLL's columns, CoNLL-U, or records of two lists."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, too_long
from reprotrain.pipes import is_open_pipe

from ..text import objects
from ..text.cache import Notes
from ..text.rows import BLANKS, Lines, Row, between_blanks, suffix_of
from ..text.tables import Table
from .config import ColumnsConfig
from .layout import TAG, WORD, Layout, are_span_tags

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".tsv", ".annotated")
_ROW = re.compile(r"\t|^\S+ +\S+$| [BIESLU]-\S+$")
_SAMPLE = 2000  # lines


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


def read_sentences(
    lines: Lines, config: ColumnsConfig, notes: Notes, tagged: bool = True
) -> Iterator[Sentence]:
    """A line of white space ends a sentence. Comments and document marks are passed over."""
    if objects.holds_them(lines):
        fields = [WORD._replace(column=config.word, is_label=True), TAG._replace(column=config.tag)]
        records = objects.fields_of(lines.path, objects.read(lines), fields[: 1 + tagged], notes)
        found = (_of_lists(lines.path, line, lists[0], lists[-1]) for line, lists in records)
        return (sentence for sentence in found if sentence.words or not tagged)
    if not lines.sample(1):
        return iter(())
    table = Table(lines, [WORD, TAG], (BLANKS, ",", ";") if tagged else [BLANKS], None)
    layout = Layout(table.header, table.sample)
    layout.apply(lines.path, config, tagged)
    table.note(notes, {WORD.key: layout.word, TAG.key: layout.tag})
    return _of_rows(lines.path, _words(table.rows, layout), layout)


def read_untagged(
    path: Path, config: ColumnsConfig, labels: Collection[str]
) -> Iterable[str | list[str]]:
    """The words of each sentence of a file in columns, or else the file's lines."""
    lines = Lines(path, config.encoding)
    sample = [x for x in lines.sample(_SAMPLE) if not x.startswith(("#", "-DOCSTART-"))]
    rows = [*map(between_blanks, sample)]
    # Of a pipe, one line may be all that has come. That is enough if it can hardly be a sentence.
    is_enough = len(rows) > 1 or (is_open_pipe(path) and any(map(_ROW.search, sample)))
    even = is_enough and len({*map(len, rows)}) == 1 and len(rows[0]) > 1
    columns = [*zip(*rows, strict=True)] if even else []
    # A sentence may end in the tag ".", or begin with the tag "I".
    telling = {label for label in labels if any(map(str.isalnum, label))}
    has_tags = any(2 * sum(c in telling for c in cells) > len(cells) for cells in columns[1:])
    has_tags = has_tags or (bool(columns) and are_span_tags(columns[0]))
    by_suffix = suffix_of(path) in (*_SUFFIXES, *objects.SUFFIXES)
    if suffix_of(path) == ".tsv" and not any("\t" in line for line in sample):
        by_suffix = all(len(row) == 1 for row in rows)
    if not (has_tags or by_suffix):
        return lines
    return (sentence.words for sentence in read_sentences(lines, config, {}, tagged=False))


def _of_lists(path: Path, line: int, words: Any, tags: Any) -> Sentence:
    is_pair = isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)
    if not (is_pair and all(isinstance(x, str) and x and "\t" not in x for x in words + tags)):
        raise ReprotrainError(f"{path}, line {line}: expected a list of words, and as many tags.")
    return Sentence(line, words, tags)


def _of_rows(path: Path, rows: Iterable[Row], layout: Layout) -> Iterator[Sentence]:
    for is_sentence, group in itertools.groupby(rows, lambda row: any(row.cells)):
        words, tags, start, size = [], [], 0, 0
        for line, cells, _ in group if is_sentence else ():
            if len(cells) != layout.width or not (cells[layout.word] and cells[layout.tag]):
                raise ReprotrainError(
                    f"{path}, line {line}: {sum(map(bool, cells))} columns, where earlier lines "
                    f"have {layout.width}. "
                    "Each line needs a word and its tag, and an empty line ends a sentence."
                )
            if layout.universal and not cells[0].isdigit():  # a contraction, or an empty node
                continue
            if (size := size + len(cells[layout.word]) + 1) > MAX_RECORD:
                raise too_long(path, start)
            start = start or line
            words.append(cells[layout.word].replace("\t", " "))
            tags.append(cells[layout.tag].replace("\t", " "))
        if words:
            yield Sentence(start, words, tags)


def _words(rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """Yield each word's row, and an empty one where a sentence ends."""
    within, sentence = False, ""
    for row in (row.in_columns(layout.width) if layout.universal else row for row in rows):
        if layout.is_comment(row, within):
            continue
        within = row.is_filled and row.cells[0] != "-DOCSTART-"
        if within and layout.sentence is not None and len(row.cells) == layout.width:
            name = unicodedata.normalize("NFKC", row.cells[layout.sentence]).strip()
            before, sentence = sentence, name or sentence
            if sentence != before:
                yield Row(row.line, [])
        if within or not sentence:  # where a column names the sentences, an empty row ends none
            yield row if within else Row(row.line, [])
