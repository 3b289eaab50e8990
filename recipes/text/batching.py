"""Putting rows of different lengths into one tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reprotrain import on_host, order, to_device


def padded(rows: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the rows as [B, T], filled with zeros on the right, and their lengths."""
    lengths = [len(row) for row in rows]
    table = np.zeros((len(rows), max(1, *lengths)), np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table), torch.tensor(lengths)


def length_mask(lengths: Tensor, steps: int) -> Tensor:
    """[B, T], true where a row has a token."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def token_places(lengths: Tensor, steps: int, less: int = 0) -> tuple[Tensor, ...]:
    """The rows and columns at which `length_mask(lengths - less, steps)` is true.

    A GPU would be waited for, to learn how many a mask selects. So the host finds them.
    """
    places = length_mask(on_host(lengths) - less, steps).nonzero(as_tuple=True)
    return tuple(to_device(places, lengths.device))


def enough_batches(
    config: Any, epoch: int, one_pass: Callable[[int], Sequence[Sequence[int]]]
) -> Sequence[Sequence[int]]:
    """An epoch's batches: a pass over the data or, up to `data.min_batches`, several."""
    first = one_pass(epoch)
    if config.trainer.steps_per_epoch or len(first) >= config.data.min_batches:
        return first
    count = math.ceil(config.data.min_batches / len(first))
    return [batch for n in range(count) for batch in one_pass(count * (epoch - 1) + n + 1)]


def in_batches_of_like_length(
    lengths: Sequence[int], batch_size: int, given: int, seed: int, key: int
) -> list[int]:
    """An order for a stream's next examples, of which `given` have come before.

    Batches are cut from the stream wherever they fall, so the odd examples come first and last.
    """
    shuffled = order.permutation(len(lengths), "pool", seed, key).tolist()
    first = min(-given % batch_size, len(lengths))
    last = len(lengths) - (len(lengths) - first) % batch_size
    middle = shuffled[first:last]
    batches = order.bucketed([lengths[i] for i in middle], seed, key, batch_size=batch_size)
    return [*shuffled[:first], *(middle[i] for batch in batches for i in batch), *shuffled[last:]]
