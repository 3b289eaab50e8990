"""A pass over a stream, as a part of the state.

A checkpoint holds the place after the last batch that was trained on. Loading it reads the stream
up to there, from a mark or from the start, and refuses a stream that gives other examples.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ReprotrainError
from ..state.snapshot import Encoded, Layout
from ..storage.checkpoint import Checkpoint
from ..waiting import counting
from .attributes import Attributes
from .data import Data
from .door import calling
from .loader import shard_of
from .scope import Counters
from .state import Part, State
from .stream import Stream
from .stream_reader import Mark, Place, Point, Reader
from .stream_sight import Key, Sight, View

_MOST_VIEWS = 256  # of a pass. One with large tensors counts as several
UNREAD = (
    "The stream follows training too closely to be read again alone, so a change to its data would "
    "go unseen. Give it a digest() method, or check with run.recheck=all."
)


@dataclasses.dataclass
class Pass:
    task: int
    number: int
    first_step: int  # the steps that were finished when it began
    sizes: list[tuple[int, int]]  # batch sizes, each from a batch on. Only a fork adds one
    places: list[Place]  # of each piece
    opening: View = dataclasses.field(default_factory=dict)  # the trainer, as the pass began
    # What training has changed of that, each with the batch before which it did, and its weight.
    views: list[tuple[int, View, int]] = dataclasses.field(default_factory=list)
    has_all_views: bool = True
    closing: View = dataclasses.field(default_factory=dict)  # what changed after the last batch

    @property
    def has_ended(self) -> bool:
        return all(place.has_ended for place in self.places)

    def size_of(self, batch: int, piece: int) -> int:
        whole = next(size for first, size in reversed(self.sizes) if first <= batch)
        return len(shard_of(range(whole), len(self.places), piece))

    def add_view(self, batch: int, view: View) -> None:
        """The oldest are merged, or each checkpoint would grow with the run."""
        size = sum(tensor.nbytes for tensor in Encoded.of(view, "").tensors.values())
        self.views.append((batch, view, 1 + (size >> 16)))
        while len(self.views) > 1 and sum(weight for *_, weight in self.views) > _MOST_VIEWS:
            (_, older, _), (batch, newer, weight) = self.views[:2]
            self.views[:2], self.has_all_views = [(batch, older | newer, weight)], False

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
    sight: Sight  # if the run has a stream

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.earlier: list[Pass] = []  # each task's first, which has seen all of its data
        self.readers: dict[int, Reader] = {}  # by piece, of those that this process reads
        self.unseen: dict[Key, Any] = {}  # what training has changed since the last batch

    def watch(self, state: State, data: Data | None) -> None:
        """Call it while the trainer is still as it was built."""
        if data is not None and data.streams():
            self.sight = Sight(state.trainer)

    def begin(self, new: Pass, stream: Stream, pieces: range) -> None:
        self._leave_the_pass()
        self.sight.note()
        self.current, self.unseen, new.opening = new, {}, self.sight.view(self.sight.ever)
        new.has_all_views = not self.sight.lacks(new.opening, self.sight.ever)
        lanes = stream.open(new.number)
        self.sight.note()  # every process has done that alike
        self.readers = {piece: new.reader(stream, lanes[piece], piece, None) for piece in pieces}

    def go_on(self, current: Pass) -> None:
        """Before each further batch."""
        changed, self.unseen = self.unseen | self.sight.note(), {}
        if view := self.sight.view(changed):
            current.add_view(current.places[0].point.batches, view)
        current.has_all_views &= not self.sight.lacks(view, changed)

    def read(self, state: State) -> Encoded:
        if self.current and self.readers:
            self.unseen |= self.sight.note()
            self.current.closing = self.sight.view(self.unseen)
        passes = [*self.earlier, *([self.current] if self.current else [])]
        return Encoded.of({"passes": [*map(Pass.to_plain, passes)]} if passes else {}, self.name)

    def load_first(
        self, state: State, checkpoint: Checkpoint, data: Data | None, drifts: bool
    ) -> None:
        """Before the other parts, which overwrite what reading again does to the trainer.

        With `drifts`, it goes on from the same place in whatever the stream now gives.
        """
        self.watch(state, data)
        if not (stored := checkpoint.part(self.name) if checkpoint.has(self.name) else {}):
            return
        *self.earlier, self.current = map(Pass.from_plain, stored["passes"])
        progress = state.progress
        if (self.current.task, self.current.number) != (progress.task, progress.data_pass):
            self._leave_the_pass()
        if drifts:
            self.earlier = []
        if data is not None and data.streams():
            self._find_the_place(state, data, drifts)
            state.part(Attributes).undo_what_is_saved(checkpoint)

    def _leave_the_pass(self) -> None:
        left, self.current = self.current, None
        if left and all(each.task != left.task for each in self.earlier):
            views = left.views if left.has_all_views else []
            self.earlier.append(dataclasses.replace(left, views=views, closing={}))

    def _find_the_place(self, state: State, data: Data, drifts: bool) -> None:
        built = state.part(Attributes).built, self.sight.memory()
        streams = {stream.task: stream.of(state.trainer) for stream in data.streams()}

        def put_back() -> None:
            for memory in built:
                memory.put_back()

        for past in self.earlier if data.own_shards is None else ():
            stream, end = streams.get(past.task), tuple(place.point for place in past.places)
            is_wanted = stream and not stream.has_digest and end not in stream.confirmed
            if stream and is_wanted and past.has_all_views:
                self._found(past, stream, range(stream.pieces), put_back)
                stream.confirmed.add(end)
                put_back()
        current = self.current
        if current and (stream := streams.get(current.task)):
            reads_all = drifts or data.own_shards is None or not stream.has_lanes
            pieces = range(stream.pieces) if reads_all else data.own_shards or ()
            if current.has_all_views or not current.has_ended:
                self.readers = self._found(current, stream, pieces, put_back, drifts)
                self.sight.write(current.closing)
                self.unseen = dict.fromkeys(current.closing)
        self.sight.note()

    def _found(
        self,
        past: Pass,
        stream: Stream,
        pieces: Sequence[int],
        put_back: Callable[[], None],
        drifts: bool = False,
    ) -> dict[int, Reader]:
        """Readers at their places."""
        if len(past.places) != stream.pieces:
            raise ReprotrainError("train_data() returned Lanes before, or does so only now.")
        if any(len(past.places[piece].marks) > 1 for piece in pieces):
            with contextlib.suppress(Exception):  # the way below shows whether it is the stream's
                return _read_again(past, stream, self.sight, pieces, from_marks=True)
            put_back()
        return _read_again(past, stream, self.sight, pieces, drifts=drifts)


def cannot_be_read_again(checkpoint: Checkpoint, data: Data) -> bool:
    """Whether only a replay can tell if a stream's first pass is what it was."""
    tasks = {stream.task for stream in data.streams() if not stream.has_digest}
    stored = checkpoint.part(StreamPass.name) if tasks and checkpoint.has(StreamPass.name) else {}
    first = {each["task"]: each for each in reversed(stored.get("passes", []))}
    return any(not first[task]["has_all_views"] for task in tasks & first.keys())


