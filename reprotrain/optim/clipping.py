"""A summed gradient is unscaled and clipped before the update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..gpu.transfers import numbers_in
from ..torch_private import multiply_all, norms

_GROWTH_INTERVAL = 2000  # good steps after which the loss scale doubles
_SMALLEST_SCALE = 2**-14


def gradient_values(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients as dense tensors to change in place. Sparse ones are coalesced."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
            values.append(gradient.values())
        elif gradient is not None:
            values.append(gradient)
    return values


def clip(gradients: list[Tensor], max_norm: float | None, max_value: float | None) -> float:
    """Clip in place, by norm and then by value. Return the norm from before."""
    if not gradients:
        return 0.0
    norm = math.hypot(*numbers_in(norms(gradients)))
    if max_norm is not None and max_norm < norm < math.inf:
        multiply_all(gradients, max_norm / (norm + 1e-6))
    if max_value is not None:
        for gradient in gradients:
            gradient.clamp_(-max_value, max_value)
    return norm


@dataclass
class LossScale:
    """Scales the loss for fp16, by the rule of torch's `GradScaler`.

    That class learns of a step through its own backward pass, which a process whose
    shards are empty does not make.
    """

    scale: float = 65536.0
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps += 1
        if overflowed or self.good_steps == _GROWTH_INTERVAL:
            self.scale *= 0.5 if overflowed else 2.0
            self.good_steps = 0

    def unscale(self, gradients: list[Tensor]) -> None:
        if gradients:
            multiply_all(gradients, 1 / self.scale)

    @property
    def can_back_off(self) -> bool:
        """Tell whether a smaller scale may still cure an overflow."""
        return self.scale >= _SMALLEST_SCALE
