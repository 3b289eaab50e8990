"""The source of batches: which examples each step trains on.

A resumed loader either starts its epoch again, or reads its way back to where it was. This source
has a position that two numbers give, so it goes straight there. Each batch carries the position
after it, and that is saved once the batch has been trained on, however far workers have read ahead.

The loop knows a source only as a `Source`, and never looks inside a position. `rounds.py` and
`stream_batches.py` have the others.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..errors import ReprotrainError
from ..processes.group import Group
from ..program import code
from ..program.user_calls import Counters, TrainerProtocol, calling, overrides
from ..state.progress import Position, Progress
from ..state.state import Part, State
from ..storage.checkpoint import Checkpoint
from ..storage.limits import Limits, limits_of
from ..storage.snapshot import Encoded, Layout
from .batched import Batched
from .datasets import Data
from .loader import Batch, Loader, Loaders, Taken
from .rollouts import Rollouts
from .stream import Stream

Order = Sequence[Sequence[int]]  # the batches of one pass over the data
Orders = dict[tuple[int, int], Order]  # by task and pass
WatchLoading = Callable[[], Callable[[], bool]]  # see `Loader.reading`
_PASSES_ASKED_AHEAD = 100
_DECAYING = ("cosine", "linear")
_MOST_INDICES = 4_000_000  # 32 MB. A longer order is asked for again


class Source(Protocol):
    def epoch_length(self, data_pass: int) -> int | None:
        """Return the steps of an epoch that begins with this pass, if they are known."""

    def epoch_goes_on(self) -> bool:
        """Tell whether the open epoch has another batch."""

    def reading(
        self, count: int | None, group: Group, workers: int, watch: WatchLoading | None
    ) -> AbstractContextManager[Iterator[Callable[[], Taken]]]:
        """Give, for each of the epoch's next `count` batches, a function that takes it."""


class BatchSource:
    """Hands out the batches of an indexed data set, for the task that `progress` is in."""

    has_fixed_examples = True  # else a step may add some, which a worker would not see

    def __init__(
        self,
        trainer: TrainerProtocol,
        progress: Progress,
        examples: Any,
        orders: Orders | None = None,
        loaders: Loaders = Loader,
    ) -> None:
        self.trainer, self.progress, self.examples = trainer, progress, examples
        self.loaders = loaders
        self.orders = {} if orders is None else orders  # those that have been asked for

    def epoch_length(self, data_pass: int) -> int:
        return self.trainer.config.trainer.steps_per_epoch or len(self._order(data_pass))

    def epoch_goes_on(self) -> bool:
        return self.progress.epoch_steps < self.epoch_length(self.progress.data_pass)

    @contextlib.contextmanager
    def reading(
        self, count: int | None, group: Group, workers: int, watch: WatchLoading | None
    ) -> Iterator[Iterator[Callable[[], Taken]]]:
        assert count is not None
        loader = self.loaders(self.trainer, self.progress.counters(), self.examples, group)
        batches = self.batches(self.progress.position, count)
        self._ask_past_the_limit(count)
        workers = workers if self.has_fixed_examples else 0
        is_stale = watch() if workers and watch else None
        with loader.reading(batches, workers, is_stale) as upcoming:
            yield (functools.partial(Taken, *taken) for taken in upcoming)

    def batches(self, start: Position, count: int) -> Iterator[Batch]:
        """Return the next batches, over as many passes as they take. Earlier ones are skipped."""
        data_pass, cursor = start
        for used_up in [which for which in self.orders if which < (self.progress.task, data_pass)]:
            del self.orders[used_up]
        passes = []
        while count > 0:  # the orders are all asked for now, so that reading ahead cannot matter
            order = self._order(data_pass)
            places = range(cursor, min(len(order), cursor + count))
            passes.append((data_pass, order, places))
            data_pass, cursor, count = data_pass + 1, 0, count - len(places)
        return (
            Batch(_as_list(order[place]), Position(data_pass, place + 1))
            for data_pass, order, places in passes
            for place in places
        )

    def _ask_past_the_limit(self, count: int) -> None:
        """Ask for the orders that `max_steps` cuts off, as an extended run would ask too late."""
        trainer, (first, cursor) = self.trainer, self.progress.position
        steps = (trainer.config.trainer.steps_per_epoch or 0) - self.progress.epoch_steps
        if 0 < count < steps and _may_follow_the_state(trainer, self._order(first)):
            left = cursor + steps
            for data_pass in range(first, first + _PASSES_ASKED_AHEAD):
                if (left := left - len(self._order(data_pass))) <= 0:
                    break

    def _order(self, data_pass: int) -> Order:
        progress = self.progress
        if (progress.task, data_pass) not in self.orders:
            # As at the epoch's start, where an undisturbed run asks.
            step = (
                progress.step - progress.epoch_steps if progress.phase == "open" else progress.step
            )
            counters = Counters(step, progress.epoch, progress.task)
            self.orders[progress.task, data_pass] = self._ask(counters, data_pass)
        return self.orders[progress.task, data_pass]

    def _ask(self, counters: Counters, data_pass: int) -> Order:
        with calling(self.trainer, counters, "batches", data_pass):
            order = _as_order(self.trainer.batches(self.examples, data_pass))
        if not order:
            raise ReprotrainError(f"batches() gave no batch for pass {data_pass} over the data.")
        return order


