"""`model=pretrained`: a fine-tuned causal language model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn import functional as F

from reprotrain import ReprotrainError, order

from ..pretrained.hub import library
from ..pretrained.tokens import Inputs, Tokens
from ..pretrained.trainer import FineTuning
from ..text import overflow
from ..text.derived import from_assets
from ..text.output import note_synthetic
from ..text.sources import unless_empty
from ..text.vocabulary import SPECIALS, START, Vocabulary
from .config import PretrainedLanguageModelConfig, TransformerConfig
from .corpus import find
from .data import Piece, Pieces
from .generation import choose, numbered
from .trainer import LanguageModel

_PADDING = -100  # a target that `cross_entropy` passes over
_CACHE_NAMES = "cache", "past_key_values"  # `transformers` has renamed it


class Batch(NamedTuple):
    inputs: Inputs
    following: Tensor  # [B, T], the token after each
    targets: int


class ModelsWords(Vocabulary):
    """The model's tokens, numbered after our own special ones, as `Pieces` expects."""

    def __init__(self, tokens: Tokens, is_stream: bool) -> None:
        self.own, tokenizer = tokens, tokens.tokenizer
        if (end := tokenizer.eos_token_id) is None:
            raise ReprotrainError(
                "transformer_lm needs a causal model, such as distilbert/distilgpt2, and this "
                "one's tokenizer has no token to end a text."
            )
        start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        line_break = tokens.of("\n")[-1:] if is_stream else []
        self.models_ids = np.array(
            [end, end, start, *(line_break or [end]), *range(len(tokenizer))]
        )

    def __len__(self) -> int:
        return len(self.models_ids)

    @property
    def digest(self) -> str:
        return self.own.digest

    def split(self, text: str) -> Any:
        return self.own.of(text)

    def number(self, tokens: Iterable[Any]) -> list[int]:
        return [SPECIALS + token for token in tokens]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.own.tokenizer.decode(self.models_ids[list(ids)].tolist()))


class PretrainedLanguageModel(FineTuning, LanguageModel):
    config: PretrainedLanguageModelConfig  # type: ignore[assignment]

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "tinyshakespeare")
        return self._base_assets()

    @from_assets
    def _words(self) -> ModelsWords:
        return ModelsWords(self._base.tokens, self.config.data.document == "stream")

    def build_model(self) -> Any:
        architecture = self._base.architecture
        # An encoder such as RoBERTa would load too, and see each token that it is to predict.
        is_encoder = type(architecture) in library("transformers").MODEL_FOR_MASKED_LM_MAPPING
        if is_encoder and not getattr(architecture, "is_decoder", False):
            raise ReprotrainError(
                f"transformer_lm needs a causal model, such as distilbert/distilgpt2, and "
                f"{self.config.model.name} reads in both directions."
            )
        return self._build("CAUSAL_LM")

    def eval_data(self, split: str) -> Pieces | None:
        corpus = find(self.config.data, split, self.task)
        sizes = TransformerConfig(max_len=self._base.tokens.max_len)
        return unless_empty(lambda: Pieces(corpus, self._words, sizes)) if corpus else None

    def collate(self, examples: list[Piece]) -> Any:
        rows = [self._words.models_ids[piece.ids] for piece in examples]
        inputs = self._base.tokens.inputs([row[:-1] for row in rows])
        following = self._base.tokens.inputs([row[1:] for row in rows])["input_ids"]
        present = inputs["attention_mask"].bool()
        return Batch(inputs, following.masked_fill(~present, _PADDING), int(present.sum()))

    def loss(self, model: Any, batch: Any) -> Tensor:
        logits = self._forward(model, batch.inputs)
        return F.cross_entropy(logits.flatten(0, 1), batch.following.flatten())

    def distribution(self, model: Any, batch: Any) -> Categorical | None:
        if self.config.trainer.ewc_fisher != "model":
            return None
        return Categorical(logits=self._forward(model, batch.inputs))

    def predict(self, model: Any, inputs: list[str]) -> list[str]:
        tokens = self._base.tokens
        prompts = [*map(tokens.of, inputs)]
        overflow.check_inputs([*map(len, prompts)], tokens.max_len, self.config.data.overflow)
        outputs = []
        for prompt, ids in zip(numbered(inputs), prompts, strict=True):
            key = "sample", self.config.seed, ascii(prompt), prompt.repeat
            added = self._sampled(model, ids, order.draws(self.config.generation.tokens, *key))
            outputs.append(tokens.tokenizer.decode([*ids, *added]))
        return outputs

    def _sampled(self, model: Any, prompt: Sequence[int], draws: Iterable[Any]) -> list[int]:
        """The model sees the end of a text that is too long."""
        tokens = self._base.tokens
        ids = [*tokens.before, *prompt] or [int(self._words.models_ids[START])]
        given, cache = len(ids), dict[str, Any]()
        fresh = held = min(given, tokens.max_len - 1)  # still to be read, and in the context
        for draw in draws:
            inputs = torch.tensor([ids[-fresh:]], device=self.device)
            mask = inputs.new_ones(1, held)
            output = model(inputs, attention_mask=mask, use_cache=True, **cache)
            logits = output.logits[0, -1, : len(tokens.tokenizer)]
            token = choose(logits, int(draw) / 2**64, self.config.generation)
            if token == tokens.tokenizer.eos_token_id:
                break
            ids.append(token)
            cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
            fresh, held = 1, held + 1
            if held >= tokens.max_len:  # start again from the later half
                cache, fresh, held = {}, tokens.max_len // 2, tokens.max_len // 2
        return ids[given:]