def _read_again(
    past: Pass,
    stream: Stream,
    sight: Sight,
    pieces: Sequence[int],
    from_marks: bool = False,
    drifts: bool = False,
) -> dict[int, Reader]:
    """Batch by batch over all pieces, since the trainer must be as it was at each."""
    places, views = {n: past.places[n] for n in pieces}, past.views[::-1]
    marks = {n: p.marks[0] if from_marks and len(p.marks) > 1 else None for n, p in places.items()}
    starts = {n: mark.point.batches if mark else 0 for n, mark in marks.items()}
    known = {n: {x.batches: x for x in (*p.milestones, p.point)} for n, p in places.items()}
    readers, agreed = dict[int, Reader](), dict.fromkeys(pieces, Point())

    def see_all_before(batch: int) -> None:
        while views and views[-1][0] < batch:
            sight.write(views.pop()[1])

    sight.write(past.opening)
    lanes, total = stream.open(past.number), sum(p.point.examples for p in places.values())
    with counting("reading the stream up to its place", total, "examples") as count:
        for batch in range(min(starts.values()), past.places[0].point.batches):
            see_all_before(batch)
            for n in (n for n in pieces if starts[n] == batch):
                readers[n] = past.reader(stream, lanes[n], n, marks[n])
            see_all_before(batch + 1)
            for n, reader in sorted(readers.items()):
                _, advance = reader.read(past.size_of(batch, n))
                if drifts:
                    past.places[n] = (past.places[n] if batch else Place()).after(advance)
                elif (stored := known[n].get(batch + 1)) == reader.point:
                    agreed[n] = reader.point
                elif stored is not None:
                    raise _other_examples(past, n, agreed[n], stored)
            count(sum(reader.point.examples for reader in readers.values()))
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
