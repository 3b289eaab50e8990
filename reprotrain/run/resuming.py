"""Bringing a stored run's state back, if this program still computes that run.

To ask "has anything on our list changed?" misses what is not on the list, and locks users out for
what is on it and does not matter. So the list only decides how much is computed again:

    always                    the first step, and the newest checkpoint's witness
    after any change          a few steps from checkpoints spread over the run
    after a doubtful change   the whole run, if that is quick
    after an edit             nothing: it is refused, unless `run.recheck=all` asks for all

A checkpoint that fails its own witness has lost state. A replay brings that back.
"""

import contextlib
import math
from typing import NamedTuple

from ..config import Config, RunConfig
from ..errors import ReprotrainError
from ..log import log
from ..program import code
from ..settings import is_inherited
from ..storage import journal
from ..storage.changes import listed
from ..storage.checkpoint import Checkpoint, Damaged
from ..storage.limits import limits_of
from ..storage.manifest import Drift, Manifest, time_stamp
from ..storage.records import read_records
from ..training import building
from ..training.attributes import stored_list
from ..training.state import State
from ..training.stream_pass import UNREAD, cannot_be_read_again
from ..training.surroundings import iterators_in_use, silenced
from .changes import Changes, Present
from .history import History
from .identity import WAYS_ON, Description
from .reading_limits import reads_limits
from .recheck import Mismatch, Recheck, TooSlow

QUICK = 30.0  # seconds that a replay of the whole run may take, unasked
_WITHOUT_WITNESS = 3  # first steps that are computed again, after a change


class Resumed(NamedTuple):
    state: State
    replayed_from: int | None = None  # the step, if the checkpoint alone was not enough


class NotThisRun(ReprotrainError):
    """The program does not compute the stored run. `is_edited` if it has other classes."""

    def __init__(self, finding: str, ways_on: str = "", is_edited: bool = False) -> None:
        super().__init__(f"{finding}\n{ways_on}".rstrip())
        self.finding, self.is_edited = finding, is_edited


def resume(
    history: History, manifest: Manifest, newest: Checkpoint, description: Description
) -> Resumed:
    """Refuse to go on to other bits, unless drift is allowed. Bring the manifest up to date."""
    trainer, path, step = history.trainer, history.folder.path, newest.state["step"]
    if _is_plain(history, manifest, newest, description):
        with contextlib.suppress(Mismatch, ReprotrainError):  # the way below finds the cause
            return Resumed(_with_one_model(history, manifest, newest, description))
    with history.rehearsal(), silenced():
        present = Present(building.blank_state(trainer, newest), description)
    changes = present.changes_since(manifest)
    try:
        resumed = _Checks(history, manifest, newest, description, changes).resumed()
    except Mismatch as mismatch:
        fault = f"{path} cannot go on to the same bits: {mismatch}."
        if changes.every:
            fault += f" Changed:\n{listed(changes.every)}"
        if not trainer.config.run.allow_drift:
            raise NotThisRun(fault, _ways_on(trainer.config), bool(changes.edits)) from None
        log.warning(
            f"{fault}\nGoing on, as run.allow_drift is set. The run is now labelled inexact."
        )
        manifest.drift.append(_entry(step, changes.every or [str(mismatch)]))
        resumed = Resumed(building.restored_state(trainer, newest, history.data, drifts=True))
        manifest.test_digest = None
    except OSError as error:
        error.add_note(
            f"While steps of {path} were computed again, with their hooks, to check them"
        )
        raise
    else:
        if changes.every:
            manifest.accepted.append(_entry(step, changes.every))
        if changes.every or resumed.replayed_from is not None:
            manifest.test_digest = None  # so that the final test is made again too
    present.record_in(manifest)
    return resumed


def _is_plain(
    history: History, manifest: Manifest, newest: Checkpoint, description: Description
) -> bool:
    """Whether the newest checkpoint is whole by itself, and fits the model of the first step."""
    config = history.trainer.config
    lost = any(stored_list(newest, key) for key in ("unsaved", "missing", "steering"))
    lost = lost or cannot_be_read_again(newest, history.data)
    return (
        bool(newest.state.get("witness") and newest.state["step"])
        and not (lost or iterators_in_use(description.memory) or newest.progress()["task"])
        and manifest.plan == manifest.limits == limits_of(config.trainer)
        and not (manifest.drift or manifest.lineage or _wants_all(config))
    )


