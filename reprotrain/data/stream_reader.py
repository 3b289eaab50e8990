"""Reading a stream batch by batch, and finding a place in it again.

A stream's `state_dict` may lose something, as one with a shuffle buffer does, and the run then goes
on with other examples. So a saved state is never taken on trust. It is a *mark*, taken some hundred
examples before the place. A resume reads on from there, and compares a digest of what it has read.
"""

import collections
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
from ..program.values import content_digest
from ..storage.snapshot import Encoded
from .stream import saves_its_place

Door = Callable[[str, int], AbstractContextManager[object]]  # by purpose, and the batch's number
_BETWEEN_MARKS = 256  # examples at least, which a resume compares
_MOST_MILESTONES = 128


class Point(NamedTuple):
    """How far a reader has come."""

    batches: int = 0
    examples: int = 0
    digest: str = ""  # of all that it has read


class Mark(NamedTuple):
    point: Point
    turns: list[int]  # the lanes that have not ended, the next one first
    states: list[Any]  # of those lanes
    spacing: int  # examples until the next mark. A large state is taken more rarely


class Advance(NamedTuple):
    """What reading a batch has done to a place. It is all that other processes need to know."""

    point: Point
    has_ended: bool
    mark: Mark | None


class Place(NamedTuple):
    """What a checkpoint holds of a reader."""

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

    def __init__(self, lanes: list[Any], door: Door, mark: Mark | None = None) -> None:
        self.lanes, self.door = lanes, door
        self.point = mark.point if mark else Point()
        self.takes_marks = all(map(saves_its_place, lanes))
        is_users = any(code.is_users_module(type(lane).__module__) for lane in lanes)
        self.notes_draws = self.takes_marks and is_users
        spacing = mark.spacing if mark else self._least_spacing
        self.next_mark = self.point.examples + spacing
        turns = mark.turns if mark else range(len(lanes))
        with door("open", 0):
            for number, state in zip(turns, mark.states, strict=True) if mark else ():
                lanes[number].load_state_dict(Encoded.of(state, "").decoded_copy())
            self.turns = collections.deque((number, iter(lanes[number])) for number in turns)
        self._look_ahead()

    def read(self, size: int) -> tuple[list[Any], Advance]:
        """The next batch. It is empty once all lanes have ended."""
        first = self.ahead
        rest = self._next("rest", size - 1 if first else 0)
        batches, examples, digest = self.point
        self.point = Point(batches + 1, examples + len(first + rest), digest)
        mark = self._mark() if self.takes_marks and self.point.examples >= self.next_mark else None
        self._look_ahead()
        return first + rest, Advance(self.point, not self.ahead, mark)

    def _look_ahead(self) -> None:
        self.ahead = self._next("first", 1)

    def _next(self, purpose: str, count: int) -> list[Any]:
        """A stream that draws as it starts, such as an order of files, draws again at a mark. That
        may show in no example for long, so the digest also has where the generators then stand.
        """
        with self.door(purpose, self.point.batches):
            examples = list(itertools.islice(self._in_turn(), count))
            draws = _one_of_each_generator() if self.notes_draws else None
        self.point = self.point._replace(
            digest=content_digest([self.point.digest, examples, draws])
        )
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
        with self.door("mark", self.point.batches):
            states = [self.lanes[number].state_dict() for number in turns]
        try:
            encoded = Encoded.of(states, "")
        except ReprotrainError:  # no checkpoint can hold it, so a resume reads from the start
            self.takes_marks = False
            return None
        size = len(json.dumps(encoded.tree)) + sum(t.nbytes for t in encoded.tensors.values()) // 64
        spacing = max(self._least_spacing, size // 16)
        self.next_mark = self.point.examples + spacing
        return Mark(self.point, turns, encoded.decoded_copy(), spacing)

    @property
    def _least_spacing(self) -> int:
        """Each lane must show some examples between two marks."""
        return max(_BETWEEN_MARKS, 16 * len(self.lanes))


def _one_of_each_generator() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), device="cpu").item()
