"""These kernels compute linear layers and matrix products."""

import torch
from torch import Tensor

from ..products import product
from ..sums import total
from .table import Unsupported, kernel


@kernel("bmm mm")
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype or a.shape[:-2] != b.shape[:-2]:
        both = (f"{list(each.shape)} of {each.dtype}" for each in (a, b))
        raise RuntimeError(f"These matrices cannot be multiplied: {' and '.join(both)}.")
    if a.dtype is not torch.float32:  # its exact sums would need a still wider type
        raise Unsupported(f"for {a.dtype}")
    return product(a, b)


def _added(result: Tensor, x: Tensor, beta: float, alpha: float) -> Tensor:
    result = result if alpha == 1 else result.mul_(alpha)
    return result.add_(x if beta == 1 else x * beta) if beta else result


@kernel("addmm baddbmm")
def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(matrix_product(a, b), x, beta, alpha)


@kernel("dot mv vdot")
def _times_vector(a: Tensor, vector: Tensor) -> Tensor:
    if a.shape[-1:] != vector.shape:
        return a @ vector  # torch's error
    return total(a * vector, -1, keepdim=False)


@kernel("addmv")
def _add_vector(x: Tensor, a: Tensor, vector: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(_times_vector(a, vector), x, beta, alpha)
