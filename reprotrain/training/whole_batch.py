"""A loss over the whole batch, at any number of shards.

A contrastive loss compares each example with all others in the batch. Within one shard it would see
fewer of them, so the number of shards would change what is learned. Here each shard is computed
twice. The first time gives its rows. The function is then differentiated once, on all rows. The
second time, under the same key, passes the shard's own rows' gradient back. So no more than one
shard's graph is ever held.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ReprotrainError
from ..state.forward_state import same

Rows = list[tuple[Tensor, bool]]  # a shard's part of each argument, and whether it is in the graph


class WholeBatch:
    """What `loss` returns to have `function` applied to all shards' tensors, joined by rows.

    A tensor without rows, such as a temperature, is taken from the first shard.
    """

    def __init__(
        self, function: Callable[..., Tensor | Mapping[str, Tensor]], *tensors: Tensor
    ) -> None:
        if not callable(function) or not tensors or not all(map(torch.is_tensor, tensors)):
            raise ReprotrainError(
                "WholeBatch takes a function and one or more tensors. Give the function anything "
                "else by functools.partial."
            )
        self.function, self.tensors = function, tensors


def resolved(loss: Any) -> Any:
    """For a batch that has not been cut into shards."""
    return loss.function(*loss.tensors) if isinstance(loss, WholeBatch) else loss


def rows_of(loss: WholeBatch) -> Rows:
    """On the host, to be sent."""
    return [(t.detach().to("cpu", copy=True), t.requires_grad) for t in loss.tensors]


def as_leaves(rows: Rows) -> list[Tensor]:
    return [tensor.detach().requires_grad_(is_in_graph) for tensor, is_in_graph in rows]


def joined(shards: Sequence[list[Tensor]], device: torch.device) -> list[Tensor]:
    """The function's arguments. A backward pass leaves a gradient on each shard's leaves."""
    arguments = []
    for place, pieces in enumerate(zip(*shards, strict=True), 1):
        if len(shapes := {piece.shape[1:] for piece in pieces}) > 1:
            raise ReprotrainError(
                f"WholeBatch cannot join its tensor {place}: the shards' rows have the shapes "
                f"{sorted(map(list, shapes))}. Pool them, or pad them to one size."
            )
        arguments.append((torch.cat(pieces) if pieces[0].dim() else pieces[0]).to(device))
    return arguments


def pass_back(loss: WholeBatch, rows: Rows, gradients: Sequence[Tensor | None]) -> None:
    """`rows` are what the first pass gave for this shard."""
    for (first, _), second in zip(rows, loss.tensors, strict=True):
        if not same(first, second.detach().cpu()):
            raise ReprotrainError(
                "Computed twice for a WholeBatch, a shard gave other tensors. loss() must not "
                "change its batch in place, or anything that it reads and that is not registered."
            )
    pairs = [
        (t, g.to(t.device)) for t, g in zip(loss.tensors, gradients, strict=True) if g is not None
    ]
    if pairs:
        torch.autograd.backward([t for t, _ in pairs], [g for _, g in pairs])
