"""Flair's pooled memory (Akbik et al. 2019): for each word, a pool of its vectors so far.

A forward pass reads the memory as the step began, and only notes what it saw. `merge`
then pools the notes in shard order. So the result owes nothing to where a shard ran, and
evaluation, which notes nothing, cannot change what a later evaluation sees.
"""

from typing import Any

import torch
from torch import Tensor, nn

from reprotrain import on_host, to_device

from ..layers.precision import widened
from .config import Pooling
from .data import FIRST


class Memory(nn.Module):
    pools: Tensor  # [forms, H]
    counts: Tensor  # [forms]
    noted_forms: Tensor  # [N]
    noted_vectors: Tensor  # [N, H]

    def __init__(self, forms: int, width: int, pooling: Pooling) -> None:
        super().__init__()
        self.shape, self.pooling = (forms, width), pooling
        self.register_buffer("pools", torch.zeros(self.shape))
        self.register_buffer("counts", torch.zeros(forms, dtype=torch.int64))
        self.register_buffer("noted_forms", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("noted_vectors", torch.zeros(0, width))

    def empty(self) -> None:
        self.pools, self.counts = (
            self.pools.new_zeros(self.shape),
            self.counts.new_zeros(self.shape[0]),
        )

    def forward(self, forms: Tensor, vectors: Tensor, hidden: Tensor) -> Tensor:
        """Pool each of vectors [B, T, H] with the memory of its form, unless that is hidden."""
        vectors = widened(vectors.detach())
        if self.training:
            known = to_device((on_host(forms) >= FIRST).nonzero(as_tuple=True), forms.device)
            self.noted_forms, self.noted_vectors = forms[known], vectors[known]
        return self._pooled(self.pools[forms], self.counts[forms] * ~hidden, vectors)

    def merge(self, start: dict[str, Any], shards: list[dict[str, Any]]) -> dict[str, Any]:
        pools, counts = start["pools"].clone(), start["counts"].clone()
        forms, vectors = (
            torch.cat([shard[key] for shard in shards]) for key in ("noted_forms", "noted_vectors")
        )
        noted = [form for shard in shards for form in on_host(shard["noted_forms"]).tolist()]
        turns: list[list[int]] = []  # the first sighting of each form, then the second, ...
        sightings: dict[int, int] = {}
        for place, form in enumerate(noted):
            sightings[form] = turn = sightings.get(form, -1) + 1
            if turn == len(turns):
                turns.append([])
            turns[turn].append(place)
        for places in to_device([*map(torch.tensor, turns)], forms.device):
            rows = forms[places]
            pools[rows] = self._pooled(pools[rows], counts[rows], vectors[places])
            counts[rows] += 1
        return {**start, "pools": pools, "counts": counts}

    def _pooled(self, pools: Tensor, counts: Tensor, vectors: Tensor) -> Tensor:
        counts = counts[..., None]
        if self.pooling in ("min", "max"):
            pooled = pools.minimum(vectors) if self.pooling == "min" else pools.maximum(vectors)
        else:
            pooled = pools + (vectors - pools) / (counts + 1 if self.pooling == "mean" else 2)
        return torch.where(counts > 0, pooled, vectors)
