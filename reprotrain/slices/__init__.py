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

_mesh: ContextVar[Any] = ContextVar("mesh", default=None)
current = _mesh.get  # the `Mesh` in use, or None


@contextlib.contextmanager
def using(mesh: Any) -> Iterator[None]:
    """Slice the models that are built, and the checkpoints that are read. None keeps them whole."""
    token = _mesh.set(mesh)
    try:
        with mesh.watching_optimizers() if mesh else contextlib.nullcontext():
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
    return isinstance(value, Tensor) and hasattr(value, "gathered")  # as `tensor.Sliced` has


def whole(value: Any) -> Any:
    """Return all of a tensor's rows. All processes must ask together."""
    return value.gathered() if is_sliced(value) else value


def own_rows(value: Any) -> Any:
    """Return what this process has of a tensor, which it may read alone."""
    return value.mesh.own_rows(value) if is_sliced(value) else value


def like(parameter: Any, value: Any) -> Any:
    """Slice a tensor that has a sliced parameter's shape."""
    fits = is_sliced(parameter) and type(value) is Tensor and value.shape == parameter.shape
    return parameter.mesh.cut(value, parameter) if fits else value


def whole_results() -> AbstractContextManager[Any]:
    """Give the user's code plain tensors, which it may keep, whatever it computes from slices."""
    return mesh.whole_results() if (mesh := current()) else contextlib.nullcontext()


def computing(**options: Any) -> AbstractContextManager[Any]:
    """Surround a pass over the model which the other processes may not make. See `passes.py`."""
    return mesh.passes.computing(**options) if (mesh := current()) else contextlib.nullcontext()


def spilling() -> AbstractContextManager[Any]:
    """Surround the building of a model that is yet to be sliced. See `host_memory.py`."""
    return mesh.spilling() if (mesh := current()) else contextlib.nullcontext()
