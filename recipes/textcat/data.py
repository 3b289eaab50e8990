"""A split as features, and batches of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprotrain import ReprotrainError

from ..text import overflow
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.labels import report_unseen
from ..text.scripts import lacks_spaces
from .config import LabelledConfig
from .corpus import Labelled, records
from .features import ATTRIBUTES, Features, Featurizer, extended_bag, tokens_of
from .labels import unlike_in_case

SHARED_COLUMNS = {"size": "i", "text": "B", "labels": "i", "scores": "f"}
_COLUMNS = {
    "attributes": "I",
    "pieces": "I",
    "piece counts": "i",
    "n-grams": "i",
    "n-gram weights": "f",
    **SHARED_COLUMNS,
}


class Example(NamedTuple):
    text: str
    labels: Any  # ids; -1 for a label that training has not seen
    scores: Any
    features: Any


class Batch(NamedTuple):
    """B texts of N tokens in all, without padding."""

    attributes: Tensor  # [N, 4]
    pieces: Tensor
    piece_offsets: Tensor  # [N]
    lengths: Tensor  # [B]
    ngrams: Tensor
    ngram_weights: Tensor
    ngram_offsets: Tensor  # [B]
    targets: Tensor  # [B, labels + 1]; the last column is for unseen labels


def batch_of(examples: Sequence[Example], labels: int) -> Batch:
    columns = list(zip(*(example.features for example in examples), strict=True))
    attributes, pieces, piece_counts, ngrams = (
        np.concatenate(c).astype(np.int64) for c in columns[:4]
    )
    ngram_counts = np.array([len(row) for row in columns[3]])
    arrays = (
        attributes.reshape(-1, ATTRIBUTES),
        pieces,
        piece_counts.cumsum() - piece_counts,
        np.array([len(row) for row in columns[2]]),
        ngrams,
        np.concatenate(columns[4]).astype(np.float32),
        ngram_counts.cumsum() - ngram_counts,
    )
    return Batch._make([*map(torch.from_numpy, arrays), targets_of(examples, labels)])


def targets_of(examples: Sequence[Example], labels: int) -> Tensor:
    targets = np.zeros((len(examples), labels + 1), np.float32)
    for row, example in zip(targets, examples, strict=True):
        row[example.labels] = example.scores
    return torch.from_numpy(targets)


class Examples(Tokenised):
    compared = -3

    def __init__(
        self, corpus: Corpus[LabelledConfig], featurize: Featurizer, labels: list[str], max_len: int
    ) -> None:
        arrays = corpus.arrays(_COLUMNS, _featurized, featurize, labels, max_len)
        super().__init__(corpus, arrays, lack="no labelled text")
        self.labels = labels
        self.report_cut(arrays.columns[-4].values, max_len - 2, max_len)

    def __getitem__(self, index: int) -> Example:
        *features, _, text, labels, scores = (column[index] for column in self.arrays.columns)
        return Example(text.tobytes().decode(), labels, scores, Features(*features))

    def show(self, example: Example) -> str:
        return f"{example.text} -> {[self.labels[label] for label in example.labels]}"

    def label_counts(self) -> dict[str, int]:
        labels, scores = (column.values for column in self.arrays.columns[-2:])
        counts = np.bincount(labels[(labels >= 0) & (scores > 0)], minlength=len(self.labels))
        return dict(zip(self.labels, counts.tolist(), strict=True))


def is_unspaced(corpus: Corpus[LabelledConfig]) -> bool:
    return lacks_spaces(text for record in records(corpus, {}) for text in record.texts)


def extended_ngrams(
    corpus: Corpus[LabelledConfig],
    bag: dict[str, list[int]],
    max_len: int,
    most: int,
    unspaced: bool,
) -> Any:
    """Return the bag, with this corpus's most frequent new n-grams."""
    texts = (tokens_of(as_one(r.texts), unspaced)[: max_len - 2] for r in records(corpus, {}))
    return extended_bag(bag, texts, most)


def _featurized(
    corpus: Corpus[LabelledConfig],
    notes: Notes,
    featurize: Featurizer,
    labels: list[str],
    max_len: int,
) -> Rows:
    for record, numbers in numbered(corpus, notes, labels):
        tokens = featurize.split(as_one(record.texts))
        size, tokens = checked_size(corpus, record, len(tokens), max_len, 2), tokens[: max_len - 2]
        yield *featurize(tokens), size, " ".join(tokens).encode(), numbers, record.labels.values()


def as_one(texts: Sequence[str]) -> str:
    """A pair is one text, with a token of its own in between."""
    return " \u2016 ".join(texts)


def numbered(
    corpus: Corpus[LabelledConfig], notes: Notes, labels: list[str]
) -> Iterator[tuple[Labelled, list[int]]]:
    """Each record, with its labels' numbers."""
    ids, unseen = {label: index for index, label in enumerate(labels)}, dict[str, int]()
    for record in records(corpus, notes):
        unseen = {label: record.line for label in record.labels if label not in ids} | unseen
        yield record, [ids.get(label, -1) for label in record.labels]
    for doubt in unlike_in_case([*labels, *unseen], corpus.settings):
        raise ReprotrainError(f"{corpus.source.path}: {doubt}")
    report_unseen(notes, "labels", unseen)


def checked_size(
    corpus: Corpus[LabelledConfig], record: Labelled, size: int, max_len: int, marks: int
) -> list[int]:
    if size > max_len - marks and corpus.settings.overflow == "error":
        raise overflow.too_long(f"{corpus.source.path}, line {record.line},", size, max_len, marks)
    return [size]
