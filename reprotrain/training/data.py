"""A trainer's data sets: building them, digesting them, and their order of batches."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from .. import order
from ..errors import ReprotrainError
from ..parts.digests import digest
from ..parts.randomness import Randomness

if TYPE_CHECKING:
    from ..trainer import Trainer

SPLITS = ("train", "valid", "test")
_SAMPLE = 32
_WHOLE_LIST = 100_000  # examples up to which a list is digested in full


class Data:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self._sets: dict[tuple[int, str], Any] = {}

    def prepare(self, inherited: Mapping[str, Any]) -> None:
        context = self.trainer._context
        context.assets = inherited
        self._key("prepare")
        assets = self.trainer.prepare()
        if not isinstance(assets, Mapping | None):
            raise ReprotrainError(
                f"prepare() must return a dict or None, not a {type(assets).__name__}."
            )
        context.assets = dict(inherited if assets is None else assets)

    def get(self, task: int, split: str) -> Any:
        if (task, split) not in self._sets:
            self._key(f"data/{split}", task)
            with self.trainer._context.on_task(task):
                data = (
                    self.trainer.train_data() if split == "train" else self.trainer.eval_data(split)
                )
            self._sets[task, split] = _checked(data, split)
        return self._sets[task, split]

    def describe(self) -> dict[str, dict[str, Any]]:
        """Build every data set, and return each one's size, digest and own statistics."""
        tasks, found = self.trainer.config.trainer.tasks, {}
        for task, name in enumerate(tasks):
            for split in SPLITS:
                if (data := self.get(task, split)) is not None:
                    self._key("digest")
                    stats = data.stats() if callable(getattr(data, "stats", None)) else {}
                    entry = {"examples": len(data), "truncated": 0, **stats, **_digest(data)}
                    found[f"{name}/{split}" if len(tasks) > 1 else split] = entry
        return found

    def batches(self, trainer: "Trainer", task: int, data_pass: int) -> Sequence[Sequence[int]]:
        data = self.get(task, "train")
        self._key("batches", data_pass)
        batches = trainer.batches(data, data_pass)
        batches = batches if isinstance(batches, Sequence) else list(batches)
        if not batches:
            raise ReprotrainError(f"batches() gave no batch for pass {data_pass} over the data.")
        return batches

    def horizon(self, trainer: "Trainer", limits: Mapping[str, int | None], exact: bool) -> int:
        """The number of steps in the task that is about to start, if it is not stopped early."""
        progress, per_epoch = trainer._context.progress, trainer.config.trainer.steps_per_epoch
        epochs, left = limits["epochs"], (limits["max_steps"] or math.inf) - progress.step
        if epochs is None:
            return int(left)
        if per_epoch or not exact:
            per_epoch = per_epoch or len(
                self.batches(trainer, progress.task, progress.data_pass + 1)
            )
            return int(min(left, per_epoch * epochs))
        steps = 0
        for data_pass in range(progress.data_pass + 1, progress.data_pass + 1 + epochs):
            if steps < left:
                steps += len(self.batches(trainer, progress.task, data_pass))
        return int(min(left, steps))

    def _key(self, purpose: str, counter: int = 0) -> None:
        Randomness(self.trainer.config.seed, self.trainer.device).key(purpose, counter)


def _checked(data: Any, split: str) -> Any:
    method = "train_data()" if split == "train" else f"eval_data('{split}')"
    if data is None and split != "train":
        return None
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not indexed or isinstance(data, IterableDataset | DataLoader):
        raise ReprotrainError(
            f"{method} returned a {type(data).__name__}. Iterable data sets and loaders are not "
            "supported: return an object with __len__ and __getitem__."
        )
    if not len(data):
        raise ReprotrainError(
            f"{method} has no examples." + " Return None instead." * (split != "train")
        )
    return data


def _digest(data: Any) -> dict[str, str]:
    if callable(getattr(data, "digest", None)):
        own = data.digest()
        return {
            "digest": own if isinstance(own, str) else digest(own),
            "digested": "by the data set",
        }
    if type(data) is TensorDataset:
        return {"digest": digest(data.tensors), "digested": "in full"}
    if isinstance(data, torch.Tensor | np.ndarray) or (
        type(data) in (list, tuple) and len(data) <= _WHOLE_LIST
    ):
        return {"digest": digest(data), "digested": "in full"}
    size = len(data)
    sample = range(size) if size <= _SAMPLE else (order.draws(_SAMPLE, "sample") % size).tolist()
    how = f"its length and a sample of {len(sample)} examples"
    return {"digest": digest([digest(data[index]) for index in sample]), "digested": how}
