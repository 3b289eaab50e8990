"""In `for epoch in trainer`, a session stands still while the body of the user's loop runs.

That body may reseed, set flags, or `break`. None of it reaches training, since each epoch is
trained under our own flags, and leaving the loop closes the session like any other end. What
it changes in the trainer is an input of the run: the body runs again for each finished epoch, and
must then change the same.
"""

import contextlib
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from ..errors import ReprotrainError
from ..log import log
from ..program import user_calls
from ..program.user_calls import TrainerProtocol, scope_of
from ..state.attributes import Attributes
from ..storage.inputs import read_inputs
from ..storage.records import lacks_epochs
from ..storage.rows import differing
from .comparison import Comparison
from .epoch import Epoch, epoch_of, epoch_zero
from .open_run import Run
from .refusals import RECHECK, ProgramDiffers, note_drift
from .session import Session

Epochs = Generator[Epoch, None, None]


def epochs_of(trainer: TrainerProtocol, initial: bool, only_cached: bool) -> Epochs:
    with contextlib.closing(Session(trainer, read_only=only_cached, is_looping=True)) as session:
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
    user_calls.show(session.trainer, progress.counters())
    body = _Body(session, run)
    for epoch in finished:
        yield from body.run(epoch)
    while session.driver is not None and not run.finished:
        with session.working():
            record = session.driver.train_epoch()
        yield from body.run(epoch_of(run, record, is_main, record["step"] <= run.agreed_until))


class _Body:
    """Watches what the body of the user's loop changes."""

    def __init__(self, session: Session, run: Run) -> None:
        self.session, self.state, self.opened = session, run.state, run
        self.recorded = read_inputs(run.folder.inputs)[1]
        # Training has not yet gone on from these epochs, so their bodies may change anything.
        progress = run.state.progress
        self.first_free = progress.epoch + (run.finished and bool(run.manifest.test_digest))

    def run(self, epoch: Epoch) -> Iterator[Epoch]:
        attributes, hurries = self.state.part(Attributes), epoch.index > 1
        before = attributes.look(self.state, hurries=hurries)
        self.session.is_in_the_body = True
        yield epoch
        self.session.is_in_the_body = False
        changes = attributes.note_loop(before, attributes.look(self.state, hurries=hurries))
        recorded, ignored = self.recorded.get(epoch.index, {}), scope_of(self.state.trainer).ignored
        now = {path: attributes.latest.digests.get(path) for path in {**recorded, **changes}}
        rows = differing(_marked(recorded), _marked(now), ignored)
        driver = self.session.driver
        if driver is not None and driver.checkpointer is not None and rows:
            with self.session.working():
                self._record(epoch, changes, rows)

    def _record(self, epoch: Epoch, changes: dict[str, str | None], rows: list[str]) -> None:
        run, driver = self.opened, self.session.driver
        assert driver is not None and driver.checkpointer is not None
        if epoch.index < self.first_free:
            rows = [
                f"{path}, as your loop's body sets it after epoch {epoch.index}" for path in rows
            ]
            if not self.state.config.run.allow_drift:
                raise ProgramDiffers(run.folder, "holds another program's run", rows, RECHECK)
            note_drift(run.manifest, self.state.progress.step, rows)
            run.folder.write_manifest(run.manifest)
        driver.checkpointer.inputs_file.add_loop_changes(epoch.index, changes)
        driver.checkpointer.tail = Comparison([])  # those steps followed another body
        if self.session.local_processes and not run.finished:
            raise ReprotrainError(
                f"Your loop's body has changed {', '.join(rows)}, which training reads, and the "
                "other processes do not run that body. Change it in on_epoch_end; or run the same "
                "command again, which will go on in one process."
            )


def _marked(rows: Mapping[str, str | None]) -> dict[str, str]:
    return {path: each or "deleted" for path, each in rows.items()}


class UsersLoop:
    """Knows a trainer's loop that is under way: one that was left suspended holds the lock."""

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
