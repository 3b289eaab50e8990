"""A *pass* is a call of the user's code in which the model computes, forward and perhaps backward.

FSDP gathers a unit as it is called, and again as its output's gradient comes. That misses a weight
which is read in another way, and torch then crashes. So within a pass, whatever reaches for a
weight gathers it: a layer's attribute, a function, or autograd for what it has saved.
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
from .units import SlicedParameter, Unit, unit_of, usable, with_usable

Receive = Callable[[list[Gradient]], object]


def _drop(gradients: list[Gradient]) -> None: ...


class Passes:
    def __init__(self, mesh: Any) -> None:
        self.mesh, self.sums = mesh, SlicedSums(mesh)
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()  # by which all processes know a unit
        self.is_under_way = self.holds_all = False
        self.is_wary = True  # of writes in a forward pass, even where it takes a wait to see them
        self.receive: Receive | None = None
        self._filling: Tensor | None = None
        mesh.group.errands["unit"] = self._exchange
        warnings.filterwarnings("ignore", "FSDP2-wrapped.* a view")  # `_unpack` answers for that

    @contextlib.contextmanager
    def computing(self, receive: Receive | None = _drop, holds_all: bool = False) -> Iterator[None]:
        """Make a pass. Its gradients go to `receive`. With None they stay, for the next pass."""
        self.check_none_is_viewed()
        self.receive, self.holds_all, graphs = receive, holds_all, private.graphs_compiled()
        for unit in self.units.values():
            unit.is_pinned = any(whole.grad is not None for whole in unit.whole)
        with contextlib.ExitStack() as stack:
            if not holds_all:  # which is for `torch.func`, and that allows no such hooks
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, _unpack))
            stack.callback(self._end)
            self.is_under_way = True
            # Only for now, since torch takes other paths for any tensor that has this.
            SlicedParameter.__torch_function__ = classmethod(with_usable)  # type: ignore[assignment]
            try:
                yield
            except BaseException:
                self.receive = _drop
                raise
        if private.graphs_compiled() != graphs:
            raise refusal("a part of the model is compiled", "Do without torch.compile")

    def _end(self) -> None:
        del SlicedParameter.__torch_function__
        self.is_under_way = self.holds_all = False
        for unit in self.units.values():
            unit.is_pinned = False
            unit.release()
            unit.hand_over()

    def differentiate(
        self, score: Tensor, parameters: Sequence[Tensor], keeps: bool, take: Callable[..., Any]
    ) -> None:
        """Hand `take` each parameter's index and gradient. `autograd.grad` would hold them all."""
        places = {id(parameter): index for index, parameter in enumerate(parameters)}
        self.receive = lambda found: [take(places[id(u.sliced[n])], value) for u, n, value in found]
        whole = [u.whole[u.places[id(p)]] if (u := unit_of(p)) else p for p in parameters]
        for parameter in parameters:
            parameter.grad = None
        with private.without_torch_functions():
            torch.autograd.backward(score, retain_graph=keeps, inputs=whole)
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
        """Refuse a view of a whole parameter that outlives its pass, and would not be updated."""
        for unit in [each for each in self.units.values() if each.is_gathered]:
            if unit.viewed():
                gc.collect()
            if names := unit.viewed():
                raise refusal(f"a view of {names[0]} is kept after a forward pass", "Clone it")
            unit.release()

    def check_none_was_bypassed(self) -> None:
        for unit in self.units.values():
            for name, parameter in zip(unit.names, unit.sliced, strict=True):
                if type(parameter.grad) is Tensor:
                    fault = f"an autograd.Function is given {name} from parameters()"
                    raise refusal(fault, "Read it as its layer's attribute")

    def check_may_replace(self, parameter: Tensor, value: Tensor) -> None:
        if self.is_under_way and value is not usable(parameter):
            raise refusal("a forward pass or on_finish replaces a weight", "Do that in a hook")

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
    if unit_of(weight) and is_as_it_lies and weight.device == tensor.device:
        return weight, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor.detach(), private.times_written(tensor), None


def _unpack(saved: Any) -> Tensor:
    tensor, detail, geometry = saved
    if geometry is not None:
        return usable(tensor).detach().to(detail).as_strided(*geometry)  # type: ignore[no-any-return]
    if private.times_written(tensor) != detail:  # autograd leaves this check to the hooks
        raise RuntimeError("A tensor that the backward pass needs has been modified in place.")
    return tensor  # type: ignore[no-any-return]
