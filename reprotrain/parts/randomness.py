"""Keyed randomness: each unit of work starts from generators seeded by what it is.

No random stream is carried from one unit to the next, so none can be lost in a crash,
advanced by a hook, or split differently between processes.
"""

import _random
import functools
import random
from typing import Any

import numpy as np
import torch
import xxhash

_MASK = 0xFFFFFFFF
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _keys(seed: int, purpose: str) -> tuple[int, ...]:
    """An offset for the counter, then a key for each generator.

    All three are Mersenne Twisters, and would give one stream from one seed.
    """
    names = ("counter", "python", "numpy", "torch")
    return tuple(xxhash.xxh32_intdigest(f"{seed}/{name}/{purpose}".encode()) for name in names)


def seeds(seed: int, purpose: str, counter: int) -> tuple[int, int, int]:
    """Return the seeds for Python, NumPy and torch.

    Torch's CPU generator uses 32 bits of a seed, so hashed counters would collide within
    some 80,000 steps. Every line below can be undone, so here no two counters do.
    """
    offset, python, numpy, torch_key = _keys(seed, purpose)
    x = (counter + offset) & _MASK
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK
    x ^= x >> 16
    return x ^ python, x ^ numpy, x ^ torch_key


class Randomness:
    """Seeds the global generators of one run."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.device = device
        self.cuda = device.type == "cuda"

    def key(self, purpose: str, counter: int = 0, *, host_only: bool = False) -> None:
        python, numpy, torch_seed = seeds(self.seed, purpose, counter)
        _random.Random.seed(_PYTHON, python)  # random.seed, less its checks of the argument
        _PYTHON.gauss_next = None
        np.random.seed(numpy)
        torch.default_generator.manual_seed(torch_seed)  # torch.manual_seed takes 100 times as long
        if self.cuda and not host_only:
            torch.cuda.default_generators[self.device.index].manual_seed(torch_seed)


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
