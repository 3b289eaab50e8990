"""Leaving half precision, where `float` would narrow a run in float64."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
