"""Telling from a table's first rows which columns hold the words and the tags."""

import itertools
import re
from collections.abc import Sequence

from reprotrain import ReprotrainError

from ..text.fields import Field, is_an_id, listed_in
from ..text.rows import Row
from .config import ColumnsConfig

_CONLLU = {"upos": 4, "xpos": 5, "deprel": 8}
_TAG_NAMES = "tag tags label labels ner ner_tag ner_tags entity upos pos pos_tag pos_tags".split()
WORD = Field("data.word", None, "word words token tokens form text".split())
TAG = Field("data.tag", None, _TAG_NAMES, is_label=True)
SENTENCE = Field("", None, ["sentence_id", "sent_id", "sentence_#", "sentence"], is_optional=True)
SPANS = Field("", None, ["ner", "ner_tag", "ner_tags", "entity"], is_optional=True)
_COMMENT = re.compile(r"#(.*=| \S+ .*[a-z]| ?[a-z_]+\s*$| [a-z_]+\d+\s*$|\s*$)")


class Layout:
    """Columns count from 0. The `sentence` column's value changes where a sentence begins."""

    def __init__(self, header: Row | None, sample: Sequence[Row]) -> None:
        self.filled = [r for r in sample if not r.text.startswith(("#", "-DOCSTART-"))] or sample
        first = (header or self.filled[0]).cells
        self.width, self.word, self.tag = len(first), 0, len(first) - 1
        self.numbered, self.universal = False, False
        self.sentence: int | None = None
        self.rival: str | None = None  # another column that may hold the tags
        self.names = {name: at for at, name in enumerate(first, 1)} if header else {}
        if header:
            self._find_in(first)
            return
        tabs = self.filled[0].text.rstrip("\t").count("\t")
        if re.fullmatch(r"[\d.-]+", first[0]) and (tabs >= 9 or self.width == 10):
            self.width, self.word, self.tag = max(10, tabs + 1), 1, _CONLLU["upos"] - 1
            self.numbered, self.universal, self.names = True, True, _CONLLU
            return
        groups = itertools.groupby(enumerate(self.filled), lambda item: item[1].line - item[0])
        counts = [(r.cells[0], str(n)) for _, rows in groups for n, (_, r) in enumerate(rows, 1)]
        columns = [*zip(*(row.cells for row in self.filled), strict=False)]
        if self.width > 2 and ("2", "2") in counts and all(a == b for a, b in counts):
            spans = (at for at, cells in enumerate(columns) if at > 1 and "O" in cells)
            self.numbered, self.word = True, 1
            self.tag = next(spans, self.tag)  # notes may follow, as in GermEval and Universal NER
        elif are_span_tags(columns[0]) and not are_span_tags([r.cells[-1] for r in self.filled]):
            self.word, self.tag = self.tag, 0  # as in MIT's corpora

    def _find_in(self, header: list[str]) -> None:
        """Of several columns that are named like tags, the best name should have the spans."""
        self.sentence, tag, word = (field.find(header) for field in (SENTENCE, TAG, WORD))
        self.tag = self.tag if tag is None else tag
        others = [at for at in range(self.width) if at not in (self.sentence, self.tag)]
        others.sort(key=lambda at: is_an_id(header[at]))
        self.word = word if word is not None else [*others, self.sentence or 0][0]
        has_gaps = any(b.line > a.line + 1 for a, b in itertools.pairwise(self.filled))
        if self.sentence is None and not has_gaps:
            counts = {at: self._count_runs(at) for at in others if at != self.word}
            self.sentence = max(counts, key=counts.__getitem__) if any(counts.values()) else None
        self.sentence = None if self.sentence == self.word else self.sentence
        spans = [
            at
            for at, name in enumerate(header)
            if TAG.find([name]) == 0
            and are_span_tags([row.cells[at] for row in self.filled if row.cells[at:]])
        ]
        self.rival = header[spans[0]] if spans and self.tag not in spans else None

    def _count_runs(self, at: int) -> int:
        """Count a column's runs of equal values, if no value comes back, as a sentence's name."""
        cells = [row.cells[at] for row in self.filled if len(row.cells) == self.width]
        runs = [name for name, _ in itertools.groupby(filter(None, cells))]
        return len(runs) if 1 < len(runs) == len({*runs}) < len(cells) else 0

    def apply(self, where: object, config: ColumnsConfig, tagged: bool) -> None:
        if self.rival and tagged and not config.tag:
            raise ReprotrainError(
                f"{where}: the tags may be in '{[*self.names][self.tag]}' or in '{self.rival}'. "
                "Set data.tag to one of them."
            )
        if config.word and (tagged or self.width > 1):
            self.word = self._place(where, "data.word", config.word)
            if self.word == self.tag == 0 or (self.numbered and not self.universal):
                self.tag = self.width - 1
        if not tagged:
            self.tag = self.word
        elif config.tag:
            self.tag = self._place(where, "data.tag", config.tag)
        if max(self.word, self.tag) >= self.width or (tagged and self.word == self.tag):
            raise ReprotrainError(
                f"{where}: found {self.width} column{'s' * (self.width > 1)}, and need a word and "
                "a tag. data.word and data.tag choose the columns, from 1."
            )

    def _place(self, where: object, key: str, column: int | str) -> int:
        if isinstance(column, str) and column not in self.names:
            known = "".join(f"{name}, " for name in self.names) + "or " * bool(self.names)
            raise ReprotrainError(f"{where} has no {key}={column}. Give {known}a number.")
        return (self.names[column] if isinstance(column, str) else column) - 1

    def has_sentences_in_rows(self) -> bool:
        """Tell whether a row has a sentence's words in one cell, and its tags in another."""
        rows = [row.cells for row in self.filled if len(row.cells) == self.width]
        several = (all(items_in(cells[at])[1:] for at in (self.word, self.tag)) for cells in rows)
        return 2 * sum(several) > len(rows)

    def is_comment(self, row: Row, within: bool) -> bool:
        """A comment stands before a sentence, and "#" or "#love" may be a word."""
        line, cells = row.text[:1000], row.cells
        if not line.startswith("#") or self.numbered or within:
            return line.startswith("#") and self.numbered
        if len(cells) != self.width:
            return line[1:2] in " \t#" or bool(_COMMENT.match(line))
        if self.word == self.tag or "=" in line:  # words alone have no tag to go by
            return self.width > 1 and "=" in line and "\t" not in line and line[1] == " "
        tags = (r.cells[self.tag] for r in self.filled if len(r.cells) == self.width)
        is_tag = re.match("[BIES]-", cells[self.tag]) or cells[self.tag] in tags
        return not is_tag and "\t" not in line and bool(_COMMENT.match(line))


def items_in(cell: str) -> list[str]:
    return listed_in(cell) or cell.split()


def are_span_tags(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"O|[BIESLUM]-.+", cell) for cell in cells) and {*cells} > {"O"}
