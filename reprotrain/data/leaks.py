"""Our keys must not move held-out examples into training.

Each data method has a key of its own, so `random_split` in two of them gives two different splits.
One key for all would be worse: data that is drawn anew for each split would be the same in each.
So where a data method draws, the splits are compared.
"""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..errors import ReprotrainError
from ..program.user_calls import Counters, calling
from ..program.values import content_digest
from .batched import Batched
from .datasets import Data, method_of, wrapped_by
from .stream import Stream

_COMPARED = 5000  # examples of a split that are read
_LEAST_SHARE = 0.01  # of the held-out examples. Fewer are twins that the data has anyway
_PLAIN = (TensorDataset, Tensor, np.ndarray, list)  # whose examples are read without a draw
Members = collections.Counter[Hashable]


def check_splits(data: Data, task: int) -> None:
    """Refuse held-out examples that are in training more often than its own have a twin there."""
    train = data.get(task, "train")
    for split in ("valid", "test"):
        is_drawn = data.was_drawn(task, "train") or data.was_drawn(task, split)
        if not is_drawn or isinstance(train, Stream) or data.get(task, split) is None:
            continue
        trained, held_out = ([*_members(data, task, each)] for each in ("train", split))
        for ours, theirs in ((a, b) for a in trained for b in held_out):
            shared = sum(count for member, count in theirs.items() if member in ours)
            twins = sum(count for count in ours.values() if count > 1) / ours.total()
            least = _LEAST_SHARE * ours.total() / len(train)
            if shared / theirs.total() > max(2 * twins, least):
                raise ReprotrainError(
                    f"At least {shared:,} examples of {method_of(split)} are in the training data "
                    "too. Each data method has its own random numbers, so a random split comes out "
                    "differently in each. Give it a seed, as in random_split(data, sizes, "
                    "torch.Generator().manual_seed(0)), or make it once, in prepare()."
                )


def _members(data: Data, task: int, split: str) -> Iterator[Members]:
    """Yield what tells a split's examples apart, beneath any wrapper that augments them."""
    examples = data.get(task, split)
    if isinstance(examples, Batched) and len(examples.indices) < len(examples):
        examples = Subset(examples.dataset, examples.indices)
    for layer in _innermost(examples):
        if isinstance(layer, Subset) and not isinstance(_place(layer, 0)[0], _PLAIN):
            # Each split may have its own copy of the whole, with its own augmentation.
            places = (_place(layer, index) for index in range(len(layer)))
            yield Members((id(type(whole)), len(whole), at) for whole, at in places)
        else:
            with calling(data.trainer, Counters(task=task), "digest"):
                read = (layer[index] for index in range(min(len(layer), _COMPARED)))
                members = Members(map(content_digest, read))
            yield members


def _innermost(examples: Any) -> list[Any]:
    """Unwrap a data set. A column of numbers, such as labels or indices, tells nothing."""
    inner = [] if isinstance(examples, Subset) else wrapped_by(examples)
    telling = (e for e in inner if not (isinstance(e, _PLAIN) and _is_a_number(e[0])))
    return [layer for each in telling for layer in _innermost(each)] or [examples]


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _place(examples: Any, index: int) -> tuple[Any, int]:
    while isinstance(examples, Subset):
        examples, index = examples.dataset, int(examples.indices[index])
    return examples, index
