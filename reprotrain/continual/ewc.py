"""Elastic weight consolidation adds the penalty (lambda / 2) * sum(F * (theta - theta*)^2).

A model that learns a second task forgets the first. The penalty pulls each weight back to where
the first task left it, theta*, as hard as that task depended on it, F. Its gradient is added once,
after the shards' sum: inside the loss it would be counted once for each shard.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from .. import slices
from ..determinism.sums import added
from ..errors import ReprotrainError
from ..gpu.transfers import Later, ask_for, on_host
from ..model.weights import fits_in, grown


class Anchor(NamedTuple):
    """Holds one task's Fisher information and final weights, by parameter name, on the CPU."""

    fisher: dict[str, Tensor]
    optimal: dict[str, Tensor]


def to_tensors(anchors: Mapping[str, Anchor]) -> dict[str, Tensor]:
    return {
        f"{kind}/{task}/{name}": tensor
        for task, anchor in anchors.items()
        for kind, tensors in anchor._asdict().items()
        for name, tensor in tensors.items()
    }


def from_tensors(tasks: list[str], tensors: Mapping[str, Tensor]) -> dict[str, Anchor]:
    anchors = {task: Anchor({}, {}) for task in tasks}
    for key in sorted(tensors):
        kind, task, name = key.split("/", 2)
        getattr(anchors[task], kind)[name] = tensors[key]
    return anchors


class _Pull(NamedTuple):
    parameter: Tensor
    rows: Tensor | None  # those of a sparse table that have any Fisher; None is the whole parameter
    stiffness: Tensor  # lambda * A
    centre: Tensor  # m
    # Two zeroed tables. The value is summed over them, in the order of a dense parameter's,
    # so that a journal's bits do not depend on which rows were left out.
    tables: list[Tensor]


class Penalty:
    """Merges the anchors of all tasks into one quadratic, so that more tasks cost no more.

    sum_t F_t (x - x_t)^2 = A (x - m)^2 + c, where A = sum_t F_t and m = sum_t F_t x_t / A.
    With `decay` (online EWC), A = sum_t decay^age F_t, and m is the latest optimum.
    """

    def __init__(
        self,
        anchors: list[Anchor],
        parameters: Mapping[str, Tensor],
        strength: float,
        decay: float | None,
        sparse: Collection[Tensor] = frozenset(),
    ) -> None:
        self.constant = 0.0
        self.pulls: list[_Pull] = []
        for name, parameter in parameters.items():
            fishers = [anchor.fisher[name] for anchor in anchors if name in anchor.fisher]
            if not fishers:
                continue
            if not all(fits_in(fisher, parameter) for fisher in fishers):
                raise ReprotrainError(f"'{name}' is smaller than when it was consolidated.")
            rows = None
            if parameter in sparse:
                rows = torch.cat([fisher.amax(1).nonzero()[:, 0] for fisher in fishers]).unique()
            total, centre, spread = _collapsed(anchors, name, parameter.shape, rows, decay)
            if rows is not None:
                spread = spread.new_zeros(parameter.shape).index_copy_(0, rows, spread)
            self.constant += strength / 2 * float(spread.sum())
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            stiffness = (strength * total).to(parameter.device, dtype)
            centre = centre.to(parameter.device, dtype)
            rows = None if rows is None else rows.to(parameter.device)
            tables = [] if rows is None else [centre.new_zeros(parameter.shape) for _ in range(2)]
            stiffness, centre = slices.like(parameter, stiffness), slices.like(parameter, centre)
            self.pulls.append(_Pull(parameter, rows, stiffness, centre, tables))

    @torch.no_grad()
    def apply(self) -> SupportsFloat:
        """Add the penalty's gradient to each parameter's, and return its value."""
        values = []
        for parameter, rows, stiffness, centre, tables in self.pulls:
            distance = (parameter if rows is None else parameter.index_select(0, rows)) - centre
            pull = stiffness * distance
            left, right = pull, distance
            if rows is not None:
                left, right = (
                    table.index_copy_(0, rows, part)
                    for table, part in zip(tables, (pull, distance), strict=True)
                )
            values.append(torch.dot(left.reshape(-1), right.reshape(-1)).double())
            if parameter.requires_grad:
                _add_gradient(parameter, pull.to(parameter.dtype), rows)
        if not values:
            return self.constant
        ask_for([stacked := torch.stack(values)])
        return Later(lambda: self.constant + added(on_host(stacked).tolist()) / 2)


def _collapsed(
    anchors: list[Anchor], name: str, shape: torch.Size, rows: Tensor | None, decay: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return A, m and the entries of c for one parameter, or for some of its rows, in order."""

    def part(tensor: Tensor) -> Tensor:
        return tensor if rows is None else tensor[rows[rows < len(tensor)]]

    zero = torch.zeros(shape if rows is None else (len(rows), *shape[1:]), dtype=torch.float64)
    total, centre, spread = zero, zero, zero
    for anchor in anchors:
        total = total if decay is None else total * decay
        if name not in anchor.fisher:
            continue
        # Rows that a later task added have no Fisher here, and so are free.
        fisher, optimal = grown(part(anchor.fisher[name]), zero), part(anchor.optimal[name])
        if decay is None:  # a weighted mean and variance, one anchor at a time
            share = torch.where(fisher > 0, fisher / (total + fisher), 0.0)
            offset = grown(optimal, zero) - centre
            spread = spread + total * share * offset**2
            centre = centre + share * offset
        else:
            centre = grown(optimal, centre)
        total = total + fisher
    return total, centre, spread


def _add_gradient(parameter: Tensor, pull: Tensor, rows: Tensor | None) -> None:
    gradient = parameter.grad
    if rows is None and (gradient is None or not gradient.is_sparse):
        parameter.grad = pull if gradient is None else gradient.add_(pull)
        return
    # Only the rows that are pulled, since a sparse optimizer moves every row that it is given.
    pulled = pull.flatten(1).abs().amax(1).nonzero()[:, 0]
    pull = torch.sparse_coo_tensor(
        (pulled if rows is None else rows[pulled])[None],
        pull.index_select(0, pulled),
        parameter.shape,
        is_coalesced=True,
        check_invariants=False,
    )
    total = pull if gradient is None else gradient + pull
    parameter.grad = total.coalesce() if total.is_sparse else total
