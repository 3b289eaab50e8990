"""`trainer.portable`: one set of kernels on every x86-64 CPU with AVX2.

Libraries pick their kernels by CPU, so a run that moves from AMD to Intel gets other bits. We ask
each for kernels that both have. MKL and ATen choose once, from the environment, at their first
use. So this takes effect only in a process that has not yet computed with torch, and then lasts
as long as the process.
"""

import os
import platform

import torch

from ..config import TrainerConfig
from ..errors import ReprotrainError
from ..torch_private import has_avx2, mkl_mode
from . import portable_math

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
        portable_math.install()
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
