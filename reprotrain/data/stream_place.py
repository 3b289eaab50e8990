"""A pass over a stream, as a part of the state.

A checkpoint holds the place after the last batch that was trained on. Loading it reads the stream
up to there, from a mark or from the start, and refuses a stream that gives other examples.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ..errors import ReprotrainError
from ..program.user_calls import Counters, calling
from ..progress_bars import counting
from ..state.attributes import Attributes
from ..state.state import Part, State
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from .datasets import Data
from .loader import shard_of
from .stream import Stream
from .stream_reader import Mark, Place, Point, Reader


@dataclasses.dataclass
class Pass:
    task: int
    number: int
    first_step: int  # the steps that were finished when it began
    sizes: list[tuple[int, int]]  # batch sizes, each from a batch on. Only a fork adds one
    places: list[Place]  # of each piece
    has_digests: bool = True  # that this release can compare

    @property
    def has_ended(self) -> bool:
        return all(place.has_ended for place in self.places)

    def size_of(self, batch: int, piece: int) -> int:
        whole = next(size for first, size in reversed(self.sizes) if first <= batch)
        return len(shard_of(range(whole), len(self.places), piece))

    def reader(self, stream: Stream, lanes: list[Any], piece: int, mark: Mark | None) -> Reader:
        return Reader(lanes, functools.partial(self._door, stream, piece), mark)

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"places": [place.to_plain() for place in self.places]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Pass":
        return dataclasses.replace(cls(**plain), places=[*map(Place.from_plain, plain["places"])])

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

    def begin(self, state: State, new: Pass, stream: Stream, pieces: range) -> None:
        self.current, lanes = new, stream.open(new.number)
        _note_start(state, stream)
        self.readers = {piece: new.reader(stream, lanes[piece], piece, None) for piece in pieces}

    def read(self, state: State) -> Encoded:
        if self.current is None or self.current.has_ended:  # so it need not be read again
            state.part(Attributes).at_pass_start = None
        return Encoded.of({"pass": self.current and self.current.to_plain()}, self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        stored, progress = checkpoint.part(self.name)["pass"], state.progress
        if stored and (stored["task"], stored["number"]) == (progress.task, progress.data_pass):
            self.current = Pass.from_plain(stored)

    def find_the_place(self, state: State, data: Data, drifts: bool) -> bool:
        """Read the stream up to the loaded place. Return False if there is no need to.

        With `drifts`, it goes on from the same place in whatever the stream now gives.
        """
        current, stream = self.current, data.get(state.progress.task, "train")
        if current is None or current.has_ended or not isinstance(stream, Stream):
            return False
        if len(current.places) != stream.pieces:
            raise ReprotrainError("train_data() returned Lanes before, or does so only now.")
        drifts, current.has_digests = drifts or not current.has_digests, True
        reads_all = drifts or data.own_shards is None or not stream.has_lanes
        pieces = range(stream.pieces) if reads_all else data.own_shards or ()
        stream = stream.of(state.trainer)
        _note_start(state, stream)
        if any(len(current.places[piece].marks) > 1 for piece in pieces):
            with contextlib.suppress(Exception):  # the way below shows whether it is the stream's
                self.readers = _read_again(current, stream, pieces, from_marks=True)
                return True
        self.readers = _read_again(current, stream, pieces, drifts=drifts)
        return True


def _note_start(state: State, stream: Stream) -> None:
    """Note what a stream may read, as a pass begins.

    Its place is found again by reading under the checkpoint's attributes. If training changes one
    that it reads, as under a curriculum, only a replay of the pass would give the same examples.
    """
    attributes = state.part(Attributes)
    if attributes.built.code.functions and not stream.saves_its_place:
        attributes.at_pass_start = attributes.look(state, hurries=True).digests


def _read_again(
    past: Pass,
    stream: Stream,
    pieces: Sequence[int],
    from_marks: bool = False,
    drifts: bool = False,
) -> dict[int, Reader]:
    """Return readers at their places, having compared what they read with the record."""
    lanes, readers = stream.open(past.number), dict[int, Reader]()
    total = sum(past.places[piece].point.examples for piece in pieces)
    with counting("reading the stream up to its place", total, "examples") as count:
        for piece in pieces:
            place, agreed = past.places[piece], Point()
            mark = place.marks[0] if from_marks and len(place.marks) > 1 else None
            known = {point.batches: point for point in (*place.milestones, place.point)}
            readers[piece] = reader = past.reader(stream, lanes[piece], piece, mark)
            for batch in range(reader.point.batches, place.point.batches):
                _, advance = reader.read(past.size_of(batch, piece))
                if drifts:
                    past.places[piece] = (past.places[piece] if batch else Place()).after(advance)
                elif (stored := known.get(batch + 1)) == reader.point:
                    agreed = reader.point
                elif stored is not None:
                    raise _other_examples(past, piece, agreed, stored)
                count(sum(each.point.examples for each in readers.values()))
    return readers


def _other_examples(past: Pass, piece: int, agreed: Point, stored: Point) -> OtherExamples:
    """A point's digest includes the one example that the reader is ahead."""
    first, last = agreed.examples + bool(agreed.batches), stored.examples
    where = f" of shard {piece}'s lanes" if len(past.places) > 1 else ""
    return OtherExamples(
        f"The stream gives other examples than it did, first among numbers {first:,} to "
        f"{last:,}{where} in pass {past.number}, which were read by step "
        f"{past.first_step + stored.batches:,}."
    )
