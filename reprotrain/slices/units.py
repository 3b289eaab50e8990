"""FSDP2 keeps the parameters in slices, and gathers one *unit* of them at a time.

Applied to the user's layers it changes bits: it puts a node into autograd's graph at each input,
which reorders sums, and its hooks turn off torch's quick path for attention. So it is applied to a
`Unit`, which holds the same parameters and calls the layer. Its collectives would hang once two
shards take different paths. So each is an errand, which the other processes run wherever they are.

A weight is two objects. Its layer and its optimizer have a `SlicedParameter`. A pass computes with
the *whole* one: an `nn.Parameter` while its unit is gathered, and else a `_Freed`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.dlpack import from_dlpack

from .. import torch_private as private
from ..determinism.digests import digest
from .sums import Gradient
from .tensor import Sliced, refusal

_OF_THE_FORM = "__get__ __set__ __len__ size dim numel is_floating_point requires_grad_".split()
# A parameter's unit, by the id of its sliced form or of its whole one.
_unit_of: weakref.WeakValueDictionary[int, "Unit"] = weakref.WeakValueDictionary()


def unit_of(parameter: Any) -> "Unit | None":
    return _unit_of.get(id(parameter))


def usable(value: Any) -> Any:
    """Return a sliced parameter in the form that fits: whole within a pass, and else sliced."""
    if (unit := unit_of(value)) is None:
        return value
    if not unit.passes.is_under_way:
        return unit.sliced[unit.places[id(value)]]
    unit.is_pinned |= not unit.calls and private.running_autograd_node() is None
    return unit.gathered(value)


def with_usable(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    is_a_view = getattr(getattr(function, "__self__", None), "__name__", "") in ("data", "T", "mT")
    with private.without_torch_functions():
        if is_a_view or getattr(function, "__name__", "") not in _OF_THE_FORM:
            args, kwargs = private.tree_map_only(Tensor, usable, (args, kwargs))
        return function(*args, **kwargs or {})


class SlicedParameter(Sliced):
    _is_param = True  # which makes it an instance of `nn.Parameter`


class _Freed(nn.Parameter):
    """Is a whole parameter's class while it has no memory, in case somebody has kept it."""

    __torch_function__ = classmethod(with_usable)


class Table(dict[str, Any]):
    """Holds a layer's parameters. One that is read outside its unit's call is gathered too."""

    def __getitem__(self, name: str) -> Any:
        return usable(super().__getitem__(name))

    def __setitem__(self, name: str, value: Any) -> None:
        unit = unit_of(value)
        super().__setitem__(name, unit.sliced[unit.places[id(value)]] if unit else value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _AllGather:
    def __init__(self, unit: "Unit") -> None:
        self.unit = unit

    def allocate(self, size: Any, **kind: Any) -> Tensor:
        return torch.empty(size, **kind)

    def __call__(self, output_tensor: Tensor, **_: Any) -> None:
        self.unit.passes.gather(self.unit, output_tensor)


class Unit(nn.Module):
    def __init__(self, passes: Any, named: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.passes, self.names, self.number = passes, list(named), next(passes.numbers)
        self.attributes = [dict(vars(parameter)) for parameter in named.values()]
        passes.units[self.number] = self
        self.calls, self.is_pinned = 0, False  # which keep it gathered
        self.marks: dict[int, Any] = {}  # of each whole parameter, to notice a write
        self.whole: list[Tensor] = []
        for place, parameter in enumerate(named.values()):
            self.register_parameter(str(place), parameter)
        with passes.mesh.group.shown():
            fully_shard(self, mesh=passes.mesh.device_mesh, reshard_after_forward=False)
        self.sliced: list[Any] = list(self.parameters())
        self.fsdp.set_custom_all_gather(_AllGather(self))
        self.fsdp.set_requires_gradient_sync(False)  # `sums.py` adds them in the tree
        self.fsdp.set_reshard_after_backward(False)  # `release` does, once nothing views them
        self.fsdp.set_modules_to_backward_prefetch([self])  # which is none
        private.gather_on_the_current_stream(self)  # since gradients are sent as it gathers

    @property
    def fsdp(self) -> Any:
        return self

    def start(self) -> None:
        """Gather once, to have the whole parameters, which FSDP keeps without their memory."""
        for name, sliced in zip(self.names, self.sliced, strict=True):
            sliced.__class__, vars(private.local_tensor(sliced))["origin"] = SlicedParameter, name
        self.fsdp.unshard()
        self.whole = list(self.parameters())
        self.users = [*map(private.users_of, self.whole)]
        self.places = {id(p): n for each in (self.sliced, self.whole) for n, p in enumerate(each)}
        _unit_of.update(dict.fromkeys(self.places, self))
        for sliced, whole, attributes in zip(self.sliced, self.whole, self.attributes, strict=True):
            sliced.__dict__ = whole.__dict__ = attributes
        self.fsdp.reshard()

    def __setattr__(self, name: str, value: Any) -> None:
        """Hear from FSDP that it has gathered or freed a parameter."""
        super().__setattr__(name, value)
        if name.isdigit() and self.whole:
            whole = self.whole[int(name)]
            whole.__class__ = nn.Parameter if value is whole else _Freed
            self.marks[int(name)] = self._mark(whole) if value is whole else None

    @property
    def is_gathered(self) -> bool:
        return self.marks.get(0) is not None

    def gathered(self, parameter: Tensor) -> Tensor:
        if not self.is_gathered:
            self.fsdp.unshard()
        return self.whole[self.places[id(parameter)]]

    def call(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.passes.is_under_way:  # in a hook, where each operation gathers for itself
            return private.call_layer(layer, *args, **kwargs)
        self.calls += 1
        try:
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
        """Free the whole parameters, unless they are in use, and pass their gradients on."""
        is_held = self.calls or self.is_pinned or self.passes.holds_all
        if is_held or not self.is_gathered or self.viewed():
            return
        written = [
            self.names[n] for n, p in enumerate(self.whole) if self._mark(p) != self.marks[n]
        ]
        for sliced, whole in zip(self.sliced, self.whole, strict=True):
            sliced.requires_grad_(whole.requires_grad)
        private.unpin_whole_parameters(self)
        self.fsdp.reshard()
        if written:
            cure = "Change it in a hook, or keep its layer whole by self.register"
            raise refusal(f"a forward pass or on_finish changes {written[0]}", cure)
        self.hand_over()

    def hand_over(self) -> None:
        found = [Gradient(self, n, p.grad) for n, p in enumerate(self.whole) if p.grad is not None]
        if found and self.passes.receive is not None:
            for whole in self.whole:
                whole.grad = None
            self.passes.receive(found)

    def packed(self) -> Tensor:
        """Lay this process's rows end to end as FSDP does, each padded to the longest slice."""
        mesh, pieces = self.passes.mesh, []
        for parameter in self.sliced:
            rows, longest = mesh.own_rows(parameter), mesh.rows(len(parameter), 0).stop
            pieces += [rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])]
        return torch.cat([piece.view(-1).view(torch.uint8) for piece in pieces])

    def viewed(self) -> list[str]:
        counts = zip(self.names, map(private.users_of, self.whole), self.users, strict=True)
        return [name for name, now, ours in counts if now > ours]

    def _mark(self, whole: Tensor) -> Any:
        """A write through `.data` shows in the values alone. A GPU waits to read those."""
        reads = whole.is_cpu or self.passes.is_wary
        values = digest(from_dlpack(whole.detach())) if reads else None  # which NumPy pins
        return private.times_written(whole), whole.data_ptr(), values
