"""A trainer's attributes before any training, so that the same object can open a run twice.

The second time, its counters stand where the first left them. The first step could then not be
computed again, and a run that had to fall back on an older checkpoint would count on from there.
"""

from collections.abc import Iterable
from typing import Any

from .holders import ABSENT, WHOLE, Holder, Items, Names, is_same_value
from .memory import Memory


class Untrained:
    def __init__(self) -> None:
        self.memory = Memory()
        self._trained: list[tuple[Holder, Any]] = []  # with what each held when training ended
        self._users: set[tuple[int, Any]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Untrained, ()  # a copy of the trainer has other objects

    def leave_alone(self, changes: Iterable[tuple[Holder, Any]]) -> None:
        """These are the user's doing. Each is a holder, and a name in it or `WHOLE`."""
        self._users |= {(id(holder.target), name) for holder, name in changes}

    def put_back(self) -> None:
        for holder in self.memory.holders:
            if holder.root is not None:
                holder.put_back()

    def note_end_of_training(self) -> None:
        self._trained = [(h, h.read()) for h in self.memory.changed() if h.root is not None]

    def undo_training(self, most_items: int) -> None:
        """Leave what the user has changed since, and lists too long for a checkpoint to refill."""
        for holder, trained in self._trained:
            if (id(holder.target), WHOLE) in self._users:
                continue
            if isinstance(holder, Names):
                for name, value in holder.rebound(holder.kept).items():
                    is_trainings = is_same_value(value, trained.get(name, ABSENT))
                    is_long = isinstance(value, list | dict) and len(value) > most_items
                    if (
                        is_trainings
                        and not is_long
                        and (id(holder.target), name) not in self._users
                    ):
                        holder.assign(name, holder.kept.get(name, ABSENT))
            elif isinstance(holder, Items) and len(holder.target) > most_items:
                continue
            elif holder.holds(trained):
                holder.put_back()
        self._trained, self._users = [], set()
