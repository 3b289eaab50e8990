"""A sliced tensor is *hollow*: it has the whole tensor's shape and no memory, and each operation on
it comes to `dispatch`, be it from Python, TorchScript or autograd.

DTensor's operators add a norm up slice by slice, and even Adam's kernel rounds a tensor's last few
elements in another way than the rest. Here there is one rule. An operation on each element by
itself is given the slice, padded so that each element has its place within the kernel's blocks. Any
other is given the whole tensors, for as long as it takes.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ReprotrainError
from ..gpu.transfers import is_dense
from ..torch_private import tree_leaves, tree_map_only, writes
from . import is_sliced, slice_of, whole

_BLOCK = 128  # elements; no kernel takes more at a time
_UNROUNDED = "copy_ clone _to_copy fill_ zero_ zeros_like ones_like full_like empty_like".split()
_NOT_LOCAL = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
unit_of = weakref.WeakValueDictionary[int, Any]()  # by a weight's id. Its layer keeps a unit alive


@dataclass
class Slice:
    mesh: Any
    rows: Tensor | None  # None for a gradient that has been sent on
    origin: str  # names what it comes from, and is the same on all processes


class Sliced(Tensor):
    """Answers the few calls which torch makes without an operation."""

    __torch_function__ = nn.Parameter.__torch_function__  # none, or torch takes other routines

    def detach(self) -> Tensor:
        result = super().detach()
        result.__class__ = Sliced if is_sliced(result) else Tensor
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        if (unit := unit_of.get(id(self))) and unit.passes.is_under_way:
            raise written_in_a_pass(unit.names[[*map(id, unit.weights)].index(id(self))])
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise refusal("a parameter gets another shape, type or device", "Do so in build_model")
        if not lies_in_order(value):
            raise refusal(
                "a parameter's or a gradient's .data gets other strides", "Set it with copy_"
            )
        old = slice_of(self)
        vars(self.untyped_storage())["slice"] = old.mesh.alias(value, old.origin)

    def data_ptr(self) -> int:
        if is_sliced(gathered(self)):
            origin = slice_of(self).origin
            raise refusal(f"the address of {origin} is asked for", "Tell weights apart by id()")
        return super().data_ptr()

    const_data_ptr = data_ptr

    def numpy(self, *, force: bool = False) -> Any:
        return whole(self).detach().numpy(force=force)

    def tolist(self) -> Any:
        return whole(self).detach().tolist()

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Any:
        return self.new().new_tensor(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a slice of a tensor of shape {[*self.shape]}, whose .data has all values"

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self._with_values(whole(self).detach())
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._with_values(self.detach().clone())

    def _with_values(self, values: Tensor) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(values, self.requires_grad) if is_parameter else values


class SlicedParameter(Sliced, nn.Parameter):
    """Is the user's own object. It is hollow except while its unit is gathered."""


def lies_in_order(tensor: Tensor) -> bool:
    """`is_contiguous` would pass a kernel of one channel that is `channels_last`."""
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def refusal(fault: str, cure: str) -> ReprotrainError:
    return ReprotrainError(f"run.fsdp cannot keep the bits if {fault}. {cure}, or turn it off.")


def written_in_a_pass(name: str) -> ReprotrainError:
    cure = "Change it in a hook, or change a copy.deepcopy; or self.register its layer"
    return refusal(f"a forward pass or on_finish changes {name}", cure)


def gathered(tensor: Any, pins: bool = True) -> Any:
    """Within a pass, give a weight its values. Read outside its unit's call, it keeps them."""
    if (unit := unit_of.get(id(tensor))) and unit.passes.is_under_way:
        unit.is_pinned |= pins and not unit.calls
        unit.gather()
    return tensor


