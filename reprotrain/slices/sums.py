"""Each process adds up its own rows of the shards' gradients, in the tree of `tree_sum.py`.

This takes the place of FSDP's reduce-scatter, whose order follows the number of processes. Two
halves are added as soon as both are there, and the processes take the shards in turn, so a process
holds O(log shards) slices of a gradient.
"""

import collections
from typing import Any, NamedTuple

from torch import Tensor

from ..determinism.tree_sum import Span, fold
from .tensor import refusal


class Gradient(NamedTuple):
    """Holds one pass's whole gradient for a unit's parameter."""

    unit: Any
    place: int
    value: Tensor


class SlicedSums:
    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self.sums: dict[Any, dict[Span, Tensor]] = collections.defaultdict(dict)
        self._sending: list[Gradient] = []
        self._sent: set[tuple[int, tuple[int, int]]] = set()
        mesh.group.errands["gradients"] = self._exchange

    def add(self, gradients: list[Gradient], shard: int, shards: int, is_shared: bool) -> None:
        """Send each process its rows of a shard's gradients, unless each has computed them."""
        keys = [(unit.number, place) for unit, place, _ in gradients]
        for (unit, place, value), key in zip(gradients, keys, strict=True):
            if value.is_sparse:
                cure = "Use an nn.Embedding with sparse=True, which stays whole"
                raise refusal(f"{unit.names[place]} gets a sparse gradient", cure)
            if (shard, key) in self._sent:
                cure = "Checkpoint with use_reentrant=False"
                raise refusal(f"{unit.names[place]} gets two gradients from one shard", cure)
            self._sent.add((shard, key))
            if not is_shared:
                _insert(
                    self.sums[unit.weights[place]], (0, shards), shard, self.mesh.own_rows(value)
                )
        if is_shared:
            self._sending = gradients
            self.mesh.group.ask("gradients", (shard, shards, keys))

    def finish(self, shards: int) -> None:
        """Leave the sums on the parameters, once all processes have added their shards."""
        for parameter, sums in self.sums.items():
            total = fold((0, shards), sums.get, Tensor.add_)
            parameter.grad = self.mesh.sliced(total, parameter.shape, f"{parameter.origin}.grad")
        self.sums.clear()
        self._sent.clear()

    def _exchange(self, asked: dict[int, tuple[int, int, list[tuple[int, int]]]]) -> None:
        mesh, group, leaves, receives = self.mesh, self.mesh.group, [], []
        values, self._sending = [each.value.contiguous() for each in self._sending], []
        for rank, (shard, shards, places) in asked.items():
            for index, (unit, place) in enumerate(places):
                parameter = mesh.passes.units[unit].weights[place]
                if rank == group.rank:
                    leaf = mesh.own_rows(values[index])
                else:
                    leaf = mesh.own_rows(parameter).new_empty(mesh.own_rows(parameter).shape)
                    receives.append((leaf, rank))
                leaves.append((self.sums[parameter], (0, shards), shard, leaf))
        group.transfer(
            [(v[mesh.rows(len(v), p)], p) for v in values for p in group.peers], receives
        )
        for each in leaves:
            _insert(*each)


def _insert(sums: dict[Span, Tensor], span: Span, shard: int, leaf: Tensor) -> None:
    low, high = span
    if high - low == 1:
        sums[span] = leaf
        return
    left, right = (low, middle := (low + high) // 2), (middle, high)
    _insert(sums, left if shard < middle else right, shard, leaf)
    if left in sums and right in sums:
        sums[span] = sums.pop(left).add_(sums.pop(right))
