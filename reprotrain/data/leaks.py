"""Our keys must not move held-out examples into training.

Each data method has a key of its own, so `random_split` in two of them gives two different splits.
One key for all would be worse: data that is drawn anew for each split would be the same in each.
So where a data method draws, the splits are compared.
"""

import collections
import itertools
import os
from typing import Any

from torch.utils.data import Subset

from ..errors import ReprotrainError
from ..program.user_calls import Counters, calling
from ..program.values import content_digest, is_like_a_path
from ..torch_private import tree_leaves
from .batched import Batched
from .datasets import Data, method_of, wrapped_by
from .stream import is_indexed

_COMPARED = 5000  # examples of a split that are read
_LEAST_SHARE, _LEAST_COUNT = 0.01, 3  # of the held-out examples. So few may be chance


def check_splits(data: Data, task: int) -> None:
    """Refuse held-out examples that are in training more often than its own have a twin there."""
    train = data.get(task, "train")
    splits = [
        split
        for split in ("valid", "test")
        if data.get(task, split) is not None and {(task, "train"), (task, split)} & data.drawn
    ]
    if not splits or not is_indexed(train):
        return
    with calling(data.trainer, Counters(task=task), "digest"):
        trained, *others = (_digests(data.get(task, split)) for split in ("train", *splits))
    twins = sum(count for count in trained.values() if count > 1) / trained.total()
    by_chance = max(2 * twins, _LEAST_SHARE * trained.total() / len(train))
    for split, held_out in zip(splits, others, strict=True):
        shared = sum(count for each, count in held_out.items() if each in trained)
        if shared > by_chance * held_out.total() + _LEAST_COUNT:
            raise ReprotrainError(
                f"At least {shared:,} examples of {method_of(split)} are in the training data "
                "too. Each data method has its own random numbers, so a random split comes out "
                "differently in each. Give it a seed, as in random_split(data, sizes, "
                "torch.Generator().manual_seed(0)), or make it once, in prepare()."
            )


def _digests(examples: Any) -> collections.Counter[str]:
    indices: Any = range(len(examples))
    if isinstance(examples, Batched):
        indices = dict.fromkeys(int(index) for batch in examples.batches() for index in batch)
    read = (
        tree_leaves(_beneath(examples, index)) for index in itertools.islice(indices, _COMPARED)
    )
    return collections.Counter(map(content_digest, read))


def _beneath(examples: Any, index: int) -> Any:
    """Return an example as it is kept, beneath any wrapper that augments it."""
    if isinstance(examples, Subset):
        return _beneath(examples.dataset, int(examples.indices[index]))
    parts = [_beneath(each, index) for each in wrapped_by(examples)]
    return parts if any(map(_is_telling, parts)) else examples[index]


def _is_telling(part: Any) -> bool:
    """Tell whether a part tells examples apart. A number does not, nor a file's bare name."""
    if isinstance(part, str):
        return os.path.exists(part) or not is_like_a_path(part)
    return bool(getattr(part, "ndim", not isinstance(part, int | float)))
