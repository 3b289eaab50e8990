"""`trainer.portable`: one set of kernels on every x86-64 CPU with AVX2.

MKL, ATen and oneDNN each pick their kernels once, from the environment, at their first
use. So this takes effect only in a process that has not yet computed with torch, and
then lasts as long as the process.
"""

import ctypes
import functools
import os
import platform
from pathlib import Path

import torch

from ..config import TrainerConfig
from ..errors import ReprotrainError
from . import portable_math

ENVIRONMENT = {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "avx2"}
_MKL_BRANCH, _MKL_COMPATIBLE = 1, 3
_set_by_us: list[str] = []


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))


def mkl_mode() -> int | None:
    """MKL's reproducibility mode as it is in force, or None without MKL."""
    try:
        return int(_torch_library().mkl_serv_cbwr_get(_MKL_BRANCH))
    except (OSError, AttributeError):
        return None


def request() -> None:
    """Ask for the portable kernels, in case it is not too late."""
    if platform.machine() == "x86_64" and torch.cpu._is_avx2_supported():
        _set_by_us.extend(name for name in ENVIRONMENT if name not in os.environ)
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)


def settle(config: TrainerConfig, device: torch.device) -> None:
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
        portable_math.install()
    if (
        not config.portable
        and device.type == "cpu"
        and "MKL_CBWR" in _set_by_us
        and in_force["MKL_CBWR"]
    ):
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
            and torch.cpu._is_avx2_supported()
            and torch.backends.mkl.is_available()
        ),
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise ReprotrainError(f"trainer.portable needs {' and '.join(missing)}.")
