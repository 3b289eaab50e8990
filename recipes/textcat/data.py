"""A split as features, and batches of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprotrain import ReprotrainError

from ..text import overflow
from ..text.cache import Notes, cached
from ..text.labels import report_unseen
from .corpus import Corpus
from .features import ATTRIBUTES, Features, Featurizer, tokens_of


class Example(NamedTuple):
    text: str
    labels: Any  # ids; -1 for a label that training has not seen
    scores: Any
    features: Features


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
    targets = np.zeros((len(examples), labels + 1), np.float32)
    for row, example in zip(targets, examples, strict=True):
        row[example.labels] = example.scores
    arrays = (
        attributes.reshape(-1, ATTRIBUTES),
        pieces,
        piece_counts.cumsum() - piece_counts,
        np.array([len(row) for row in columns[2]]),
        ngrams,
        np.concatenate(columns[4]).astype(np.float32),
        ngram_counts.cumsum() - ngram_counts,
        targets,
    )
    return Batch._make(map(torch.from_numpy, arrays))


class Examples:
    def __init__(
        self, corpus: Corpus, featurize: Featurizer, labels: list[str], max_len: int
    ) -> None:
        def rows(notes: Notes) -> Iterator[tuple[Any, ...]]:
            ids = {label: index for index, label in enumerate(labels)}
            unseen: dict[str, int] = {}
            blank: list[int] = []
            notes.update(tokens=0, truncated=0, tokens_cut=0)
            for line, text, scores in corpus.records(notes):
                tokens = tokens_of(text)
                if not text.strip():
                    blank.append(line)
                if (cut := len(tokens) - (max_len - 2)) > 0:
                    if strict:
                        raise overflow.too_long(
                            f"{corpus.source.path}, line {line},", len(tokens), max_len
                        )
                    notes["truncated"] += 1
                    notes["tokens_cut"] += cut
                notes["tokens"] += len(tokens)
                unseen = {label: line for label in scores if label not in ids} | unseen
                tokens = tokens[: max_len - 2]
                numbers = [ids.get(label, -1) for label in scores]
                yield *featurize(tokens), " ".join(tokens).encode(), numbers, scores.values()
            if blank and len(blank) == notes["tokens"]:
                raise ReprotrainError(
                    f"{corpus.source.describe()}: every text is empty. Is data.text right?"
                )
            if blank:
                warning = f"{len(blank):,} texts are empty, the first on line {blank[0]}."
                notes.setdefault("warnings", []).append(warning)
            report_unseen(notes, "labels", unseen)

        self.labels, strict = labels, corpus.config.overflow == "error"
        how = [corpus.how, featurize.digest, labels, max_len, strict]
        self.arrays = cached(corpus.files, how, "IIiifBif", rows)
        if not len(self):
            raise corpus.source.empty("no labelled text")
        counts = (self.arrays.notes[key] for key in ("truncated", "tokens_cut", "tokens"))
        overflow.report_cut(
            corpus.source.describe(), next(counts), next(counts), next(counts), max_len
        )

    def __len__(self) -> int:
        return len(self.arrays.columns[0])

    def __getitem__(self, index: int) -> Example:
        *features, text, labels, scores = (column[index] for column in self.arrays.columns)
        return Example(text.tobytes().decode(), labels, scores, Features(*features))

    def show(self, example: Example) -> str:
        return f"{example.text} -> {[self.labels[label] for label in example.labels]}"

    def digest(self) -> str:
        return self.arrays.digest

    def stats(self) -> dict[str, int]:
        return {
            key: self.arrays.notes.get(key, 0) for key in ("truncated", "tokens_cut", "skipped")
        }
