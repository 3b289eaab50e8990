"""Training, scoring and using the text classifier."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.nn import functional as F

from reprotrain import ReprotrainError, Trainer, order, to_device
from reprotrain.lines import read_lines
from reprotrain.log import log

from ..text import overflow
from ..text.derived import from_assets
from ..text.labels import grown_labels
from ..text.output import note_synthetic, suggest_next
from ..text.sources import unless_empty
from ..text.tables import is_table, read_table
from .config import ClassifierConfig
from .corpus import checked_labels, fields_of, find
from .data import Batch, Example, Examples, batch_of, extended_ngrams, is_unspaced
from .features import Featurizer
from .label_lines import MARKED
from .model import Ensemble
from .scores import label_table, scores


class Classifier(Trainer):
    config: ClassifierConfig
    name = "textcat"
    unit = "texts"

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "banking77")
        model, known = self.config.model, self.assets.get("bag", {})
        bag = {key: list(map(int, known.get(key, []))) for key in ("hashes", "counts", "totals")}
        labels = self._labels_of_tasks()
        found = (find(self.config.data, "train", task) for task in self.config.trainer.tasks)
        corpora = [corpus for corpus in found if corpus]
        unspaced = self.assets.get("unspaced", False) or any(
            corpus.value(is_unspaced) for corpus in corpora
        )
        for corpus in corpora:
            bag = corpus.value(extended_ngrams, bag, model.max_len, model.ngrams, unspaced)
        script = {"unspaced": True} if unspaced else {}
        return labels | script | {"bag": {k: np.array(v, np.uint32) for k, v in bag.items()}}

    def _labels_of_tasks(self) -> dict[str, Any]:
        labels, multilabel = {}, self.config.data.multilabel or self.assets.get("multilabel", False)
        for task in self.config.trainer.tasks:
            if corpus := find(self.config.data, "train", task):
                labels[task], several = checked_labels(corpus)
                multilabel = multilabel or several
        grown = grown_labels(self.assets, labels)
        if len(grown["labels"]) < (1 if multilabel else 2):
            raise ReprotrainError(
                f"The training data has only the labels {grown['labels']}. Is data.label right?"
            )
        return {**grown, "multilabel": multilabel}

    @from_assets
    def _featurize(self) -> Featurizer:
        return Featurizer(self.assets["bag"], self.assets.get("unspaced", False))

    def build_model(self) -> Ensemble:
        ngrams, labels = len(self.assets["bag"]["hashes"]), self.assets["outputs"][self.task]
        return Ensemble(ngrams, labels, self.config.model)

    def train_data(self) -> Examples | None:
        return self.eval_data("train")

    def eval_data(self, split: str) -> Examples | None:
        corpus = find(self.config.data, split, self.task)
        labels, max_len = self.assets["labels"], self.config.model.max_len
        return (
            unless_empty(lambda: Examples(corpus, self._featurize, labels, max_len))
            if corpus
            else None
        )

    def batches(self, data: Examples, epoch: int) -> Iterable[Sequence[int]]:
        growth, full = self.config.batch_growth, self.config.trainer.batch_size
        if growth.start is None:
            return super().batches(data, epoch)
        indices, batches, at = order.permutation(len(data), "order", self.config.seed, epoch), [], 0
        while at < len(data):  # the size follows the examples seen, so it needs no state
            grown = min(1.0, (epoch - 1 + at / len(data)) / growth.epochs)
            size = round(growth.start * math.pow(full / growth.start, grown))
            batches.append(indices[at : at + size].tolist())
            at += size
        return batches

    def collate(self, examples: list[Example]) -> Batch:
        return batch_of(examples, len(self.assets["labels"]))

    def _choices(self, model: Ensemble) -> list[int]:
        known: list[int] = self.assets["task_labels"][self.task]
        return known if self.config.data.task_known else list(range(model.labels))

    def _columns(self, model: Any) -> Any:
        """The same as an index. A list would be copied to a GPU with a wait."""
        return to_device(torch.tensor(self._choices(model)), self.device)

    def _logits(self, model: Ensemble, batch: Batch) -> Tensor:
        logits: Tensor = model(batch)
        return logits[:, :, self._columns(model)] if self.config.data.task_known else logits

    def _deciding_logits(self, model: Ensemble, batch: Batch) -> Tensor:
        return model.combined(self._logits(model, batch))

    def _loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if self.assets["multilabel"]:
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(
                targets
            )
        return F.cross_entropy(logits, targets, label_smoothing=smoothing)

    def loss(self, model: Ensemble, batch: Batch) -> dict[str, Tensor]:
        """Each member has a loss of its own, so that neither leaves the work to the other."""
        (encoder, bag), targets = self._logits(model, batch), batch.targets[:, self._columns(model)]
        smoothing = self.config.model.label_smoothing
        return {"encoder": self._loss(encoder, targets, smoothing), "bag": self._loss(bag, targets)}

    def distribution(self, model: Ensemble, batch: Batch) -> Distribution:
        kind = Bernoulli if self.assets["multilabel"] else Categorical
        return kind(logits=self._logits(model, batch))

    def _decide(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores, and a mask of the labels that are given."""
        if self.assets["multilabel"]:
            return logits.sigmoid(), logits.sigmoid() >= self.config.model.threshold
        return logits.softmax(1), F.one_hot(logits.argmax(1), logits.shape[1]).bool()

    def eval_step(self, model: Ensemble, batch: Batch) -> tuple[float, Tensor, Tensor]:
        logits, targets = self._deciding_logits(model, batch), batch.targets
        chosen = torch.zeros_like(targets, dtype=torch.bool)
        chosen[:, self._choices(model)] = self._decide(logits)[1]
        likeliest = F.one_hot(targets.argmax(1), targets.shape[1]).bool()
        gold = targets >= 0.5 if self.assets["multilabel"] else likeliest
        loss = self._loss(logits, targets[:, self._choices(model)]).item() * len(targets)
        return loss, chosen.cpu(), gold.cpu()

    def score(self, outputs: list[tuple[float, Tensor, Tensor]]) -> dict[str, float]:
        losses, chosen, gold = zip(*outputs, strict=True)
        loss = math.fsum(losses) / sum(map(len, gold))
        return {"loss": loss, **scores(torch.cat(chosen), torch.cat(gold), self.assets["labels"])}

    def read_inputs(self, path: Path) -> Iterator[str]:
        data = self.config.data
        if not is_table(path):
            return (MARKED.sub("", line) for line in read_lines(path, data.encoding))
        try:
            records = list(read_table(path, fields_of(data), data))
        except ReprotrainError:  # it need not have labels
            records = list(read_table(path, fields_of(data)[:1], data))
        return (values[0] for _, values in records)

    def predict(self, model: Ensemble, inputs: list[str]) -> list[dict[str, Any]]:
        texts, max_len = [*map(self._featurize.split, inputs)], self.config.model.max_len
        overflow.check_inputs([*map(len, texts)], max_len, self.config.data.overflow)
        examples = (Example("", [], [], self._featurize(each[: max_len - 2])) for each in texts)
        batches = (to_device(self.collate([example]), self.device) for example in examples)
        return [self._prediction_for(model, batch) for batch in batches]

    def _prediction_for(self, model: Ensemble, batch: Batch) -> dict[str, Any]:
        """For one text at a time, so that its scores owe nothing to its neighbours."""
        names = [self.assets["labels"][label] for label in self._choices(model)]
        values, given = (
            row[0].tolist() for row in self._decide(self._deciding_logits(model, batch))
        )
        labels = [name for name, is_given in zip(names, given, strict=True) if is_given]
        scored = {name: round(value, 7) for name, value in zip(names, values, strict=True)}
        return {"label": labels if self.assets["multilabel"] else labels[0], "scores": scored}

    def on_finish(self, model: Ensemble, result: Mapping[str, Any]) -> None:
        if metrics := result["metrics"]["test"] or result["metrics"]["valid"]:
            log.info(label_table(metrics))
        data = self.eval_data("test") or self.eval_data("valid")
        suggest_next(result, data[0].text[:200] if data else None)
