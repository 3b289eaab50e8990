"""A loss over the whole batch, at any number of shards.

A contrastive loss compares each example with all others in the batch. Within one shard it would see
fewer of them, so the number of shards would change what is learned. Here each shard is computed
twice. The first time gives its rows. The function is then differentiated once, on all rows. The
second time, under the same key, passes the shard's own rows' gradient back. So no more than one
shard's graph is ever held.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ReprotrainError
from ..gpu.transfers import ask_for, on_host
from ..state.shard_merge import Changes, same

Function = Callable[..., Tensor | Mapping[str, Tensor]]


class Piece(NamedTuple):
    """Holds a shard's part of one argument."""

    tensor: Tensor
    is_in_graph: bool
    is_whole: bool  # so it is not joined
    fits_the_examples: bool  # it has the same number of rows for each


Rows = list[Piece]


class WholeBatch:
    """Return this from `loss` to have `function` applied to all shards' tensors, joined by rows.

    A parameter, or a tensor without rows such as a temperature, is passed on once.
    """

    def __init__(self, function: Function, *tensors: Tensor) -> None:
        if not callable(function) or not tensors or not all(map(torch.is_tensor, tensors)):
            raise ReprotrainError(
                "WholeBatch takes a function and one or more tensors. Give the function what is "
                "the same for all shards by functools.partial."
            )
        self.function, self.tensors = function, tensors


def resolved(loss: Any) -> Any:
    """Apply a `WholeBatch` at once, for a batch that has not been cut into shards."""
    return loss.function(*loss.tensors) if isinstance(loss, WholeBatch) else loss


def rows_of(loss: WholeBatch, examples: int) -> Rows:
    rows = [
        Piece(
            tensor.detach().clone(),
            tensor.requires_grad,
            is_whole=isinstance(tensor, nn.Parameter) or not tensor.dim(),
            fits_the_examples=tensor.dim() > 0 and len(tensor) % examples == 0,
        )
        for tensor in loss.tensors
    ]
    ask_for(piece.tensor for piece in rows)
    return rows


def as_leaves(rows: Rows) -> list[Tensor]:
    return [piece.tensor.detach().requires_grad_(piece.is_in_graph) for piece in rows]


def joined(
    shards: Sequence[Rows], leaves: Sequence[list[Tensor]], device: torch.device
) -> list[Tensor]:
    """Return the function's arguments. A backward pass leaves a gradient on each shard's leaves."""
    arguments = []
    for place, pieces in enumerate(zip(*shards, strict=True)):
        if fault := _why_not_joined(pieces):
            raise ReprotrainError(f"WholeBatch cannot join its tensor {place + 1}: {fault}")
        own = [each[place] for each in leaves]
        arguments.append((own[0] if pieces[0].is_whole else torch.cat(own)).to(device))
    return arguments


def _why_not_joined(pieces: Sequence[Piece]) -> str | None:
    """Say why the joined pieces would make the loss depend on the number of shards, if so."""
    first, *others = pieces
    are_equal = all(same(on_host(first.tensor), on_host(other.tensor)) for other in others)
    if first.is_whole:
        return None if are_equal else "it has no rows, and differs between shards. Pass its rows."
    if len(shapes := {piece.tensor.shape[1:] for piece in pieces}) > 1:
        return (
            f"the shards' rows have the shapes {sorted(map(list, shapes))}. "
            "Pool them, or pad them to one size."
        )
    if others and are_equal and first.is_in_graph and not all(p.fits_the_examples for p in pieces):
        return "each shard gives the same. Pass the parameter, and compute it in the function."
    return None


def pass_back(loss: WholeBatch, gradients: Sequence[Tensor | None]) -> None:
    if pairs := [(t, g) for t, g in zip(loss.tensors, gradients, strict=True) if g is not None]:
        torch.autograd.backward([t for t, _ in pairs], [g.to(t.device) for t, g in pairs])


def check_passes(first: Rows, second: Rows) -> None:
    """Refuse a shard whose second pass gave other rows than its first."""
    for a, b in zip(first, second, strict=True):
        if not same(on_host(a.tensor), on_host(b.tensor)):
            raise ReprotrainError(
                "Computed twice for a WholeBatch, a shard gave other tensors. loss() must not "
                "change its batch in place, or anything that it reads and that is not registered."
            )


def check_function(changes: Callable[[], Changes]) -> None:
    if changed := changes():
        raise ReprotrainError(
            f"A WholeBatch's function has changed the {next(iter(changed))}. With several "
            "shards it must change nothing: do that in loss(), update() or a hook."
        )
