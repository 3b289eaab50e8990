"""`for epoch in trainer`: a session that stands still while the body of the user's loop runs.

That body may reseed, set flags, or `break`. None of it reaches training, since each epoch is
trained under our own flags, and leaving the loop closes the session like any other end.
"""

import contextlib
import weakref
from collections.abc import Generator, Iterator
from typing import Any

from ..log import log
from ..storage.records import lacks_epochs
from ..training import door
from ..training.attributes import Attributes
from ..training.protocol import TrainerProtocol
from .epoch import Epoch, epoch_of, epoch_zero
from .session import Session

Epochs = Generator[Epoch, None, None]


def epochs_of(trainer: TrainerProtocol, initial: bool, only_cached: bool) -> Epochs:
    with contextlib.closing(Session(trainer, read_only=only_cached)) as session:
        for epoch in _finished_then_new(session, initial):
            yield epoch
            if not session.all_go_on():
                return
        if not only_cached:
            session.train_to_the_end()  # only the final test is left


def _finished_then_new(session: Session, initial: bool) -> Iterator[Epoch]:
    with session.own_flags():
        run = session.open()
    is_main, progress = session.group.is_main, run.state.progress
    records = run.records()
    if is_main and (lost := lacks_epochs(records)):
        log.warning(f"{run.folder.records} lacks {lost} of the finished epochs, which are skipped.")
    finished = [epoch_of(run, record, is_main, cached=True) for record in records.epochs]
    if initial:
        with session.working():
            finished.insert(0, epoch_zero(run, is_main, writes=is_main and not session.read_only))
        session.all_go_on()  # the others may now read its checkpoint
    door.show(session.trainer, progress.counters())
    attributes = run.state.part(Attributes)
    with attributes.in_the_users_loop(run.state):
        yield from finished
    while session.driver is not None and not run.finished:
        with session.working():
            record = session.driver.train_epoch()
        with attributes.in_the_users_loop(run.state):
            yield epoch_of(run, record, is_main, cached=False)


class UsersLoop:
    """A trainer's loop that is under way. One that was left suspended still holds the lock."""

    def __init__(self) -> None:
        self._epochs: weakref.ref[Epochs] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersLoop, ()  # a copy of the trainer has no loop under way

    def begin(self, epochs: Epochs) -> Epochs:
        self.end()
        self._epochs = weakref.ref(epochs)
        return epochs

    def end(self) -> None:
        if self._epochs is not None and (epochs := self._epochs()) is not None:
            epochs.close()
