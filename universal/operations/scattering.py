"""These kernels sum by index, for embeddings' gradients, sparse tensors and scatters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reprotrain.torch_private import sparse_parts

from ..sums import add_rows, totals_by_key
from .table import Unsupported, is_sparse, kernel, without_negative_zero


def places_in(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return each element's flat index. Indexing the result tells where an index leads."""
    return torch.arange(math.prod(shape), device=like.device).view(shape)


def added_at(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Return a copy of `x`, with each value added to the element at that flat index."""
    flat = x.clone(memory_format=torch.contiguous_format).view(-1)
    return add_rows(flat, places.flatten(), values.expand(places.shape).flatten()).view(x.shape)


@kernel("embedding_dense_backward")
def _embedding_backward(
    gradient: Tensor, tokens: Tensor, size: int, padding: int, by_frequency: bool
) -> Tensor:
    tokens, width = tokens.flatten().long(), gradient.shape[-1]
    used, sums = totals_by_key(tokens, gradient.reshape(len(tokens), width))
    if by_frequency:
        sums /= tokens.bincount()[used, None]
    sums.masked_fill_(used[:, None] == padding, 0)
    return gradient.new_zeros(size, width).index_copy_(0, used, sums)


@kernel("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    result, source = x.clone(), source if alpha == 1 else source * alpha
    table, rows = (torch.atleast_1d(each).movedim(dim, 0) for each in (result, source))
    if index.numel() != len(rows):
        return x.index_add(dim, index, source)  # torch's error
    add_rows(table, index.flatten(), rows)
    return result


@kernel("index_put _index_put_impl", is_exact=lambda *given: not any(given[3:4]))
def _index_put(x: Tensor, index: Sequence[Tensor | None], values: Tensor, *_: bool) -> Tensor:
    """Put with `accumulate`. If the index names whole rows, there is less to sort."""
    masks = (torch.bool, torch.uint8)
    spans = [each.dim() if each.dtype in masks else 1 for each in index if each is not None]
    dims = sum(spans) if len(spans) == len(index) else x.dim()
    full: Any = tuple(slice(None) if each is None else each for each in index)
    places, rest = places_in(x.shape[:dims], x)[full], x.shape[dims:]
    rows = values.to(x.device).expand(*places.shape, *rest).reshape(places.numel(), *rest)
    table = x.clone(memory_format=torch.contiguous_format).flatten(0, dims - 1)
    return add_rows(table, places.flatten(), rows).view(x.shape)


@kernel("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    values = source[tuple(map(slice, index.shape))]
    if not x.dim() or index.shape[dim] == 1:  # so no two meet
        return x.scatter(dim, index, x.gather(dim, index) + values)
    return added_at(x, places_in(x.shape, x).gather(dim, index), values)


@kernel("scatter", is_exact=lambda *_, reduce=None, **__: reduce is None)
def _scatter(*arguments: Any, reduce: str) -> Tensor:
    raise Unsupported(f"with reduce={reduce}")


@kernel("scatter_reduce")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce in ("amax", "amin"):
        found = x.scatter_reduce(dim, index, source, reduce, include_self=include_self)
        return without_negative_zero(found)
    if reduce == "prod":
        raise Unsupported("with reduce=prod")
    sums = _scatter_add(x if include_self else x.scatter(dim, index, 0), dim, index, source)
    counts = torch.full_like(x, include_self, dtype=torch.int64)
    counts.scatter_add_(dim, index, torch.ones_like(index, dtype=torch.int64))
    return sums if reduce == "sum" else sums.div_(counts.clamp_(min=1))


def _register_backward(name: str) -> None:
    """Register the backward pass of a copying operation: it sums the copies' gradients."""

    @kernel(f"{name}_backward")
    def backward(gradient: Tensor, x: Any, *settings: Any) -> Tensor:
        shape = x.shape if isinstance(x, Tensor) else x
        places = getattr(torch.ops.aten, name)(places_in(shape, gradient).double(), *settings)
        return added_at(gradient.new_zeros(shape), places.long(), gradient)


@kernel("col2im")
def _fold(patches: Tensor, sizes: Sequence[int], *settings: Any) -> Tensor:
    """Sum overlapping patches. The padding has index 0, which is then dropped."""
    shape = *patches.shape[:-2], patches.shape[-2] // math.prod(settings[0]), *sizes
    places = torch.ops.aten.im2col(places_in(shape, patches).double() + 1, *settings).long()
    sums = added_at(patches.new_zeros(1 + math.prod(shape)), places, patches)
    return sums[1:].view(shape).clone()


@kernel("put", is_exact=lambda *given: not any(given[3:4]))
def _put(x: Tensor, places: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return added_at(x, places_in(x.shape, x).take(places).flatten(), values.flatten())


_register_backward("unfold")
for _count in (1, 2, 3):
    _register_backward(f"reflection_pad{_count}d")
    _register_backward(f"replication_pad{_count}d")


# Sparse tensors may hold an index several times, and torch adds those in an order of its own.


@kernel("_coalesce", takes=is_sparse)
def coalesced(x: Tensor) -> Tensor:
    (indices, values), shape = sparse_parts(x), x.shape[: x.sparse_dim()]
    keys = indices.new_zeros(indices.shape[1])
    for coordinates, size in zip(indices, shape, strict=True):
        keys = keys * size + coordinates
    keys, sums = totals_by_key(keys, values)
    return _sparse(torch.stack(torch.unravel_index(keys, shape)), sums, x, is_coalesced=True)


@kernel("_to_dense", takes=is_sparse)
def dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    return plus_sparse(torch.zeros(x.shape, dtype=x.dtype, device=x.device), x)


def plus_sparse(x: Tensor, sparse: Tensor) -> Tensor:
    if x.is_sparse:
        (i, a), (j, b) = sparse_parts(x), sparse_parts(sparse)
        return _sparse(torch.cat([i, j], 1), torch.cat([a, b]), x, is_coalesced=False)
    indices, values = sparse_parts(coalesced(sparse))
    return x.index_put(tuple(indices), x[tuple(indices)] + values)


def with_values(x: Tensor, number: Any, function: Callable[..., Tensor]) -> Tensor:
    if isinstance(number, Tensor) and number.dim():
        raise Unsupported("between a sparse tensor and another")
    indices, values = sparse_parts(x)
    return _sparse(indices.clone(), function(values, number), x, x.is_coalesced())


def _sparse(indices: Tensor, values: Tensor, like: Tensor, is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, like.shape, is_coalesced=is_coalesced, check_invariants=False
    )
