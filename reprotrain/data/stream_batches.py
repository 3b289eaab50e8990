"""The source of batches for a stream: consecutive examples, each read just before its step.

Nothing reads further ahead, so what a stream sees of the trainer cannot depend on workers, or on
when a checkpoint was made.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import ReprotrainError
from ..processes.group import Group
from ..program.values import content_digest
from ..state.attributes import Attributes
from ..state.progress import Position
from ..state.roots import restored_afterwards
from ..state.state import State
from .batches import WatchLoading
from .datasets import Data
from .loader import Loaders, Taken
from .stream import Stream
from .stream_place import Advance, Pass, Place, StreamPass

HEAD = 64  # the first examples, by which a stream is known


class StreamSource:
    def __init__(self, state: State, stream: Stream, loaders: Loaders) -> None:
        self.state, self.stream, self.loaders = state, stream, loaders
        self.progress, self.config = state.progress, state.config.trainer
        self.part = state.part(StreamPass)

    def epoch_length(self, data_pass: int) -> int | None:
        """Return the steps of an epoch, or None if only the stream's end will tell."""
        return self.config.steps_per_epoch

    def epoch_goes_on(self) -> bool:
        if self.config.steps_per_epoch is not None:
            return self.progress.epoch_steps < self.config.steps_per_epoch
        return (current := self._current()) is None or not current.has_ended

    @contextlib.contextmanager
    def reading(
        self, count: int | None, group: Group, workers: int, watch: WatchLoading | None
    ) -> Iterator[Iterator[Callable[[], Taken]]]:
        steps = itertools.count() if count is None else range(count)
        while_there_are = itertools.takewhile(lambda _: self.epoch_goes_on(), steps)
        yield (functools.partial(self._take, group) for _ in while_there_are)

    def _current(self) -> Pass | None:
        """Return the pass that the progress is in, if it has been opened."""
        current, progress = self.part.current, self.progress
        is_it = current and (current.task, current.number) == (progress.task, progress.data_pass)
        return current if is_it else None

    def _take(self, group: Group) -> Taken:
        shards = group.own_shards(self.config.shards)
        pieces = shards if self.stream.has_lanes else range(1)
        current = self._at_the_next_batch(pieces)
        batch = current.places[0].point.batches
        first = sum(place.point.examples for place in current.places)
        if current.sizes[-1][1] != self.config.batch_size:
            current.sizes.append((batch, self.config.batch_size))
        try:
            with self.state.sharing() if self.stream.has_lanes else contextlib.nullcontext():
                read = {n: self.part.readers[n].read(current.size_of(batch, n)) for n in pieces}
        except Exception as error:
            error.add_note(f"While reading the stream for step {self.progress.step + 1}")
            raise
        advances = [advance for _, advance in read.values()]
        if group.size > 1 and self.stream.has_lanes:
            self.state.part(Attributes).has_remote_lanes = True
            every = collections.ChainMap(*group.gather(dict(zip(pieces, advances, strict=True))))
            advances = [every[piece] for piece in sorted(every)]
        elif group.size > 1:
            self._check_all_read_alike(advances[0], group)
        numbers = []  # of each piece's examples, within the pass
        for piece, advance in enumerate(advances):
            count = advance.point.examples - current.places[piece].point.examples
            numbers.append([*range(first, first := first + count)])
            current.places[piece] = current.places[piece].after(advance)
        if not any(numbers):
            raise ReprotrainError(f"train_data() has no examples in pass {current.number}.")
        examples = {i: x for n in pieces for i, x in zip(numbers[n], read[n][0], strict=True)}
        loader = self.loaders(self.state.trainer, self.progress.counters(), examples, group)
        load = functools.partial(loader.load, self.progress.step, numbers[0])
        if self.stream.has_lanes:
            own = [(number, numbers[number]) for number in shards if numbers[number]]
            load = functools.partial(loader.load_pieces, self.progress.step, own)
        return Taken([*examples], Position(current.number, batch + 1), load, [*examples.values()])

    def _at_the_next_batch(self, pieces: range) -> Pass:
        """Return the pass that has the next batch, with a reader open for each of the pieces."""
        part, progress, current = self.part, self.progress, self._current()
        if current is None or current.has_ended:
            number = progress.data_pass + (current is not None)
            current = _new_pass(self.stream, number, progress.step)
            part.begin(self.state, current, self.stream, pieces)
        part.readers = {piece: part.readers[piece] for piece in pieces}
        return current

    def _check_all_read_alike(self, own: Advance, group: Group) -> None:
        points = group.gather(own.point)
        if strays := [rank for rank, point in enumerate(points) if point != points[0]]:
            raise ReprotrainError(
                f"For step {self.progress.step + 1}, the stream gave process {strays[0]} other "
                "examples than process 0. Each process must read all of it, in one order. "
                "reprotrain.Lanes shares the reading."
            )


def head_of(stream: Stream, data: Data) -> list[Any]:
    """Read a stream's first examples twice, the lanes in another process's order."""
    count = max(HEAD, stream.pieces)
    head = first_examples(stream, data, count)
    if content_digest(head) != content_digest(first_examples(stream, data, count, True)):
        shared = " Nor may lanes share a generator or an iterator." if stream.has_lanes else ""
        raise ReprotrainError(
            "The stream that train_data() returns gives other examples each time that it is "
            "read. Give its shuffle or its generator a seed, such as self.config.seed, and "
            f"make any iterator that it takes from within train_data().{shared}"
        )
    if not head:
        raise ReprotrainError("train_data() has no examples.")
    return head


def first_examples(stream: Stream, data: Data, count: int, backwards: bool = False) -> list[Any]:
    """Read the first pass's first examples, and put back what that changes in the trainer."""
    current, pieces = _new_pass(stream, 1, 0, count), range(stream.pieces)
    with restored_afterwards(stream.trainer, data):
        lanes = stream.open(1)
        read = {
            n: current.reader(stream, lanes[n], n, None).read(max(1, current.size_of(0, n)))[0]
            for n in (reversed(pieces) if backwards else pieces)
        }
        return [example for piece in pieces for example in read[piece]]


def _new_pass(stream: Stream, number: int, step: int, size: int | None = None) -> Pass:
    sizes = [(0, size or stream.trainer.config.trainer.batch_size)]
    return Pass(stream.task, number, step, sizes, [Place()] * stream.pieces)
