"""Reading CoNLL's columns and CoNLL-U."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

from ..text.vocabulary import normalized
from .config import ColumnsConfig

_CONLLU = {"upos": 4, "xpos": 5, "deprel": 8}
_HEADERS = {"word", "words", "token", "tokens", "form"}, {"tag", "tags", "label", "labels", "ner"}


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


def read_sentences(path: Path, config: ColumnsConfig, tagged: bool = True) -> Iterator[Sentence]:
    """A line of white space ends a sentence. Comments and document marks are passed over."""
    width = word = tag = 0
    universal = False
    for blank, group in itertools.groupby(_rows(path, config.encoding), lambda row: not row[1]):
        words, tags, start, size = [], [], 0, 0
        for line, cells in () if blank else group:
            if not width:
                if (
                    len(cells) > 1
                    and cells[0].lower() in _HEADERS[0]
                    and cells[-1].lower() in _HEADERS[1]
                ):
                    continue
                width = len(cells)
                universal = width == 10 and bool(re.fullmatch(r"[\d.-]+", cells[0]))
                word, tag = _columns(f"{path}, line {line}", width, universal, config, tagged)
            if len(cells) != width:
                raise ReprotrainError(
                    f"{path}, line {line}: {len(cells)} columns, where earlier lines have {width}. "
                    "Each line needs a word and its tag, and an empty line ends a sentence."
                )
            if universal and not cells[0].isdigit():  # a contraction's whole form, or an empty node
                continue
            if (size := size + len(cells[word]) + 1) > MAX_RECORD:
                raise too_long(path, start)
            start = start or line
            words.append(normalized(cells[word]))
            tags.append(normalized(cells[tag]))
        if words:
            yield Sentence(start, words, tags)


def _rows(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    within = False  # a comment stands before a sentence; in one, "#" is a word
    for number, line in enumerate(read_lines(path, encoding), 1):
        cells = re.split(r" *\t[ \t]*" if "\t" in line.strip() else " +", line.strip(" \t\r"))
        is_comment = re.match(r"#( .*=| \S+ .*[a-z]| ?[a-z_]+\s*$|\s*$)", line)
        if (is_comment and not within) or cells[0] == "-DOCSTART-":
            continue
        within = bool(line.strip())
        yield number, cells if within else []


def _columns(
    where: str, width: int, universal: bool, config: ColumnsConfig, tagged: bool
) -> tuple[int, int]:
    word = config.word or (2 if universal else 1)
    tag = config.tag or ("upos" if universal else width)
    if tagged and isinstance(tag, str) and not universal:
        raise ReprotrainError(f"{where}: data.tag={tag} is for CoNLL-U. Give a column's number.")
    tag = word if not tagged else _CONLLU[tag] if isinstance(tag, str) else tag
    if max(word, tag) > width or (tagged and word == tag):
        raise ReprotrainError(
            f"{where}: found {width} column{'s' * (width > 1)}, and need a word and a tag, "
            "with tabs "
            "or spaces between them. data.word and data.tag choose the columns, from 1."
        )
    return word - 1, tag - 1
