"""The listener that makes a run resumable: it keeps the journal, and saves checkpoints.

A checkpoint that is ahead of the journal, or a result that is ahead of the checkpoint, would tell
of steps that a resume then lacks. So each save goes in one order: the journal is synced, the
checkpoint is committed, the result is written, and only then are older checkpoints deleted.
"""

import sys
import time
from pathlib import Path

from ...config import CheckpointConfig
from ...program import late_modules
from ...settings import is_inherited
from ...state.snapshot import Snapshot
from ...storage.frozen import FrozenFiles
from ...storage.journal import Journal
from ...storage.records import RecordsFile
from ...storage.retention import Retention
from ...storage.saver import Saver, write_checkpoint
from ...training.events import (
    BetweenSteps,
    EpochBegan,
    EpochClosed,
    Event,
    Stepped,
    TaskEnding,
    Validated,
)
from ...training.witness import witness_of
from .. import provenance
from ..opening import Run
from ..rebuild import header_of
from ..result import ResultFile
from ..source_copy import keep_source
from ..spread import Spread, check_spread


class Checkpointer:
    def __init__(self, run: Run, spread: Spread) -> None:
        self.spread = spread
        self.state, self.folder, self.config = run.state, run.folder, run.state.config
        self.data, self.manifest = run.data, run.manifest
        self.modules, self.modules_at_the_start = set[str](), set(sys.modules)
        self.header = header_of(run.state.trainer)
        size = run.newest.state.get("journal_bytes", 0) if run.newest else 0
        self.journal = Journal(run.folder.journal, run.state.progress.step, size)
        records = run.records()
        self.records = RecordsFile(run.folder.records, records, vars(run.state.progress))
        epoch_ends = [record["step"] for record in records.epochs]
        self.retention = Retention(run.folder.checkpoints, self.config.checkpoint.keep, epoch_ends)
        self.results = ResultFile(run)
        self.saver, self.frozen_files = Saver(), FrozenFiles(run.folder.checkpoints)
        rule = self.config.checkpoint
        self.shares_frozen = (
            is_inherited(rule, CheckpointConfig, "frozen") and rule.frozen == "once"
        )
        self.newest: Path | None = run.newest.path if run.newest else None
        self.saved_at = time.monotonic()
        self.step_is_done = False  # else a save is "pending": a validation or a task's end is due
        self.step_is_best = False
        self.has_reserved = False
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
                self.journal.append(event.line)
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
                self._save(self.folder.checkpoint_path(progress.step), event.snapshot, False)
                self.step_is_done = True

    def save_and_wait(self) -> int:
        """Save at a signal. Return the step that the run will go on from."""
        self._save_this_step(background=False)
        self.saver.wait()
        return self.results.step

    def note_failure(self, error: BaseException) -> None:
        try:
            self.saver.wait()
        finally:
            if isinstance(error, Exception):
                self.results.write_failed(error)

    def close(self) -> None:
        self.saver.close()
        self.journal.close()
        self.records.close()

    def _save_if_due(self) -> None:
        self.saver.poll()
        rule = self.config.checkpoint
        by_steps = rule.every_steps and self.state.progress.step % rule.every_steps == 0
        by_clock = rule.every_minutes and time.monotonic() - self.saved_at > 60 * rule.every_minutes
        if by_steps or by_clock or self.step_is_best:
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
            self._save(path, self.state.capture(), background)

    def _note_late_imports(self) -> None:
        """What is first imported within `loss` decides the bits as much as anything."""
        if len(self.modules) == len(sys.modules):
            return
        new, self.modules = sys.modules.keys() - self.modules, set(sys.modules)
        manifest = self.manifest
        packages = provenance.packages().items() - manifest.environment.packages.items()
        own = late_modules.digests_of(new - self.modules_at_the_start)
        if packages or own:
            manifest.environment.packages |= packages
            if manifest.program is not None:
                manifest.program.modules |= own
            keep_source(self.folder, manifest, self.state.progress.step, only_new=True)
            self.folder.write_manifest(manifest)

    def _save(self, path: Path, snapshot: Snapshot, background: bool) -> None:
        # All that the commit needs of the live state is read now, since training may go on.
        progress = self.state.progress
        self.state.complete(snapshot)
        witness, may_have_hidden_state = witness_of(self.state, self.data)
        if may_have_hidden_state:
            check_spread(self.state, self.data, self.spread)
        snapshot.notes |= self.header | {"journal_bytes": self.journal.size, "witness": witness}
        self._note_late_imports()
        ends_epoch = progress.phase == "closed"
        kept, summary = progress.steps_to_keep(self.config), self.results.summarize()
        kept.append(self.manifest.forked_at)

        def commit() -> None:
            self.journal.sync()
            self.records.sync()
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
