"""This kernel is fused Adam and AdamW. Torch's other optimizers use basic operations."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..functions import divided, sqrt
from .table import Unsupported, kernel

Tensors = Sequence[Tensor]
_PIECE = 1 << 15  # elements that stay in the cache through the whole update


def _adam(
    is_decoupled: bool,
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    largest_squares: Tensors,
    steps: Tensors,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Any,
) -> None:
    if any(each is not None for each in scaling.values()):
        raise Unsupported("under a GradScaler")
    columns = [weights, gradients, means, squares, *[largest_squares] * amsgrad]
    for step, *tensors in zip(steps, *columns, strict=True):
        step_size = float(lr) / (1 - math.pow(beta1, step))
        correction = math.sqrt(1 - math.pow(beta2, step))
        pieces = [[each] for each in tensors]
        if all(each.is_cpu and each.is_contiguous() for each in tensors):
            pieces = [list(each.view(-1).split(_PIECE)) for each in tensors]
        for weight, gradient, mean, square, *largest in zip(*pieces, strict=True):
            gradient = -gradient if maximize else gradient
            if weight_decay and is_decoupled:
                weight *= 1 - float(lr) * weight_decay
            elif weight_decay:
                gradient = gradient + weight * weight_decay
            mean += (gradient - mean).mul_(1 - beta1)
            square.mul_(beta2).add_((gradient * (1 - beta2)).mul_(gradient))
            if amsgrad:
                square = torch.maximum(largest[0], square, out=largest[0])
            weight -= (mean * step_size).div_(divided(sqrt(square), correction).add_(eps))


kernel("_fused_adam_")(functools.partial(_adam, False))
kernel("_fused_adamw_")(functools.partial(_adam, True))
