"""Training, scoring and using the tagger."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from reprotrain import Trainer, on_host, order, to_device
from reprotrain.findings import Findings, class_table
from reprotrain.log import log

from ..text import overflow
from ..text.batching import enough_batches
from ..text.derived import from_assets
from ..text.inputs import Input, placed
from ..text.labels import grown_labels
from ..text.output import note_synthetic, suggest_next
from ..text.sources import unless_empty
from ..text.vocabulary import normalized
from .config import TaggerConfig
from .conll import read_untagged
from .data import (
    VOCABULARIES,
    Batch,
    Example,
    Numberer,
    Sentences,
    contents,
    find,
    whole_words,
    windows,
)
from .model import BiLstmCrf
from .running_text import Splitter, as_input, tagged
from .spans import Tags, findings, scores

Scored = tuple[float, list[tuple[list[str], Any]]]  # summed loss; each example's tags, and itself


class Tagger(Trainer):
    config: TaggerConfig
    name = "tagger"
    unit = "tokens"

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "wnut17")
        known, tags = {key: self.assets.get(key, []) for key in VOCABULARIES}, {}
        for task in self.config.trainer.tasks:
            if corpus := find(self.config.data, "train", task):
                found = corpus.value(contents)
                known = {key: list(dict.fromkeys([*known[key], *found[key]])) for key in known}
                tags[task] = found["tags"]
        return known | grown_labels(self.assets, tags)

    @from_assets
    def _numberer(self) -> Numberer:
        return Numberer(self.assets)

    @from_assets
    def _splitter(self) -> Splitter:
        return Splitter(self.assets["forms"])

    def build_model(self) -> BiLstmCrf:
        forms, words, characters = (len(self.assets[key]) for key in VOCABULARIES)
        model = BiLstmCrf(
            forms, words, characters, self.assets["outputs"][self.task], self.config.model
        )
        if model.memory is not None:
            self.register("memory", model.memory, merge=model.memory.merge)
        return model

    def on_epoch_start(self, model: BiLstmCrf) -> None:
        if model.memory is not None:
            model.memory.empty()

    def train_data(self) -> Sentences | None:
        return self.eval_data("train")

    def eval_data(self, split: str) -> Sentences | None:
        corpus = find(self.config.data, split, self.task)
        labels, max_len = self.assets["labels"], self.config.model.max_len
        return unless_empty(lambda: Sentences(corpus, labels, max_len)) if corpus else None

    def batches(self, data: Sentences, epoch: int) -> Iterable[Sequence[int]]:
        seed, size = self.config.seed, self.config.trainer.batch_size
        one_pass = functools.partial(order.bucketed, data.lengths, seed, batch_size=size)
        return enough_batches(self.config, epoch, one_pass)

    def eval_batches(self, data: Sentences) -> Iterable[Sequence[int]]:
        size = self.config.trainer.eval_batch_size or self.config.trainer.batch_size
        return order.bucketed(data.lengths, 0, 0, batch_size=size)

    def collate(self, examples: list[Example]) -> Batch:
        return self._numberer.batch(examples)

    def counts(self, batch: Batch) -> int:
        return int(on_host(batch.lengths).sum())

    def loss(self, model: BiLstmCrf, batch: Batch) -> Tensor:
        losses: Tensor = model.crf(model(batch), batch.tags, batch.lengths)
        return losses.sum() / self.counts(batch)

    def eval_step(self, model: BiLstmCrf, batch: Batch) -> Scored:
        emissions = model(batch)
        # A tag that the model lacks counts as an error, and stands as tag 0 in the loss.
        tags = batch.tags.masked_fill((batch.tags < 0) | (batch.tags >= emissions.shape[2]), 0)
        loss = model.crf(emissions, tags, batch.lengths).sum().item()
        return loss, list(zip(self._tags(model, emissions, batch), batch.gold, strict=True))

    def score(self, outputs: list[Scored]) -> dict[str, float]:
        _, pairs = _joined(outputs)
        loss = math.fsum(loss for loss, _ in outputs) / sum(len(gold) for _, gold in pairs)
        return {"loss": loss, **scores(pairs, self.assets["labels"])}

    def _reprotrain_findings(self, model: Any, outputs: list[Scored], examples: Any) -> Findings:
        return findings(*_joined(outputs), self.assets["labels"], self.config.validation.metric)

    def read_inputs(self, path: Path) -> Iterator[Input]:
        inputs = read_untagged(path, self.config.data, set(self.assets["labels"]))
        return (as_input(each, row) for row, each in enumerate(inputs, 1))

    def predict(self, model: Any, inputs: list[Any]) -> list[dict[str, Any]]:
        """Tag texts, or lists of words. Every word gets a tag: a long sentence goes in pieces."""
        sentences = self._splitter.words_in(inputs)
        tags = self._tag_all(model, [[*map(normalized, words)] for words in sentences])
        answers = map(tagged, inputs, sentences, tags, itertools.repeat(self.assets["labels"]))
        return [*map(placed, inputs, answers)]

    def _tag_all(self, model: Any, sentences: list[list[str]]) -> Iterator[list[str]]:
        max_len = self.config.model.max_len
        if self.config.data.overflow == "error":
            overflow.check_inputs([*map(len, sentences)], max_len, "error")
        for words in sentences:
            parts = (Example(words[part], []) for part in windows(whole_words(words), max_len - 2))
            batches = (to_device(self.collate([part]), self.device) for part in parts)
            yield [tag for batch in batches for tag in self._tags(model, model(batch), batch)[0]]

    def on_finish(self, model: BiLstmCrf, result: Mapping[str, Any]) -> None:
        if metrics := result["metrics"]["test"] or result["metrics"]["valid"]:
            log.info(class_table(metrics))
        data = self.eval_data("test") or self.eval_data("valid")
        suggest_next(result, " ".join(data[0].words)[:200] if data else None)

    def _tags(self, model: BiLstmCrf, emissions: Tensor, batch: Batch) -> list[list[str]]:
        return [
            [self.assets["labels"][tag] for tag in path]
            for path in model.crf.decode(emissions, batch.lengths)
        ]


def _joined(outputs: list[Scored]) -> tuple[list[list[str]], list[Tags]]:
    """Put each sentence's windows together again, so that a span which crosses two is one."""
    sentences: dict[int, tuple[list[str], list[str], list[str]]] = {}
    for given, due in sorted((p for _, ps in outputs for p in ps), key=lambda pair: pair[1].place):
        whole = sentences.setdefault(due.place[0], ([], [], []))
        for column, part in zip(whole, (due.words, given, due.tags), strict=True):
            column += part
    return [each[0] for each in sentences.values()], [each[1:] for each in sentences.values()]
