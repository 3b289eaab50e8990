"""The causal language model, with tied embeddings."""

import math

from torch import Tensor, nn

from ..layers.softmax_loss import softmax_loss
from ..text.batching import token_places
from .config import TransformerConfig
from .data import Batch
from .stack import Cache, Stack, check_length

_GAIN = 1.732  # on torch's initial weights, so that a layer keeps its input's variance


class CausalModel(nn.Module):
    def __init__(self, words: int, config: TransformerConfig) -> None:
        super().__init__()
        self.max_len = config.max_len
        self.embedding = nn.Embedding(words, config.width)
        self.stack = Stack(config, classic=False)
        nn.init.normal_(self.embedding.weight, std=0.5 * math.pow(config.width, -0.5))
        for name, parameter in self.stack.named_parameters():
            if name.endswith("_out.weight"):  # each block starts out close to the identity
                parameter.detach().mul_(0.1)
            elif name.endswith("_in.weight"):
                parameter.detach().mul_(_GAIN)

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, T] -> the logits of each next token, [B, T, V]."""
        return nn.functional.linear(self.stack(self.embedding(tokens)), self.embedding.weight)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The mean loss of each direction: here, one."""
        check_length(batch.tokens.shape[1], self.max_len)
        hidden, targets = self.stack(self.embedding(batch.tokens[:, :-1])), batch.tokens[:, 1:]
        if batch.targets < targets.numel():
            scored = token_places(batch.lengths, targets.shape[1], less=1)
            hidden, targets = hidden[scored], targets[scored]
        total, _, _ = softmax_loss(
            hidden.flatten(0, -2), self.embedding.weight, None, targets.flatten()
        )
        return {"forward": total / batch.targets}

    def next_logits(self, batch: Batch, cache: Cache) -> Tensor:
        """[V], after the last token of a batch of one row."""
        hidden: Tensor = self.stack(self.embedding(batch.tokens), cache)[0, -1]
        return self.embedding.weight @ hidden
