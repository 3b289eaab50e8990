"""AllenNLP's transformer ELMo. Shapes: B rows, T tokens, U different spellings, H width."""

import math

import torch
from torch import Tensor, nn

from ..layers.bilstm import reverse
from ..layers.softmax_loss import softmax_loss
from ..text.batching import token_places
from .config import TransformerConfig
from .data import Batch
from .sampled_softmax import sampled_softmax_loss
from .spelling import BYTE_IDS
from .stack import Cache, Stack, check_length


class TokenEncoder(nn.Module):
    """Bytes, convolutions, max-pooling, highway layers, a projection and layer norm."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        inner = sum(config.filters)
        self.embedding = nn.Embedding(BYTE_IDS, config.byte_width)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(config.byte_width, filters, width)
            for width, filters in enumerate(config.filters, 1)
        )
        highways = [nn.Linear(inner, 2 * inner) for _ in range(config.highway_layers)]
        for layer in highways:
            nn.init.ones_(layer.bias[inner:])  # start by carrying the input through
        self.highways = nn.ModuleList(highways)
        self.projection = nn.Linear(inner, config.width)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, spellings: Tensor) -> Tensor:
        """[U, 50] -> [U, H]"""
        embedded = self.embedding(spellings).mT
        x = torch.cat([conv(embedded).max(2).values for conv in self.convolutions], 1).relu()
        for layer in self.highways:
            change, carry = layer(x).chunk(2, 1)
            x = torch.lerp(change.relu(), x, carry.sigmoid())
        encoded: Tensor = self.norm(self.projection(x))
        return encoded


class Elmo(nn.Module):
    def __init__(self, words: int, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = TokenEncoder(config)
        self.rightward = Stack(config, classic=True)
        self.leftward = Stack(config, classic=True)
        self.softmax = nn.Linear(config.width, words)
        nn.init.normal_(self.softmax.weight, std=1 / math.sqrt(config.width))
        nn.init.zeros_(self.softmax.bias)

    def embed(self, batch: Batch) -> Tensor:
        return nn.functional.embedding(batch.forms, self.encoder(batch.spellings))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Two of [B, T, H]: place t has seen the tokens up to t, and those from t on."""
        check_length(batch.tokens.shape[1], self.config.max_len)
        x = self.embed(batch)
        return self.rightward(x), reverse(self.leftward(reverse(x, batch.lengths)), batch.lengths)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The mean loss of each direction."""
        rightward, leftward = self(batch)
        scored = token_places(batch.lengths, batch.tokens.shape[1] - 1, less=1)
        return {
            "forward": self._loss(rightward[:, :-1][scored], batch.tokens[:, 1:][scored]),
            "backward": self._loss(leftward[:, 1:][scored], batch.tokens[:, :-1][scored]),
        }

    def next_logits(self, batch: Batch, cache: Cache) -> Tensor:
        logits: Tensor = self.softmax(self.rightward(self.embed(batch), cache)[0, -1])
        return logits

    def _loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        weight, bias = self.softmax.weight, self.softmax.bias
        if self.training and self.config.samples < len(weight):  # else sampling would save nothing
            return sampled_softmax_loss(hidden, weight, bias, targets, self.config.samples)
        return softmax_loss(hidden, weight, bias, targets)[0] / len(targets)
