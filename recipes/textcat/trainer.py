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
from reprotrain.findings import Findings, class_table
from reprotrain.log import log

from ..text import overflow
from ..text.batching import enough_batches
from ..text.derived import from_assets
from ..text.inputs import Input, holds_a_table, placed, read_rows
from ..text.labels import grown_labels
from ..text.output import note_synthetic, suggest_next
from ..text.rows import Lines
from ..text.sources import unless_empty
from .config import ClassifierConfig
from .corpus import checked_labels, fields_of, find
from .data import Batch, Example, Examples, as_one, batch_of, extended_ngrams, is_unspaced
from .features import Featurizer
from .label_lines import MARKED
from .model import Ensemble
from .scores import findings, scores

Scored = tuple[float, Tensor, Tensor, Tensor]  # summed loss; labels chosen and due; how far off


class Classifier(Trainer):
    config: ClassifierConfig
    name = "textcat"
    unit = "texts"

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "banking77")
        model, known = self.config.model, self.assets.get("bag", {})
        bag = {key: list(map(int, known.get(key, []))) for key in ("hashes", "counts", "totals")}
        labels = self._labels_of_tasks(self.assets)
        found = (find(self.config.data, "train", task) for task in self.config.trainer.tasks)
        corpora = [corpus for corpus in found if corpus]
        unspaced = self.assets.get("unspaced", False) or any(
            corpus.value(is_unspaced) for corpus in corpora
        )
        for corpus in corpora:
            bag = corpus.value(extended_ngrams, bag, model.max_len, model.ngrams, unspaced)
        script = {"unspaced": True} if unspaced else {}
        return labels | script | {"bag": {k: np.array(v, np.uint32) for k, v in bag.items()}}

    def _labels_of_tasks(self, known: Mapping[str, Any]) -> dict[str, Any]:
        labels, multilabel = {}, self.config.data.multilabel or self.assets.get("multilabel", False)
        for task in self.config.trainer.tasks:
            if corpus := find(self.config.data, "train", task):
                labels[task], several = checked_labels(corpus)
                multilabel = multilabel or several
        grown = grown_labels(known, labels)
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
        return enough_batches(self.config, epoch, lambda number: self._one_pass(data, number))

    def _one_pass(self, data: Examples, epoch: int) -> Any:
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

    def eval_step(self, model: Ensemble, batch: Batch) -> Scored:
        logits, targets = self._deciding_logits(model, batch), batch.targets
        chosen = torch.zeros_like(targets, dtype=torch.bool)
        values, chosen[:, self._choices(model)] = self._decide(logits)
        likeliest = F.one_hot(targets.argmax(1), targets.shape[1]).bool()
        gold = targets >= 0.5 if self.assets["multilabel"] else likeliest
        loss = self._loss(logits, targets[:, self._choices(model)]).item() * len(targets)
        misses = (values - targets[:, self._choices(model)]).abs().sum(1)
        return loss, chosen.cpu(), gold.cpu(), misses.cpu()

    def score(self, outputs: list[Scored]) -> dict[str, float]:
        losses, chosen, gold, _ = zip(*outputs, strict=True)
        loss = math.fsum(losses) / sum(map(len, gold))
        return {"loss": loss, **scores(torch.cat(chosen), torch.cat(gold), self.assets["labels"])}

    def _reprotrain_findings(
        self, model: Any, outputs: list[Scored], examples: list[Any]
    ) -> Findings:
        chosen, gold, misses = (torch.cat(column) for column in [*zip(*outputs, strict=True)][1:])
        texts, metric = [example.text for example in examples], self.config.validation.metric
        return findings(chosen, gold, misses, texts, self.assets["labels"], metric)

    def read_inputs(self, path: Path) -> Iterator[Input]:
        data = self.config.data
        lines, (*texts, label) = Lines(path, data.encoding, data.sheet), fields_of(data)
        if data.text_pair or holds_a_table(lines, texts):
            return read_rows(lines, texts, data, label, self.assets["labels"])
        return (Input(MARKED.sub("", line), row) for row, line in enumerate(lines, 1))

    def predict(self, model: Any, inputs: list[Any]) -> list[dict[str, Any]]:
        """An input is a text or, with `data.text_pair`, two of them."""
        rows = [[x, *getattr(x, "more", ())] if isinstance(x, str) else x for x in inputs]
        if any(len(texts) != 1 + bool(self.config.data.text_pair) for texts in rows):
            raise ReprotrainError("With data.text_pair an input is two texts, and else one.")
        batches = (self.collate([Example("", [], [], each)]) for each in self._features(rows))
        answers = (self._prediction_for(model, to_device(b, self.device)) for b in batches)
        return [*map(placed, inputs, answers)]

    def _features(self, rows: list[Sequence[str]]) -> Iterator[Any]:
        texts, max_len = [self._featurize.split(as_one(r)) for r in rows], self.config.model.max_len
        overflow.check_inputs([*map(len, texts)], max_len, self.config.data.overflow)
        return (self._featurize(tokens[: max_len - 2]) for tokens in texts)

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
            log.info(class_table(metrics))
        data = self.eval_data("test") or self.eval_data("valid")
        suggest_next(
            result, data[0].text[:200] if data and not self.config.data.text_pair else None
        )
