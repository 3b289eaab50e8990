"""Matrix products on the library that is the quicker for the CPU.

Torch sends float32 products to MKL. That is the best choice except on AMD's cores with AVX-512,
where oneDNN is twice as fast, and for results as large as an output layer's.
"""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from reprotrain.kernels import product as onednn_product

from .editions import takes_tuned_path

_THIN = 64  # rows up to which MKL is quicker with the larger matrix on the left
_LARGE = 1 << 22  # multiplications from which that pays for a copy of the thin one


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` outside autograd. The result may be a transposed view."""
    if not a.is_cpu:
        return a @ b
    if _prefers_onednn():
        return onednn_product(a.contiguous(), b)
    if len(a) <= _THIN and a.numel() * b.shape[1] >= _LARGE and b.T.is_contiguous():
        return (b.T @ a.T.contiguous()).T
    return a @ b


class Products(NamedTuple):
    """Those of an output layer: for a result as wide as the vocabulary, and for a sum over it."""

    wide: Callable[[Tensor, Tensor], Tensor]
    summed: Callable[[Tensor, Tensor], Tensor]


PLAIN, TUNED = Products(onednn_product, torch.matmul), Products(onednn_product, product)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, within autograd."""
    if not (x.is_cpu and _prefers_onednn()):
        return nn.functional.linear(x, weight)
    rows: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight)  # type: ignore[no-untyped-call]
    return rows.view(*x.shape[:-1], len(weight))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not takes_tuned_path(self, input):
            return super().forward(input)
        output = linear(input, self.weight)
        return output if self.bias is None else output + self.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return product(gradient, weight), product(gradient.T, x)


def _prefers_onednn() -> bool:
    """`trainer.portable` switches oneDNN off, and then the maker decides no bit."""
    return _is_wide_amd() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _is_wide_amd() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpus = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpus.read_text() if cpus.exists() else platform.processor())
