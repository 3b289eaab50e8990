"""Telling from a file's first lines which columns hold the words and the tags."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reprotrain import ReprotrainError

from .config import ColumnsConfig

_CONLLU = {"upos": 4, "xpos": 5, "deprel": 8}
_WORD_NAMES = "word words token tokens form".split()
_TAG_NAMES = "tag tags label labels ner ner_tag ner_tags entity upos pos pos_tag pos_tags".split()
_SENTENCE_NAMES = ["sentence", "sentence_id", "sent_id", "sentence #"]
_COMMENT = re.compile(r"#(.*=| \S+ .*[a-z]| ?[a-z_]+\s*$| [a-z_]+\d+\s*$|\s*$)")


@dataclass
class Layout:
    """Columns count from 0."""

    width: int = 0
    word: int = 0
    tag: int = 0
    sentence: int | None = None  # a column whose value changes where a sentence begins
    header: list[str] | None = None
    exact: bool = False  # each tab ends a cell; otherwise several count as one
    quoted: bool = False  # as a spreadsheet does it
    numbered: bool = False  # the first column counts the words
    universal: bool = False
    tags: frozenset[str] = frozenset()

    def cells(self, line: str) -> list[str]:
        if self.exact and len(cells := line.split("\t")) == self.width:
            cells = [cell.strip(" \r") for cell in cells]
        else:
            line = line.strip(" \t\r")
            cells = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
        return [*map(_unquoted, cells)] if self.quoted else cells

    def is_comment(self, line: str, within: bool) -> bool:
        """A comment stands before a sentence, and "#" or "#love" may be a word."""
        if not line.startswith("#") or self.numbered or within:
            return line.startswith("#") and self.numbered
        cells = self.cells(line)
        if len(cells) != self.width:
            return line[1:2] in " \t#" or bool(_COMMENT.match(line))
        if self.word == self.tag or "=" in line:  # words alone have no tag to go by
            return self.width > 1 and "=" in line and "\t" not in line and line[1] == " "
        is_tag = cells[self.tag] in self.tags or re.match("[BIES]-", cells[self.tag])
        return not is_tag and "\t" not in line and bool(_COMMENT.match(line))


def find_layout(where: str, lines: Sequence[str], config: ColumnsConfig, tagged: bool) -> Layout:
    layout = Layout()
    body = [x for x in lines if not x.startswith(("#", "-DOCSTART-"))]
    filled = [x for x in body if x.strip()] or [x for x in lines if x.strip()]
    if not filled:
        return layout
    layout.quoted = _is_quoted([layout.cells(line) for line in filled])
    tabbed = next((place for place, line in enumerate(filled[:10]) if "\t" in line), 0)
    if not any(_from_header(layout, filled[place:]) for place in (0, tabbed)):
        _without_header(layout, body, filled)
    _apply_settings(layout, where, config, tagged)
    rows = (layout.cells(line) for line in filled)
    layout.tags = frozenset(row[layout.tag] for row in rows if len(row) == layout.width)
    return layout


def _find(names: list[str], header: list[str]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _from_header(layout: Layout, lines: list[str]) -> bool:
    """Take the columns from the first line, if it names them."""
    first, *rows = map(layout.cells, lines)
    names = [cell.casefold() for cell in first]
    word, tag, sentence = (_find(n, names) for n in (_WORD_NAMES, _TAG_NAMES, _SENTENCE_NAMES))
    tag = len(names) - 1 if names[-1] in _TAG_NAMES else tag
    # The word "word" may have the tag "entity", but then other words have that tag too.
    if word is None or tag is None or any(r != first and first[tag] in r[tag:][:1] for r in rows):
        return False
    layout.header, layout.exact, layout.sentence = first, True, sentence
    layout.width, layout.word, layout.tag = len(first), word, tag
    return True


def _without_header(layout: Layout, body: list[str], filled: list[str]) -> None:
    tabs = Counter(line.count("\t") + 1 for line in filled).most_common(1)[0][0]
    layout.width = len(layout.cells(filled[0]))
    if re.fullmatch(r"[\d.-]+", layout.cells(filled[0])[0]) and (tabs >= 10 or layout.width == 10):
        layout.width = max(10, len(filled[0].rstrip("\t").split("\t")))
        layout.exact = layout.numbered = layout.universal = True
        layout.word, layout.tag = 1, _CONLLU["upos"] - 1
        return
    groups = itertools.groupby(body, lambda line: bool(line.strip()))
    sentences = [[*map(layout.cells, lines)] for is_sentence, lines in groups if is_sentence]
    layout.numbered = (
        layout.width > 2
        and any(len(rows) > 1 for rows in sentences)
        and all(row[0] == str(n) for rows in sentences for n, row in enumerate(rows, 1))
    )
    layout.word, layout.tag = int(layout.numbered), layout.width - 1
    if layout.numbered:  # notes may follow the tags, as in GermEval and Universal NER
        columns = zip(*(row for rows in sentences for row in rows), strict=False)
        spans = (i for i, cells in enumerate(columns) if i > 1 and "O" in cells)
        layout.tag = next(spans, layout.tag)
    rows = [row for rows in sentences for row in rows]
    if are_span_tags([row[0] for row in rows]) and not are_span_tags([row[-1] for row in rows]):
        layout.word, layout.tag = layout.width - 1, 0  # as in MIT's corpora


def are_span_tags(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"O|[BIESLUM]-.+", cell) for cell in cells) and {*cells} > {"O"}


def _apply_settings(layout: Layout, where: str, config: ColumnsConfig, tagged: bool) -> None:
    width = layout.width
    if config.word and (tagged or width > 1):
        layout.word = config.word - 1
        if layout.word == layout.tag == 0:  # they looked like tags, but are words
            layout.tag = width - 1
        if layout.numbered and not layout.universal:
            layout.tag = width - 1
    if not tagged:
        layout.tag = layout.word
    elif isinstance(config.tag, str) and not layout.universal:
        raise ReprotrainError(
            f"{where}: data.tag={config.tag} is for CoNLL-U. Give a column's number."
        )
    elif config.tag:
        layout.tag = (_CONLLU[config.tag] if isinstance(config.tag, str) else config.tag) - 1
    if max(layout.word, layout.tag) >= width or (tagged and layout.word == layout.tag):
        columns = f"{width} columns" if width > 1 else f"{width} column"
        raise ReprotrainError(
            f"{where}: found {columns}, and need a word and a tag, with "
            "tabs or spaces between them. data.word and data.tag choose the columns, from 1."
        )


def _is_quoted(rows: list[list[str]]) -> bool:
    """Whether every row's last cell is in quotes, or every cell that holds one."""
    with_quotes = [cell for row in rows for cell in row if '"' in cell]
    if not with_quotes or any(_unquoted(cell) == cell for cell in with_quotes):
        return False
    return all(row[-1].startswith('"') for row in rows) or '""""' in with_quotes


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")+"', cell) else cell
