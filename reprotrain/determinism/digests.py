"""Digests of tensors, batches and data sets.

Two runs that differ in one bit look alike for hours. A digest of each batch and of the weights,
in each line of the journal, shows the very step. It follows the content alone: `hash` and pickle
differ from one process to the next.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..gpu.transfers import fetched, raw_bytes

_WHOLE = 1 << 16  # elements up to which `WeightsDigest` reads all of a tensor
_PIECES, _READ = 64, 256  # of a larger one it reads so many elements at each equal piece's start
_SCALARS = (str, bytes, int, float, complex)
_ARRAYS = (np.ndarray, np.generic)
_SEQUENCES = (list, tuple, range)


def digest(value: Any) -> str:
    """Digest a value by its content, whatever the process, device or hash seed."""
    hasher = xxhash.xxh3_64()
    _feed(hasher, value, ())
    return hasher.hexdigest()


class WeightsDigest:
    """Hashes the weights cheaply, for each step: small tensors whole, and a sample of the large."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self.on_gpu = any(tensor.is_cuda for tensor in self.tensors)
        # NumPy views of small tensors, by address and size. Making one costs more than its hash.
        self.views: dict[tuple[int, int], Any] = {}

    def __call__(self) -> str:
        hasher, views = xxhash.xxh3_64(), {}
        if self.on_gpu:
            for piece in fetched([t if t.numel() <= _WHOLE else _sample(t) for t in self.tensors]):
                hasher.update(raw_bytes(piece))
            return hasher.hexdigest()
        for tensor in self.tensors:
            address, _ = place = tensor.data_ptr(), tensor.nbytes
            if place in self.views:
                views[place] = data = self.views[place]
            elif tensor.numel() > _WHOLE:
                data = raw_bytes(_sample(tensor))
            else:
                data = raw_bytes(tensor)
                if data.ctypes.data == address:  # not a copy, so it follows the tensor
                    views[place] = data
            hasher.update(data)
        self.views = views
        return hasher.hexdigest()


def sampled_places(size: int) -> Tensor:
    """Say which elements `WeightsDigest` reads, in its order."""
    if size <= _WHOLE:
        return torch.arange(size)
    return (torch.arange(_PIECES)[:, None] * (size // _PIECES) + torch.arange(_READ)).flatten()


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[: len(flat) - len(flat) % _PIECES].view(_PIECES, -1)[:, :_READ]


def _feed(hasher: xxhash.xxh3_64, value: Any, within: tuple[int, ...]) -> None:
    """Hash a value. `within` has the ids of the containers around it, so that a cycle ends."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            value = value.to_dense()
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        hasher.update(raw_bytes(value))
    elif value is None or isinstance(value, _SCALARS):
        hasher.update(f"{value!a},".encode())
    elif isinstance(value, _ARRAYS) and not value.dtype.hasobject:
        hasher.update(f"{value.dtype}{value.shape}".encode())
        hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif id(value) not in within:
        hasher.update(b"(")
        within = (*within, id(value))
        for item in _contents(value):
            _feed(hasher, item, within)
        hasher.update(b")")


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, np.ndarray):
        return value.flat
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if hasattr(value, "tobytes"):  # images, array.array
        return [value.tobytes()]
    if callable(value):
        return [getattr(value, "__qualname__", type(value).__name__)]
    return [type(value).__name__, getattr(value, "__dict__", None)]
