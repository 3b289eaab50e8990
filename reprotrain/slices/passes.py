"""A *pass* is a call of the user's code in which the model computes, forward and perhaps backward.

FSDP gathers a unit as it is called, and again as its output's gradient comes. That misses a weight
which is read in another way, and torch then crashes. So within a pass, whatever reaches for a
weight gathers it: a layer's attribute, a function, or autograd for what it has saved.
FSDP's collectives would hang once two shards take different paths, so each gather is an errand.
"""

import contextlib
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private
from .sums import Gradient, SlicedSums
from .tensor import refusal
from .units import Unit, gathered, unit_of

Receive = Callable[[list[Gradient]], object]


class Passes:
    def __init__(self, mesh: Any) -> None:
        self.mesh, self.sums = mesh, SlicedSums(mesh)
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()  # by which all processes know a unit
        self.is_under_way = False
        self.is_wary = True  # of writes in a forward pass, even where it takes a wait to see them
        self.receive: Receive | None = None  # until there is one, gradients stay where they are
        self._filling: Tensor | None = None
        mesh.group.errands["unit"] = self._exchange
        warnings.filterwarnings("ignore", "FSDP2-wrapped.* a view")  # `_unpack` answers for that

    @contextlib.contextmanager
    def computing(self, leaves_gradients: bool = False, holds_all: bool = False) -> Iterator[None]:
        """Make a pass. `holds_all` frees no unit, for `torch.func`, which allows no `_pack`."""
        self.check_none_is_viewed()
        units, graphs = [*self.units.values()], private.graphs_compiled()
        self.is_under_way = True
        for unit in units:
            unit.change_form()
            unit.is_pinned = holds_all
        hooks = torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
        try:
            with contextlib.nullcontext() if holds_all else hooks:
                yield
            for unit in units:
                unit.is_pinned = False
                unit.release()
                unit.hand_over()
        finally:
            self.is_under_way, self.receive = False, None
            for unit in units:
                for weight in () if leaves_gradients else unit.weights:
                    weight.grad = None
                unit.change_form()
                unit.is_pinned = False
        if private.graphs_compiled() != graphs:
            raise refusal("a part of the model is compiled", "Do without torch.compile")

    def hand_gradients_to(self, receive: Receive) -> None:
        """Pass on each unit's gradients as a backward pass leaves it. One that has some waits."""
        self.receive = receive
        for unit in self.units.values():
            unit.is_pinned |= any(weight.grad is not None for weight in unit.weights)

    def differentiate(
        self, score: Tensor, parameters: Sequence[Tensor], keeps: bool, take: Callable[..., Any]
    ) -> None:
        """Hand `take` each parameter's index and gradient. `autograd.grad` would hold them all."""
        places = {id(parameter): index for index, parameter in enumerate(parameters)}

        def receive(gradients: list[Gradient]) -> None:
            for unit, place, value in gradients:
                rows = self.mesh.sliced(self.mesh.own_rows(value), value.shape, unit.names[place])
                take(places[id(unit.weights[place])], rows)

        for parameter in parameters:
            parameter.grad = None
        self.hand_gradients_to(receive)
        with private.without_torch_functions():  # which would gather them all
            torch.autograd.backward(score, retain_graph=keeps, inputs=parameters)
        for unit in self.units.values():
            unit.hand_over()
        for index, parameter in enumerate(parameters):
            if parameter.grad is not None:
                take(index, parameter.grad)

    def finish_gradient(self, shards: int) -> None:
        """Leave the batch's gradient on the parameters, which are about to be updated."""
        self.check_none_is_viewed()
        self.sums.finish(shards)
        self.is_wary = False

    def check_none_is_viewed(self) -> None:
        """Refuse a view of a whole weight that outlives its pass, and would not be updated."""
        for unit in [each for each in self.units.values() if each.marks]:
            if unit.viewed():
                gc.collect()
            if names := unit.viewed():
                raise refusal(f"a view of {names[0]} is kept after a forward pass", "Clone it")
            unit.release()

    def gather(self, unit: Unit, output: Tensor) -> None:
        """Fill FSDP's buffer, which has a row for each process, with its padded slices."""
        for other in self.units.values():
            other.release()
        self.mesh.trim()
        self._filling = output.view(torch.uint8).view(self.mesh.group.size, -1)
        self.mesh.group.ask("unit", unit.number)

    def _exchange(self, asked: dict[int, int]) -> None:
        group, buffer, self._filling = self.mesh.group, self._filling, None
        packed = {number: self.units[number].packed() for number in {*asked.values()}}
        sends = [(packed[number], rank) for rank, number in asked.items() if rank != group.rank]
        if buffer is not None:
            buffer[group.rank] = packed[asked[group.rank]]
        group.transfer(sends, [(buffer[p], p) for p in group.peers] if buffer is not None else [])


def _pack(tensor: Tensor) -> Any:
    """Save a weight, its view or its cast as a way to make it again, so that it can be freed."""
    source = private.base_of(tensor)
    if (node := source.grad_fn) is not None and node.name() == "ToCopyBackward0":
        weight = getattr(node.next_functions[0][0], "variable", source)
    else:
        weight = source
    is_as_it_lies = source.is_contiguous() and source.dtype == tensor.dtype and not tensor.is_conj()
    if id(weight) in unit_of and is_as_it_lies and _is_unchanged(source, weight):
        return weight, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor.detach(), private.times_written(tensor), None


def _is_unchanged(cast: Tensor, weight: Tensor) -> bool:
    """A write through `.data` shows in the values alone. Of a GPU's casts, trust autocast's."""
    if cast is weight or cast.device != weight.device:
        return cast is weight
    if not cast.is_cpu:
        return torch.is_autocast_enabled() and not private.times_written(cast)
    return torch.equal(cast, gathered(weight).detach().to(cast.dtype))


def _unpack(saved: Any) -> Tensor:
    tensor, detail, geometry = saved
    if geometry is not None:
        return gathered(tensor).detach().to(detail).as_strided(*geometry)  # type: ignore[no-any-return]
    if private.times_written(tensor) != detail:  # autograd leaves this check to the hooks
        raise RuntimeError("A tensor that the backward pass needs has been modified in place.")
    return tensor  # type: ignore[no-any-return]
