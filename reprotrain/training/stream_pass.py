"""A pass over a stream, as a part of the state.

A checkpoint holds the place after the last batch that was trained on. Loading it reads the stream
up to there, from a mark or from the start, and refuses a stream that gives other examples.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from ..errors import ReprotrainError
from ..program.memory import Memory
from ..state.snapshot import Encoded, Layout
from ..storage.checkpoint import Checkpoint
from ..waiting import counting
from .data import Data
from .door import calling
from .loader import shard_of
from .scope import Counters
from .state import Part, State
from .stream import Stream
from .stream_reader import Mark, Place, Point, Reader


@dataclasses.dataclass
class Pass:
    task: int
    number: int
    first_step: int  # the steps that were finished when it began
    sizes: list[tuple[int, int]]  # batch sizes, each from a batch on. Only a fork adds one
    places: list[Place]  # of each piece

    @property
    def has_ended(self) -> bool:
        return all(place.has_ended for place in self.places)

    def size_of(self, batch: int, piece: int) -> int:
        whole = next(size for first, size in reversed(self.sizes) if first <= batch)
        return len(shard_of(range(whole), len(self.places), piece))

    def reader(self, stream: Stream, lanes: list[Any], piece: int, mark: Mark | None) -> Reader:
        return Reader(lanes, functools.partial(self._door, stream, piece), mark)

    def _door(self, stream: Stream, piece: int, purpose: str, batch: int) -> calling:
        """The stream sees the step that a batch is for, however often it is read."""
        counters = Counters(self.first_step + batch, self.number, self.task)
        purpose, key = f"stream/{self.number}/{purpose}", batch * len(self.places) + piece
        return calling(stream.trainer, counters, purpose, key, keys="host", logs=False)


class OtherExamples(ReprotrainError):
    """A stream does not give what it gave before."""


class StreamPass(Part):
    name = "stream"
    layout = Layout(fingerprinted=False)  # it shows in the journal's batches

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.readers: dict[int, Reader] = {}  # by piece, of those that this process reads

    def read(self, state: State) -> Encoded:
        if self.current is None:
            return Encoded.of({}, self.name)
        places = [place.to_plain() for place in self.current.places]
        return Encoded.of(vars(self.current) | {"places": places}, self.name)

    def load_first(
        self, state: State, checkpoint: Checkpoint, data: Data | None, built: Memory, drifts: bool
    ) -> None:
        """Before the other parts, which overwrite what reading again does to the trainer.

        With `drifts`, it goes on from the same place in whatever the stream now gives.
        """
        stored = checkpoint.part(self.name) if checkpoint.has(self.name) else {}
        progress = state.progress
        if not stored or (stored["task"], stored["number"]) != (progress.task, progress.data_pass):
            return
        places = [*map(Place.from_plain, stored["places"])]
        self.current = Pass(**stored | {"places": places})
        if data is not None and isinstance(stream := data.get(progress.task, "train"), Stream):
            self.find(stream, data.own_shards if stream.has_lanes else [0], built, drifts)

    def find(
        self, stream: Stream, pieces: Iterable[int], built: Memory, drifts: bool = False
    ) -> None:
        """Give these pieces readers at their places. `built` is put back after a false start."""
        current, pieces = self.current, list(pieces)
        assert current is not None
        if len(current.places) != stream.pieces:
            return  # a fork has other data, and begins a pass
        if any(len(current.places[piece].marks) > 1 for piece in pieces):
            with contextlib.suppress(Exception):  # the way below shows whether it is the stream's
                self.readers |= _read_again(current, stream, pieces, from_marks=True)
                return
            built.put_back()
        self.readers |= _read_again(current, stream, pieces, drifts=drifts)


def _read_again(
    current: Pass, stream: Stream, pieces: list[int], from_marks: bool = False, drifts: bool = False
) -> dict[int, Reader]:
    lanes, readers = stream.open(current.number), dict[int, Reader]()
    total = sum(current.places[piece].point.examples for piece in pieces)
    with counting("reading the stream up to its place", total, "examples") as count:
        for piece in pieces:
            place, done = current.places[piece], sum(r.point.examples for r in readers.values())
            mark = place.marks[0] if from_marks and len(place.marks) > 1 else None
            readers[piece] = reader = current.reader(stream, lanes[piece], piece, mark)
            known = {point.batches: point for point in (*place.milestones, place.point)}
            agreed, anew = Point(), Place()
            while reader.point.batches < place.point.batches:
                _, advance = reader.read(current.size_of(reader.point.batches, piece))
                count(done + reader.point.examples)
                if drifts:
                    current.places[piece] = anew = anew.after(advance)
                elif (stored := known.get(reader.point.batches)) == reader.point:
                    agreed = reader.point
                elif stored is not None:
                    raise _other_examples(current, piece, agreed, stored)
    return readers


def _other_examples(current: Pass, piece: int, agreed: Point, stored: Point) -> OtherExamples:
    """A point's digest includes the one example that the reader is ahead."""
    first, last = agreed.examples + bool(agreed.batches), stored.examples
    where = f" of shard {piece}'s lanes" if len(current.places) > 1 else ""
    return OtherExamples(
        f"The stream gives other examples than it did, first among numbers {first:,} to "
        f"{last:,}{where} in pass {current.number}, which were read by step "
        f"{current.first_step + stored.batches:,}."
    )
