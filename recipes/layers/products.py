"""Linear layers that use oneDNN's matrix product where that is the quicker.

Torch sends float32 products to MKL. On AMD's cores with AVX-512, oneDNN is twice as fast, which
saves a quarter of a transformer's step. On other CPUs it gains nothing, so torch's own is used.
"""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from reprotrain.kernels import product


def prefers_onednn(x: Tensor) -> bool:
    """Tell whether oneDNN is the quicker here. A compiler and autocast choose for themselves."""
    if torch.compiler.is_compiling() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return _is_wide_amd() and bool(torch.backends.mkldnn.enabled)  # trainer.portable disables it


class Linear(nn.Linear):
    """In eval mode it is a plain `nn.Linear`, so that all of torch works on a loaded model."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and prefers_onednn(input):
            return _Linear.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call, no-any-return]
        return super().forward(input)


class QuickProducts(TorchFunctionMode):
    """Replaces the calls and not the layers, so a model stays as `transformers` made it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) == 3:
            return _Linear.apply(*args)  # type: ignore[no-untyped-call]
        if function is torch.addmm and not kwargs and args[0].dim() == 1:  # GPT-2's layers
            return _Linear.apply(args[1], args[2].T, args[0])  # type: ignore[no-untyped-call]
        return function(*args, **kwargs or {})


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = product(x.reshape(-1, x.shape[-1]), weight.T)
        # Not a view, which a later layer could not change in place.
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            product(rows, weight).view(*gradient.shape[:-1], -1) if wanted[0] else None,
            product(rows.T, x.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


@functools.cache
def _is_wide_amd() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpus = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpus.read_text() if cpus.exists() else platform.processor())
