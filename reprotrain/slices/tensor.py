"""A DTensor whose every operation gives the whole tensor's bits.

DTensor adds a norm up slice by slice, and even Adam's kernel rounds a tensor's last few elements in
another way than the rest. Here there is one rule. An operation on each element by itself is given
the slice, padded so that each element has its place within the kernel's blocks. Any other is given
the whole tensors, for as long as it takes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..errors import ReprotrainError
from ..gpu.transfers import is_dense
from ..torch_private import local_tensor, set_local_tensor, tree_leaves, tree_map_only, writes

_BLOCK = 128  # elements; no kernel takes more at a time
_UNROUNDED = "copy_ clone _to_copy fill_ zero_ zeros_like ones_like full_like empty_like".split()
_NOT_LOCAL = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}


def _of_the_whole(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.gathered(), name)(*args, **kwargs)


class Sliced(DTensor):
    @property
    def mesh(self) -> Any:
        return vars(self.device_mesh)["owner"]

    @property
    def origin(self) -> str:
        return str(vars(local_tensor(self))["origin"])

    def gathered(self) -> Tensor:
        with self.mesh.whole_results():
            return self.detach()

    numpy, tolist, __reduce_ex__ = map(_of_the_whole, ["numpy", "tolist", "__reduce_ex__"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a slice of {self.origin} {[*self.shape]}, whose .data has all values"

    def data_ptr(self) -> int:
        raise refusal(f"the address of {self.origin} is asked for", "Tell weights apart by id()")

    def __deepcopy__(self: Tensor, memo: Any) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @property
    def __tensor_flatten__(self) -> Any:
        raise AttributeError  # with it, `model.to` would replace a parameter that is in use

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise refusal("a parameter gets another shape, type or device", "Do so in build_model")
        if not (self.mesh.has_whole(self) and value.is_set_to(self.mesh.whole_of(self))):  # as `+=`
            set_local_tensor(self, local_tensor(self.mesh.cut(value, self)))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _compute(func, args, kwargs or {})


def on_whole_tensors(operation: Any, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call a composite operation that would take another routine for any subclass of `Tensor`."""
    if isinstance(matrix, Sliced) and not (matrix.requires_grad and torch.is_grad_enabled()):
        matrix = matrix.gathered()
    return operation(matrix, *args, **kwargs)


def refusal(fault: str, cure: str) -> ReprotrainError:
    return ReprotrainError(f"run.fsdp cannot keep the bits if {fault}. {cure}, or turn it off.")


def _compute(operation: Any, args: Any, kwargs: Any) -> Any:
    name = operation.overloadpacket.__name__
    if name.startswith(("_foreach_", "_fused_")) and len(args[0]) > 1:  # one tensor at a time
        calls = (
            [a[n : n + 1] if type(a) is list else a for a in args] for n in range(len(args[0]))
        )
        results = [operation(*each, **kwargs) for each in calls]
        return None if results[0] is None else [result for [result] in results]
    if torch.Tag.inplace_view in operation.tags:
        raise refusal(f"{name} reshapes a parameter in place", "Do so in build_model")
    operands = [t for t in tree_leaves([args, kwargs]) if isinstance(t, Tensor) and t.dim()]
    first = next(t for t in operands if isinstance(t, Sliced))
    mesh = first.mesh
    mesh.drop_unviewed()
    if mesh.keeps_slices and name in ("detach", "alias"):
        return mesh.sliced(local_tensor(first), first.shape, first.origin)
    are_alike = all(isinstance(t, Sliced) and t.shape == first.shape for t in operands)
    may_stay = are_alike and (mesh.keeps_slices or writes(operation))
    if may_stay and _is_elementwise(operation, first) and not any(map(mesh.has_whole, operands)):
        return _on_slices(operation, args, kwargs, first)

    def finished(result: Tensor) -> Tensor:
        is_new = not (operation.is_view or writes(operation)) and is_dense(result)
        fits = is_new and result.shape == first.shape and result.is_contiguous()
        return mesh.cut(result, first) if may_stay and fits else result

    args, kwargs = tree_map_only(Sliced, mesh.whole_of, (args, kwargs))
    return tree_map_only(Tensor, finished, operation(*args, **kwargs))


def _is_elementwise(operation: Any, first: Tensor) -> bool:
    name = operation.overloadpacket.__name__
    if name in _UNROUNDED:
        return True
    if name.startswith("_foreach_"):
        single = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
        operation = getattr(single, "Tensor", None) or getattr(single, "default", operation)
    is_so = torch.Tag.pointwise in operation.tags or name.startswith(("_fused_adam", "_fused_sgd"))
    has_one_tail = not first.is_cpu or torch.get_num_threads() == 1  # else each thread has one
    return is_so and has_one_tail and _NOT_LOCAL.isdisjoint(operation.tags)


def _on_slices(operation: Any, args: Any, kwargs: Any, first: Sliced) -> Any:
    mesh, own = first.mesh, local_tensor(first)
    start, size = mesh.start_of(first), own.numel()
    before, after = start % _BLOCK, min(-(start + size) % _BLOCK, first.numel() - start - size)
    is_ragged = bool(before or after) and operation.overloadpacket.__name__ not in _UNROUNDED
    pairs = []

    def padded(tensor: Sliced) -> Tensor:
        rows = local_tensor(tensor)
        pairs.append(
            (rows, nn.functional.pad(rows.view(-1), (before, after)) if is_ragged else rows)
        )
        return pairs[-1][1]

    def trimmed(result: Tensor) -> Tensor:
        return result[before : before + size].view(own.shape).clone() if is_ragged else result

    args, kwargs = tree_map_only(Sliced, padded, (args, kwargs))
    results = operation(*args, **kwargs)
    for rows, each in pairs if is_ragged and writes(operation) else ():
        rows.copy_(trimmed(each))
    return tree_map_only(
        Tensor, lambda t: mesh.sliced(trimmed(t), first.shape, first.origin), results
    )
