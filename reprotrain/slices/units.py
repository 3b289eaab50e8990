"""FSDP2 cuts the parameters into slices, and gathers one *unit* of them at a time.

Applied to the user's layers it changes bits: it puts a node into autograd's graph at each input,
which reorders sums, and its hooks turn off torch's quick path for attention. It also has two
objects for each weight, so a hook or a flag that is set on one is lost on the other. So it is
applied to a `Unit`, which has the same values and calls the layer. The user's weight stays one
object, whose `.data` is FSDP's buffer while that is gathered, and is hollow otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from .. import torch_private as private
from ..determinism.digests import digest
from . import is_sliced
from .tensor import SlicedParameter, refusal, unit_of, written_in_a_pass


class _AllGather(functools.partial[None]):
    """Takes the place of FSDP's collective."""

    def allocate(self, size: Any, **kind: Any) -> Tensor:
        return torch.empty(size, **kind)


class Unit(nn.Module):
    def __init__(self, passes: Any, named: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.passes, self.number = passes, next(passes.numbers)
        passes.units[self.number] = self
        self.names, self.weights = [*named], [*named.values()]  # the user's
        self.calls, self.is_pinned = 0, False  # which keep it gathered
        self.marks: list[Any] = []  # while it is gathered, to notice a write
        self.wholes: list[Tensor] = []  # FSDP's buffers
        self.slices: list[Tensor] = []
        for place, weight in enumerate(self.weights):
            self.register_parameter(str(place), nn.Parameter(weight.data, requires_grad=False))
        with passes.mesh.group.shown():
            fsdp: Any = fully_shard(self, mesh=passes.mesh.device_mesh, reshard_after_forward=False)
        fsdp.set_custom_all_gather(_AllGather(passes.gather, self))
        fsdp.set_reshard_after_backward(False)  # `release` does, once nothing views the weights
        fsdp.set_modules_to_backward_prefetch([self])  # which is none
        private.gather_on_the_current_stream(self)  # since gradients are sent as it gathers
        self._unshard, self.free = fsdp.unshard, fsdp.reshard
        for (name, weight), own in zip(named.items(), fsdp.parameters(), strict=True):
            self.slices.append(passes.mesh.sliced(own.to_local(), weight.shape, name))
            weight.__class__, unit_of[id(weight)] = SlicedParameter, self
        self.fill(self.slices)

    def start(self) -> None:
        """Gather once, to find FSDP's buffers, which it keeps without their memory."""
        self.gather()
        self.wholes = [whole.data for whole in self.parameters()]
        self.users = [*map(private.users_of, self.wholes)]
        self.free()

    def gather(self) -> None:
        with private.outside_transforms():  # which the FSDP of torch 2.11 does not see to
            self._unshard()

    def fill(self, values: list[Tensor]) -> None:
        for weight, each in zip(self.weights, values, strict=True):
            private.set_data(weight, each)

    def __setattr__(self, name: str, value: Any) -> None:
        """Hear from FSDP that it has gathered or freed its parameters, as it sets the last."""
        super().__setattr__(name, value)
        if name.isdigit() and int(name) == len(self.wholes) - 1:
            is_gathered = not isinstance(value, DTensor)
            for whole in self.wholes if is_gathered else ():
                if whole.untyped_storage().nbytes() > whole.nbytes:
                    whole.untyped_storage().resize_(whole.nbytes)  # or its padding would be saved
            self.fill(self.wholes if is_gathered else self.slices)
            self.marks = self._marks() if is_gathered else []

    def call(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if private.is_tracing():
            raise refusal("the live model is traced or exported", "Use a copy.deepcopy of it")
        if not self.passes.is_under_way:  # in a hook, where each operation gathers for itself
            return private.call_layer(layer, *args, **kwargs)
        self.calls += 1
        try:
            self.gather()
            output, error = self(lambda: private.call_layer(layer, *args, **kwargs))
        finally:
            self.calls -= 1
        if error is not None:
            raise error
        if private.running_autograd_node() is None:  # else it was computed again, to be used now
            self.release()
        return output

    def forward(self, call: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Return an exception too, since FSDP must see the end of each call."""
        try:
            return call(), None
        except Exception as error:
            return None, error

    def release(self) -> None:
        """Free the whole weights, unless they are in use, and pass their gradients on."""
        if not self.marks or self.calls or self.is_pinned or self.viewed():
            return
        marks = zip(self.names, self._marks(), self.marks, strict=True)
        written = [name for name, now, before in marks if now != before]
        private.unpin_buffers(self, self.wholes)
        self.free()
        if written:
            raise written_in_a_pass(written[0])
        self.passes.hand_over(self)

    def gradients(self) -> dict[int, Tensor]:
        """Find the whole gradients that a backward pass has left, by their weights' places."""
        found = enumerate(weight.grad for weight in self.weights)
        return {place: each for place, each in found if not (each is None or is_sliced(each))}

    def packed(self) -> Tensor:
        """Lay this process's rows end to end as FSDP does, each padded to the longest slice."""
        mesh, pieces = self.passes.mesh, []
        for each in self.slices:
            rows, longest = mesh.own_rows(each), mesh.rows(len(each), 0).stop
            pieces += [rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])]
        return torch.cat([piece.view(-1).view(torch.uint8) for piece in pieces])

    def viewed(self) -> list[str]:
        """Name the weights whose buffer something else than FSDP and the weight itself holds."""
        return [
            self.names[place]
            for place, (weight, whole) in enumerate(zip(self.weights, self.wholes, strict=True))
            if private.users_of(whole) > self.users[place] + (not is_sliced(weight))
        ]

    def _marks(self) -> list[Any]:
        """A write through a view's `.data` shows in the values alone. A GPU waits to read those."""
        reads = self.wholes[0].is_cpu or self.passes.is_wary
        with private.outside_transforms():
            return [
                (private.times_written(weight), reads and digest(whole))
                for weight, whole in zip(self.weights, self.wholes, strict=True)
            ]
