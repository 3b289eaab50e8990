"""Putting rows of different lengths into one tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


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
