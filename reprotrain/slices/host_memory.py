"""A sliced run takes no more of the host's memory than its slices need.

A model can be sliced only once it is built. Building it on torch's meta device would need the
user's help, and draw other numbers. Here `build_model` runs as it is, and each large tensor is
*spilled*: it is a mapped temporary file, whose pages the process lets go of after each operation.
"""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..gpu.transfers import is_dense, raw_bytes
from ..torch_private import has_memory, tree_leaves, users_of

_LARGE = 1 << 16  # bytes
_SLACK = (1 << 24) // mmap.PAGESIZE  # pages
_libc = ctypes.CDLL(None)


class Trimmer:
    """Gives freed memory back as the process grows. glibc would keep a hole for each buffer."""

    def __init__(self) -> None:
        self.pages = 0

    def __call__(self) -> None:
        if hasattr(_libc, "malloc_trim") and _resident_pages() > self.pages + _SLACK:
            _libc.malloc_trim(0)
            self.pages = _resident_pages()


def _resident_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1])


@contextlib.contextmanager
def spilling() -> Iterator[None]:
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # we do not see other threads
        mock.patch("torch.overrides.has_torch_function", lambda _: False),  # which attention asks
        _Spilling(),
    ):
        yield


class _Spilling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.resize_, Tensor.resize_as_) and args[0].untyped_storage().filename:
            args[0].data = args[0].data.clone()  # since a mapped file cannot grow
        result = func(*args, **kwargs or {})
        given = [t.untyped_storage() for t in tree_leaves([args, kwargs]) if _is_large(t)]
        for storage in (each for each in given if each.filename):
            place, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            _libc.madvise(place, size, mmap.MADV_DONTNEED)  # the file keeps the values
        if _is_large(result) and result.untyped_storage() not in given and _stands_alone(result):
            with tempfile.NamedTemporaryFile() as file:
                file.write(raw_bytes(result))
                file.flush()
                mapped = torch.from_file(file.name, True, result.numel(), dtype=result.dtype)
            result.data = mapped.as_strided(result.shape, result.stride())
        return result


def _stands_alone(tensor: Tensor) -> bool:
    """Tell whether no other tensor or array has its memory, and it uses all of that."""
    storage = tensor.untyped_storage()
    is_all = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
    return is_all and storage.resizable() and users_of(tensor) == 1


def _is_large(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and is_dense(value) and has_memory(value)
    return is_plain and value.is_cpu and value.untyped_storage().nbytes() >= _LARGE
