"""`model=pretrained`: the classifier as a fine-tuned transformer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from reprotrain import order

from ..pretrained.tokens import Inputs, Tokens
from ..pretrained.trainer import FineTuning
from ..text import overflow
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.output import note_synthetic
from ..text.sources import unless_empty
from ..text.vocabulary import normalized
from .config import LabelledConfig, PretrainedClassifierConfig
from .corpus import find
from .data import SHARED_COLUMNS, Example, Examples, as_one, checked_size, numbered, targets_of
from .trainer import Classifier

_COLUMNS = {"ids": "i", "types": "i", **SHARED_COLUMNS}


class Batch(NamedTuple):
    inputs: Inputs
    targets: Tensor  # [B, labels + 1]; the last column is for unseen labels


class Texts(Examples):
    """An example's features are its tokens' ids and types."""

    def __init__(self, corpus: Corpus[LabelledConfig], tokens: Tokens, labels: list[str]) -> None:
        arrays = corpus.arrays(_COLUMNS, _tokenised, tokens, labels)
        Tokenised.__init__(self, corpus, arrays, lack="no labelled text")
        self.labels, self.lengths = labels, arrays.columns[0].lengths
        marks = _marks(tokens, corpus.settings)
        self.report_cut(arrays.columns[2].values, tokens.max_len - marks, tokens.max_len)

    def __getitem__(self, index: int) -> Example:
        ids, types, _, text, labels, scores = (column[index] for column in self.arrays.columns)
        return Example(text.tobytes().decode(), labels, scores, (ids, types))


def _marks(tokens: Tokens, data: LabelledConfig) -> int:
    return tokens.pair_marks if data.text_pair else tokens.marks


def _tokenised(
    corpus: Corpus[LabelledConfig], notes: Notes, tokens: Tokens, labels: list[str]
) -> Rows:
    marks = _marks(tokens, corpus.settings)
    for record, numbers in numbered(corpus, notes, labels):
        size = checked_size(corpus, record, tokens.size_of(record.texts), tokens.max_len, marks)
        text = " ".join(normalized(as_one(record.texts)).split()).encode()
        yield *tokens.cut(*record.texts), size, text, numbers, record.labels.values()


class PretrainedClassifier(FineTuning, Classifier):
    config: PretrainedClassifierConfig  # type: ignore[assignment]

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "banking77")
        assets = self._base_assets("SEQ_CLS", self._labels_of_tasks(self.assets)["labels"])
        return assets | self._labels_of_tasks(assets)

    def build_model(self) -> Any:
        kind = "multi" if self.assets["multilabel"] else "single"
        labels = self.assets["labels"][: self.assets["outputs"][self.task]]
        return self._build("SEQ_CLS", labels, problem_type=f"{kind}_label_classification")

    def eval_data(self, split: str) -> Texts | None:
        corpus, labels = find(self.config.data, split, self.task), self.assets["labels"]
        return unless_empty(lambda: Texts(corpus, self._base.tokens, labels)) if corpus else None

    def _one_pass(self, data: Any, epoch: int) -> Any:
        size = self.config.trainer.batch_size
        return order.bucketed(data.lengths, self.config.seed, epoch, batch_size=size)

    def eval_batches(self, data: Texts) -> Iterable[Sequence[int]]:
        size = self.config.trainer.eval_batch_size or self.config.trainer.batch_size
        return order.bucketed(data.lengths, 0, 0, batch_size=size)

    def collate(self, examples: list[Example]) -> Any:
        inputs = self._base.tokens.inputs([example.features for example in examples])
        return Batch(inputs, targets_of(examples, len(self.assets["labels"])))

    def _choices(self, model: Any) -> list[int]:
        known: list[int] = self.assets["task_labels"][self.task]
        return known if self.config.data.task_known else list(range(model.config.num_labels))

    def _logits(self, model: nn.Module, batch: Any) -> Tensor:
        logits = self._forward(model, batch.inputs)
        return logits[:, self._columns(model)] if self.config.data.task_known else logits

    _deciding_logits = _logits

    def loss(self, model: Any, batch: Any) -> Any:
        targets = batch.targets[:, self._columns(model)]
        return self._loss(self._logits(model, batch), targets, self.config.model.label_smoothing)

    def _features(self, rows: list[Sequence[str]]) -> Iterator[Any]:
        tokens, data = self._base.tokens, self.config.data
        marks = _marks(tokens, data)
        overflow.check_inputs([*map(tokens.size_of, rows)], tokens.max_len, data.overflow, marks)
        return (tokens.cut(*texts) for texts in rows)
