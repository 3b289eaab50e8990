"""A *pass* is a call of the user's code in which the model computes, forward and perhaps backward.

FSDP gathers a unit as it is called, and again as its output's gradient comes. That misses a weight
which is read in another way. So within a pass, any operation on a hollow weight gathers its unit,
and so does autograd for a view that it has saved.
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
from . import slice_of
from .sums import SlicedSums
from .tensor import gathered, refusal, unit_of
from .units import Unit

Receive = Callable[[Unit, dict[int, Tensor]], object]


class Passes:
    def __init__(self, mesh: Any) -> None:
        self.mesh, self.sums = mesh, SlicedSums(mesh)
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()  # by which all processes know a unit
        self.is_under_way = False
        self.is_wary = True  # of writes in a forward pass, even where it takes a wait to see them
        self.receive: Receive | None = None  # until there is one, gradients stay where they are
        self._handed_over: list[Tensor] = []  # the weights whose gradient has gone
        self._filling: Tensor | None = None
        mesh.group.errands["unit"] = self._exchange

    @contextlib.contextmanager
    def computing(self, holds_all: bool) -> Iterator[None]:
        """Make a pass. `holds_all` frees no unit, for `torch.func`, which allows no `_pack`."""
        self.check_none_is_viewed()
        warnings.filterwarnings("ignore", "FSDP2-wrapped.* a view")  # `_unpack` answers for that
        units, graphs = [*self.units.values()], private.graphs_compiled()
        hooks = torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
        self.is_under_way = True
        for unit in units:
            unit.is_pinned = holds_all
        try:
            with contextlib.nullcontext() if holds_all else hooks:
                yield
            self._release_all()
            self._hand_over_all()
        finally:
            self.is_under_way, self.receive = False, None
            for unit in units:
                unit.is_pinned = False
                unit.fill(unit.slices)
        if private.graphs_compiled() != graphs:
            raise refusal("a part of the model is compiled", "Do without torch.compile")

    def hand_gradients_to(self, receive: Receive) -> None:
        """Pass on each unit's gradients as a backward pass leaves it. One that has some waits."""
        self.receive = receive
        for unit in self.units.values():
            unit.is_pinned |= bool(unit.gradients())

    def hand_over(self, unit: Unit) -> None:
        """Leave a hollow tensor in each gradient's place, which refuses whatever reads it."""
        if self.receive is not None and (gradients := unit.gradients()):
            for place, gradient in gradients.items():
                self._handed_over.append(weight := unit.weights[place])
                weight.grad = self.mesh.sliced(gradient, weight.shape, f"{unit.names[place]}.grad")
                slice_of(weight.grad).rows = None
            self.receive(unit, gradients)

    def _hand_over_all(self) -> None:
        for unit in self.units.values():
            self.hand_over(unit)
        while self._handed_over:
            self._handed_over.pop().grad = None

    def differentiate(
        self, score: Tensor, parameters: Sequence[Tensor], keeps: bool, take: Callable[..., Any]
    ) -> None:
        """Hand `take` each parameter's index and gradient. `autograd.grad` would hold them all."""
        places = {id(parameter): index for index, parameter in enumerate(parameters)}

        def receive(unit: Unit, gradients: dict[int, Tensor]) -> None:
            for place, value in gradients.items():
                take(places[id(unit.weights[place])], self.mesh.cut(value, unit.names[place]))

        for parameter in parameters:
            parameter.grad = None
        self.hand_gradients_to(receive)
        torch.autograd.backward(score, retain_graph=keeps, inputs=parameters)
        self._hand_over_all()
        for index, parameter in enumerate(parameters):
            if parameter.grad is not None:
                take(index, parameter.grad)

    def finish_gradient(self, shards: int) -> None:
        """Leave the batch's gradient on the parameters, which are about to be updated."""
        self.check_none_is_viewed()
        self.sums.finish(shards)
        if self.is_wary:
            gc.collect()  # an earlier task's units, which FSDP has tied in a cycle
        self.is_wary = False

    def check_none_is_viewed(self) -> None:
        """Refuse a view of a whole weight that outlives its pass, and would not be updated."""
        if names := self._release_all():
            raise refusal(f"a view of {names[0]} is kept after a forward pass", "Clone it")

    def _release_all(self) -> list[str]:
        """Free the units that are still gathered, and name the weights that prevent it."""
        units = [unit for unit in self.units.values() if unit.marks]
        if any(unit.viewed() for unit in units):
            gc.collect()
        for unit in units:
            unit.is_pinned = False
            unit.release()
        return [name for unit in units for name in unit.viewed()]

    def gather(self, unit: Unit, output_tensor: Tensor, **_: Any) -> None:
        """Fill FSDP's buffer, which has a row for each process, with its padded slices."""
        for other in self.units.values():
            other.release()
        self.mesh.trim()
        self._filling = output_tensor.view(torch.uint8).view(self.mesh.group.size, -1)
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
    # As autograd does, keep an input itself. An output would keep the node that keeps it.
    kept = tensor.detach() if private.is_newest_output(tensor) else tensor
    return kept, private.times_written(tensor), None


def _is_unchanged(cast: Tensor, weight: Tensor) -> bool:
    """A write through `.data` shows in the values alone. A GPU waits to read those."""
    if cast is weight or cast.device != weight.device:
        return cast is weight
    if not (cast.is_cpu or unit_of[id(weight)].passes.is_wary):
        return torch.is_autocast_enabled() and not private.times_written(cast)
    return torch.equal(cast, weight.detach().to(cast.dtype))


def _unpack(saved: Any) -> Tensor:
    tensor, detail, geometry = saved
    if geometry is not None:
        return gathered(tensor, pins=False).detach().to(detail).as_strided(*geometry)  # type: ignore[no-any-return]
    if private.times_written(tensor) != detail:  # autograd leaves this check to the hooks
        raise RuntimeError("A tensor that the backward pass needs has been modified in place.")
    return tensor  # type: ignore[no-any-return]
