"""Reading CoNLL's columns and CoNLL-U."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

from ..text.rows import Row, suffix_of
from ..text.vocabulary import normalized
from .config import ColumnsConfig
from .layout import Layout, are_span_tags, find_layout

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".tsv", ".annotated")
_SAMPLE = 2000  # lines


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


def read_sentences(path: Path, config: ColumnsConfig) -> Iterator[Sentence]:
    """A line of white space ends a sentence. Comments and document marks are passed over."""
    return _sentences(path, read_lines(path, config.encoding), config, tagged=True)


def read_untagged(
    path: Path, config: ColumnsConfig, labels: Collection[str]
) -> list[str] | list[list[str]]:
    """The words of each sentence of a file in columns, or else the file's lines."""
    lines = list(read_lines(path, config.encoding))
    sample = [line for line in lines[:_SAMPLE] if line.strip() and not line.startswith("#")]
    rows = [Layout().cells(line) for line in sample if not line.startswith("-DOCSTART-")]
    even = len(rows) > 1 and len({*map(len, rows)}) == 1 and len(rows[0]) > 1
    columns = [*zip(*rows, strict=True)] if even else []
    # A sentence may end in the tag ".", or begin with the tag "I".
    telling = {label for label in labels if any(map(str.isalnum, label))}
    has_tags = any(2 * sum(c in telling for c in cells) > len(cells) for cells in columns[1:])
    has_tags = has_tags or (bool(columns) and are_span_tags(columns[0]))
    by_suffix = suffix_of(path) in _SUFFIXES
    if suffix_of(path) == ".tsv" and not any("\t" in line for line in sample):
        by_suffix = all(len(row) == 1 for row in rows)
    if not (has_tags or by_suffix):
        return lines
    return [sentence.words for sentence in _sentences(path, lines, config, tagged=False)]


def _sentences(
    path: Path, lines: Iterable[str], config: ColumnsConfig, tagged: bool
) -> Iterator[Sentence]:
    lines = iter(lines)
    sample = [*itertools.islice(lines, _SAMPLE)]
    layout = find_layout(str(path), sample, config, tagged)
    rows = _rows(itertools.chain(sample, lines), layout)
    for blank, group in itertools.groupby(rows, lambda row: not row[1]):
        words, tags, start, size = [], [], 0, 0
        for line, cells in () if blank else group:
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
            words.append(normalized(cells[layout.word]))
            tags.append(normalized(cells[layout.tag]))
        if words:
            yield Sentence(start, words, tags)


def _rows(lines: Iterable[str], layout: Layout) -> Iterator[Row]:
    """Yield each word's cells, and no cells where a sentence ends."""
    within, sentence, begun = False, "", layout.header is None
    for number, line in enumerate(lines, 1):
        cells = layout.cells(line)
        begun = begun or cells == layout.header  # a title may stand above it
        if not begun or cells == layout.header or layout.is_comment(line, within):
            continue
        within = bool(line.strip()) and cells[0] != "-DOCSTART-"
        if within and layout.sentence is not None and len(cells) == layout.width:
            before, sentence = sentence, cells[layout.sentence] or sentence
            if sentence != before:
                yield number, []
        yield number, cells if within else []