def dispatch(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = [gathered(t) for t in tree_leaves([args, kwargs]) if isinstance(t, Tensor)]
    for each in filter(None, map(slice_of, operands)):
        if each.rows is None:
            raise refusal(
                f"{each.origin} is read or added to after the backward pass has left its unit",
                "Read gradients in update or a hook, and checkpoint with use_reentrant=False",
            )
    if not any(map(is_sliced, operands)):
        return operation(*args, **kwargs)
    if _name(operation).startswith(("_foreach_", "_fused_")) and len(args[0]) > 1:
        calls = (  # of one tensor each
            [a[n : n + 1] if type(a) is list else a for a in args] for n in range(len(args[0]))
        )
        results = [operation(*each, **kwargs) for each in calls]
        return None if results[0] is None else [result for [result] in results]
    return _compute(operation, args, kwargs, [t for t in operands if t.dim()])


def _compute(operation: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    if torch.Tag.inplace_view in operation.tags and is_sliced(args[0]):
        fault = f"{_name(operation)} reshapes {slice_of(args[0]).origin}, or what has its shape"
        raise refusal(fault, "Reshape it in build_model, or not in place")
    first = next(filter(is_sliced, operands))
    mesh, origin = slice_of(first).mesh, slice_of(first).origin
    if mesh.keeps_slices and _name(operation) in ("detach", "alias"):
        return mesh.cut(first, origin)
    are_alike = all(is_sliced(t) and t.shape == first.shape for t in operands)
    may_stay = are_alike and (mesh.keeps_slices or writes(operation))
    if may_stay and _is_elementwise(operation, first):
        if len({*map(mesh.has_whole, operands)}) > 1:  # which may spare gathering the others
            mesh.drop_unviewed(origin)
        if not any(map(mesh.has_whole, operands)):
            return _on_slices(operation, args, kwargs, first)

    def finished(result: Tensor) -> Tensor:
        is_new = not (operation.is_view or writes(operation)) and is_dense(result)
        fits = is_new and result.shape == first.shape and result.is_contiguous()
        return mesh.cut(result, origin) if may_stay and fits else result

    args, kwargs = tree_map_only(is_sliced, mesh.whole_of, (args, kwargs))
    return tree_map_only(Tensor, finished, operation(*args, **kwargs))


def _name(operation: Any) -> str:
    return str(operation.overloadpacket.__name__)


def _is_elementwise(operation: Any, first: Tensor) -> bool:
    name = _name(operation)
    if name in _UNROUNDED:
        return True
    if name.startswith("_foreach_"):
        single = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
        operation = getattr(single, "Tensor", None) or getattr(single, "default", operation)
    is_so = torch.Tag.pointwise in operation.tags or name.startswith(("_fused_adam", "_fused_sgd"))
    has_one_tail = not first.is_cpu or torch.get_num_threads() == 1  # else each thread has one
    return is_so and has_one_tail and _NOT_LOCAL.isdisjoint(operation.tags)


def _on_slices(operation: Any, args: Any, kwargs: Any, first: Tensor) -> Any:
    own = slice_of(first)
    start, size = own.mesh.start_of(first), own.rows.numel()
    before, after = start % _BLOCK, min(-(start + size) % _BLOCK, first.numel() - start - size)
    is_ragged = bool(before or after) and _name(operation) not in _UNROUNDED
    copies: dict[Tensor, Tensor] = {}  # by the rows, so that an operand may be given twice

    def padded(tensor: Tensor) -> Tensor:
        rows = slice_of(tensor).rows
        if is_ragged and rows not in copies:
            copies[rows] = nn.functional.pad(rows.view(-1), (before, after))
        return copies.get(rows, rows)

    def trimmed(result: Tensor) -> Tensor:
        return result[before : before + size].view(own.rows.shape).clone() if is_ragged else result

    args, kwargs = tree_map_only(is_sliced, padded, (args, kwargs))
    results = operation(*args, **kwargs)
    for rows, each in copies.items() if writes(operation) else ():
        rows.copy_(trimmed(each))
    return tree_map_only(
        Tensor, lambda t: own.mesh.sliced(trimmed(t), first.shape, own.origin), results
    )
