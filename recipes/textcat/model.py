"""spaCy's ensemble: a convolutional encoder with attention, and a bag of n-grams.

Shapes: B texts, N tokens in all of them, H width, L labels.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reprotrain import on_host, to_device

from ..layers.precision import widened
from ..text.batching import length_mask, token_places
from .config import EnsembleConfig
from .data import Batch
from .features import ATTRIBUTES


def _unique(ids: Tensor, device: torch.device) -> list[Tensor]:
    """The distinct ids, so that a gradient holds each row once, and each id's place among them."""
    return list(to_device(ids.unique(return_inverse=True), device))


class Maxout(nn.Module):
    def __init__(self, inputs: int, config: EnsembleConfig) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, config.pieces * config.width)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.width = config.width

    def forward(self, x: Tensor) -> Tensor:
        best = functools.reduce(torch.maximum, self.linear(x).split(self.width, 1))
        output: Tensor = self.dropout(self.norm(best))
        return output


class Encoder(nn.Module):
    def __init__(self, config: EnsembleConfig) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Embedding(config.rows, config.width, sparse=True)
        nn.init.uniform_(self.table.weight, -0.1, 0.1)
        self.mix = Maxout((ATTRIBUTES + 1) * config.width, config)
        self.layers = nn.ModuleList(Maxout(3 * config.width, config) for _ in range(config.layers))
        self.query = nn.Parameter(torch.zeros(config.width))

    def forward(self, batch: Batch) -> Tensor:
        """[B, H]"""
        hashes = torch.cat([on_host(batch.attributes).flatten(), on_host(batch.pieces)])
        rows, places = _unique(hashes % self.config.rows, batch.pieces.device)
        vectors, split = self.table(rows), batch.attributes.numel()
        attributes = F.embedding(places[:split], vectors).view(len(batch.attributes), -1)
        pieces = F.embedding_bag(places[split:], vectors, batch.piece_offsets, mode="mean")
        x = torch.cat([attributes, pieces], 1)
        x = self.mix(x * F.dropout(x.new_ones(len(x), 1), self.config.word_dropout, self.training))

        present = length_mask(batch.lengths, int(on_host(batch.lengths).max()))  # [B, T]
        tokens = token_places(batch.lengths, present.shape[1])
        joined = (tokens[1][1:, None] > 0).to(x.dtype)  # [N - 1, 1]: neighbours in one text
        for layer in self.layers:
            before, after = (
                F.pad(x[:-1] * joined, (0, 0, 1, 0)),
                F.pad(x[1:] * joined, (0, 0, 0, 1)),
            )
            x = x + layer(torch.cat([before, x, after], 1))

        # spaCy adds these up with atomic operations on a GPU, in whatever order threads arrive.
        texts = x.new_zeros(*present.shape, x.shape[1]).index_put(tokens, x)  # [B, T, H]
        attention = (texts @ self.query).masked_fill(~present, -torch.inf).softmax(1)
        return torch.bmm(attention[:, None], texts)[:, 0]


class Ensemble(nn.Module):
    def __init__(self, ngrams: int, labels: int, config: EnsembleConfig) -> None:
        super().__init__()
        self.config, self.labels = config, labels
        self.encoder = Encoder(config)
        self.output = nn.Linear(config.width, labels)
        self.bag = nn.Embedding.from_pretrained(
            torch.zeros(ngrams, labels), freeze=False, sparse=True
        )
        self.bag_bias = nn.Parameter(torch.zeros(labels))

    def forward(self, batch: Batch) -> Tensor:
        """Each member's logits, [2, B, L]: the encoder's, then the bag's."""
        pooled = F.dropout(self.encoder(batch), self.config.dropout, self.training)
        rows, places = _unique(on_host(batch.ngrams), batch.ngrams.device)
        weights = F.dropout(batch.ngram_weights, self.config.ngram_dropout, self.training)
        weights = weights.to(self.bag_bias.dtype)
        bag = F.embedding_bag(
            places,
            self.bag(rows),
            batch.ngram_offsets,
            mode="sum",
            per_sample_weights=weights,
        )
        return torch.stack(
            [widened(self.output(pooled)), (widened(bag) + self.bag_bias) * self.config.bag_scale]
        )

    def combined(self, logits: Tensor) -> Tensor:
        return torch.lerp(logits[0], logits[1], self.config.bag_share)
