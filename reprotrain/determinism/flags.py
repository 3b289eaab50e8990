"""The process-wide flags that decide a result: set for our work, then given back.

The thread count, TF32, cuDNN's benchmark and the default dtype all change bits, and any line that
ran earlier may have set them. So each follows from the settings. It is set while we compute, and
restored before the caller's own code goes on.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..config import TrainerConfig, is_universal
from ..errors import ReprotrainError
from ..torch_private import (
    attention_order,
    lacks_deterministic_kernel,
    misses_cublas_workspace,
    mixes_half_and_float,
    set_attention_order,
)
from . import products
from .keys import generators_restored

Setting = tuple[Callable[[], Any], Callable[[Any], Any], Any]  # read, write, the value we need
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_PRECISIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn")
_PRECISIONS = (*_GPU_PRECISIONS, "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_ATTENTION_ORDER = [1, 2, 0, 3, 4]  # as `SDPBackend`: flash, efficient, math, and those not in use
_REWRITES = """\
This operation may give other bits each time, so it cannot be part of a run. The usual rewrites:
  cross_entropy over [N, C, ...]: give it logits.movedim(1, -1).flatten(0, -2) and target.flatten()
  adaptive pooling: mean or amax over the dimensions, or pooling with a fixed kernel
  any other, such as ctc_loss or grid_sample: compute it on .cpu() tensors, and move that back"""
_HALF_CURE = "Weights are trained in float32. To compute in half, set trainer.precision=bf16."
_WORKSPACE, _USUAL = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
WORKSPACE_CURE = (
    f"The program has used the GPU before it created a trainer. Set {_WORKSPACE}={_USUAL} before "
    "Python starts, or create the trainer first."
)


def choose_device(name: str, offset: int = 0) -> torch.device:
    """Return the named device. `offset` counts the processes that have the GPUs before it."""
    fix_cublas_workspace()  # for a trainer that was unpickled
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdigit()):
        raise ReprotrainError(f"run.device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    number, found = int(index or 0) + offset, torch.cuda.device_count()
    if number >= found:
        raise ReprotrainError(
            f"run.device={name} needs GPU number {number}, but torch finds {found} GPUs. "
            "Set run.device=cpu, or use fewer processes."
        )
    return torch.device("cuda", number)


def likely_device(name: str, local_rank: int) -> torch.device:
    """Guess the device, until it is known whether a launcher's processes name a GPU each."""
    named = choose_device(name)
    if named.type == "cpu" or named.index == local_rank:
        return named
    fits = named.index + local_rank < torch.cuda.device_count()
    return choose_device(name, local_rank) if fits else named


@contextlib.contextmanager
def deterministic_mode(config: TrainerConfig, device: torch.device) -> Iterator[None]:
    """Compute deterministically; on leaving, restore the caller's settings and generators."""
    from threadpoolctl import threadpool_limits  # not sooner: importing it sets a variable

    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.init()
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(generators_restored(device))
        stack.callback(torch.set_num_threads, cores := torch.get_num_threads())
        stack.enter_context(threadpool_limits(1, user_api="blas"))
        torch.set_num_threads(config.threads)
        for read, write, wanted in _settings(config, device, cores):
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
        if is_universal(config):
            from ..universal.mode import universal_arithmetic  # no other run waits for it to load

            stack.enter_context(universal_arithmetic())
        try:
            yield
        except RuntimeError as error:
            notes = getattr(error, "__notes__", [])
            if lacks_deterministic_kernel(error) and _REWRITES not in notes:
                error.add_note(_REWRITES)
            if mixes_half_and_float(error) and config.precision not in HALVES:
                error.add_note(_HALF_CURE)
            if misses_cublas_workspace(error):
                error.add_note(WORKSPACE_CURE)
            raise


def autocast(config: TrainerConfig, device: torch.device) -> Callable[[], Any]:
    """Return a maker of the context in which forward passes run."""
    if config.precision not in HALVES:
        return contextlib.nullcontext
    # The cache would serve a weight's old cast after a forward pass has changed that weight.
    dtype = HALVES[config.precision]
    return functools.partial(torch.autocast, device.type, dtype, cache_enabled=False)


def dtype_of(config: TrainerConfig) -> torch.dtype:
    """Return the type in which weights are trained, which is a run's default dtype too."""
    return torch.float64 if config.precision == "fp64" else torch.float32


