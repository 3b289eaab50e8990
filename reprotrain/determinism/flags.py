"""The process-wide flags that decide a result: set for our work, then given back.

The thread count, TF32, cuDNN's benchmark and the default dtype all change bits, and any line that
ran earlier may have set them. So we never inherit one. Each is set while we compute, and restored
before the caller's own code goes on.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from ..config import TrainerConfig
from ..errors import ReprotrainError
from .keys import generator_states, set_generator_states

Setting = tuple[Callable[[], Any], Callable[[Any], Any], Any]  # read, write, the value we need


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when CUDA starts
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdigit()):
        raise ReprotrainError(f"run.device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    number, found = int(index or 0) + local_rank, torch.cuda.device_count()
    if number >= found:
        raise ReprotrainError(
            f"run.device={name} needs GPU number {number}, but torch finds {found} GPUs. "
            "Set run.device=cpu, or use fewer processes."
        )
    return torch.device("cuda", number)


@contextlib.contextmanager
def deterministic_mode(config: TrainerConfig, device: torch.device) -> Iterator[None]:
    """Compute deterministically; on leaving, restore the caller's settings and generators."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.init()
            stack.enter_context(torch.cuda.device(device))
        stack.callback(set_generator_states, generator_states(device), device)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(1, user_api="blas"))
        torch.set_num_threads(config.threads)
        for read, write, wanted in _settings(config):
            if (before := read()) != wanted:
                stack.callback(write, before)
                write(wanted)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", device.type}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def autocast(config: TrainerConfig, device: torch.device) -> Callable[[], Any]:
    """Return a maker of the context in which forward passes run."""
    if config.precision == "fp32":
        return contextlib.nullcontext
    dtype = torch.bfloat16 if config.precision == "bf16" else torch.float16
    return functools.partial(torch.autocast, device.type, dtype)


def _settings(config: TrainerConfig) -> Iterator[Setting]:
    yield _algorithms, _set_algorithms, (True, False)
    yield torch.get_default_dtype, torch.set_default_dtype, torch.float32
    yield _flushes_denormals, torch.set_flush_denormal, False
    for name in ("flash", "mem_efficient", "math"):
        cuda = torch.backends.cuda
        yield getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"), True
    gpu_precision = "tf32" if config.tf32 else "ieee"
    flags = {
        # Filling every torch.empty costs a pass over memory, and correct code never reads one.
        "utils.deterministic.fill_uninitialized_memory": False,
        "backends.cudnn.enabled": True,
        "backends.cudnn.benchmark": False,
        "backends.cudnn.deterministic": True,
        "backends.mkldnn.enabled": not config.portable,
        "backends.cuda.matmul.fp32_precision": gpu_precision,
        "backends.cudnn.conv.fp32_precision": gpu_precision,
        "backends.cudnn.rnn.fp32_precision": gpu_precision,
        **{f"backends.mkldnn.{op}.fp32_precision": "ieee" for op in ("matmul", "conv", "rnn")},
    }
    for path, wanted in flags.items():
        parent, _, name = path.rpartition(".")
        owner = operator.attrgetter(parent)(torch)
        read, write = (functools.partial(access, owner, name) for access in (getattr, setattr))
        yield read, write, wanted


def _algorithms() -> tuple[bool, bool]:
    """Whether deterministic algorithms are asked for, and whether only with a warning."""
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_algorithms(mode: tuple[bool, bool]) -> None:
    # With warn_only, attention's backward pass keeps its non-deterministic kernel.
    torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])


def _flushes_denormals() -> bool:
    smallest = float.fromhex("0x1p-1074")
    return smallest * 2 == 0
