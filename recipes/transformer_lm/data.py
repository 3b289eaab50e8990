"""A tokenised split as pieces that fit `model.max_len`, and batches of them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from reprotrain.log import warn_once

from ..text import overflow
from ..text.batching import padded
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.vocabulary import END, START, UNKNOWN, Vocabulary
from .config import TextConfig, TransformerConfig
from .corpus import texts
from .spelling import END_FORM, START_FORM, Form, spelled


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


class Pieces(Tokenised):
    """Documents are stored as start, tokens, end. In a stream, the end token ends each line."""

    def __init__(
        self, corpus: Corpus[TextConfig], words: Vocabulary, model: TransformerConfig
    ) -> None:
        self.words, self.max_len = words, model.max_len
        stream, spells = corpus.settings.document == "stream", model.kind == "elmo"
        self.noun, self.vocabulary = "pieces", f"{len(words):,} tokens"
        self.shortest = 30 if stream else 0  # a speaker's name recurs by right
        policy = "window" if stream else corpus.settings.overflow
        columns = {"ids": "H" if len(words) < 1 << 16 else "i"} | ({"forms": "i"} if spells else {})
        limit = self.max_len if policy == "error" else None
        arrays = corpus.arrays(columns, _tokenised, words, spells, limit)
        super().__init__(corpus, arrays, lack="no text")
        self.documents = len(self.arrays.columns[0])
        offsets = self.arrays.columns[0].offsets
        if offsets[-1] < 2:
            raise corpus.source.empty("no text")
        offsets = offsets[[0, -1]] if stream else offsets
        self.starts, self.lengths = offsets[:-1], np.diff(offsets)
        room = self.max_len - 2 if policy == "truncate" else overflow.NO_LIMIT
        sizes = [int(offsets[-1]) - self.documents] if stream else self.lengths - 2
        self.report_cut(sizes, room, self.max_len, can_window=True)
        if policy == "window" and self.lengths.max() > self.max_len:
            self.starts, self.lengths = _windows(self.starts, self.lengths, self.max_len)
        if (share := np.mean(arrays.columns[0].values[:1_000_000] == UNKNOWN)) > 0.3:
            where, cure = self.source.describe(), "Try vocabulary.tokens=subwords."
            warn_once(f"{where}: {share:.0%} of the tokens are unknown. {cure}")
        self.whole = self.lengths <= self.max_len
        np.minimum(self.lengths, self.max_len, out=self.lengths)
        content = json.dumps([arrays.digest, arrays.notes["forms"]])
        self._digest = xxhash.xxh3_64_hexdigest(content.encode())

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Piece:
        start, stop = self.starts[index], self.starts[index] + self.lengths[index]
        ids, *spelling = (np.array(column.values[start:stop]) for column in self.arrays.columns)
        forms = [self.arrays.notes["forms"][form] for column in spelling for form in column]
        if not self.whole[index]:
            ids[-1] = END
            if forms:
                forms[-1] = END_FORM
        return Piece(ids, forms)

    def show(self, piece: Piece) -> str:
        return shown(self.words, piece)

    def digest(self) -> str:
        return self._digest

    def stats(self) -> dict[str, int]:
        predicted = int(self.lengths.sum()) - len(self)
        return {"documents": self.documents, "tokens": predicted, **super().stats()}


def _tokenised(
    corpus: Corpus[TextConfig], notes: Notes, words: Vocabulary, spells: bool, limit: int | None
) -> Rows:
    forms: dict[Form, int] = {START_FORM: 0, END_FORM: 1}
    for path, line, text in texts(corpus, notes):
        tokens = words.split(text)
        if limit and len(tokens) > limit - 2:
            raise overflow.too_long(f"{path}, line {line},", len(tokens), limit)
        row = [[START, *words.number(tokens), END]]
        if spells:
            marked: list[Form] = [START_FORM, *tokens, END_FORM]
            row.append([forms.setdefault(form, len(forms)) for form in marked])
        yield [column[1:] for column in row] if corpus.settings.document == "stream" else row
    notes["forms"] = list(forms)


def shown(words: Vocabulary, piece: Piece) -> str:
    return " / ".join(map(words.decode, _lines(piece.ids.tolist())))


def _lines(ids: list[int]) -> Iterator[list[int]]:
    for is_mark, group in itertools.groupby(ids, (START, END).__contains__):
        if not is_mark:
            yield list(group)


def _windows(starts: NDArray[Any], lengths: NDArray[Any], max_len: int) -> tuple[Any, Any]:
    """Cut documents into pieces that overlap by one token, so that each token is a target once."""
    stride = max_len - 1
    counts = (lengths - 1 + stride - 1) // stride  # the targets over the stride, rounded up
    within = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * stride
    return np.repeat(starts, counts) + within, np.minimum(
        np.repeat(lengths, counts) - within, max_len
    )
