"""The shards' gradients are added in one fixed tree, wherever each shard was computed.

Float addition is not associative, so `all_reduce`, whose order follows the number of
processes, gives other bits on each. Here the sum of shards lo..hi is always that of the
first half plus that of the second. A process adds the subtrees that lie within its own
shards. For the levels above, each process takes one slice of every tensor, receives
that slice of the others' subtrees, adds, and sends the result to all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..processes.channel import Transfer
from ..processes.group import Group

T = TypeVar("T")
Span = tuple[int, int]
_PACKED = 1 << 18  # smaller tensors travel together; larger ones from where they lie


@dataclass
class Gradients:
    """Holds gradients by the parameter's position. One that no shard used is absent."""

    dense: dict[int, Tensor] = field(default_factory=dict)
    sparse: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, gradients: Sequence[Tensor | None]) -> "Gradients":
        result = cls()
        for index, gradient in enumerate(gradients):
            if gradient is not None and gradient.is_sparse:
                result.sparse[index] = gradient.coalesce()
            elif gradient is not None:
                # Autograd may give a view, such as a piece of `cat`'s gradient. Several processes
                # would copy it, and a GPU adds up a norm in an order that follows the alignment.
                result.dense[index] = gradient.clone() if gradient.storage_offset() else gradient
        return result

    def add(self, other: "Gradients") -> "Gradients":
        """Add in place, and return self."""
        for index, gradient in other.dense.items():
            mine = self.dense.get(index)
            self.dense[index] = gradient if mine is None else mine.add_(gradient)
        for index, gradient in other.sparse.items():
            mine = self.sparse.get(index)
            self.sparse[index] = gradient if mine is None else (mine + gradient).coalesce()
        return self

    def get(self, index: int) -> Tensor | None:
        dense, sparse = self.dense.get(index), self.sparse.get(index)
        if dense is None:
            return sparse
        return dense if sparse is None else dense + sparse


def halves(span: Span) -> tuple[Span, Span]:
    middle = (span[0] + span[1]) // 2
    return (span[0], middle), (middle, span[1])


def fold(span: Span, node: Callable[[Span], T | None], add: Callable[[T, T], T]) -> T | None:
    """Sum a subtree. `node` gives a span's sum, or None to have its halves asked for."""
    low, high = span
    if (known := node(span)) is not None or high - low <= 1:
        return known
    left, right = (fold(half, node, add) for half in halves(span))
    if left is None:
        return right
    return left if right is None else add(left, right)


def subtrees(span: Span, leaves: range) -> Iterator[Span]:
    """Yield the largest subtrees that lie within `leaves`: of a run, at most two for each level."""
    if all(leaf in leaves for leaf in range(*span)):
        yield span
    elif span[1] - span[0] > 1:
        for half in halves(span):
            yield from subtrees(half, leaves)


class _Outline(NamedTuple):
    """Describes a subtree's sum, so that the other ranks know what they will be sent."""

    dense: list[int]
    sparse: dict[int, tuple[int, int]]  # the number of sparse dimensions, and of rows

    @classmethod
    def of(cls, gradients: Gradients) -> "_Outline":
        sizes = {i: (g.sparse_dim(), g.indices().shape[1]) for i, g in gradients.sparse.items()}
        return cls(list(gradients.dense), sizes)


