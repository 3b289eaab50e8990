"""Rehearsal adds examples of finished tasks to each batch.

Every task's data is built and compared anyway, so no example need be saved: which are kept is a
function of the seed and the task, and which are added of the seed and the step.

An old example must be loaded and computed under its own `self.task`. So if any code in a step names
that, each shard is cut into one for each task so far. Otherwise old and new are collated together.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import nn

from .. import order
from ..data.batched import Batched
from ..data.datasets import Data
from ..data.loader import Loader, Pieces, shard_of
from ..data.stream import Stream
from ..data.stream_batches import first_examples
from ..errors import ReprotrainError
from ..processes.group import Group
from ..program import code
from ..program.user_calls import Counters, TrainerProtocol
from ..state.attributes import Attributes
from ..state.state import State

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class Kept(NamedTuple):
    task: int
    number: int  # in its data set


class Rehearsal:
    """Knows what the present task rehearses: an equal share of each task before it."""

    def __init__(self, state: State, data: Data) -> None:
        config, self.task = state.config, state.progress.task
        self.sets, chosen = [], []
        for task in range(self.task):
            examples = data.get(task, "train")
            if isinstance(examples, Stream):
                examples = first_examples(examples, data, config.trainer.rehearsal)
            self.sets.append(examples)
            numbers = sample_of(examples, config.trainer.rehearsal, "rehearsal", config.seed, task)
            chosen.append([Kept(task, number) for number in numbers])
        in_turn = (each for row in itertools.zip_longest(*chosen) for each in row if each)
        self.kept = [*itertools.islice(in_turn, config.trainer.rehearsal)]
        self.is_by_task = _is_by_task(state, data)
        self.shards = config.trainer.shards * (self.task + 1 if self.is_by_task else 1)

    def added(self, seed: int, step: int, count: int) -> list[Kept]:
        """Draw a step's examples. None comes twice unless all come."""
        times, rest = divmod(count, len(self.kept))
        drawn = order.scattered(len(self.kept), rest, seed, step)[0] if rest else []
        return self.kept * times + [self.kept[place] for place in drawn]


class RehearsingLoader(Loader):
    def __init__(
        self,
        rehearsal: Rehearsal,
        trainer: TrainerProtocol,
        counters: Counters,
        data: Any,
        group: Group,
    ) -> None:
        super().__init__(trainer, counters, data, group, rehearsal.shards)
        self.rehearsal, self.sets = rehearsal, [*rehearsal.sets, data]

    def __getitem__(self, index: Any) -> Any:
        """Return an example of any task."""
        return self.sets[index.task][index.number] if type(index) is Kept else self.data[index]

    def examples(self, step: int, indices: Sequence[int]) -> list[Any]:
        """Return the examples of these indices, and then the old ones that are added to them."""
        are_old = [
            type(index) is Kept or self._source_of(number)[1] != self.counters.task
            for number, piece in self._pieces(step, indices)
            for index in cast(Sequence[Any], piece)
        ]
        marked = zip(are_old, super().examples(step, indices), strict=True)
        return [example for _, example in sorted(marked, key=lambda pair: pair[0])]

    def _pieces(self, step: int, indices: Sequence[int]) -> Pieces:
        added = self.rehearsal.added(self.trainer.config.seed, step, len(indices))
        pieces: list[tuple[int, Any]] = []
        for number in self.numbers:
            shard, task = divmod(number, self.shards // self.config.shards)
            new = shard_of(indices, self.config.shards, shard)
            old = shard_of(added, self.config.shards, shard)
            if not self.rehearsal.is_by_task:
                pieces.append((number, [*new, *old]))
            elif task == self.counters.task:
                pieces.append((number, new))
            else:
                pieces.append((number, [each.number for each in old if each.task == task]))
        return [(number, piece) for number, piece in pieces if piece]

    def _source_of(self, number: int) -> tuple[Any, int]:
        if not self.rehearsal.is_by_task:
            return self, self.counters.task
        return self.sets[task := number % len(self.sets)], task


def check_rehearsal(state: State, data: Data) -> None:
    if len(state.config.trainer.tasks) == 1:
        raise ReprotrainError(
            "trainer.rehearsal needs two or more trainer.tasks. A run knows no data of its "
            "parent's, so list the earlier data as tasks of this one."
        )
    if data.rollouts() or any(stream.has_lanes for stream in data.streams()):
        raise ReprotrainError(
            "trainer.rehearsal cannot read Rollouts or Lanes again. Keep their examples in a "
            "reprotrain.ReplayBuffer, and sample from that in loss()."
        )
    norms = (layer for layer in state.model.modules() if isinstance(layer, _BATCH_NORMS))
    if any(layer.training for layer in norms) and _is_by_task(state, data):
        raise ReprotrainError(
            "With trainer.rehearsal, BatchNorm would see old examples one or two at a time, "
            "since a step's code names `task` or a DataLoader has a collate_fn. Read self.task in "
            "train_data(), give each example what it needs, such as `head`, and define collate()."
        )


def sample_of(data: Any, count: int | None, purpose: str, seed: int, task: int) -> list[int]:
    """Choose up to so many of a task's training examples. A larger sample begins with the same."""
    pool = data.indices if isinstance(data, Batched) else range(len(data))
    count = min(count or len(pool), len(pool))
    if len(pool) > order.LONGEST_TABLE:
        sample = order.scattered(len(pool), count, seed, -1 - task)[0]  # no pass has that number
    else:
        sample = order.permutation(len(pool), purpose, seed, task)[:count].tolist()
    return [int(pool[number]) for number in sample]


def _is_by_task(state: State, data: Data) -> bool:
    """Tell whether a step may treat the examples of two tasks differently."""
    sets = (data.get(task, "train") for task in range(len(state.config.trainer.tasks)))
    if any(isinstance(each, Batched) and each.collate_fn for each in sets):
        return True
    is_users = state.part(Attributes).built.code.is_users
    recipes = [cls for cls in type(state.trainer).__mro__ if not is_users(cls)]
    return "task" in state.functions.names_through(recipes, [*code.LOADING, "loss"])
