"""These kernels compute sums, means, norms and other reductions."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import functions
from ..functions import divided
from ..sums import Dims, dims_of, running, total
from . import scattering
from .copying import converted
from .elementwise import in_pieces, power
from .table import composite, floating, is_sparse, kernel, without_negative_zero


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in dims_of(x, dims))


@kernel("sum")
def _sum(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if dtype is not None and not dtype.is_floating_point:
        return total(converted(x, dtype), dims, keepdim)
    return total(floating(x, dtype), dims, keepdim)


@kernel("mean")
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return divided(_sum(x, dims, keepdim, dtype), _count(x, dims))


kernel("trace")(lambda x: _sum(x.diagonal()))


@kernel("nansum")
def _sum_of_numbers(x: Tensor, *dims: Any, **options: Any) -> Tensor:
    return _sum(x.masked_fill(x.isnan(), 0), *dims, **options)


@kernel("prod")
def _product(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return total(floating(x, dtype), dim, keepdim, operator.mul)


def _running(x: Tensor, dim: int, dtype: Any, combine: Any) -> Tensor:
    x = floating(x, dtype)
    return running(x.double(), dim, combine).to(x.dtype)


kernel("cumsum")(lambda x, dim, dtype=None: _running(x, dim, dtype, torch.add))
kernel("cumprod")(lambda x, dim, dtype=None: _running(x, dim, dtype, torch.mul))


@composite("cumprod_backward")
def _running_product_backward(gradient: Tensor, x: Tensor, dim: int, y: Tensor) -> Tensor:
    """Compute the gradient by doubling, like `running`. Torch's formula differs by version."""
    if not x.dim() or x.shape[dim] < 2:
        return gradient
    sums, x, y = (each.movedim(dim, -1) for each in (gradient, x, y))
    factors, reach = F.pad(x, (-1, 1)), 1
    while reach < x.shape[-1]:
        sums = sums + factors * F.pad(sums, (-reach, reach))
        factors, reach = factors * F.pad(factors, (-reach, reach)), 2 * reach
    return (sums * F.pad(y, (1, -1), value=1)).movedim(-1, dim)


@kernel("var_mean")
def _variance_and_mean(
    x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide = x.double()
    middle = mean(wide, dims, keepdim=True)
    gaps, freedom = wide - middle, _count(x, dims) - (1 if correction is None else correction)
    variance = divided(total(gaps * gaps, dims, keepdim), max(0, freedom))
    return variance.to(x.dtype), middle.view(variance.shape).to(x.dtype)


@kernel("std_mean")
def _std_and_mean(x: Tensor, *dims: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, middle = _variance_and_mean(x.double(), *dims, **options)
    return functions.sqrt(variance).to(x.dtype), middle.to(x.dtype)


kernel("var")(lambda *arguments, **options: _variance_and_mean(*arguments, **options)[0])
kernel("std")(lambda *arguments, **options: _std_and_mean(*arguments, **options)[0])


@kernel("linalg_vector_norm norm", takes=is_sparse)
def norm(
    x: Tensor, p: float | None = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    """Compute the norm in float64, where no square of a float32 overflows or vanishes."""
    x = floating(scattering.dense(x) if x.is_sparse else x, dtype)
    if p in (math.inf, -math.inf):
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dims_of(x, dims), keepdim)
    wide = x.to(torch.float64, copy=True)
    if p in (2, None):
        return functions.sqrt(total(wide.mul_(wide), dims, keepdim)).to(x.dtype)
    if not p:
        return total((x != 0).to(x.dtype), dims, keepdim)
    return power(total(power(wide.abs_(), p), dims, keepdim), 1 / p).to(x.dtype)


@kernel("logsumexp")
def _log_sum_exp(x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    x = floating(x)
    if not x.numel():
        return total(x, dims, keepdim).fill_(-math.inf)
    largest = without_negative_zero(x.amax(dims_of(x, dims), keepdim=True).nan_to_num_(0, 0, 0))
    sums = total(in_pieces(functions.exp, x - largest), dims, keepdim)
    return functions.log(sums).add_(largest.view(sums.shape))