class TreeSum:
    """Sums `count` leaves that are shaped like `parameters`. Call `compute`, then `finish`."""

    def __init__(self, group: Group, count: int, parameters: Sequence[Tensor]) -> None:
        self.group, self.root, self.parameters = group, (0, count), parameters
        self.peers = group.peers
        self.mine: dict[Span, Gradients] = {}
        self.outlines: list[dict[Span, _Outline]] = []  # of each process's subtrees

    def compute(self, leaf: Callable[[int], Gradients | None], report: T) -> list[T]:
        """Compute this process's leaves, depth first. Return every process's `report`."""

        def node(span: Span) -> Gradients | None:
            return leaf(span[0]) if span[1] - span[0] == 1 else None

        for span in subtrees(self.root, self.group.own_shards(self.root[1])):
            if (total := fold(span, node, Gradients.add)) is not None:
                self.mine[span] = total
        if self.group.size == 1:
            return [report]
        outline = {span: _Outline.of(gradients) for span, gradients in self.mine.items()}
        messages = self.group.gather((outline, report))
        self.outlines = [message[0] for message in messages]
        return [message[1] for message in messages]

    def finish(self) -> Gradients:
        """Return the whole sum, the same on every process."""
        if self.group.size == 1:
            return self.mine.get(self.root) or Gradients()
        total = self._finish_sparse()
        used = {i for outlines in self.outlines for each in outlines.values() for i in each.dense}
        buckets: dict[Any, list[int]] = {}  # a large tensor by its index, small ones by their dtype
        for index in sorted(used):
            like = self.parameters[index]
            alone = like.numel() >= _PACKED and like.is_contiguous()
            buckets.setdefault(index if alone else like.dtype, []).append(index)
        # A GPU's model may have a scalar on the CPU, which NCCL could not carry from there.
        device = next((p.device for p in self.parameters if not p.is_cpu), torch.device("cpu"))
        for key, bucket in buckets.items():
            flat = self._finish_dense(bucket, device)
            sizes = [self.parameters[index].numel() for index in bucket]
            for index, piece in zip(bucket, flat.split(sizes), strict=True):
                like = self.parameters[index]
                piece = piece.view(like.shape).to(like.device)
                # A copy has the parameter's layout and alignment, which a kernel's bits may follow.
                total.dense[index] = piece if key == index else torch.empty_like(like).copy_(piece)
        return total

    def _finish_dense(self, bucket: list[int], device: torch.device) -> Tensor:
        """Sum a bucket's tensors, laid end to end. Each process adds one slice, for all."""
        group, peers, first = self.group, self.peers, self.parameters[bucket[0]]
        size = sum(self.parameters[index].numel() for index in bucket)
        shares = [group.share(size, rank) for rank in range(group.size)]
        portions = [slice(share.start, share.stop) for share in shares]
        own = portions[group.rank]
        flats, slices = [], {}  # this process's subtrees, and its slice of everyone's
        sends: list[Transfer] = []
        receives: list[Transfer] = []
        for rank, outline in enumerate(self.outlines):
            for span, (held, _) in outline.items():
                if set(held).isdisjoint(bucket):
                    continue
                if rank == group.rank:
                    flats.append(self._flatten(self.mine[span], bucket, device))
                    slices[span] = flats[-1][own]
                    sends += [(flats[-1][portions[peer]], peer) for peer in peers]
                else:
                    slices[span] = first.new_empty(own.stop - own.start, device=device)
                    receives.append((slices[span], rank))
        group.transfer(sends, receives)  # in effect, a reduce-scatter begins here

        result = flats[0] if flats else first.new_empty(size, device=device)
        target = result[own]
        home = target.data_ptr()

        def add(a: Tensor, b: Tensor) -> Tensor:
            # a + b and b + a are the same bits, so the sum can stay where it is to be sent from.
            return b.add_(a) if b.data_ptr() == home else a.add_(b)

        total = fold(self.root, slices.get, add)
        if total is not None and total.data_ptr() != home:
            target.copy_(total)
        # And this is the all-gather.
        group.transfer([(target, p) for p in peers], [(result[portions[p]], p) for p in peers])
        return result

    def _flatten(self, gradients: Gradients, bucket: list[int], device: torch.device) -> Tensor:
        pieces = []
        for index in bucket:
            gradient = gradients.dense.pop(index, None)
            if gradient is None:  # x + -0.0 is x for every x, zeros of both signs included
                gradient = torch.full_like(self.parameters[index], -0.0)
            pieces.append(gradient.reshape(-1).to(device))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _finish_sparse(self) -> Gradients:
        """Sum the sparse gradients. They hold few rows, so each rank adds all of them itself."""
        sends: list[Transfer] = []
        receives: list[Transfer] = []
        pieces = []
        for rank, outline in enumerate(self.outlines):
            for span, (_, sparse) in outline.items():
                for index, (dimensions, rows) in sparse.items():
                    like = self.parameters[index]
                    if rank == self.group.rank:
                        gradient = self.mine[span].sparse[index]
                        pair = gradient.indices().contiguous(), gradient.values().contiguous()
                        sends += [(tensor, peer) for peer in self.peers for tensor in pair]
                    else:
                        indices = like.new_empty(dimensions, rows, dtype=torch.int64)
                        pair = indices, like.new_empty(rows, *like.shape[dimensions:])
                        receives += [(tensor, rank) for tensor in pair]
                    pieces.append((span, index, pair))
        self.group.transfer(sends, receives)
        nodes: dict[Span, Gradients] = {}
        for span, index, pair in pieces:
            nodes.setdefault(span, Gradients()).sparse[index] = torch.sparse_coo_tensor(
                *pair, self.parameters[index].shape, is_coalesced=True, check_invariants=False
            )
        return fold(self.root, nodes.get, Gradients.add) or Gradients()