def _with_one_model(
    history: History, manifest: Manifest, newest: Checkpoint, description: Description
) -> State:
    """The usual resume, in which nothing has changed. A large model is slow to build."""
    recheck = Recheck(history, manifest, newest)
    with history.attempt(recheck.written), silenced():
        untrained = history.own_state(None)
        present = Present(untrained, description)
        if present.changes_since(manifest).every:
            raise Mismatch("something has changed")
        state = recheck.in_one_model(untrained, _first_steps_unasked(description))
    present.record_in(manifest)
    return state


def follow(history: History, manifest: Manifest, newest: Checkpoint, start: int | None) -> State:
    """On another process: come to the state in the way that process 0 did."""
    if start is None:
        drifts = history.trainer.config.run.allow_drift
        return building.restored_state(history.trainer, newest, history.data, drifts)
    history.data.own_shards = None  # a replay reads all lanes
    checkpoint = Checkpoint(history.folder.checkpoint_path(start)) if start else None
    try:
        return Recheck(history, manifest, newest).recovered(checkpoint, math.inf)
    except Mismatch as mismatch:
        raise ReprotrainError(f"A process cannot replay the run: {mismatch}.") from None


class _Checks:
    def __init__(
        self,
        history: History,
        manifest: Manifest,
        newest: Checkpoint,
        description: Description,
        changes: Changes,
    ) -> None:
        self.history, self.manifest, self.newest, self.changes = history, manifest, newest, changes
        self.recheck = Recheck(history, manifest, newest, has_changed=bool(changes.every))
        self.step: int = newest.state["step"]
        self.since = manifest.drift[-1]["step"] if manifest.drift else 0  # older steps have drifted
        self.iterators = iterators_in_use(description.memory)
        self.unsaved = sorted({*stored_list(newest, "unsaved"), *self.iterators})
        self.first_steps = 1 if changes.every else _first_steps_unasked(description)
        # A program that reads its limits has computed each extension under other ones.
        limits = limits_of(history.trainer.config.trainer)
        is_extended = not manifest.plan == manifest.limits == limits
        self.is_piecewise = is_extended and reads_limits(type(history.trainer))
        self.may_replay = not self.since and not self.is_piecewise

    def resumed(self) -> Resumed:
        changes = self.changes
        if _wants_all(self.history.trainer.config):
            log.info(f"Computing all {self.step:,} steps again, as run.recheck=all asks.")
            return self._accept(
                Resumed(self.recheck.recovered(None, math.inf), 0), "Every step gives"
            )
        if changes.edits or changes.data:
            raise Mismatch("its code or data has changed, which no sample of its steps can excuse")
        if changes.every:
            log.info(f"Changed since this run was last opened:\n{listed(changes.every)}")
        # What the body of the user's loop changes is not there until that has run again.
        has_witness = "witness" in self.newest.state and not stored_list(self.newest, "steering")
        if not has_witness or self.step <= self.since:
            return self._without_witness()
        if not self.since and not self.iterators:
            self.recheck.first_steps(self.first_steps)
        if self.unsaved and (recovered := self._from_the_seed()):
            return self._accept(recovered, "Every step gives")
        is_unread = cannot_be_read_again(self.newest, self.history.data)
        is_in_doubt = bool(changes.doubtful) or is_unread
        is_whole = is_in_doubt and not self.unsaved and self._whole_run_agrees()
        if changes.every and not is_whole and not self.iterators:
            try:
                self.recheck.kept_checkpoints(self.since, with_steps=not self.is_piecewise)
            except Mismatch:
                if recovered := self._from_the_seed():  # that checkpoint had only lost state
                    return self._accept(recovered, "Every step gives")
                raise
        resumed = self._from_the_newest()
        if changes.doubtful and not is_whole:
            log.warning(
                "Only some steps were computed again, and such a change may act at others:\n"
                f"{listed(changes.doubtful)}\nrun.recheck=all computes every step."
            )
        if is_unread and not is_whole:
            log.warning(UNREAD)
        return self._accept(resumed, "Every step gives" if is_whole else "The steps checked give")

    def _accept(self, resumed: Resumed, steps: str) -> Resumed:
        if self.changes.every:
            log.info(f"{steps} the same bits here, so the run goes on.")
        return resumed

    def _without_witness(self) -> Resumed:
        count = min(self.step, _WITHOUT_WITNESS) if self.changes.every else 0
        if (
            sum(
                1
                for _ in zip(range(count), journal.read(self.history.folder.journal), strict=False)
            )
            < count
        ):
            raise Mismatch("its journal lacks the steps to check against")
        if count or not self.since:
            self.recheck.first_steps(count)
        state = building.restored_state(self.history.trainer, self.newest, self.history.data)
        return self._accept(Resumed(state), "The first steps give")

    def _whole_run_agrees(self) -> bool:
        if self.may_replay:
            with contextlib.suppress(TooSlow):
                self.recheck.whole_run(QUICK)
                return True
        return False

    def _from_the_seed(self) -> Resumed | None:
        """It is tried once."""
        may_replay, self.may_replay = self.may_replay, False
        if may_replay:
            with contextlib.suppress(TooSlow):
                return self._recovered(None, QUICK)
        return None

    def _from_the_newest(self) -> Resumed:
        if stored_list(self.newest, "missing"):
            with contextlib.suppress(Mismatch, Damaged):
                if recovered := self._from_the_epochs_start():
                    return recovered
        try:
            if not self.newest.state["witness"]:
                raise Mismatch(f"{self.newest.path.name} could not be given a witness")
            state = self.recheck.restored()
        except Mismatch as mismatch:
            with contextlib.suppress(Mismatch):
                if recovered := self._from_the_seed():
                    return recovered
            with contextlib.suppress(Mismatch, Damaged):
                if recovered := self._from_the_epochs_start():
                    return recovered
            raise Mismatch(f"{mismatch}. {self._lost()}") from None
        if self.unsaved:
            log.warning(
                f"No checkpoint can hold {', '.join(self.unsaved)}, so that starts anew. The next "
                "step does not depend on it. If a later one does, run.recheck=all brings it back."
            )
        return Resumed(state)

    def _from_the_epochs_start(self) -> Resumed | None:
        """An epoch's hook often makes anew what cannot be saved."""
        progress, folder = self.newest.progress(), self.history.folder
        epochs = read_records(folder, progress).epochs
        step = max((e["step"] for e in epochs if e["index"] < progress["epoch"]), default=0)
        if step < self.since or self.iterators:
            return None
        is_own = step > self.manifest.forked_at
        return self._recovered(
            Checkpoint(folder.checkpoint_path(step)) if is_own else None, math.inf
        )

    def _recovered(self, start: Checkpoint | None, seconds: float) -> Resumed:
        first = start.state["step"] if start else 0
        state = self.recheck.recovered(start, seconds)
        lost = (
            ", ".join(self.unsaved or stored_list(self.newest, "missing"))
            or "some of the program's state"
        )
        log.info(
            f"No checkpoint holds {lost}. Steps {first + 1} to {self.step} were replayed for it."
        )
        return Resumed(state, first)

    def _lost(self) -> str:
        outside = self.unsaved or stored_list(self.newest, "shared")
        if not outside:
            return "The program reads something that is not in the checkpoint, or is not as it was"
        return f"Training has changed {', '.join(outside)}, which no checkpoint holds"


def _first_steps_unasked(description: Description) -> int:
    """None, if the hook before the first would write its files again at each opening."""
    return 0 if code.may_write_files(description.memory.functions, ["on_epoch_start"]) else 1


def _wants_all(config: Config) -> bool:
    return is_inherited(config.run, RunConfig, "recheck") and config.run.recheck == "all"


def _ways_on(config: Config) -> str:
    whole = "run.recheck=all computes the whole run again, and goes on if every step agrees. "
    anyway = "run.allow_drift=true goes on anyway, as an inexact run."
    fork = "`python -m reprotrain fork` goes on with the change, as a new run. "
    return f"{WAYS_ON} {fork}{'' if _wants_all(config) else whole}{anyway}"


def _entry(step: int, changes: list[str]) -> Drift:
    return Drift(step=step, time=time_stamp(), changes=changes)