def _settings(config: TrainerConfig, device: torch.device, cores: int) -> Iterator[Setting]:
    """List the flags. `cores` is the number of threads that the caller has left torch."""
    cores = cores if products.may_cut(config, device) else 0
    yield products.cores_in_use, products.use_cores, cores
    yield _algorithms, _set_algorithms, (True, False)
    yield torch.get_default_dtype, torch.set_default_dtype, dtype_of(config)
    yield products.flushes_denormals, torch.set_flush_denormal, False
    yield _Float32.read, _Float32.write, _Float32.wanted(config.tf32)
    cuda = torch.backends.cuda
    for name in ("flash", "mem_efficient", "math"):
        yield getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"), True
    yield cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp, False
    if device.type == "cuda":
        yield _blas_library, cuda.preferred_blas_library, "cublas"
        yield attention_order, set_attention_order, _ATTENTION_ORDER
    flags = {
        # Filling every torch.empty costs a pass over memory, and correct code never reads one.
        "utils.deterministic.fill_uninitialized_memory": False,
        "backends.cudnn.enabled": True,
        "backends.cudnn.benchmark": False,
        "backends.cudnn.deterministic": True,
        "backends.mkldnn.enabled": not config.portable,
        "backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
        "backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
        "backends.cuda.matmul.allow_fp16_accumulation": False,
    }
    for path, wanted in flags.items():
        yield functools.partial(_read_flag, path), functools.partial(_write_flag, path), wanted


class _Float32(NamedTuple):
    """Says how float32 products are rounded. Torch has an old and a new set of flags for this.

    Reading an old one raises unless both sets agree, and `torch.compile` and `cudnn.flags` do read
    them. So we set both: first the old ones, which overwrite the new.
    """

    old_matmul: str | None  # None: it cannot be read, as the caller has set only the new flags
    old_cudnn: bool | None
    new: tuple[str, ...]

    @classmethod
    def wanted(cls, tf32: bool) -> "_Float32":
        on_gpu = "tf32" if tf32 else "ieee"
        new = tuple(on_gpu if flag in _GPU_PRECISIONS else "ieee" for flag in _PRECISIONS)
        return cls("high" if tf32 else "highest", tf32, new)

    @classmethod
    def read(cls) -> "_Float32":
        matmul = cudnn = None
        with contextlib.suppress(RuntimeError):
            matmul = torch.get_float32_matmul_precision()
        with contextlib.suppress(RuntimeError):
            cudnn = torch.backends.cudnn.allow_tf32
        return cls(
            matmul, cudnn, tuple(_read_flag(f"backends.{f}.fp32_precision") for f in _PRECISIONS)
        )

    def write(self) -> None:
        """Set the flags. An old one that could not be read goes back to torch's default."""
        torch.set_float32_matmul_precision(self.old_matmul or "highest")
        torch.backends.cudnn.allow_tf32 = self.old_cudnn is not False
        for flag, precision in zip(_PRECISIONS, self.new, strict=True):
            _write_flag(f"backends.{flag}.fp32_precision", precision)


def _read_flag(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _write_flag(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_read_flag(owner), name, value)


def _blas_library() -> str:
    library: Any = torch.backends.cuda.preferred_blas_library()
    return str(library.name).lower()


def _algorithms() -> tuple[bool, bool]:
    """Tell whether deterministic algorithms are asked for, and whether only with a warning."""
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_algorithms(mode: tuple[bool, bool]) -> None:
    # With warn_only, attention's backward pass keeps its non-deterministic kernel.
    torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])


@functools.cache
def fix_cublas_workspace() -> str:
    """Set the size of cuBLAS's workspace if there is still time, and return what is in force.

    It decides the kernels, and so a GPU's bits. Torch reads the variable once, at the first matrix
    product, so unlike the other flags it cannot be set for a while.
    """
    is_late = _WORKSPACE not in os.environ and _may_have_a_workspace()
    value = os.environ.setdefault(_WORKSPACE, _USUAL)
    return "unknown, since the GPU was used before a trainer was created" if is_late else value


def _may_have_a_workspace() -> bool:
    """Tell whether cuBLAS may have run. Torch never frees the memory that it takes for that."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return any(map(torch.cuda.memory_allocated, gpus))
