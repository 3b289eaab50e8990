"""Tagged sentences: from CoNLL's columns, CoNLL-U, or records of two lists."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, too_long
from reprotrain.pipes import is_open_pipe

from ..text import objects
from ..text.cache import Notes
from ..text.fields import Cells, described, text_field
from ..text.headers import is_stranger, unsure
from ..text.inputs import read_rows
from ..text.rows import BLANKS, Lines, Row, between_blanks, suffix_of
from ..text.tables import Table, delimiters_of, is_table, read_table
from .config import ColumnsConfig
from .layout import SENTENCE, SPANS, TAG, WORD, Layout, are_span_tags, items_in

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
        own = [WORD._replace(column=config.word, is_label=True), TAG._replace(column=config.tag)]
        fields = [SENTENCE, SPANS._replace(names=()) if config.tag else SPANS, *own[: 1 + tagged]]
        found = _of_records(
            lines.path, objects.fields_of(lines.path, objects.read(lines), fields, notes)
        )
        return (sentence for sentence in found if sentence.words or not tagged)
    if not lines.sample(1):
        return iter(())

    def guess(first: list[str], below: Sequence[Cells]) -> bool:
        is_tag = re.match("#|-DOCSTART-", first[0]) or re.match("O$|[BIESLUM]-", first[-1])
        if tagged and not is_tag and len(first) == len(below) and is_stranger(first[-1], below[-1]):
            raise unsure(lines.path, first)
        return False

    marks = (BLANKS, ",", ";") if tagged or is_table(lines.path) else [BLANKS]
    table = Table(
        lines, [WORD, TAG], delimiters_of(config, marks), config.header if tagged else None, guess
    )
    layout = Layout(table.header, table.sample)
    layout.apply(lines.path, config, tagged)
    notes["columns"] = described(
        [WORD, TAG], [[layout.word], [layout.tag]], [*table.names, *[""] * layout.width]
    )
    if layout.has_sentences_in_rows():
        rows = (row for row in table.rows if row.is_filled)
        cells = ((line, [*each, *[""] * layout.width]) for line, each, _ in rows)
        return (_of_lists(lines.path, n, c[layout.word], c[layout.tag]) for n, c in cells)
    return _of_rows(lines.path, _words(table.rows, layout), layout)


def read_untagged(
    path: Path, config: ColumnsConfig, labels: Collection[str]
) -> Iterable[str | list[str]]:
    """The words of each sentence of a file in columns, or else the file's lines."""
    lines = Lines(path, config.encoding, config.sheet)
    names = {*"".join(lines.sample(1)).split("\t")} if suffix_of(path) == ".tsv" else {""}
    is_of_texts = "text" in names and names.isdisjoint(labels)
    if is_of_texts or suffix_of(path) in (".csv", ".xlsx", *objects.SUFFIXES):
        return _of_a_table(lines, config)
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
    by_suffix = suffix_of(path) in _SUFFIXES
    if suffix_of(path) == ".tsv" and not any("\t" in line for line in sample):
        by_suffix = all(len(row) == 1 for row in rows)
    if not (has_tags or by_suffix):
        return lines
    return (sentence.words for sentence in read_sentences(lines, config, {}, tagged=False))


def _of_a_table(lines: Lines, config: ColumnsConfig) -> Iterable[str | list[str]]:
    """It has a column of words, as a training file does, or else one of texts."""
    notes: Notes = {}
    words = WORD._replace(
        column=config.word, names=WORD.names[:-1], is_optional=True
    )  # less "text"
    next(read_table(lines.path, [words], config, notes), None)
    if notes.get("columns"):
        return (sentence.words for sentence in read_sentences(lines, config, {}, tagged=False))
    return read_rows(lines, [text_field(None)], config)


def _of_records(path: Path, records: objects.Numbered) -> Iterator[Sentence]:
    """A record has a sentence, or else a word and the name of its sentence."""

    def sentence_of(record: tuple[int, list[Any]]) -> Any:
        line, (name, spans, words, *tags) = record
        if isinstance(spans, list) and are_span_tags([*map(str, spans)]) and [spans] != tags != []:
            raise ReprotrainError(f"{path} has two columns of tags. Set data.tag to one of them.")
        return name if name and isinstance(words, str) and " " not in words else line

    for _, group in itertools.groupby(records, sentence_of):
        parts = [_of_lists(path, line, values[2], values[-1]) for line, values in group]
        words, tags = (
            [item for part in parts for item in getattr(part, n)] for n in ("words", "tags")
        )
        yield Sentence(parts[0].line, words, tags)


def _of_lists(path: Path, line: int, words: Any, tags: Any) -> Sentence:
    words, tags = (items_in(each) if isinstance(each, str) else each for each in (words, tags))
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
        if within and len(row.cells) == layout.width:  # pandas numbers the empty rows too
            within = bool(row.cells[layout.word] or row.cells[layout.tag])
        if within and layout.sentence is not None and len(row.cells) == layout.width:
            name = unicodedata.normalize("NFKC", row.cells[layout.sentence]).strip()
            before, sentence = sentence, name or sentence
            if sentence != before:
                yield Row(row.line, [])
        if within or not sentence:  # where a column names the sentences, an empty row ends none
            yield row if within else Row(row.line, [])
