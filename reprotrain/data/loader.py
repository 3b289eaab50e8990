"""From a batch's indices to its shards' tensors.

Under torch's `DataLoader`, a random crop follows the worker that happened to load it, so the number
of workers changes the result. Here each shard is loaded under its own key, on one thread. It is the
same in this process or in any worker.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from ..determinism.digests import digest
from ..processes.group import Group
from ..program.replay_buffer import ReplayBuffer
from ..program.user_calls import (
    Counters,
    Counts,
    TrainerProtocol,
    as_number,
    calling,
    overrides,
    scope_of,
)
from ..state.progress import Position
from ..storage.inputs import Input
from ..storage.table import Table
from ..torch_private import tree_map_only
from .batched import Batched
from .to_device import Upload
from .workers import Workers

T = TypeVar("T")
Pieces = Sequence[tuple[int, Sequence[int]]]  # shards' numbers, with their examples' indices


class Batch(NamedTuple):
    indices: list[int]
    after: Position


class Shard(NamedTuple):
    number: int
    indices: Sequence[int]
    batch: Any  # what `collate` returned
    counts: Counts
    digest: str
    task: int  # that its examples belong to
    upload: Upload | None = None  # if the batch is on its way to a GPU already


class Taken(NamedTuple):
    """Describes a batch that a source has handed out."""

    indices: list[int]
    after: Position
    load: Callable[[], list[Shard]]  # gives this process's shards
    streamed: list[Any] | None = None  # the examples, if no index leads to them again


class InColumns:
    """Stands for the first examples of a table or a buffer, which can make a batch at once."""

    def __init__(self, examples: Table | ReplayBuffer, size: int) -> None:
        self.examples, self.places = examples, range(size)
        self.is_a_buffer = isinstance(examples, ReplayBuffer)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Any:
        return self.examples[self.places[index]]

    def batch(self, indices: Sequence[int]) -> Any:
        return self.examples.batch([self.places[index] for index in indices])


def shard_of(indices: Sequence[T], shards: int, number: int) -> Sequence[T]:
    """Return one of the fixed pieces of a batch. Some are empty if the batch is small."""
    size, up = len(indices), shards - 1  # adding `up` makes the division round up
    return indices[(number * size + up) // shards : ((number + 1) * size + up) // shards]


def default_batch(examples: list[Any]) -> Any:
    """Collate as torch's `default_collate` does, but more quickly for tuples of tensors."""
    first = examples[0]
    if type(first) is tuple and all(type(x) is Tensor and x.layout is torch.strided for x in first):
        return [torch.stack(column) for column in zip(*examples, strict=True)]
    return default_collate(examples)


def collate(trainer: TrainerProtocol, data: Any, indices: Sequence[int]) -> tuple[Any, Counts]:
    """Return a batch and its counts. Use it within `calling`."""
    own, fetch = None, None
    if isinstance(data, Batched):
        data, own = data.dataset, data.collate_fn
        fetch = getattr(data, "__getitems__", None)
    if type(data) is Subset and type(data.dataset) is TensorDataset:  # as `random_split` gives
        data, indices, fetch = data.dataset, [data.indices[i] for i in indices], None
    if type(data) is TensorDataset and not own and not overrides(trainer, "collate"):
        # What the default would stack from single rows, by one lookup in each tensor.
        rows = torch.from_numpy(np.asarray(indices, np.int64))
        batch: Any = [tensor[rows].contiguous() for tensor in data.tensors]
    elif type(data) is InColumns and not overrides(trainer, "collate"):
        batch = data.batch(indices)
    else:
        batch = (own or trainer.collate)(fetch(indices) if fetch else [data[i] for i in indices])
    if trainer.config.trainer.precision == "fp64":
        batch = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, batch)
    counts = trainer.counts(batch)
    if isinstance(counts, int):
        return batch, counts
    if isinstance(counts, Mapping):
        return batch, {name: as_number(count, "counts") for name, count in counts.items()}
    return batch, as_number(counts, "counts")


