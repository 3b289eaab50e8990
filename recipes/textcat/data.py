"""A split as features, and batches of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprotrain import ReprotrainError

from ..text import overflow
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.labels import header_doubts, report_unseen
from ..text.scripts import lacks_spaces
from .config import LabelledConfig
from .corpus import LABEL_NAMES, records
from .features import ATTRIBUTES, Features, Featurizer, extended_bag, tokens_of

_COLUMNS = {
    "attributes": "I",
    "pieces": "I",
    "piece counts": "i",
    "n-grams": "i",
    "n-gram weights": "f",
    "text": "B",
    "labels": "i",
    "scores": "f",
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
        self.report_cut(arrays.notes["tokens"], max_len)

    def __getitem__(self, index: int) -> Example:
        *features, text, labels, scores = (column[index] for column in self.arrays.columns)
        return Example(text.tobytes().decode(), labels, scores, Features(*features))

    def show(self, example: Example) -> str:
        return f"{example.text} -> {[self.labels[label] for label in example.labels]}"

    def label_counts(self) -> dict[str, int]:
        labels, scores = (column.values for column in self.arrays.columns[-2:])
        counts = np.bincount(labels[(labels >= 0) & (scores > 0)], minlength=len(self.labels))
        return dict(zip(self.labels, counts.tolist(), strict=True))

    def doubts(self) -> Iterator[str]:
        counts = {label: count for label, count in self.label_counts().items() if count}
        if len(self) >= 20 and len(counts) > len(self) / 2:
            yield f"{len(self):,} texts have {len(counts):,} labels. Is data.label right?"
        elif len(self) >= 20 and min(counts.values(), default=0) > 0.9 * len(self):
            yield "all texts have the same labels. A list holds labels, not a 0 or 1 for each."
        else:
            first = [self.labels[label] for label in self[0].labels]
            yield from header_doubts(counts, first, LABEL_NAMES, "set data.header=true")

    def stats(self) -> dict[str, int]:
        return {
            key: self.arrays.notes.get(key, 0) for key in ("truncated", "tokens_cut", "skipped")
        }


def is_unspaced(corpus: Corpus[LabelledConfig]) -> bool:
    return lacks_spaces(record.text for record in records(corpus, {}))


def extended_ngrams(
    corpus: Corpus[LabelledConfig],
    bag: dict[str, list[int]],
    max_len: int,
    most: int,
    unspaced: bool,
) -> Any:
    """Return the bag, with this corpus's most frequent new n-grams."""
    texts = (tokens_of(record.text, unspaced)[: max_len - 2] for record in records(corpus, {}))
    return extended_bag(bag, texts, most)


def _featurized(
    corpus: Corpus[LabelledConfig],
    notes: Notes,
    featurize: Featurizer,
    labels: list[str],
    max_len: int,
) -> Rows:
    for _, tokens, numbers, scores in labelled_tokens(
        corpus, notes, labels, featurize.split, max_len
    ):
        yield *featurize(tokens), " ".join(tokens).encode(), numbers, scores


def labelled_tokens(
    corpus: Corpus[LabelledConfig],
    notes: Notes,
    labels: list[str],
    split: Callable[[str], list[Any]],
    max_len: int,
    marks: int = 2,
) -> Iterator[tuple[str, list[Any], list[int], list[float]]]:
    """Each text, its tokens cut to size, and its labels' numbers and scores."""
    ids = {label: index for index, label in enumerate(labels)}
    unseen: dict[str, int] = {}
    blank, texts = list[int](), 0
    notes.update(tokens=0, truncated=0, tokens_cut=0)
    for line, text, scores in records(corpus, notes):
        tokens = split(text)
        if not text.strip():
            blank.append(line)
        if (cut := len(tokens) - (max_len - marks)) > 0:
            if corpus.settings.overflow == "error":
                where = f"{corpus.source.path}, line {line},"
                raise overflow.too_long(where, len(tokens), max_len, marks)
            notes["truncated"] += 1
            notes["tokens_cut"] += cut
        notes["tokens"] += len(tokens)
        unseen = {label: line for label in scores if label not in ids} | unseen
        numbers = [ids.get(label, -1) for label in scores]
        yield text, tokens[: max_len - marks], numbers, [*scores.values()]
        texts += 1
    if blank and len(blank) == texts:
        raise ReprotrainError(
            f"{corpus.source.describe()}: every text is empty. Is data.text right?"
        )
    if blank:
        warning = f"{len(blank):,} texts are empty, the first on line {blank[0]}."
        notes.setdefault("warnings", []).append(warning)
    report_unseen(notes, "labels", unseen)
