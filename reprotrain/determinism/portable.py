"""`trainer.portable`: one set of kernels on every x86-64 CPU with AVX2.

Libraries pick their kernels by CPU, so a run that moves from AMD to Intel gets other bits. We ask
each for kernels that both have. MKL and ATen choose once, from the environment, at their first
use. So this takes effect only in a process that has not yet computed with torch, and then lasts
as long as the process.
"""

import functools
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import TrainerConfig
from ..errors import ReprotrainError
from ..torch_private import has_avx2, mkl_mode

ENVIRONMENT = {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "avx2"}
_MKL_COMPATIBLE = 3
_set_by_us: list[str] = []  # a global, as the choice of kernels is the whole process's


def request() -> None:
    """Ask for the portable kernels, in case it is not too late."""
    if platform.machine() == "x86_64" and has_avx2():
        _set_by_us.extend(name for name in ENVIRONMENT if name not in os.environ)
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)


def check_kernels(config: TrainerConfig, device: torch.device) -> None:
    """Refuse unless the kernels in force are those that the config asks for."""
    if config.portable:
        _check_possible(config, device)
        request()
    in_force = {
        "MKL_CBWR": mkl_mode() == _MKL_COMPATIBLE,
        "ATEN_CPU_CAPABILITY": torch.backends.cpu.get_cpu_capability() == "AVX2",
    }
    for name in _set_by_us:  # both choices are made by now; child processes make their own
        os.environ.pop(name, None)
    if config.portable and not all(in_force.values()):
        settings = " ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())
        raise ReprotrainError(
            "trainer.portable cannot take effect: this process has already chosen other kernels. "
            f"Create the trainer before computing with torch, or start Python with {settings}."
        )
    if config.portable:
        _replace_kernels()
    elif device.type == "cpu" and "MKL_CBWR" in _set_by_us and in_force["MKL_CBWR"]:
        raise ReprotrainError(
            "A portable trainer has fixed this process's kernels, so one with portable=false "
            "would not give its usual bits here. Run it in a process of its own."
        )


def _check_possible(config: TrainerConfig, device: torch.device) -> None:
    needs = {
        "run.device=cpu": device.type == "cpu",
        "trainer.precision=fp32": config.precision == "fp32",
        "trainer.threads=1 (shards use the other cores)": config.threads == 1,
        "Linux on an x86-64 CPU with AVX2, and a torch built with MKL": (
            (platform.system(), platform.machine()) == ("Linux", "x86_64")
            and has_avx2()
            and torch.backends.mkl.is_available()
        ),
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise ReprotrainError(f"trainer.portable needs {' and '.join(missing)}.")


# MKL's compatible mode leaves some functions dependent on the CPU, Adam's square root among them.
# Its vector library starts them from `rsqrtps` or `rcpps`, whose approximations each maker chooses
# for itself. These replacements use only what is exact, or agrees under `make portable`.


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
def _replace_kernels() -> torch.library.Library:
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
