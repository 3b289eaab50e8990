"""A large matrix product takes all cores, and has the same bits on any number of them.

A library cuts a product by its number of threads, and the last bits follow that cut. MKL's strict
mode is meant to prevent this, but on AMD's cores it does not for every shape. So we cut the result
into pieces that depend on the shapes alone, and one thread computes each. A core is only a place
where some pieces are computed, as a process is for shards.
"""

import contextlib
import functools
import itertools
import os
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..config import TrainerConfig, is_universal
from ..torch_private import remove_kernels

# These are part of the bits. Each piece packs its operands anew, so smaller ones would cost more.
_LARGE = 1 << 26  # multiplications from which a piece is halved
_SHORTEST_SIDE = 128
_MOST_PIECES = 64
# Our kernel adds some 20 us to every product. That is a tenth of one with so many multiplications.
_WORTH_A_DETOUR = 1 << 23

_cores = 0
_is_cutting = ContextVar("is_cutting", default=False)
_libraries: list[torch.library.Library] = []  # ours, while it is in force


def may_cut(config: TrainerConfig, device: torch.device) -> bool:
    """Tell whether a run cuts its products. Shards and `trainer.threads` take the cores too."""
    has_idle_cores = config.shards == 1 and config.threads == 1
    return device.type == "cpu" and has_idle_cores and not is_universal(config)


@functools.lru_cache(maxsize=1024)
def pieces_of(rows: int, depth: int, columns: int) -> Sequence[tuple[slice, slice]]:
    """Cut a result by halving its longer side, and return each piece's rows and columns."""
    down = across = 1
    while down * across < _MOST_PIECES and rows * depth * columns >= _LARGE * down * across:
        if max(rows // down, columns // across) < 2 * _SHORTEST_SIDE:
            break
        down, across = (2 * down, across) if rows * across > columns * down else (down, 2 * across)
    return [*itertools.product(_stretches(rows, down), _stretches(columns, across))]


def _stretches(length: int, count: int) -> list[slice]:
    """Cut at multiples of 16, which fill a vector and a cache line."""
    starts = [length * number // count // 16 * 16 for number in range(count)]
    return [*itertools.starmap(slice, itertools.pairwise([*starts, length]))]


def _product(multiply: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    *added, a, b = operands
    result = a.new_empty(len(a), b.size(1))
    added = [each.expand_as(result) for each in added]
    jobs = [
        functools.partial(multiply, *(t[r, c] for t in added), a[r], b[:, c], out=result[r, c])
        for r, c in pieces_of(*a.shape, b.size(1))
    ]
    work_off = functools.partial(_work_off, iter(jobs), flushes_denormals())
    helpers = [_pool(os.getpid()).submit(work_off) for _ in range(min(_cores, len(jobs)) - 1)]
    work_off()
    for helper in helpers:
        if not helper.cancel():  # on a busy host it may not even have begun
            helper.result()
    return result


def _work_off(jobs: Iterator[Callable[[], Tensor]], flushes: bool) -> None:
    if flushes != flushes_denormals():  # each thread has that mode for itself
        torch.set_flush_denormal(flushes)
    with torch.inference_mode():  # which may write to the result, in whatever mode that was made
        for job in jobs:
            job()


def flushes_denormals() -> bool:
    smallest = float.fromhex("0x1p-1074")
    return smallest * 2 == 0


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Return a process's threads, of which a fork has none. Unlike OpenMP's, idle ones sleep."""
    return ThreadPoolExecutor(_MOST_PIECES, "products", torch.set_num_threads, (1,))


def _kernel(name: str) -> Any:
    """Make a kernel to take the place of the CPU's own. Autograd lies above it, and is kept."""
    original: Any = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *operands: Tensor, **factors: Any) -> Any:
        a, b = operands[-2:]
        is_large = b.dim() == 2 and a.numel() * b.size(1) >= _LARGE
        fits = a.shape[1:] == b.shape[:1]  # else let torch name the shapes
        if is_large and fits and _cores and _is_cutting.get() and torch.get_num_threads() == 1:
            return _product(functools.partial(getattr(torch, name), **factors), operands)
        return original.call_boxed(keys, *operands, **factors)

    return torch.compiler.disable(kernel)


def _replace_kernels(wanted: bool) -> None:
    """Put ours in, or take them out. They stay between steps, as a change takes some time."""
    if _libraries and not wanted:
        remove_kernels(_libraries.pop())
    elif wanted and not _libraries:
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            for name in ("mm", "addmm"):
                library.impl(name, _kernel(name), "CPU", with_keyset=True)


def cores_in_use() -> int:
    """Count the cores that share a product's pieces, or return 0 if the run cuts none."""
    return _cores


def use_cores(count: int) -> None:
    global _cores
    _cores = count
    _replace_kernels(_is_cutting.get())  # a loss may call a loaded run, which sets all flags anew


def typical_size(model: nn.Module) -> float:
    """Return the mean size of the weights that products are made with."""
    layers = (m for m in model.modules() if not isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sizes = [p.numel() for m in layers for p in m.parameters(recurse=False) if p.dim() == 2]
    return statistics.fmean(sizes or [0])


@contextlib.contextmanager
def in_pieces(size: float, examples: int) -> Iterator[None]:
    """Cut the large products of a training shard or an evaluation's batch, unless most are small.

    That is judged by `typical_size`. What earlier steps were seen to do, a resume would not know.
    """
    is_cut = _cores > 0 and size * examples >= _WORTH_A_DETOUR
    _replace_kernels(is_cut)
    token = _is_cutting.set(is_cut)
    try:
        yield
    finally:
        _is_cutting.reset(token)
        if _is_cutting.get():  # this was within another
            _replace_kernels(True)
