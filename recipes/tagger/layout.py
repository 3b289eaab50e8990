"""Telling from a table's first rows which columns hold the words and the tags."""

import itertools
import re
from collections.abc import Sequence

from reprotrain import ReprotrainError

from ..text.fields import Field
from ..text.rows import Row
from .config import ColumnsConfig

_CONLLU = {"upos": 4, "xpos": 5, "deprel": 8}
_TAG_NAMES = "tag tags label labels ner ner_tag ner_tags entity upos pos pos_tag pos_tags".split()
WORD = Field("data.word", None, "word words token tokens form".split())
TAG = Field("data.tag", None, _TAG_NAMES, is_label=True)
_SENTENCE = Field("", None, ["sentence", "sentence_id", "sent_id", "sentence_#"])
_COMMENT = re.compile(r"#(.*=| \S+ .*[a-z]| ?[a-z_]+\s*$| [a-z_]+\d+\s*$|\s*$)")


class Layout:
    """Columns count from 0. The `sentence` column's value changes where a sentence begins."""

    def __init__(self, header: Row | None, sample: Sequence[Row]) -> None:
        self.filled = [r for r in sample if not r.text.startswith(("#", "-DOCSTART-"))] or sample
        first = (header or self.filled[0]).cells
        self.width, self.word, self.tag = len(first), 0, len(first) - 1
        self.sentence, self.numbered, self.universal = None, False, False
        self.names = {name: at for at, name in enumerate(first, 1)} if header else {}
        if header:
            self.word, self.sentence = WORD.find(first) or 0, _SENTENCE.find(first)
            self.tag = self.tag if TAG.find(first[-1:]) == 0 else TAG.find(first) or 0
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

    def apply(self, where: object, config: ColumnsConfig, tagged: bool) -> None:
        if config.word and (tagged or self.width > 1):
            self.word = config.word - 1
            if self.word == self.tag == 0 or (self.numbered and not self.universal):
                self.tag = self.width - 1
        if not tagged:
            self.tag = self.word
        elif isinstance(config.tag, str) and config.tag not in self.names:
            known = "".join(f"{name}, " for name in self.names) + "or " * bool(self.names)
            raise ReprotrainError(f"{where} has no data.tag={config.tag}. Give {known}a number.")
        elif config.tag:
            self.tag = (self.names[config.tag] if isinstance(config.tag, str) else config.tag) - 1
        if max(self.word, self.tag) >= self.width or (tagged and self.word == self.tag):
            raise ReprotrainError(
                f"{where}: found {self.width} column{'s' * (self.width > 1)}, and need a word and "
                "a tag. data.word and data.tag choose the columns, from 1."
            )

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


def are_span_tags(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"O|[BIESLUM]-.+", cell) for cell in cells) and {*cells} > {"O"}
