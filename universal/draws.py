"""These random numbers are the same on every device.

Each operation takes one integer from torch's CPU RNG, which is keyed, saved and restored
as in any run. That is the key of a Philox generator, whose output is a function of a counter.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import functions

Generator = torch.Generator | None


def bits(shape: Sequence[int], kind: type[np.integer], generator: Generator) -> NDArray[Any]:
    key = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
    count = math.prod(shape)
    words = np.random.Philox(key=key).random_raw(math.ceil(count * np.dtype(kind).itemsize / 8))
    return np.asarray(words).view(kind)[:count].reshape(shape)


def integers(shape: Sequence[int], low: int, high: int, generator: Generator) -> Tensor:
    """Draw integers from `low` to just under `high`."""
    draws = bits(shape, np.uint64, generator)
    if high - low < 2**64:
        draws %= np.uint64(high - low)
    draws += np.uint64(low % 2**64)
    return torch.from_numpy(draws.view(np.int64))


def uniform(like: Tensor, generator: Generator) -> Tensor:
    """Draw numbers from 0 to just under 1, with as many bits as the dtype has."""
    kind, size = (np.int64, 53) if like.dtype is torch.float64 else (np.int32, 24)
    whole = torch.from_numpy(bits(like.shape, kind, generator)) & ((1 << size) - 1)
    return whole.to(like.device, like.dtype).mul_(1 / (1 << size))


def bernoulli(shape: Sequence[int], chance: float, generator: Generator) -> Tensor:
    threshold = round(chance * 2**32)
    if threshold == 2**32:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    return torch.from_numpy(np.asarray(bits(shape, np.uint32, generator) < threshold))


def exponential(like: Tensor, generator: Generator) -> Tensor:
    return functions.log(1 - uniform(like, generator)).neg_()


def normal(like: Tensor, generator: Generator) -> Tensor:
    """Draw normal numbers by the Box-Muller transform, in which each random point gives two."""
    half = like.new_empty(-(-like.numel() // 2))
    radius = functions.sqrt(exponential(half, generator).mul_(2))
    angle = uniform(half, generator).mul_(2 * math.pi)
    both = torch.stack([functions.cos(angle), functions.sin(angle)]).mul_(radius)
    return both.flatten()[: like.numel()].view(like.shape)
