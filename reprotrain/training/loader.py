"""Loading shards, in this process or in workers. Each is keyed, so where cannot matter."""

import collections
import multiprocessing
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..errors import ProcessLost
from ..parts import signals
from ..parts.digests import digest
from ..parts.randomness import Randomness
from .context import as_number, overrides

if TYPE_CHECKING:
    from ..trainer import Trainer

Counts = float | dict[str, float]


class Shard(NamedTuple):
    number: int
    indices: Sequence[int]
    batch: Any
    counts: Counts
    digest: str


def cut(batch: Sequence[int], shards: int, number: int) -> Sequence[int]:
    """One of the fixed pieces of a batch. Some are empty if the batch is small."""
    return batch[-(-number * len(batch) // shards) : -(-(number + 1) * len(batch) // shards)]


def collate(trainer: "Trainer", data: Any, indices: Sequence[int]) -> tuple[Any, Counts]:
    trainer._context.examples = len(indices)
    if type(data) is TensorDataset and not overrides(trainer, "collate"):  # the same batch, sooner
        rows = torch.from_numpy(np.asarray(indices, np.int64))
        batch: Any = [tensor[rows].contiguous() for tensor in data.tensors]
    else:
        batch = trainer.collate([data[index] for index in indices])
    counts = trainer.counts(batch)
    if isinstance(counts, int):
        return batch, counts
    if isinstance(counts, Mapping):
        return batch, {name: as_number(count, "counts") for name, count in counts.items()}
    return batch, as_number(counts, "counts")


class Loader:
    """Loads one process's shards of each batch."""

    def __init__(self, trainer: "Trainer", data: Any, numbers: range) -> None:
        self.trainer, self.data, self.numbers = trainer, data, numbers
        self.config = trainer.config.trainer
        self.randomness = Randomness(trainer.config.seed, trainer.device)

    def load(self, step: int, batch: Sequence[int]) -> list[Shard]:
        """Load for the step after `step`, on one thread, as a worker would."""
        if self.config.threads == 1:
            return self._load(step, batch)
        torch.set_num_threads(1)
        try:
            return self._load(step, batch)
        finally:
            torch.set_num_threads(self.config.threads)

    def _load(self, step: int, batch: Sequence[int]) -> list[Shard]:
        shards, count = [], self.config.shards
        for number in self.numbers:
            if indices := cut(batch, count, number):
                self.randomness.key("load", step * count + number, host_only=True)
                try:
                    loaded, counts = collate(self.trainer, self.data, indices)
                except Exception as error:
                    error.add_note(
                        f"While loading step {step + 1}, shard {number}: examples {indices}"
                    )
                    raise
                shards.append(Shard(number, indices, loaded, counts, digest(loaded)))
        self.trainer._context.readings.clear()  # a worker's could not reach the meter
        return shards

    def stream(
        self, first_step: int, batches: Iterable[Sequence[int]]
    ) -> Generator[list[Shard], None, None]:
        jobs = enumerate(map(_as_list, batches), first_step)
        if workers := self.trainer.config.run.workers:
            yield from self._from_workers(jobs, workers)
        else:
            for step, batch in jobs:
                yield self.load(step, batch)

    def _from_workers(
        self, jobs: Iterable[tuple[int, list[int]]], workers: int
    ) -> Generator[list[Shard], None, None]:
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, fork, _start_worker, (self, os.getpid()))
        ahead: collections.deque[Future[bytes]] = collections.deque()
        try:
            with signals.blocked():  # the first job forks the workers, which leave signals to us
                pool.submit(int)
            for job in jobs:
                ahead.append(pool.submit(_work, *job))
                if len(ahead) > 2 * workers:
                    yield cloudpickle.loads(ahead.popleft().result())
            while ahead:
                yield cloudpickle.loads(ahead.popleft().result())
        except BrokenProcessPool:
            for process in pool._processes.values():  # deaf to the pool's own SIGTERM
                process.kill()
            raise ProcessLost(
                "A loader worker died, perhaps for lack of memory. "
                "The same command goes on from the newest checkpoint."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _as_list(batch: Any) -> list[int]:
    if type(batch) is list:
        return batch
    return list(batch.tolist() if hasattr(batch, "tolist") else batch)


_loader: Loader  # in a worker


def _start_worker(loader: Loader, parent: int) -> None:
    global _loader
    _loader = loader
    signals.die_with(parent)
    torch.set_num_threads(1)


def _work(step: int, batch: list[int]) -> bytes:
    _loader.trainer._context.progress.step = step
    return bytes(cloudpickle.dumps(_loader._load(step, batch)))
