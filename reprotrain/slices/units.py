"""FSDP2 keeps the parameters in slices, and gathers one *unit* of them at a time.

Applied to the user's layers it changes bits: it puts a node into autograd's graph at each input,
which reorders sums, and its hooks turn off torch's quick path for attention. It also has two
objects for each weight, so a hook or a flag that is set on one is lost on the other. So it is
applied to a `Unit`, which has the same values and calls the layer. The user's weight is one object:

    between passes    a `SlicedParameter`, on FSDP's slice
    within a pass     a `_Whole`, on FSDP's buffer; or a `_Freed`, until something reads it
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.dlpack import from_dlpack

from .. import torch_private as private
from ..determinism.digests import digest
from .sums import Gradient
from .tensor import Sliced, refusal

_VIEWS = "data T mT H mH real".split()
_OF_THE_FORM = "__get__ __set__ __len__ size dim numel is_floating_point requires_grad_".split()
unit_of: weakref.WeakValueDictionary[int, "Unit"] = (
    weakref.WeakValueDictionary()
)  # by a weight's id


def gathered(value: Any, pins: bool = False) -> Any:
    """Within a pass, give a weight its values. Read outside its unit's call, it keeps them."""
    if isinstance(value, _Whole) and (unit := unit_of.get(id(value))):
        unit.is_pinned |= not unit.calls and (pins or private.running_autograd_node() is None)
        if not unit.marks:
            unit.gather()
    return value


class SlicedParameter(Sliced):
    _is_param = True  # which makes it an instance of `nn.Parameter`


class _LaidOutAsDTensor(Tensor):
    __slots__ = DTensor.__slots__  # or Python would not let an object change between the two


class _Whole(_LaidOutAsDTensor, nn.Parameter):
    __deepcopy__ = Sliced.__deepcopy__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class _Freed(_Whole):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_view = getattr(getattr(func, "__self__", None), "__name__", "") in _VIEWS
        with private.without_torch_functions():
            if is_a_view or getattr(func, "__name__", "") not in _OF_THE_FORM:
                private.tree_map_only(
                    Tensor, lambda each: gathered(each, pins=True), (args, kwargs)
                )
            return func(*args, **kwargs or {})


class Table(dict[str, Any]):
    """Holds a layer's parameters, and gathers one that is read. Torch would shun a `_Freed`."""

    units: Any  # which live as long as the model

    def __getitem__(self, name: str) -> Any:
        return gathered(super().__getitem__(name))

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
        passes.units[self.number] = self
        self.calls, self.is_pinned = 0, False  # which keep it gathered
        self.marks: list[Any] = []  # while it is gathered, to notice a write
        self.weights: list[Any] = []  # the user's
        self.spares: list[Any] = []  # each has the form that its weight has not at the moment
        for place, parameter in enumerate(named.values()):
            self.register_parameter(str(place), nn.Parameter(parameter.data, requires_grad=False))
        with passes.mesh.group.shown():
            fsdp: Any = fully_shard(self, mesh=passes.mesh.device_mesh, reshard_after_forward=False)
        fsdp.set_custom_all_gather(_AllGather(self))
        fsdp.set_reshard_after_backward(False)  # `release` does, once nothing views the weights
        fsdp.set_modules_to_backward_prefetch([self])  # which is none
        private.gather_on_the_current_stream(self)  # since gradients are sent as it gathers
        self.gather, self.free = fsdp.unshard, fsdp.reshard
        for (name, old), own in zip(named.items(), self.parameters(), strict=True):
            weight = passes.mesh.sliced(private.local_tensor(own), old.shape, name)
            weight.__class__, weight.__dict__ = SlicedParameter, dict(vars(old))
            self.weights.append(weight.requires_grad_(old.requires_grad))
            unit_of[id(weight)] = self

    def start(self) -> None:
        """Gather once, to find FSDP's buffers, which it keeps without their memory."""
        self.gather()
        self.spares = [nn.Parameter(whole.data, requires_grad=False) for whole in self.parameters()]
        self.users = [*map(private.users_of, self.spares)]
        self.free()

    @property
    def whole(self) -> list[Tensor]:
        return self.weights if self.passes.is_under_way else self.spares

    def change_form(self) -> None:
        """Give the weights their other form, as a pass has just begun or ended."""
        for weight, spare in zip(self.weights, self.spares, strict=True):
            weight.__class__ = _Whole
            private.swap_contents(weight, spare)
            weight.__class__ = _Freed if self.passes.is_under_way else SlicedParameter

    def __setattr__(self, name: str, value: Any) -> None:
        """Hear from FSDP that it has gathered or freed its parameters, as it sets the last."""
        super().__setattr__(name, value)
        if name.isdigit() and int(name) == len(self.spares) - 1:
            is_gathered = not isinstance(value, DTensor)
            for weight in self.weights if self.passes.is_under_way else ():
                weight.__class__ = _Whole if is_gathered else _Freed
            self.marks = [*map(self._mark, self.whole)] if is_gathered else []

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
        """Free the whole weights, unless they are in use, and pass their gradients on."""
        if not self.marks or self.calls or self.is_pinned or self.viewed():
            return
        marks = zip(self.names, map(self._mark, self.whole), self.marks, strict=True)
        written = [name for name, now, before in marks if now != before]
        private.unpin_buffers(self, self.whole)
        self.free()
        if written:
            raise refusal(
                f"a forward pass or on_finish changes {written[0]}",
                "Change it in a hook, or change a copy.deepcopy; or self.register its layer",
            )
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
        for weight in self.weights:
            rows, longest = mesh.own_rows(weight), mesh.rows(len(weight), 0).stop
            pieces += [rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])]
        return torch.cat([piece.view(-1).view(torch.uint8) for piece in pieces])

    def viewed(self) -> list[str]:
        counts = zip(self.names, map(private.users_of, self.whole), self.users, strict=True)
        return [name for name, now, ours in counts if now > ours]

    def _mark(self, whole: Tensor) -> Any:
        """A write through `.data` shows in the values alone. A GPU waits to read those."""
        reads = whole.is_cpu or self.passes.is_wary
        values = digest(from_dlpack(whole.detach())) if reads else None  # which NumPy then pins
        return private.times_written(whole), whole.data_ptr(), values
