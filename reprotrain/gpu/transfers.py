"""Copies between the host and a GPU, with few waits.

The host queues a GPU's work and runs ahead of it. Each `.item()`, and each copy from ordinary
memory, makes it wait until the queue is empty, and the GPU then idles. So what the host will need
is only *asked for*, and all of that comes along with the next copy that cannot be put off.

On a CPU, each of these functions is the plain operation.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, SupportsFloat, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]
from torch.utils.weak import WeakIdKeyDictionary

from ..torch_private import times_written

T = TypeVar("T")
_asked: Any = WeakIdKeyDictionary()  # as a set
_known: Any = WeakIdKeyDictionary()  # a tensor's copy on the host, and its writes until then


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def raw_bytes(tensor: Tensor) -> Any:
    """Return a dense tensor's bytes in row-major order, without a copy where possible.

    NumPy is given an alias, since memory that it has once been shown can never be resized.
    """
    if tensor.dtype is torch.bfloat16:  # NumPy has no such type
        tensor = tensor.detach().view(torch.int16)
    is_plain = type(tensor) in (Tensor, Parameter) and not (tensor.is_conj() or tensor.is_neg())
    if is_plain and tensor.is_cpu:
        array = from_dlpack(to_dlpack(tensor.detach())).numpy()
    else:
        array = tensor.numpy(force=True)
    return array if array.flags.c_contiguous else np.ascontiguousarray(array)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor.to(device)` by way of pinned memory, which needs no wait."""
    is_plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.requires_grad
    if device.type != "cuda" or not tensor.is_cpu or not is_plain:
        return tensor.to(device)
    # A copy even if it is pinned already: its owner may write to it while the transfer is queued.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    moved = pinned.to(device, non_blocking=True)
    if not moved.is_inference():  # which would not count its writes
        _known[moved] = pinned, times_written(moved)
    return moved


def ask_for(tensors: Iterable[Tensor]) -> None:
    """Have these come with the next wait. Nothing may write to them, so they should be copies."""
    for tensor in tensors:
        if not tensor.is_cpu and is_dense(tensor) and _copy_of(tensor) is None:
            _asked[tensor] = None


def on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's values on the CPU, only to be read. One from a batch needs no wait."""
    if tensor.is_cpu or not is_dense(tensor):
        return tensor.cpu()
    if tensor in _asked:
        fetched([])
    known = _copy_of(tensor)
    return fetched([tensor])[0] if known is None else known


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy dense tensors to the CPU in one wait, which also brings all that was asked for."""
    asked = list(_asked)
    _asked.clear()
    every = [*tensors, *asked]
    for device in {tensor.device for tensor in every if not tensor.is_cpu}:
        # The widest type first, so that each piece is aligned for its own.
        places = [n for n, tensor in enumerate(every) if tensor.device == device]
        places.sort(key=lambda n: -every[n].element_size())
        pieces = [_as_bytes(every[n]) for n in places]
        arrived = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
        for n, piece in zip(places, arrived, strict=True):
            every[n] = piece.view(every[n].dtype).view(every[n].shape)
    for tensor, copy in zip(asked, every[len(tensors) :], strict=True):
        _known[tensor] = copy, times_written(tensor)
    return every[: len(tensors)]


class Later(Generic[T]):
    """Puts off computing a value that needs a wait, until it is used or pickled."""

    def __init__(self, compute: Callable[[], T], at_once: bool = False) -> None:
        self._compute: Callable[[], T] | None = compute
        if at_once:
            self()

    def __call__(self) -> T:
        if self._compute is not None:
            self._value, self._compute = self._compute(), None
        return self._value

    def __float__(self: "Later[float]") -> float:
        return self()

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": self(), "_compute": None}


def number_in(tensor: Tensor) -> SupportsFloat:
    """Return the one value that a tensor has now, without waiting for a GPU."""
    if tensor.is_cpu:
        return tensor.item()
    copy = tensor.detach().clone()
    ask_for([copy])
    return Later(lambda: float(on_host(copy).item()))


def numbers_in(scalars: Sequence[Tensor]) -> list[float]:
    """Return the values of scalars. On a CPU, stacking them would cost more than it saves."""
    on_gpu = [scalar for scalar in scalars if not scalar.is_cpu]
    arrived = iter(fetched([torch.stack(on_gpu)])[0].tolist() if on_gpu else [])
    return [scalar.item() if scalar.is_cpu else next(arrived) for scalar in scalars]


def _copy_of(tensor: Tensor) -> Tensor | None:
    copy, writes = _known.get(tensor, (None, 0))
    return copy if writes == times_written(tensor) else None


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):  # torch calls one element contiguous, whatever its stride
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
