"""A trainer's data sets, each built once, under a key of its own.

A data set that draws its split or its noise as it is built would differ from one start to the next.
Keyed, it is the same in every process and after every resume.
"""

import operator
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from .. import slices
from ..determinism.digests import digest
from ..determinism.keys import generator_states
from ..errors import ReprotrainError
from ..program import code
from ..program.user_calls import Counters, TrainerProtocol, calling, overrides, scope_of
from .batched import Batched
from .rollouts import Rollouts
from .stream import Stream, is_indexed

SPLITS = ("train", "valid", "test")
_CPU = torch.device("cpu")
_OF_EXAMPLES = (Dataset, list, torch.Tensor, np.ndarray)


class Data:
    def __init__(self, trainer: TrainerProtocol, most_eval_batches: int | None = None) -> None:
        self.trainer = trainer
        self.most_eval_batches = most_eval_batches  # `verify` cuts its trials' validations short
        self._sets: dict[tuple[int, str], Any] = {}
        self.own_shards: range | None = None  # while a process follows process 0 into a run
        self.drawn: set[tuple[int, str]] = set()  # those that took random numbers to build

    def prepare(self, inherited: Mapping[str, Any]) -> None:
        """Make the assets. Meanwhile the trainer has its parent's."""
        scope = scope_of(self.trainer)
        scope.assets = inherited
        # A recipe's may load a pretrained model, to look at it. The user's holds data, if anything.
        is_users = code.is_users_module(self.trainer.prepare.__module__)
        with (
            calling(self.trainer, Counters(), "prepare"),
            nullcontext() if is_users else slices.spilling(),
        ):
            assets = self.trainer.prepare()
        if not isinstance(assets, Mapping | None):
            raise ReprotrainError(
                f"prepare() must return a dict or None, not a {type(assets).__name__}."
            )
        scope.assets = dict(inherited if assets is None else assets)

    def get(self, task: int, split: str) -> Any:
        """Return a split of a task, or None if there is none. It is built as before step 1."""
        if (task, split) not in self._sets:
            trainer = self.trainer
            with calling(trainer, Counters(task=task), f"data/{split}", task):
                before = digest(generator_states(_CPU))
                data = trainer.train_data() if split == "train" else trainer.eval_data(split)
                if digest(generator_states(_CPU)) != before:
                    self.drawn.add((task, split))
            if _can_be_taken_apart(data):
                data = Batched(data)
                if data.collate_fn and overrides(trainer, "collate"):
                    raise ReprotrainError("Give the DataLoader no collate_fn, or remove collate().")
            if split == "train" and not is_indexed(data):
                data = data if isinstance(data, Rollouts) else Stream(trainer, task, data)
            elif split == "train" or data is not None:
                _check(data, split)
            self._sets[task, split] = data
        return self._sets[task, split]

    def by_name(self) -> dict[str, Any]:
        """Return the data sets that have been built, but streams, by the calls that made them."""
        return {
            name_of(task, split): examples
            for (task, split), examples in sorted(self._sets.items())
            if examples is not None and not isinstance(examples, Stream)
        }

    def streams(self) -> list[Stream]:
        return [each for each in self._sets.values() if isinstance(each, Stream)]

    def rollouts(self) -> dict[str, Rollouts]:
        return {name: each for name, each in self.by_name().items() if isinstance(each, Rollouts)}

    def holds(self, value: Any) -> bool:
        """Tell whether a value is a data set, or lies within one with an item for each example."""
        value = value.dataset if isinstance(value, DataLoader) else value
        found = list(self.by_name().values())
        for examples in found:
            found += [each for each in wrapped_by(examples) if not any(each is f for f in found)]
        return any(value is each for each in found)


def _can_be_taken_apart(data: Any) -> bool:
    """Tell whether it is a `DataLoader` that makes batches by index, and does no more than that."""
    if not isinstance(data, DataLoader) or code.is_users_module(type(data).__iter__.__module__):
        return False
    return data.batch_sampler is not None and is_indexed(data.dataset)


def wrapped_by(examples: Any) -> list[Any]:
    """List what a data set keeps of its own length: a data set that it wraps, or its columns."""
    own = getattr(examples, "__dict__", {}).values()
    return [
        each
        for each in (examples.tensors if isinstance(examples, TensorDataset) else own)
        if isinstance(each, _OF_EXAMPLES) or hasattr(type(each), "__getitems__")
        if operator.length_hint(each) == len(examples)
    ]


def name_of(task: int, split: str) -> str:
    """Name a data set's row in the inventory."""
    return method_of(split) + (f" of task {task + 1}" if task else "")


def method_of(split: str) -> str:
    return "train_data()" if split == "train" else f"eval_data('{split}')"


def _check(data: Any, split: str) -> None:
    method = method_of(split)
    if not is_indexed(data):
        raise ReprotrainError(
            f"{method} returned a {type(data).__name__}. Only training data may be a stream: "
            "return an object with __len__ and __getitem__, such as list(islice(stream, 1000))."
        )
    if not len(data):
        way_out = "" if split == "train" else " Return None instead."
        raise ReprotrainError(f"{method} has no examples.{way_out}")
