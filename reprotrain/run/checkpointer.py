"""The checkpointer makes a run resumable: it keeps the journal, and saves checkpoints.

A checkpoint that is ahead of the journal, or a result that is ahead of the checkpoint, would tell
of steps that a resume then lacks. So each save goes in one order: the journal is synced, the
checkpoint is committed, the result is written, and only then are older checkpoints deleted.
"""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..log import log
from ..program.caches import CACHE
from ..program.code import is_users
from ..program.inputs import file_now
from ..program.user_calls import scope_of
from ..rebuild import provenance
from ..rebuild.blueprint import header_of
from ..rebuild.source_copy import keep_source
from ..reporting.result import ResultFile
from ..state import cached_calls
from ..state.attributes import Attributes
from ..storage.checkpoint import list_checkpoints, step_of
from ..storage.frozen import FrozenFiles
from ..storage.inputs import InputsFile
from ..storage.journal import Journal
from ..storage.records import RecordsFile
from ..storage.retention import size_on_disk
from ..storage.saver import Saver, write_checkpoint
from ..storage.snapshot import Snapshot
from ..training.loop_events import (
    BetweenSteps,
    EpochBegan,
    EpochClosed,
    Event,
    Stepped,
    TaskEnding,
    Validated,
)
from ..training.shared_work import NotShareable
from .comparison import Comparison
from .open_run import Run
from .refusals import RECHECK, UNSEEN, ProgramDiffers, shortened
from .sliced_saves import SlicedSaves


