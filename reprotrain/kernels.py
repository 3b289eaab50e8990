"""Kernels for a model's own `autograd.Function`s."""

import torch
from torch import Tensor

from . import torch_private

__all__ = ["product"]

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_SMALL = 1 << 22  # multiplications below which setting oneDNN up costs more than it saves


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for two matrices, outside autograd, on the quicker CPU library.

    Torch sends float32 products to MKL, which on AMD cores runs at about half speed when
    the result is wide, as logits and weight gradients are. oneDNN does not.
    """
    if (
        _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and a.numel() * b.shape[1] >= _SMALL
        and (b.is_contiguous() or b.T.is_contiguous())
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    ):
        return torch_private.onednn_linear(a, b.T)
    return a @ b
