"""Training, scoring and using the tagger."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from reprotrain import Trainer, on_host, order, to_device
from reprotrain.log import log

from ..text import overflow
from ..text.derived import from_assets
from ..text.labels import grown_labels
from ..text.output import note_synthetic, suggest_next
from ..text.scripts import UNSPACED, by_character, finest_split
from ..text.sources import unless_empty
from ..text.vocabulary import normalized, split_words
from .config import TaggerConfig
from .conll import read_untagged
from .data import VOCABULARIES, Batch, Example, Numberer, Sentences, contents, find
from .model import BiLstmCrf
from .spans import scheme_of, scores, spans_of

Scored = tuple[float, list[tuple[list[str], list[str]]]]  # summed loss; predicted and gold tags
_LONGEST_WORD = 6  # characters without spaces. More are likely to be several words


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
        return order.bucketed(
            data.lengths, self.config.seed, epoch, batch_size=self.config.trainer.batch_size
        )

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
        pairs = [pair for _, pairs in outputs for pair in pairs]
        loss = math.fsum(loss for loss, _ in outputs) / sum(len(gold) for _, gold in pairs)
        return {"loss": loss, **scores(pairs, self.assets["labels"])}

    def read_inputs(self, path: Path) -> Iterable[str | list[str]]:
        return read_untagged(path, self.config.data, set(self.assets["labels"]))

    def predict(self, model: BiLstmCrf, inputs: list[str | list[str]]) -> list[dict[str, Any]]:
        """Tag texts, or lists of words. Every word gets a tag: a long sentence goes in pieces."""
        sentences = words_in(inputs, self.assets["forms"])
        if self.config.data.overflow == "error":
            overflow.check_inputs([*map(len, sentences)], self.config.model.max_len, "error")
        room, outputs = self.config.model.max_len - 2, []
        for words in sentences:
            tags = []
            for at in range(0, len(words), room):
                example = Example([*map(normalized, words[at : at + room])], [])
                batch = to_device(self.collate([example]), self.device)
                tags += self._tags(model, model(batch), batch)[0]
            outputs.append(tagged(words, tags, self.assets["labels"]))
        return outputs

    def on_finish(self, model: BiLstmCrf, result: Mapping[str, Any]) -> None:
        data = self.eval_data("test") or self.eval_data("valid")
        suggest_next(result, " ".join(data[0].words)[:200] if data else None)

    def _tags(self, model: BiLstmCrf, emissions: Tensor, batch: Batch) -> list[list[str]]:
        return [
            [self.assets["labels"][tag] for tag in path]
            for path in model.crf.decode(emissions, batch.lengths)
        ]


def words_in(inputs: list[str | list[str]], forms: Collection[str] = ()) -> list[list[str]]:
    """Texts are split as finely as the training data's `forms` show that it was."""
    is_ascii = all(text.isascii() for text in inputs if isinstance(text, str))
    split = None if is_ascii else finest_split(forms)
    sentences = [_words_of(x, split) if isinstance(x, str) else x for x in inputs]
    words = (w for x, each in zip(inputs, sentences, strict=True) if x is not each for w in each)
    if long := next((w for w in words if _is_several_words(w) and w not in forms), None):
        log.warning(
            f"'{long[:40]}' is tagged as one word. Put spaces between the words of such a "
            "text, as the training data has them on lines of their own."
        )
    return sentences


def _words_of(text: str, split: Callable[[str], list[str]] | None) -> list[str]:
    words = split_words(text)
    return [piece for word in words for piece in split(word)] if split else words


def _is_several_words(word: str) -> bool:
    return bool(UNSPACED.search(word)) and len(by_character(word)) > _LONGEST_WORD


def tagged(words: list[str], tags: list[str], labels: list[str]) -> dict[str, Any]:
    """What `predict` gives for a sentence."""
    scheme = scheme_of(labels)
    spans = [
        {"start": start, "end": end, "label": kind}
        for start, end, kind in spans_of(tags, scheme)
        if scheme[tags[start]][0]
    ]
    return {"tokens": words, "tags": tags, "spans": spans}
