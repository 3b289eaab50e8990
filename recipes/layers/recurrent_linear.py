"""A matrix that is applied at every time step, with one product for its gradient."""

from typing import Any

import torch
from torch import Tensor

from reprotrain.kernels import product

Uses = list[tuple[Tensor, Tensor]]  # (input, output gradient) of each time step


class RecurrentLinear:
    """`x @ weight.T`, to be called many times within one forward pass.

    Autograd would form a thin product and a weight-sized sum at each step. Here the
    steps only note their input and gradient, and one wide product follows the last.
    """

    def __init__(self, weight: Tensor) -> None:
        self.uses: Uses = []
        self.weight: Tensor = _Collect.apply(weight, self.uses)  # type: ignore[no-untyped-call]

    def __call__(self, x: Tensor) -> Tensor:
        return _Use.apply(x, self.weight, self.uses)  # type: ignore[no-untyped-call, no-any-return]


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, uses: Uses) -> Tensor:
        x = x.to(weight.dtype)
        ctx.save_for_backward(x, weight)
        ctx.uses = uses
        return product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        ctx.uses.append((x, gradient))
        return product(gradient, weight), None, None


class _Collect(torch.autograd.Function):
    """Autograd reaches this node only after every `_Use` that depends on it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, uses: Uses) -> Tensor:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        if torch.is_autocast_enabled(weight.device.type):
            return weight.to(torch.get_autocast_dtype(weight.device.type))
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        if not ctx.uses:
            return None, None
        inputs, gradients = zip(*ctx.uses, strict=True)
        ctx.uses.clear()
        return product(torch.cat(gradients).T.contiguous(), torch.cat(inputs)), None
