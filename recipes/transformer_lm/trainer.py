"""Training, scoring and sampling a language model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from reprotrain import ReprotrainError, Trainer, order, to_device
from reprotrain.findings import Findings, Mistake
from reprotrain.log import log

from ..text import overflow
from ..text.batching import enough_batches
from ..text.derived import from_assets
from ..text.fields import text_field
from ..text.inputs import placed, read_rows
from ..text.output import note_synthetic, suggest_next
from ..text.rows import Lines
from ..text.sources import unless_empty
from ..text.tables import is_table
from ..text.vocabulary import Vocabulary
from .causal import CausalModel
from .chats import refuse_chats
from .config import LanguageModelConfig
from .corpus import extended_vocabulary, find
from .data import Batch, Piece, Pieces, batch_of, shown
from .elmo import Elmo
from .generation import continuation, numbered


class LanguageModel(Trainer):
    config: LanguageModelConfig
    name = "transformer_lm"
    unit = "tokens"

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "tinyshakespeare")
        check_fisher(self.config)
        asset = self.assets.get("vocabulary")
        for task in self.config.trainer.tasks:
            if corpus := find(self.config.data, "train", task):
                refuse_chats(corpus.files[0], corpus.settings)
                asset = extended_vocabulary(corpus, asset, self.config.vocabulary)
        return {"vocabulary": asset}

    @from_assets
    def _words(self) -> Vocabulary:
        return Vocabulary(self.assets["vocabulary"])

    def build_model(self) -> CausalModel | Elmo:
        kind = Elmo if self.config.model.kind == "elmo" else CausalModel
        return kind(len(self._words), self.config.model)

    def train_data(self) -> Pieces | None:
        return self.eval_data("train")

    def eval_data(self, split: str) -> Pieces | None:
        corpus = find(self.config.data, split, self.task)
        return (
            unless_empty(lambda: Pieces(corpus, self._words, self.config.model)) if corpus else None
        )

    def batches(self, data: Pieces, epoch: int) -> Iterable[Sequence[int]]:
        config = self.config
        sizes = {"batch_size": config.trainer.batch_size, "max_tokens": config.data.max_tokens}
        return enough_batches(
            config, epoch, lambda number: order.bucketed(data.lengths, config.seed, number, **sizes)
        )

    def eval_batches(self, data: Pieces) -> Iterable[Sequence[int]]:
        size, tokens = self.config.trainer.eval_batch_size, self.config.data.max_tokens
        return order.bucketed(data.lengths, 0, 0, batch_size=size, max_tokens=tokens)

    def collate(self, examples: list[Piece]) -> Batch:
        return batch_of(examples)

    def counts(self, batch: Batch) -> int:
        return batch.targets

    def loss(self, model: CausalModel | Elmo, batch: Batch) -> Tensor:
        directions = model.losses(batch)
        if len(directions) == 1:
            return directions["forward"]
        for name, loss in directions.items():
            self.log(f"{name}_loss", loss, batch.targets)
        return torch.stack(list(directions.values())).mean()

    def distribution(self, model: CausalModel, batch: Batch) -> Categorical | None:
        """Only on request: the empirical Fisher needs no logits held whole."""
        if self.config.trainer.ewc_fisher != "model":
            return None
        return Categorical(logits=model(batch.tokens[:, :-1]))  # one example has no padding

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(metrics["loss"] - metrics.get("ewc", 0.0), 700))}

    def _reprotrain_findings(self, model: Any, outputs: Any, examples: list[Any]) -> Findings:
        """A batch has only its mean loss, so each piece is scored again by itself."""
        batches = (to_device(self.collate([piece]), self.device) for piece in examples)
        losses = [(self.loss(model, batch).item(), batch.targets) for batch in batches]
        mistakes = [
            Mistake(loss, {"loss": f"{loss:.3g}", "text": self._shown(piece)})
            for (loss, _), piece in zip(losses, examples, strict=True)
        ]
        sums = [(loss * count, count) for loss, count in losses]
        return Findings("loss", sums, lambda totals: totals[0] / totals[1], mistakes)

    def _shown(self, piece: Any) -> str:
        return shown(self._words, piece)

    def read_inputs(self, path: Path) -> Iterable[Any]:
        data = self.config.data
        lines, fields = Lines(path, data.encoding, data.sheet), [text_field(data.text)]
        return read_rows(lines, fields, data) if is_table(path) else numbered(lines)

    def predict(self, model: CausalModel | Elmo, inputs: list[Any]) -> list[Any]:
        sizes = [len(self._words.split(prompt)) for prompt in inputs]
        overflow.check_inputs(sizes, self.config.model.max_len, self.config.data.overflow)
        texts = (continuation(model, self._words, p, self.config) for p in numbered(inputs))
        return [*map(placed, inputs, texts)]

    def on_finish(self, model: CausalModel | Elmo, result: Mapping[str, Any]) -> None:
        prompt = "Say hello." if self.assets.get("chat") else ""
        log.info(f"\nA sample:\n{self.predict(model, [prompt])[0]}\n")
        suggest_next(result, prompt or "The")


def check_fisher(config: LanguageModelConfig) -> None:
    wants_the_models = config.trainer.ewc_lambda and config.trainer.ewc_fisher == "model"
    if wants_the_models and config.model.kind == "elmo":
        raise ReprotrainError("ELMo has only trainer.ewc_fisher=empirical.")
