"""These kernels sort, and find extremes. Among equal values the first comes first."""

import math
from typing import Any

import torch
from torch import Tensor

from .table import kernel, without_negative_zero

Found = tuple[Tensor, Tensor]  # values, and their places


def _comparable(x: Tensor) -> Tensor:
    """Give all zeros one sign and all NaNs one pattern, since a sort may go by bits."""
    if not x.dtype.is_floating_point:
        return x
    return (x + 0.0).masked_fill_(x.isnan(), math.nan)


@kernel("sort", for_integers=True)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Found:
    values, places = _comparable(x).sort(dim=dim, descending=descending, stable=True)
    return values, places


@kernel("topk", for_integers=True)
def top(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Found:
    """Use torch's `topk`, but sort if there is a tie within the k or with the one after them."""
    if x.dim() and 0 <= k < x.shape[dim]:
        values, places = x.topk(k + 1, dim, largest)
        first, following = values.narrow(dim, 0, k), values.narrow(dim, 1, k)
        if ((first > following) | (first < following)).all():
            return _comparable(first).contiguous(), places.narrow(dim, 0, k).contiguous()
    values, places = _sort(x, dim, largest)
    if not x.dim():
        return values, places
    return values.narrow(dim, 0, k).contiguous(), places.narrow(dim, 0, k).contiguous()


@kernel("median", for_integers=True)
def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Found:
    if dim is None:
        return without_negative_zero(x.median())
    if not x.dim():
        return _sort(x, dim)
    place = torch.where(x.isnan().any(dim, keepdim=True), x.shape[dim] - 1, (x.shape[dim] - 1) // 2)
    values, places = (each.gather(dim, place) for each in _sort(x, dim))
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _register_extreme(name: str) -> None:
    """Register torch's own reduction, which gives the first index, with -0 turned into 0."""

    @kernel(name)
    def compute(x: Tensor, *arguments: Any, **options: Any) -> Any:
        found = getattr(torch, name)(x, *arguments, **options)
        if isinstance(found, Tensor):
            return without_negative_zero(found)
        return tuple(map(without_negative_zero, found))


for _name in "amax amin aminmax argmax argmin max min".split():
    _register_extreme(_name)


@kernel("_unique2")
def _unique(x: Tensor, sorted: bool = True, *wanted: bool) -> tuple[Tensor, ...]:
    return tuple(torch.unique(x + 0.0, return_inverse=True, return_counts=True))