class Checkpointer:
    """Listens to the loop on process 0. `check` is called before each save, and may refuse it."""

    def __init__(self, run: Run, check: Callable[[], None], sliced: SlicedSaves | None) -> None:
        self.check, self.is_rechecking, self.sliced = check, run.recheck is not None, sliced
        self.state, self.folder, self.config = run.state, run.folder, run.state.config
        self.manifest, self.inputs = run.manifest, scope_of(run.state.trainer).inputs
        self.modules, self.modules_at_the_start = set[str](), set(sys.modules)
        self.header = header_of(run.state.trainer)
        size = run.newest.state["journal_bytes"] if run.newest else 0
        self.journal = Journal(run.folder.journal, run.state.progress.step, size)
        self.saved_size = self.journal.size
        # These steps are computed again anyway, and show what an object's pickle has left out.
        self.tail = Comparison(record for record, _ in self.journal.tail if run.is_unchanged)
        # A recheck that agrees replaces the stored checkpoints, so it keeps one for each of them.
        stored = list_checkpoints(run.home.checkpoints) if run.recheck else []
        self.kept_before = [*map(step_of, stored)]
        self.inputs_file = InputsFile(run.folder.inputs)
        records = run.records()
        self.records = RecordsFile(run.folder.records, records, vars(run.state.progress))
        self.retention, self.results = run.retention(records), ResultFile(run)
        self.saver, self.frozen_files = Saver(), FrozenFiles(run.folder.checkpoints)
        self.shares_frozen = self.config.checkpoint.frozen == "once"
        self.newest: Path | None = run.newest.path if run.newest else None
        self.saved_at = time.monotonic()
        self.began = self.saved_at - ((run.newest and run.newest.state["seconds"]) or 0)
        self.whole_at = step_of(self.newest) if self.newest else 0  # the last that lacks nothing
        self.told_of: set[str] = set()
        self.step_is_done = False  # else a save is "pending": a validation or a task's end is due
        self.step_is_best = False
        self.has_reserved = sliced is not None  # its saves are not made beside training
        self.checked_size = 0  # of the checkpoint by which the disk's room was last judged
        # A script that waits for the journal may expect all processes to have started by then.
        self.holds_next_line, self.unwritten = False, b""
        if not run.finished:
            self.results.write("interrupted")  # true if this process is killed

    def hear(self, event: Event) -> None:
        progress = self.state.progress
        match event:
            case BetweenSteps():
                self.step_is_done = True
                self._save_if_due()
            case Stepped():
                self.step_is_done = self.step_is_best = False
                if divergence := self.tail.difference(event):
                    self.journal.cut_back(self.saved_size, with_tail=True)
                    raise ProgramDiffers(self.folder, UNSEEN.format(divergence), [], RECHECK)
                self._write_inputs()
                self.unwritten += event.line
                if not self.holds_next_line:
                    self._write_journal()
                self.holds_next_line = False
            case EpochBegan():
                self.step_is_done = False
                is_best = progress.best_step(self.config) == progress.step
                self.step_is_best = is_best and bool(progress.validations)
            case Validated():
                self.step_is_best = progress.best(self.config) is event.validation
                self.records.add("validations", event.validation, vars(progress))
            case TaskEnding():
                if event.work:  # which can be long
                    self._save_this_step(background=False)
                self.saver.wait()
            case EpochClosed():
                self.records.add("epochs", event.record, vars(progress))
                is_its_turn = progress.epoch % self.config.checkpoint.every_epochs == 0
                if is_its_turn or progress.task_over(self.config) or self._is_due():
                    self._save_epoch(event.snapshot)
                self.step_is_done = True

    def save_and_wait(self) -> int:
        """Save now. Return the step that the run will go on from."""
        self._save_this_step(background=False)
        self.saver.wait()
        return self.results.step

    def note_failure(self, error: BaseException) -> None:
        try:
            self.saver.wait()
        finally:
            if isinstance(error, NotShareable):  # so no later start compares its steps with these
                self.journal.cut_back(self.saved_size, with_tail=False)
            if isinstance(error, Exception):
                self.results.write_failed(error)

    def close(self) -> None:
        self.saver.close()
        with contextlib.suppress(ReprotrainError):
            self.inputs.release_outputs()
            self._write_inputs()
        self.inputs_file.close()
        self.journal.close()
        self.records.close()

    def _save_epoch(self, snapshot: Snapshot) -> None:
        progress = self.state.progress
        path = self.folder.checkpoint_path(progress.step)
        snapshot = self.sliced.capture() if self.sliced else snapshot
        self._save(path, snapshot, False, hurries=not progress.finished(self.config))
        if (size := size_on_disk(path)) > 2 * self.checked_size:  # a replay buffer makes it grow
            self.checked_size = size
            self._check_room(size)

    def _check_room(self, size: int) -> None:
        """Find out now, and not in three days, that the run will fill its disk."""
        progress, config = self.state.progress, self.config
        try:
            saves = math.ceil(progress.epochs_left(config) / config.checkpoint.every_epochs)
            self.retention.check_room(size, saves)
        except ReprotrainError as error:
            may_stop = config.validation.patience or "stop" in self.state.functions.reads()
            if not (may_stop or scope_of(self.state.trainer).is_looping):
                raise
            log.warning(f"{error} Until then it trains on, since it may stop early.")

    def _is_due(self) -> bool:
        rule = self.config.checkpoint
        by_steps = rule.every_steps and self.state.progress.step % rule.every_steps == 0
        by_clock = rule.every_minutes and time.monotonic() - self.saved_at > 60 * rule.every_minutes
        return bool(by_steps or by_clock or self.step_is_best)

    def _save_if_due(self) -> None:
        self.saver.poll()
        rule = self.config.checkpoint
        if self.state.progress.epoch_steps and self._is_due():  # else the step is the last epoch's
            self._save_this_step(background=True)
        elif rule.every_steps and not self.has_reserved and self.state.optimization.optimizer.state:
            self.has_reserved = True  # now that the moments exist, the state has its full size
            snapshot = self.state.capture()
            if self.shares_frozen:
                snapshot.remove_frozen()
            self.saver.reserve(snapshot)

    def _save_this_step(self, background: bool) -> None:
        """Save within an epoch, unless this step has its checkpoint."""
        step = self.state.progress.step
        path = self.folder.checkpoint_path(step, pending=not self.step_is_done)
        if step and self.newest not in (path, self.folder.checkpoint_path(step)):
            snapshot = (self.sliced or self.state).capture()
            self._save(path, snapshot, background and not self.sliced, hurries=background)

    def _write_journal(self) -> None:
        self.journal.append(self.unwritten)
        self.unwritten = b""

    def _write_inputs(self) -> None:
        if self.inputs.unsaved:
            self.inputs_file.add(self.inputs.unsaved)
            self.inputs.unsaved = []

    def _note_late_imports(self) -> None:
        """Record what was first imported in training, which decides the bits as anything does."""
        if len(self.modules) == len(sys.modules):
            return
        new, self.modules = sys.modules.keys() - self.modules, set(sys.modules)
        manifest = self.manifest
        packages = provenance.packages().items() - manifest.environment.packages.items()
        late = [name for name in new - self.modules_at_the_start if name in sys.modules]
        files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in late}
        own = {name: str(file) for name, file in files.items() if is_users(file)}
        self.inputs.add(map(file_now, own.values()))
        if packages or own:
            manifest.environment.packages |= packages
            if not self.is_rechecking:
                keep_source(self.folder, manifest, self.state.progress.step, only_new=True)
            self.folder.write_manifest(manifest)

    def _note_what_is_lost(self, tree: dict[str, Any]) -> None:
        if not (tree["lost"] or tree["unread"]):
            self.whole_at = self.state.progress.step
        if new := sorted({*tree["worth_telling"], *tree["by_both"]} - self.told_of):
            self.told_of.update(new)
            log.warning(
                f"No checkpoint can give back {', '.join(shortened(new))}, so a resume will have "
                f"to replay steps. To spare that, {_cure(new[0], tree)}."
            )

    def _save(self, path: Path, snapshot: Snapshot, background: bool, hurries: bool) -> None:
        # All that the commit needs of the live state is read now, since training may go on.
        progress, attributes = self.state.progress, self.state.part(Attributes)
        attributes.may_hurry = hurries
        self.state.complete(snapshot)
        attributes.may_hurry = False
        self.check()
        self._note_what_is_lost(snapshot.parts[Attributes.name].tree)
        self._note_late_imports()
        self.inputs.release_outputs()
        self._write_inputs()
        self._write_journal()
        seconds, self.saved_size = round(time.monotonic() - self.began, 1), self.journal.size
        snapshot.notes |= self.header | {"journal_bytes": self.journal.size, "seconds": seconds}
        ends_epoch = progress.phase == "closed"
        kept, summary = progress.steps_to_keep(self.config), self.results.summarize()
        kept += [self.manifest.forked_at, self.whole_at, *self.kept_before]

        def commit() -> None:
            self.journal.sync()
            self.records.sync()
            self.inputs_file.sync()
            write_checkpoint(path, snapshot)
            self.results.advance(summary, path, snapshot.fingerprint())
            self.retention.prune(path, ends_epoch, kept)
            self.frozen_files.delete_unused(path)

        self.saver.wait()
        if self.shares_frozen:  # now, so that they need no copy
            self.frozen_files.take_from(snapshot)
        if background:
            self.saver.start(snapshot, commit)
        else:
            commit()
        self.newest, self.saved_at = path, time.monotonic()


def _cure(path: str, tree: dict[str, Any]) -> str:
    name = path.removeprefix("self.")
    if path.startswith(CACHE):
        return cached_calls.CURE
    if path.startswith("train_data()") and ".items[" in path:
        return "keep an item's state in plain attributes, such as numbers, arrays and generators"
    if path in tree["by_both"]:
        return "change it in on_epoch_end, and not in the body of your loop"
    if any(entry["path"] == path for entry in tree["changed"]):  # saved, but a stream reads it
        return "give the stream that reads it a state_dict and a load_state_dict"
    return (
        f'make it once and declare it: self.register("{name}", ...). '
        f'Or if it changes no result: self.ignore("{name}")'
    )
