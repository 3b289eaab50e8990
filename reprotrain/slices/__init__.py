"""`run.fsdp`: each process holds a *slice* of each weight, gradient and moment: some of its rows.

This file is all that the rest of the library sees. Without a `Mesh` in use, each function in it is
the plain operation, and torch's FSDP is not even imported.
"""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ..torch_private import is_hollow

_mesh: ContextVar[Any] = ContextVar("mesh", default=None)
current = _mesh.get  # the `Mesh` in use, or None


@contextlib.contextmanager
def using(mesh: Any) -> Iterator[None]:
    """Slice the models that are built, and the checkpoints that are read. None keeps them whole."""
    token = _mesh.set(mesh)
    try:
        with mesh.in_use() if mesh else contextlib.nullcontext():
            yield
    finally:
        _mesh.reset(token)


def default_units(layer: nn.Module) -> Iterator[nn.Module]:
    """Yield each block that a container repeats and, outside those, each innermost layer."""
    kinds = [type(child) for child in layer.children()]
    for child in layer.children():
        is_listed = isinstance(layer, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        is_innermost = not any([*each.parameters()] for each in child.children())
        is_called = getattr(type(child), "forward", None) is not nn.Module.forward
        if is_called and (is_innermost or (is_listed and kinds.count(type(child)) > 1)):
            yield child
        else:
            yield from default_units(child)


def is_sliced(value: Any) -> bool:
    return isinstance(value, Tensor) and is_hollow(value)


def slice_of(value: Any) -> Any:
    """Return the `tensor.Slice` that a sliced tensor stands for, or None."""
    return value.untyped_storage().slice if is_sliced(value) else None


def whole(value: Any) -> Any:
    """Return all of a tensor's rows. All processes must ask together."""
    if not is_sliced(value):
        return value
    with slice_of(value).mesh.whole_results():
        return value.detach()


def own_rows(value: Any) -> Any:
    """Return what this process has of a tensor, which it may read alone."""
    return slice_of(value).mesh.own_rows(value) if is_sliced(value) else value


def like(parameter: Any, value: Any) -> Any:
    """Slice a tensor that has a sliced parameter's shape."""
    fits = is_sliced(parameter) and type(value) is Tensor and value.shape == parameter.shape
    return slice_of(parameter).mesh.cut(value, slice_of(parameter).origin) if fits else value


def whole_results() -> AbstractContextManager[Any]:
    """Give the user's code plain tensors, which it may keep, whatever it computes from slices."""
    return mesh.lent() if (mesh := current()) else contextlib.nullcontext()


def computing(holds_all: bool = False) -> AbstractContextManager[Any]:
    """Surround a pass over the model which the other processes may not make. See `passes.py`."""
    return mesh.passes.computing(holds_all) if (mesh := current()) else contextlib.nullcontext()


def spilling() -> AbstractContextManager[Any]:
    """Surround the building of a model that is yet to be sliced. See `host_memory.py`."""
    return mesh.spilling() if (mesh := current()) else contextlib.nullcontext()
