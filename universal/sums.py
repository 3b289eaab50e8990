"""These sums have one fixed order.

Torch's own order follows the width of the CPU's vectors and the number of threads. Adding one whole
tensor to another has no order, so each sum here is a tree of such additions. A term passes through
about log2(n) roundings, which is no more than in torch's sum.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Dims = int | Sequence[int] | None  # None or empty: all
Array = Any  # a tensor, or NumPy's view of one


def library_for(x: Tensor) -> Any:
    """Choose NumPy or torch, which give the same bits. On one thread NumPy is the quicker."""
    return np if x.is_cpu and torch.get_num_threads() == 1 else torch


def dims_of(x: Tensor, dims: Dims) -> list[int]:
    named = [dims] if isinstance(dims, int) else dims or range(x.dim())
    every = range(x.dim() or 1)
    if not all(-len(every) <= dim < len(every) for dim in named):
        raise IndexError(f"Dimension {dims} is out of range for the shape {list(x.shape)}.")
    return sorted(every[dim] for dim in named) if x.dim() else []


def total(
    x: Tensor,
    dims: Dims = None,
    keepdim: bool = True,
    combine: Callable[[Array, Array], Array] = operator.add,
) -> Tensor:
    """Sum in an order that follows the shape alone, and not how the elements lie in memory."""
    dims = dims_of(x, dims)
    shape = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
    if not dims:
        return x.clone()
    if len(dims) > 1:
        together = range(dims[0], dims[0] + len(dims))
        x = x.movedim(dims, list(together)).flatten(together[0], together[-1])
    dim = dims[0]
    if x.shape[dim] == 0:
        return x.new_full(shape, combine is operator.mul)
    if x.shape[dim] == 1:
        x = x.clone()
    terms = library_for(x).asarray(x.detach().resolve_neg()).swapaxes(0, dim)
    with np.errstate(all="ignore"):
        while half := len(terms) // 2:
            halved = combine(terms[:half], terms[half : 2 * half])
            if len(terms) % 2:
                halved[-1] = combine(halved[-1], terms[-1])
            terms = halved
    return torch.as_tensor(terms.swapaxes(0, dim)).contiguous().view(shape)


def running(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine each element with all before it. Each round doubles how far back they reach."""
    x, size, reach = x.clone(), x.size(dim) if x.dim() else 1, 1
    while reach < size:
        later = x.narrow(dim, reach, size - reach)
        later.copy_(combine(later, x.narrow(dim, 0, size - reach)))
        reach *= 2
    return x


def totals_by_key(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct keys in rising order, and the sum of each one's rows."""
    keys, order = keys.sort(stable=True)
    distinct, counts = keys.unique_consecutive(return_counts=True)
    starts, rows = counts.cumsum(0) - counts, rows.index_select(0, order)
    places = torch.arange(len(keys), device=keys.device)
    ranks, reach = places - starts.repeat_interleave(counts), 1
    # In each key's tree, the row of rank 6 is added to that of rank 4, and that to rank 0.
    lowest_bits = ranks & -ranks
    while len(sources := places[lowest_bits == reach]):
        targets = sources - reach
        sums = rows.index_select(0, targets).add_(rows.index_select(0, sources))
        rows.index_copy_(0, targets, sums)
        reach *= 2
    return distinct, rows.index_select(0, starts)


def add_rows(table: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    """Do `table[keys] += rows` in place, adding all of the rows that share a key."""
    keys, sums = totals_by_key(keys.long(), rows)
    return table.index_copy_(0, keys, sums.add_(table.index_select(0, keys)))