def planned_steps(
    trainer: TrainerProtocol, progress: Progress, data: Data, plan: Limits | None = None
) -> int:
    """Count the steps in the task that is about to start, if it is not stopped early."""
    plan = plan or limits_of(trainer.config.trainer)
    left = (plan["max_steps"] or math.inf) - progress.step
    if plan["epochs"] is None:
        return int(left)
    if isinstance(examples := data.get(progress.task, "train"), Stream | Rollouts):
        return _planned_unseen(trainer, examples, plan["epochs"], left)
    if isinstance(examples, Batched) and examples.has_a_fixed_length:
        length = trainer.config.trainer.steps_per_epoch or len(examples.batch_sampler)
        return int(min(left, length * plan["epochs"]))  # a sampler may count the passes asked of it
    source, first = BatchSource(trainer, progress, examples), progress.data_pass + 1
    # Passes may differ in length. Each one's is worth finding only if the schedule reads the sum.
    if not schedule_reads_length(trainer):
        return int(min(left, source.epoch_length(first) * plan["epochs"]))
    steps = 0
    for data_pass in range(first, first + plan["epochs"]):
        steps += source.epoch_length(data_pass)
        source.orders.clear()
        if steps >= left:
            break
    return int(min(left, steps))


def _planned_unseen(
    trainer: TrainerProtocol, data: Stream | Rollouts, epochs: int, left: float
) -> int:
    """Count the steps on data that is yet to come, or return 0 if no schedule needs them."""
    length = trainer.config.trainer.steps_per_epoch
    length = length or (data.stated_batches() if isinstance(data, Stream) else None)
    steps = min(left, length * epochs if length else math.inf) if epochs else 0
    if steps < math.inf:
        return int(steps)
    if schedule_reads_length(trainer):
        noun = "a stream" if isinstance(data, Stream) else "Rollouts"
        raise ReprotrainError(
            f"The schedule needs the number of steps, which {noun} does not tell. "
            "Set trainer.max_steps or trainer.steps_per_epoch."
        )
    return 0


def schedule_reads_length(trainer: TrainerProtocol) -> bool:
    """Tell whether the schedule depends on the number of steps that the task is to have."""
    schedule = trainer.config.schedule
    if schedule.name in _DECAYING or (schedule.warmup_steps is None and schedule.name != "plateau"):
        return True
    if not overrides(trainer, "build_scheduler"):
        return False
    function = inspect.unwrap(getattr(trainer.build_scheduler, "__func__", trainer.build_scheduler))
    if not inspect.isfunction(function) or function.__code__.co_argcount < 3:
        return True
    return function.__code__.co_varnames[2] in code.variables_in(function.__code__)


def _may_follow_the_state(trainer: TrainerProtocol, order: Order) -> bool:
    """Tell whether an order is the user's or a sampler's. Our own is computed batch by batch."""
    return overrides(trainer, "batches") or isinstance(order, list | tuple)


def _as_order(batches: Iterable[Any]) -> Order:
    """Turn what `batches` returned into a sequence, as an iterator could be read only once."""
    if isinstance(batches, Sequence):
        is_lazy = not isinstance(batches, list | tuple)  # so it makes each batch anew
        if is_lazy or all(isinstance(batch, Sized) for batch in batches):
            return batches
    return [batch if isinstance(batch, Sequence) else _as_list(batch) for batch in batches]


def _as_list(indices: Any) -> list[int]:
    if type(indices) is list:
        return indices
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)


class SavedOrders(Part):
    """Saves the order of the batches that an epoch has yet to train on.

    `batches` is asked at an epoch's start, and may read the state then, as a curriculum does. Asked
    again after a resume, with the later state, it would give another order.
    """

    name = "order"
    layout = Layout(fingerprinted=False, immutable=True)  # it shows in the journal's batches

    def __init__(self) -> None:
        self.orders: Orders = {}  # the source keeps them here
        self._packed: dict[tuple[int, int], tuple[Tensor, Tensor] | None] = {}

    def forget(self) -> None:
        """Drop the orders that were asked for ahead, since the data is no longer the same."""
        self.orders.clear()
        self._packed.clear()

    def read(self, state: State) -> Encoded:
        progress = state.progress
        is_needed = any(_may_follow_the_state(state.trainer, each) for each in self.orders.values())
        if not (is_needed and progress.pass_goes_on(state.config)):
            return Encoded.of({}, self.name)
        packed, room = {}, _MOST_INDICES
        for which in sorted(self.orders):
            if which >= (progress.task, progress.data_pass):
                if which not in self._packed:
                    self._packed[which] = _pack(self.orders[which], room)
                if (tensors := self._packed[which]) is None:
                    break
                packed[which], room = tensors, room - len(tensors[0])
        self._packed = {which: kept for which, kept in self._packed.items() if which in self.orders}
        return Encoded.of(packed, self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        for which, (indices, sizes) in checkpoint.part(self.name).items():
            self.orders[which] = indices.split(sizes.tolist())


def _pack(order: Order, room: int) -> tuple[Tensor, Tensor] | None:
    """Return all indices end to end, and the batches' sizes; None if too many or no numbers."""
    if len(order) * len(_as_list(order[0])) > room:
        return None
    batches = [_as_list(batch) for batch in order]
    indices = [index for batch in batches for index in batch]
    if not all(map(_is_whole_number, indices)):
        return None
    sizes = [len(batch) for batch in batches]
    return torch.tensor([*map(int, indices)], dtype=torch.int64), torch.tensor(sizes)


def _is_whole_number(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int or isinstance(index, np.integer)
