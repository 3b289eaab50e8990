"""Each process adds up its own rows of the shards' gradients, in the tree of `tree_sum.py`.

This takes the place of FSDP's reduce-scatter, whose order follows the number of processes. Two
halves are added as soon as both are there, and the processes take the shards in turn, so a process
holds O(log shards) slices of a gradient.
"""

import collections
from typing import Any

import torch
from torch import Tensor

from ..determinism.tree_sum import Span, fold, halves
from .tensor import refusal
from .units import Unit


class SlicedSums:
    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        # By a unit and a weight's place in it, the subtrees that are complete.
        self.sums: dict[tuple[Unit, int], dict[Span, Tensor]] = collections.defaultdict(dict)
        self._sending: dict[int, Tensor] = {}
        mesh.group.errands["gradients"] = self._exchange

    def add(
        self, shard: int, shards: int, is_shared: bool, unit: Unit, gradients: dict[int, Tensor]
    ) -> None:
        """Send each process its rows of a shard's gradients, unless each has computed them."""
        for place, value in gradients.items():
            if value.is_sparse:
                cure = "Use an nn.Embedding with sparse=True, which stays whole"
                raise refusal(f"{unit.names[place]} gets a sparse gradient", cure)
            if value.dtype != unit.weights[place].dtype:
                raise refusal(f"{unit.names[place]} has a grad_dtype", "Do without that")
            if not is_shared:
                _insert(self.sums[unit, place], (0, shards), shard, self.mesh.own_rows(value))
        if is_shared:
            self._sending = gradients
            self.mesh.group.ask("gradients", (shard, shards, unit.number, [*gradients]))

    def finish(self, shards: int) -> None:
        """Leave the sums on the parameters, once all processes have added their shards."""
        for (unit, place), sums in self.sums.items():
            total, weight = fold((0, shards), sums.get, Tensor.add_), unit.weights[place]
            weight.grad = self.mesh.sliced(total, weight.shape, f"{unit.names[place]}.grad")
        self.sums.clear()

    def _exchange(self, asked: dict[int, tuple[int, int, int, list[int]]]) -> None:
        mesh, group, leaves, receives = self.mesh, self.mesh.group, [], []
        own, self._sending = {n: each.contiguous() for n, each in self._sending.items()}, {}
        for rank, (shard, shards, number, places) in asked.items():
            unit = mesh.passes.units[number]
            for place in places:
                if rank == group.rank:
                    leaf = mesh.own_rows(own[place])
                else:
                    leaf = torch.empty_like(mesh.own_rows(unit.slices[place]))
                    receives.append((leaf, rank))
                leaves.append((self.sums[unit, place], (0, shards), shard, leaf))
        sends = [(each[mesh.rows(len(each), p)], p) for each in own.values() for p in group.peers]
        group.transfer(sends, receives)
        for each in leaves:
            _insert(*each)


def _insert(sums: dict[Span, Tensor], span: Span, shard: int, leaf: Tensor) -> None:
    if span == (shard, shard + 1):
        sums[span] = leaf
        return
    left, right = halves(span)
    _insert(sums, left if shard < left[1] else right, shard, leaf)
    if left in sums and right in sums:
        sums[span] = sums.pop(left).add_(sums.pop(right))
