"""These matrix products have exact sums, so that any library may add in any order.

Each row of the left matrix and each column of the right one is rounded to a *grid*: to whole
multiples of a power of two, chosen so that its length is at most 2^26.5 of them. By Cauchy and
Schwarz, the terms of one result then come to at most 2^53 units, whatever their signs. A float64
holds each such whole number. So no product and no partial sum rounds, fused or not, and the
vendor's fast float64 product gives one result everywhere.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from .sums import Array, library_for, total

_LONGEST = 4096  # terms in one exact sum. More would have a coarser grid, so they go in pieces
_HEADROOM = 1.000_987_654_321  # for the rounding. No round number, so that few lengths are close
_DOUBT = 2.0**-40  # torch's sum of 4,096 squares is this close to the true one, in any order
_SMALL_RESULT = 2.0**41 / (1.5 * 2**52) ** 2  # 2^41 units, over the product of two shifts
_SAMPLED = 8  # results along each side that are looked at for that
_THIN, _WORTH_KEEPING, _MOST_KEPT = 64, 1 << 14, 1 << 26  # rows; elements; elements


class _Rounded(NamedTuple):
    values: Array  # float64, on the grid
    shifts: Array  # 1.5 * 2^52 times each grid's step


# A recurrent layer's matrix is used at each position. By where it lies: its hash, and its grid.
_cache: dict[object, tuple[int, _Rounded]] = {}


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in float32, for two matrices or two stacks of them."""
    if not a.numel() or not b.numel() or a.shape[-1] != b.shape[-2]:
        return a @ b  # zeros, or torch's error
    pieces = [(a, b)]
    if a.shape[-1] > _LONGEST:
        pieces = [*zip(a.split(_LONGEST, -1), b.split(_LONGEST, -2), strict=True)]
    result = _short_product(*pieces[0])
    for piece in pieces[1:]:
        result += _short_product(*piece)
    return result.float().add_(0.0)  # a sum of zeros has a sign that follows the order


def clear_cache() -> None:
    _cache.clear()


def _short_product(a: Tensor, b: Tensor) -> Tensor:
    left = (_cached if b.shape[-1] <= _THIN < a.shape[-2] else _rounded)(a, -1)
    right = (_cached if a.shape[-2] <= _THIN < b.shape[-1] else _rounded)(b, -2)
    if left is None or right is None:
        finite = _short_product(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0))
        return finite.add_(_infinite_terms(a, b))
    result = left.values @ right.values
    return _in_slices(a, b) if _is_coarse(result, left, right) else torch.as_tensor(result)


def _rounded(matrix: Tensor, dim: int) -> _Rounded | None:
    """Round each row or column to its grid. Return None if an element is not finite."""
    library = library_for(matrix)
    is_dense = 1 in matrix.stride()[-2:]  # as a library wants it
    layout = torch.preserve_format if is_dense else torch.contiguous_format
    wide = matrix.detach().to(torch.float64, copy=True, memory_format=layout)
    x, kept = library.asarray(wide), "i" if dim == -1 else "j"
    squares = library.einsum(f"...ij,...ij->...{kept}", x, x)
    squares = squares[..., None] if dim == -1 else squares[..., None, :]
    if not math.isfinite(squares.max()):
        return None

    def power_of_four(y: Array) -> Array:
        """Return the n with 2^(2n - 1023) <= y < 2^(2n - 1021). The step is then 2^(n - 537)."""
        return y.view(library.int64) >> 53

    # Those quick sums differ between machines, but only their powers of four are needed. In the
    # rare case that one is too close to tell, the sum in fixed order decides.
    powers = power_of_four(squares * (_HEADROOM * (1 - _DOUBT)))
    if (powers != power_of_four(squares * (_HEADROOM * (1 + _DOUBT)))).any():
        powers = power_of_four(library.asarray(total(wide * wide, dim)) * _HEADROOM)
    # Beside a number whose last bit is one step, an addition rounds to the grid.
    shifts = ((powers << 52) + ((538 << 52) + (1 << 51))).view(library.float64)
    wide.add_(each := torch.as_tensor(shifts)).sub_(each)
    return _Rounded(x, shifts)


def _cached(x: Tensor, dim: int) -> _Rounded | None:
    """Cache `_rounded` by a hash of the content, since not every write to a tensor can be seen."""
    stored = x if x.is_contiguous() else x.mT
    if not (x.is_cpu and x.dim() == 2 and x.numel() >= _WORTH_KEEPING and stored.is_contiguous()):
        return _rounded(x, dim)
    place = x.data_ptr(), x.shape, x.stride(), dim, library_for(x)
    hashed = xxhash.xxh3_128_intdigest(stored.numpy(force=True).data)
    if (known := _cache.get(place)) is not None and known[0] == hashed:
        return known[1]
    if (rounded := _rounded(x, dim)) is not None:
        if sum(math.prod(each.values.shape) for _, each in list(_cache.values())) > _MOST_KEPT:
            clear_cache()
        _cache[place] = hashed, rounded
    return rounded


def _is_coarse(result: Array, left: _Rounded, right: _Rounded) -> bool:
    """Tell whether most results are far smaller than the lengths would suggest.

    Then each side's large elements meet the other's small ones, which the grid has cut short. It
    happens when one feature is in millions and another in fractions.
    """
    rows, columns = (slice(None, None, -(-size // _SAMPLED)) for size in result.shape[-2:])
    sizes = abs(result[..., rows, columns])
    least = left.shifts[..., rows, :] * right.shifts[..., columns] * _SMALL_RESULT
    return bool(2 * (sizes > least).sum() <= (sizes > 0).sum())


def _in_slices(a: Tensor, b: Tensor) -> Tensor:
    """Multiply with no bit lost: what a grid cuts off gets a finer grid, until none is left."""
    lefts, rights = list(_slices(a, -1)), list(_slices(b, -2))
    terms = {(i, j): (x, y) for i, x in enumerate(lefts) for j, y in enumerate(rights)}
    result = a.new_zeros(*a.shape[:-1], b.shape[-1], dtype=torch.float64)
    for i, j in sorted({(max(pair), min(pair)) for pair in terms}):
        # A pair and its mirror image first, so that the transposed product has the same bits.
        first, *other = (torch.matmul(*terms[pair]) for pair in {(i, j), (j, i)} & terms.keys())
        result += first.add_(other[0]) if other else first
    return result


def _slices(x: Tensor, dim: int) -> Iterator[Tensor]:
    while x.any() and (rounded := _rounded(x, dim)) is not None:
        yield (values := torch.as_tensor(rounded.values))
        x = x - values


def _infinite_terms(a: Tensor, b: Tensor) -> Tensor:
    """Sum the terms that are not finite. They are counted, as a library may skip 0 * inf."""

    def count(left: Tensor, right: Tensor) -> Tensor:
        return left.double() @ right.double()

    def with_sign(sign: int) -> Tensor:
        ups, downs = b * sign > 0, b * sign < 0
        return (
            count(a == math.inf, ups)
            + count(a == -math.inf, downs)
            + count(a > 0, ups & b.isinf())
            + count(a < 0, downs & b.isinf())
        )

    rising, falling = with_sign(1), with_sign(-1)
    undefined = count(a.isinf(), b == 0) + count(a == 0, b.isinf()) + rising * falling > 0
    undefined |= a.isnan().any(-1, keepdim=True) | b.isnan().any(-2, keepdim=True)
    sums = rising.masked_fill(rising > 0, math.inf).masked_fill_(falling > 0, -math.inf)
    return sums.masked_fill_(undefined, math.nan)
