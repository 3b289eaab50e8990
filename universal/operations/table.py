"""An operation is registered as a kernel or as a composite.

A *kernel* stands for one of torch's basic operations, whose derivative autograd knows. It has the
arguments of that operation's schema. Its forms in place and with `out` follow from it. It runs
outside the mode, so it must itself keep to what is exact: +, -, *, / between tensors, comparing,
copying, and the modules above this folder.

A *composite* stands for a layer that torch would compute in another way on each device. It is
ordinary torch code, which runs inside the mode and above autograd.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
_BASIC = {torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8}
_BASIC |= {torch.int16, torch.int32, torch.int64}


class Unsupported(Exception):
    """Refuses an operation. Its text, if any, says in which case: "for torch.float16"."""


class Kernel(NamedTuple):
    compute: Callable[..., Any]
    is_exact: Callable[..., bool] | None  # torch's own, with these arguments
    takes: Callable[[Tensor], bool]  # beyond the basic tensors
    for_integers: bool  # else torch's own is used where no float goes in or out


KERNELS: dict[str, Kernel] = {}
COMPOSITES: dict[str, Callable[..., Any]] = {}


def kernel(
    names: str,
    is_exact: Callable[..., bool] | None = None,
    takes: Callable[[Tensor], bool] = lambda _: False,
    for_integers: bool = False,
) -> Callable[[F], F]:
    def register(compute: F) -> F:
        entry = Kernel(compute, is_exact, takes, for_integers)
        KERNELS.update(dict.fromkeys(names.split(), entry))
        return compute

    return register


def composite(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        COMPOSITES[name] = function
        return function

    return register


def is_basic(value: Any) -> bool:
    """Tell whether it is a real number, or a dense tensor of float32, float64 or integers."""
    if isinstance(value, Tensor):
        return value.dtype in _BASIC and value.layout is torch.strided
    return not isinstance(value, complex)


def is_sparse(x: Tensor) -> bool:
    return x.is_sparse and x.dtype in _BASIC


def floating(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Convert to `dtype`, or else to the float type that torch would promote to."""
    if dtype is not None and dtype not in _BASIC:
        raise Unsupported(f"for {dtype}")
    return x.to(dtype or (x.dtype if x.dtype.is_floating_point else torch.float32))


def without_negative_zero(x: Tensor) -> Tensor:
    """Turn -0 into 0 in place, since processors disagree on which of them is larger."""
    return x.add_(0.0) if x.dtype.is_floating_point else x
