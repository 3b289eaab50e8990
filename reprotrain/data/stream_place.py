"""Reading a stream batch by batch, and finding the same place in it after a resume.

A checkpoint holds the place after the last batch that was trained on. Loading it reads the stream
up to there, and refuses a stream that gives other examples.

A stream's `state_dict` may lose something, as one with a shuffle buffer does. So a saved state is
never taken on trust. It is a *mark*, taken some hundred examples before the place. A resume reads
on from there, or else from the start, and compares a digest of what it has read.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import ReprotrainError
from ..program import code
from ..program.user_calls import Counters, calling
from ..program.values import content_digest
from ..progress_bars import counting
from ..state.attributes import Attributes
from ..state.state import Part, State
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from .datasets import Data
from .loader import shard_of
from .stream import Stream, saves_its_place

Keyed = AbstractContextManager[object]  # a call into the user's stream
_BETWEEN_MARKS = 256  # examples at least, which a resume compares
_MOST_MILESTONES = 128


class Point(NamedTuple):
    """Says how far a reader has come."""

    batches: int = 0
    examples: int = 0
    digest: str = ""  # of all that it has read


class Mark(NamedTuple):
    point: Point
    turns: list[int]  # the lanes that have not ended, the next one first
    states: list[Any]  # of those lanes
    spacing: int  # examples until the next mark. A large state is taken more rarely


class Advance(NamedTuple):
    """Says what reading a batch has done to a place. Other processes need to know no more."""

    point: Point
    has_ended: bool
    mark: Mark | None


class Place(NamedTuple):
    """Holds what a checkpoint keeps of a reader."""

    point: Point = Point()
    has_ended: bool = False
    marks: tuple[Mark, ...] = ()  # the last two
    milestones: tuple[Point, ...] = ()  # evenly spread, to tell where another stream parts

    def after(self, advance: Advance) -> "Place":
        milestones = self.milestones
        if not milestones or advance.point.batches % milestones[0].batches == 0:
            milestones = (*milestones, advance.point)
        if len(milestones) == _MOST_MILESTONES:
            milestones = milestones[1::2]
        marks = self.marks if advance.mark is None else (*self.marks[-1:], advance.mark)
        return Place(advance.point, advance.has_ended, marks, milestones)

    def to_plain(self) -> dict[str, Any]:
        return self._asdict() | {
            "point": list(self.point),
            "marks": [[list(mark.point), *mark[1:]] for mark in self.marks],
            "milestones": [*map(list, self.milestones)],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Place":
        marks = tuple(Mark(Point(*point), *rest) for point, *rest in plain["marks"])
        milestones = tuple(Point(*point) for point in plain["milestones"])
        return cls(Point(*plain["point"]), plain["has_ended"], marks, milestones)


class Reader:
    """Takes from some lanes in turn, from their start or from a mark.

    It is always one example ahead, and so knows whether a batch is the last.
    """

    def __init__(
        self, lanes: list[Any], keyed: Callable[[str, int], Keyed], mark: Mark | None
    ) -> None:
        self.lanes, self.keyed = lanes, keyed
        self.point = mark.point if mark else Point()
        self.takes_marks = all(map(saves_its_place, lanes))
        is_users = any(code.is_users_module(type(lane).__module__) for lane in lanes)
        self.notes_draws = self.takes_marks and is_users
        self.least_spacing = max(_BETWEEN_MARKS, 16 * len(lanes))  # each lane shows some examples
        self.next_mark = self.point.examples + (mark.spacing if mark else self.least_spacing)
        turns = mark.turns if mark else range(len(lanes))
        with keyed("open", 0):
            for number, state in zip(turns, mark.states, strict=True) if mark else ():
                lanes[number].load_state_dict(Encoded.of(state, "").decoded_copy())
            self.turns = collections.deque((number, iter(lanes[number])) for number in turns)
        self.ahead = self._next("first", 1)

    def read(self, size: int) -> tuple[list[Any], Advance]:
        """Read the next batch. It is empty once all lanes have ended."""
        first = self.ahead
        rest = self._next("rest", size - 1 if first else 0)
        batches, examples, digest = self.point
        self.point = Point(batches + 1, examples + len(first + rest), digest)
        mark = self._mark() if self.takes_marks and self.point.examples >= self.next_mark else None
        self.ahead = self._next("first", 1)
        return first + rest, Advance(self.point, not self.ahead, mark)

    def _next(self, purpose: str, count: int) -> list[Any]:
        """Read some examples, and add them to the digest.

        A stream that draws as it starts, such as an order of files, draws again at a mark. That
        may show in no example for long, so the digest also has where the RNGs then stand.
        """
        with self.keyed(purpose, self.point.batches):
            examples = list(itertools.islice(self._in_turn(), count))
            draws = None
            if self.notes_draws:
                draws = random.random(), np.random.random(), torch.rand((), device="cpu").item()
        digest = content_digest([self.point.digest, examples, draws])
        self.point = self.point._replace(digest=digest)
        return examples

    def _in_turn(self) -> Iterator[Any]:
        while self.turns:
            try:
                example = next(self.turns[0][1])
            except StopIteration:
                self.turns.popleft()
            else:
                self.turns.rotate(-1)
                yield example

    def _mark(self) -> Mark | None:
        turns = [number for number, _ in self.turns]
        with self.keyed("mark", self.point.batches):
            states = [self.lanes[number].state_dict() for number in turns]
        try:
            encoded = Encoded.of(states, "")
        except ReprotrainError:  # no checkpoint can hold it, so a resume reads from the start
            self.takes_marks = False
            return None
        size = len(json.dumps(encoded.tree)) + sum(t.nbytes for t in encoded.tensors.values()) // 64
        spacing = max(self.least_spacing, size // 16)
        self.next_mark = self.point.examples + spacing
        return Mark(self.point, turns, encoded.decoded_copy(), spacing)


@dataclasses.dataclass
class Pass:
    task: int
    number: int
    first_step: int  # the steps that were finished when it began
    sizes: list[tuple[int, int]]  # batch sizes, each from a batch on. Only a fork adds one
    places: list[Place]  # of each piece
    has_digests: bool = True  # False for a format whose digests cannot be compared

    @property
    def has_ended(self) -> bool:
        return all(place.has_ended for place in self.places)

    def size_of(self, batch: int, piece: int) -> int:
        whole = next(size for first, size in reversed(self.sizes) if first <= batch)
        return len(shard_of(range(whole), len(self.places), piece))

    def reader(self, stream: Stream, lanes: list[Any], piece: int, mark: Mark | None) -> Reader:
        return Reader(lanes, functools.partial(self._keyed, stream, piece), mark)

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"places": [place.to_plain() for place in self.places]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Pass":
        return dataclasses.replace(cls(**plain), places=[*map(Place.from_plain, plain["places"])])

    def _keyed(self, stream: Stream, piece: int, purpose: str, batch: int) -> Keyed:
        """Key a read. The stream sees the step that a batch is for, however often it is read."""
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
        pieces = range(stream.pieces) if reads_all else data.own_shards or range(0)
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
    past: Pass, stream: Stream, pieces: range, from_marks: bool = False, drifts: bool = False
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
    """Say where a stream differs. A point's digest includes the example that is read ahead."""
    first, last = agreed.examples + bool(agreed.batches), stored.examples
    where = f" of shard {piece}'s lanes" if len(past.places) > 1 else ""
    return OtherExamples(
        f"The stream gives other examples than it did, first among numbers {first:,} to "
        f"{last:,}{where} in pass {past.number}, which were read by step "
        f"{past.first_step + stored.batches:,}."
    )