class Loader:
    """Loads this process's shards of each batch of one epoch, which stands at `counters`."""

    def __init__(
        self, trainer: TrainerProtocol, counters: Counters, data: Any, group: Group, shards: int = 0
    ) -> None:
        self.trainer, self.counters, self.data = trainer, counters, data
        self.config = trainer.config.trainer
        self.shards = shards or self.config.shards
        self.numbers = group.own_shards(self.shards)

    @contextlib.contextmanager
    def reading(
        self, batches: Iterable[Batch], count: int, is_stale: Callable[[], bool] | None
    ) -> Iterator[Iterator[Taken]]:
        """Load batches ahead in `count` workers or, without any, as each is asked for.

        A worker has the state of the moment at which it was forked. Once `is_stale` says that
        loading would see another, the rest is loaded here. So is then an epoch's first batch: if
        loading changes anything, that must show in this process.
        """
        numbered = enumerate(batches, self.counters.step)
        if count:
            with contextlib.closing(Workers(count, self._load_in_worker)) as workers:
                first = self._here(itertools.islice(numbered, 1 if is_stale else 0))
                rest = self._ahead(workers, numbered, 2 * count, is_stale or bool)
                yield itertools.chain(first, rest)
        else:
            yield self._here(numbered)

    def load(self, step: int, indices: Sequence[int]) -> list[Shard]:
        return self.load_pieces(step, self._pieces(step, indices))

    def load_pieces(self, step: int, pieces: Pieces) -> list[Shard]:
        """Load for the step after `step`, on one thread, as a worker would."""
        if self.config.threads == 1:
            return self._load(step, pieces)
        torch.set_num_threads(1)
        try:
            return self._load(step, pieces)
        finally:
            torch.set_num_threads(self.config.threads)

    def examples(self, step: int, indices: Sequence[int]) -> list[Any]:
        """Return the examples that `load` would collate, with the same random draws."""
        examples = []
        for number, piece in self._pieces(step, indices):
            data, task = self._source_of(number)
            with self._calling(step, number, piece, task):
                examples += [data[index] for index in piece]
        return examples

    def _load(self, step: int, pieces: Pieces) -> list[Shard]:
        shards = []
        for number, piece in pieces:
            data, task = self._source_of(number)
            try:
                with self._calling(step, number, piece, task):
                    batch, counts = collate(self.trainer, data, piece)
            except Exception as error:
                error.add_note(f"While loading step {step + 1}, shard {number}: examples {piece}")
                raise
            shards.append(Shard(number, piece, batch, counts, digest(batch), task))
        return shards

    def _load_in_worker(self, step: int, pieces: Pieces) -> tuple[list[Shard], list[Input]]:
        return self._load(step, pieces), scope_of(self.trainer).inputs.unsent()

    def _received(self, wait: Callable[[], tuple[list[Shard], list[Input]]]) -> list[Shard]:
        shards, read = wait()
        scope_of(self.trainer).inputs.pass_on(read)
        return shards

    def _pieces(self, step: int, indices: Sequence[int]) -> Pieces:
        return [(n, piece) for n in self.numbers if (piece := shard_of(indices, self.shards, n))]

    def _source_of(self, number: int) -> tuple[Any, int]:
        """Return the data that a shard's indices point into, and its task."""
        return self.data, self.counters.task

    def _calling(
        self, step: int, number: int, piece: Sequence[int], task: int
    ) -> contextlib.AbstractContextManager[object]:
        """Key a shard's loading. What it logs is dropped, as a worker's could not be counted."""
        counters = Counters(step, self.counters.epoch, task)
        key = step * self.shards + number
        return calling(self.trainer, counters, "load", key, examples=len(piece), keys="host")

    def _here(self, numbered: Iterable[tuple[int, Batch]]) -> Iterator[Taken]:
        return (Taken(*b, functools.partial(self.load, step, b.indices)) for step, b in numbered)

    def _ahead(
        self,
        workers: Workers[tuple[list[Shard], list[Input]]],
        numbered: Iterator[tuple[int, Batch]],
        depth: int,
        is_stale: Callable[[], bool],
    ) -> Iterator[Taken]:
        submitted = collections.deque[tuple[int, Batch, Callable[[], list[Shard]]]]()
        while not is_stale():
            for step, batch in itertools.islice(numbered, depth + 1 - len(submitted)):
                wait = workers.submit(step, self._pieces(step, batch.indices))
                submitted.append((step, batch, functools.partial(self._received, wait)))
            if not submitted:
                return
            _, batch, load = submitted.popleft()
            if submitted and self.trainer.device.type == "cuda":
                step, following, later = submitted[0]
                submitted[0] = step, following, self._uploading(later)
            yield Taken(*batch, load)
        yield from self._here(itertools.chain((each[:2] for each in submitted), numbered))

    def _uploading(self, load: Callable[[], list[Shard]]) -> Callable[[], list[Shard]]:
        """Copy a step's first shard during the step before. Later ones overlap their own step."""
        try:
            first, *others = load()
        except Exception:  # which is for its own step to raise; or there is no shard here
            return load
        shards = [first._replace(upload=Upload(first.batch, self.trainer.device)), *others]
        return lambda: shards


Loaders = Callable[[TrainerProtocol, Counters, Any, Group], Loader]
