"""A tokenised split as pieces that fit `model.max_len`, and batches of them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..text import overflow
from ..text.batching import padded
from ..text.cache import Notes, cached
from ..text.vocabulary import END, START, Vocabulary
from .corpus import Corpus
from .spelling import Form, spelled


class Piece(NamedTuple):
    """Tokens of which all but the first are predicted."""

    ids: Any
    forms: Sequence[Form]  # for ELMo, which reads the spelling of unknown words too


class Batch(NamedTuple):
    tokens: Tensor  # [B, T]
    lengths: Tensor  # [B]
    targets: int
    forms: Tensor  # [B, T], rows of `spellings`; both are empty for the causal model
    spellings: Tensor  # [U, 50]


def batch_of(pieces: Sequence[Piece]) -> Batch:
    tokens, lengths = padded([piece.ids for piece in pieces])
    forms = spellings = torch.empty(0)
    if pieces[0].forms:
        rows: dict[Form, int] = {}
        forms, _ = padded(
            [[rows.setdefault(f, len(rows)) for f in piece.forms] for piece in pieces]
        )
        spellings = spelled(list(rows))
    return Batch(tokens, lengths, int(lengths.sum()) - len(pieces), forms, spellings)


class Pieces:
    """Documents are stored as start, tokens, end. In a stream, the end token ends each line."""

    def __init__(self, corpus: Corpus, words: Vocabulary) -> None:
        config, stream = corpus.config, corpus.document == "stream"
        self.words = words
        self.max_len, spells = config.model.max_len, config.model.kind == "elmo"
        policy = "window" if stream else config.data.overflow

        def rows(notes: Notes) -> Iterator[list[list[int]]]:
            forms: dict[Form, int] = {True: 0, False: 1}
            for path, line, text in corpus.texts():
                tokens = words.split(text)
                if policy == "error" and len(tokens) > self.max_len - 2:
                    raise overflow.too_long(f"{path}, line {line},", len(tokens), self.max_len)
                row = [[START, *words.number(tokens), END]]
                if spells:
                    row.append([0, *(forms.setdefault(token, len(forms)) for token in tokens), 1])
                yield [column[1:] for column in row] if stream else row
            notes["forms"] = list(forms)

        how = [corpus.how, words.digest, policy == "error" and self.max_len]
        types = ("H" if len(words) < 1 << 16 else "i") + "i" * spells
        self.arrays = cached(corpus.files, how, types, rows)
        self.documents = len(self.arrays.columns[0])
        offsets = self.arrays.columns[0].offsets
        if offsets[-1] < 2:
            raise corpus.source.empty("no text")
        offsets = offsets[[0, -1]] if stream else offsets
        self.starts, self.lengths = offsets[:-1], np.diff(offsets)
        excess = self.lengths[self.lengths > self.max_len] - self.max_len
        if policy == "window" and len(excess):
            self.starts, self.lengths = _windows(self.starts, self.lengths, self.max_len)
            excess = excess[:0]
        self.truncated, self.tokens_cut = len(excess), int(excess.sum())
        where, total = corpus.source.describe(), int(offsets[-1]) - 2 * self.documents
        overflow.report_cut(
            where, self.truncated, self.tokens_cut, total, self.max_len, can_window=True
        )
        self.whole = self.lengths <= self.max_len
        np.minimum(self.lengths, self.max_len, out=self.lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Piece:
        start, stop = self.starts[index], self.starts[index] + self.lengths[index]
        ids, *spelling = (np.array(column.values[start:stop]) for column in self.arrays.columns)
        forms = [self.arrays.notes["forms"][form] for column in spelling for form in column]
        if not self.whole[index]:
            ids[-1], forms[-1:] = END, [False] * bool(forms)
        return Piece(ids, forms)

    def show(self, piece: Piece) -> str:
        return " / ".join(map(self.words.decode, _lines(piece.ids.tolist())))

    def digest(self) -> list[Any]:
        return [self.arrays.digest, self.arrays.notes["forms"]]

    def stats(self) -> dict[str, int]:
        return {
            "documents": self.documents,
            "tokens": int(self.lengths.sum()) - len(self),  # those that are predicted
            "truncated": self.truncated,
            "tokens_cut": self.tokens_cut,
        }


def _lines(ids: list[int]) -> Iterator[list[int]]:
    for is_mark, group in itertools.groupby(ids, (START, END).__contains__):
        if not is_mark:
            yield list(group)


def _windows(starts: NDArray[Any], lengths: NDArray[Any], max_len: int) -> tuple[Any, Any]:
    """Cut documents into pieces that overlap by one token, so that each token is a target once."""
    stride = max_len - 1
    counts = -(-(lengths - 1) // stride)
    within = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * stride
    return np.repeat(starts, counts) + within, np.minimum(
        np.repeat(lengths, counts) - within, max_len
    )
