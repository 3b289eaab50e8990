"""The functions that MKL's compatible mode leaves dependent on the CPU, replaced.

Its vector library starts some of them from `rsqrtps` or `rcpps`, whose approximations
each maker chooses for itself. The square root in Adam is among them. These replacements
use only exact operations and functions that agree under `make portable`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _sqrt(x: Tensor) -> Tensor:
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.asarray(np.sqrt(x.numpy(force=True))))  # IEEE fixes each bit


def _other_side(x: Tensor) -> Tensor:
    return _sqrt((1 - x) * (1 + x))


_BOTH, _FLOAT, _DOUBLE = (torch.float32, torch.float64), (torch.float32,), (torch.float64,)
REPLACED: dict[str, tuple[tuple[torch.dtype, ...], Callable[[Tensor], Tensor]]] = {
    "sqrt": (_BOTH, _sqrt),
    "asin": (_BOTH, lambda x: torch.atan2(x, _other_side(x))),
    "acos": (_BOTH, lambda x: torch.atan2(_other_side(x), x)),
    "atan": (_BOTH, lambda x: torch.atan2(x, torch.ones_like(x))),
    "tan": (_DOUBLE, lambda x: x.sin() / x.cos()),
    "log": (_DOUBLE, lambda x: torch.xlogy(1.0, x)),
    "log10": (_FLOAT, lambda x: x.double().log10().float()),
}


@functools.cache
def install() -> torch.library.Library:
    """Replace the CPU kernels, for the rest of the process. Autograd lies above and is kept."""
    library = torch.library.Library("aten", "IMPL")
    for name in REPLACED:
        for overload in (name, f"{name}_", f"{name}.out"):
            _replace(library, overload, name)
    for overload in ("pow.Tensor_Scalar", "pow_.Scalar", "pow.Tensor_Scalar_out"):
        _replace(library, overload, "sqrt", 0.5)  # torch hands this power to the same routine
    return library


def _replace(library: torch.library.Library, overload: str, name: str, *only: float) -> None:
    original: Any = torch.library.get_kernel(f"aten::{overload}", "CPU")
    dtypes, function = REPLACED[name]
    in_place = overload.partition(".")[0].endswith("_")

    def kernel(keys: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        promoted = not (x.is_floating_point() or x.is_complex() or in_place)  # as integers are
        dtype = torch.get_default_dtype() if promoted else x.dtype
        if dtype not in dtypes or args != only:
            return original.call_boxed(keys, x, *args, **kwargs)
        result = function(x.to(dtype))
        out = x if in_place else kwargs.get("out")
        if out is None:
            return torch.empty_like(x, dtype=dtype).copy_(result)
        return (out if out.shape == x.shape else out.resize_(x.shape)).copy_(result)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        library.impl(overload, kernel, "CPU", with_keyset=True)
