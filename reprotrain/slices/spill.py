"""A model is built in temporary files, since it can be sliced only once it is built.

Building it without values, on torch's meta device, would need the user's help and draw other
numbers. Here `build_model` runs as it is. Each large tensor is a mapped file, whose pages the
process lets go of after each operation.
"""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..determinism.digests import raw_bytes
from ..torch_private import dispatching_to, tree_leaves

_LARGE = 1 << 16  # bytes


@contextlib.contextmanager
def spilling() -> Iterator[None]:
    # `transformers` would load in threads, whose operations we do not see.
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), dispatching_to(_compute):
        yield


def _compute(operation: Any, args: Any, kwargs: Any) -> Any:
    result = operation(*args, **kwargs)
    given = [t.untyped_storage() for t in tree_leaves([args, kwargs]) if _is_large(t)]
    for storage in (each for each in given if each.filename):
        place, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(place, size, mmap.MADV_DONTNEED)  # the file keeps the values
    if not _is_large(result) or not result.is_contiguous() or result.untyped_storage() in given:
        return result
    with tempfile.NamedTemporaryFile() as file:
        file.write(raw_bytes(result))
        file.flush()
        return torch.from_file(file.name, True, result.numel(), dtype=result.dtype).view_as(result)


def _is_large(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and value.is_cpu and value.untyped_storage().nbytes() >= _LARGE
