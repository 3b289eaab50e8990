"""Keyed randomness: each unit of work starts from generators seeded by what it is.

A program that seeds once draws from one long stream. A resume must then find its place in that
stream, an extra validation shifts every later draw, and each process has a stream of its own.
Here no stream is carried from one unit of work to the next. Each has a *key*: the run's seed, a
purpose such as "compute", and a counter such as the shard's number within the run.

The purposes are part of the bits. Renaming one changes every result (see `arithmetic.py`).
"""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

_MASK = 0xFFFFFFFF


def key_generators(seed: int, purpose: str, counter: int, device: torch.device | None) -> None:
    """Seed Python's, NumPy's and torch's global generators, and that of a GPU if one is named."""
    python_seed, numpy_seed, torch_seed = seeds(seed, purpose, counter)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)  # torch.manual_seed takes 100 times as long
    if device is not None and device.index is not None:  # a CPU has no index
        torch.cuda.default_generators[device.index].manual_seed(torch_seed)


def seeds(seed: int, purpose: str, counter: int) -> tuple[int, int, int]:
    """Return the seeds for Python, NumPy and torch.

    Torch's CPU generator uses 32 bits of a seed, so hashed counters would collide within
    some 80,000 steps. Every line below can be undone, so here no two counters do.
    """
    offset, python_mask, numpy_mask, torch_mask = _constants(seed, purpose)
    x = (counter + offset) & _MASK
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK
    x ^= x >> 16
    return x ^ python_mask, x ^ numpy_mask, x ^ torch_mask


@functools.lru_cache(maxsize=256)
def _constants(seed: int, purpose: str) -> tuple[int, ...]:
    """Return an offset for the counter, then a mask for each generator.

    All three are Mersenne Twisters, and would give one stream from one seed.
    """
    names = ("counter", "python", "numpy", "torch")
    return tuple(xxhash.xxh32_intdigest(f"{seed}/{name}/{purpose}".encode()) for name in names)


@contextlib.contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """Put the global generators back afterwards, so that the caller's draws are not disturbed."""
    states = generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)


def generator_states(device: torch.device) -> dict[str, Any]:
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def set_generator_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device)
