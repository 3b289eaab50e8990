"""Training, scoring and using the translation model."""

import dataclasses
import functools
import math
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from reprotrain import Trainer, order
from reprotrain.findings import Findings
from reprotrain.log import log

from ..layers.softmax_loss import softmax_loss
from ..text import overflow
from ..text.batching import enough_batches, length_mask, padded
from ..text.derived import from_assets
from ..text.inputs import holds_a_table, placed, read_rows
from ..text.output import note_synthetic, suggest_next
from ..text.rows import Lines
from ..text.sources import unless_empty
from ..text.vocabulary import END, START, UNKNOWN, Vocabulary
from .config import TranslatorConfig
from .data import Pair, Pairs, column_names, fields_of, find, length_key
from .model import Brnn
from .scores import findings, metrics_of, signatures, with_signatures
from .search import beam_search
from .vocabularies import extended_vocabularies


class Batch(NamedTuple):
    source: Tensor  # [B, S]
    lengths: Tensor  # [B]
    inputs: Tensor  # [N], the target tokens step by step
    targets: Tensor  # [N]
    alive: list[int]  # sentences at each step
    texts: list[tuple[str, str]]


class Translator(Trainer):
    config: TranslatorConfig
    name = "nmt_brnn"
    unit = "tokens"

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "multi30k")
        assets, copies = self.assets, self.config.search.copy_unknown
        columns = self._columns
        for task in self.config.trainer.tasks:
            if corpus := find(self.config.data, "train", task, columns):
                assets = corpus.value(extended_vocabularies, assets, self.config.vocabulary, copies)
                columns = columns or corpus.value(column_names)
        return {**with_signatures(self, assets), "_derived_": {"columns": columns}}

    @property
    def _columns(self) -> list[str]:
        return list(self.assets.get("_derived_", {}).get("columns", []))

    @from_assets
    def _words(self) -> tuple[Vocabulary, Vocabulary]:
        return Vocabulary(self.assets["source"]), Vocabulary(self.assets["target"])

    def build_model(self) -> Brnn:
        return Brnn(len(self._words[0]), len(self._words[1]), self.config.model)

    def train_data(self) -> Pairs | None:
        return self.eval_data("train")

    def eval_data(self, split: str) -> Pairs | None:
        corpus = find(self.config.data, split, self.task, self._columns)
        max_len = self.config.model.max_len
        return unless_empty(lambda: Pairs(corpus, self._words, max_len)) if corpus else None

    def batches(self, data: Pairs, epoch: int) -> Iterable[Sequence[int]]:
        size = self.config.trainer.batch_size
        sources, targets = data.lengths
        lengths = length_key(sources, targets, self.config.model.loss_per)
        one_pass = functools.partial(order.bucketed, lengths, self.config.seed, batch_size=size)
        return enough_batches(self.config, epoch, one_pass)

    def eval_batches(self, data: Pairs) -> Iterable[Sequence[int]]:
        """Batch the pairs by length. A large held-out share is thinned evenly, to save time."""
        most = self.config.data.max_held_out
        stride = math.ceil(len(data) / most) if most and data.source.part == "held" else 1
        return [[stride * i for i in batch] for batch in self._by_length(data.lengths[0][::stride])]

    def collate(self, examples: list[Pair]) -> Batch:
        examples = sorted(examples, key=lambda pair: -len(pair.target))
        source, lengths = padded([np.append(pair.source, END) for pair in examples])
        target, sizes = padded([np.concatenate([[START], pair.target, [END]]) for pair in examples])
        steps = length_mask(sizes - 1, target.shape[1] - 1).T  # [T, B]
        inputs, targets = target.T[:-1][steps], target.T[1:][steps]
        texts = [(pair.source_text, pair.target_text) for pair in examples]
        return Batch(source, lengths, inputs, targets, steps.sum(1).tolist(), texts)

    def counts(self, batch: Batch) -> dict[str, int]:
        tokens = len(batch.targets)
        return {
            "loss": tokens if self.config.model.loss_per == "token" else len(batch.source),
            "tokens": tokens,
        }

    def loss(self, model: Brnn, batch: Batch) -> Tensor:
        hidden, output = model(*batch[:3], batch.alive), model.decoder.generator
        smoothing = self.config.model.label_smoothing
        total, nll, hits = softmax_loss(
            hidden, output.weight, output.bias, batch.targets, smoothing
        )
        self.log("nll", nll.mean(), len(nll))
        self.log("accuracy", hits.float().mean(), len(hits))
        return total / self.counts(batch)["loss"]

    def distribution(self, model: Brnn, batch: Batch) -> Categorical | None:
        """Only on request: the empirical Fisher needs no logits held whole."""
        if self.config.trainer.ewc_fisher != "model":
            return None
        return Categorical(logits=model.decoder.generator(model(*batch[:3], batch.alive)))

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(metrics["nll"], 700))} if "nll" in metrics else {}

    def eval_step(self, model: Brnn, batch: Batch) -> dict[str, Any]:
        sources, references = zip(*batch.texts, strict=True)
        return {
            "loss": (self.loss(model, batch).item(), self.counts(batch)["loss"]),
            "texts": list(zip(self._translate(model, sources), references, strict=True)),
            "sources": sources,
        }

    def score(self, outputs: list[dict[str, Any]]) -> dict[str, float]:
        losses, counts = zip(*(output["loss"] for output in outputs), strict=True)
        translations, references = zip(*(pair for o in outputs for pair in o["texts"]), strict=True)
        loss = math.fsum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts)
        return {"loss": loss} | {
            name: min(100.0, metric.corpus_score(translations, [references]).score)
            for name, metric in metrics_of(self, self.assets["target"]).items()
        }

    def _reprotrain_findings(self, model: Brnn, outputs: list[Any], examples: Any) -> Findings:
        rows = [(s, *p) for o in outputs for s, p in zip(o["sources"], o["texts"], strict=True)]
        return findings(rows, metrics_of(self, self.assets["target"]))

    def read_inputs(self, path: Path) -> Iterable[str]:
        data = self.config.data
        lines = Lines(path, data.encoding, data.sheet)
        source, target = fields_of(data, self._columns)
        return read_rows(lines, [source], data, target) if holds_a_table(lines, [source]) else lines

    def predict(self, model: Brnn, inputs: list[str]) -> list[Any]:
        return [*map(placed, inputs, self._translate_all(model, inputs))]

    def _translate_all(self, model: Brnn, inputs: list[str]) -> list[str]:
        sizes = [len(self._words[0].split(text)) for text in inputs]
        overflow.check_inputs(sizes, self.config.model.max_len, self.config.data.overflow)
        batches = [
            rows for b in self._by_length(sizes) if (rows := [i for i in b if inputs[i].strip()])
        ]
        outputs = [""] * len(inputs)

        # A new thread has neither our thread count nor our autocast.
        kind = self.device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def work(rows: list[int]) -> None:
            torch.set_num_threads(self.config.trainer.threads)
            with torch.autocast(*autocast):
                translations = self._translate(model, [inputs[i] for i in rows])
            for row, text in zip(rows, translations, strict=True):
                outputs[row] = text

        if self.device.type != "cpu":
            for rows in batches:
                work(rows)
            return outputs
        # Cores take whole batches, so their number cannot change a bit.
        cores = min(8, (os.cpu_count() or 1) // self.config.trainer.threads)
        with ThreadPoolExecutor(max(1, cores)) as pool:
            list(pool.map(work, reversed(batches)))
        return outputs

    def on_finish(self, model: Brnn, result: Mapping[str, Any]) -> None:
        for name, signature in signatures(self, self.assets["target"]).items():
            log.info(f"sacrebleu's signature for {name}: {signature}")
        data = self.eval_data("test") or self.eval_data("valid")
        pairs = [data[index] for index in range(min(3, len(data)))] if data else []
        for pair, text in zip(
            pairs, self.predict(model, [p.source_text for p in pairs]), strict=True
        ):
            log.info(
                f"\n  source     {pair.source_text}\n  model      {text}\n  reference  "
                f"{pair.target_text}"
            )
        suggest_next(result, pairs[0].source_text[:200] if pairs else None)

    def _by_length(self, lengths: Any) -> list[list[int]]:
        size = self.config.trainer.eval_batch_size or self.config.trainer.batch_size
        indices = np.argsort(lengths, kind="stable").tolist()
        return [indices[at : at + size] for at in range(0, len(indices), size)]

    def _translate(self, model: Brnn, texts: Sequence[str]) -> list[str]:
        (source_words, target_words), max_len = self._words, self.config.model.max_len
        tokens = [source_words.split(text)[: max_len - 2] for text in texts]
        source, lengths = padded([[*source_words.number(words), END] for words in tokens])
        search, learned = self.config.search, target_words.asset
        search = dataclasses.replace(search, max_ratio=search.max_ratio * learned.get("stretch", 1))
        best = beam_search(model, source.to(self.device), lengths.to(self.device), search, max_len)
        known = source_words.ids if learned.get("copies") else None
        return [
            target_words.join(
                _copied(words, place, known)
                if token == UNKNOWN and words
                else target_words.token(token)
                for token, place in zip(hypothesis.tokens, hypothesis.attended, strict=True)
            )
            for words, hypothesis in zip(tokens, best, strict=True)
        ]


def _copied(words: Sequence[str], attended: int, known: Container[str] | None) -> str:
    """A model that learned to copy did so from words that are unknown on both sides."""
    unknown = [at for at, word in enumerate(words) if known is not None and word not in known]
    return words[min(unknown or range(len(words)), key=lambda at: abs(at - attended))]
