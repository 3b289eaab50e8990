"""A run that has been opened is its folder, its manifest and its state, on one process."""

import contextlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..data.datasets import Data
from ..program.user_calls import secrets_of
from ..rebuild.blueprint import stored_config
from ..rebuild.source_copy import keep_source
from ..state.state import State
from ..storage.checkpoint import Checkpoint, step_of
from ..storage.folder import RunFolder
from ..storage.limits import limits_of
from ..storage.manifest import Manifest, Start, time_stamp
from ..storage.records import Records, read_records
from ..storage.retention import Retention
from .history import History, lost_in
from .recheck import Recheck


class Stored(NamedTuple):
    """What process 0 has found in the folder, and tells the others."""

    folder: RunFolder
    manifest: Manifest
    newest: Checkpoint | None
    recheck: Recheck | None


@dataclass
class Run:
    """An open run, on one process."""

    folder: RunFolder  # that it writes to
    manifest: Manifest
    newest: Checkpoint | None  # that the state was loaded from
    state: State
    data: Data
    recheck: Recheck | None = None  # while one is under way
    is_unchanged: bool = False  # so steps that a kill has left in the journal must come again
    agreed_until: int = 0  # the step up to which a recheck has found the stored run's bits
    lock: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def stored(self) -> Stored:
        return Stored(self.folder, self.manifest, self.newest, self.recheck)

    @property
    def home(self) -> RunFolder:
        """The folder that the user knows the run by."""
        return self.recheck.folder if self.recheck else self.folder

    def history(self, folder: RunFolder | None = None) -> History:
        return History(self.state.trainer, self.data, folder or self.folder, self.manifest)

    def records(self) -> Records:
        return read_records(self.folder, vars(self.state.progress))

    @property
    def finished(self) -> bool:
        return self.state.progress.finished(self.state.config)

    def retention(self, records: Records) -> Retention:
        epoch_ends = [record["step"] for record in records.epochs]
        return Retention(self.folder.checkpoints, self.state.config.checkpoint.keep, epoch_ends)

    def prune(self) -> None:
        """Apply `checkpoint.keep` before anything is written, since the disk may be full."""
        if self.newest is not None and self.recheck is None and self.state.config.checkpoint.keep:
            kept = [*self.state.progress.steps_to_keep(self.state.config), self.manifest.forked_at]
            if lost_in(self.newest, self.state.trainer):  # a replay needs its start
                kept += [step_of(s.path) for s in self.history().starts_for(self.newest) if s]
            self.retention(self.records()).prune(self.newest.path, False, kept)

    def note_start(self, procs: int) -> None:
        """Record that the run is about to train, and under which limits."""
        state, manifest = self.state, self.manifest
        manifest.limits = limits_of(state.config.trainer)
        manifest.config = stored_config(state.trainer)
        start = Start(
            time=time_stamp(),
            step=self.recheck.step if self.recheck else state.progress.step,
            procs=procs,
            device=str(state.device),
            command=secrets_of(state.trainer).hide(sys.orig_argv),
            directory=str(Path.cwd()),
        )
        manifest.starts.append(start)
        if self.recheck is None:
            keep_source(self.folder, manifest, state.progress.step)
        self.folder.write_manifest(manifest)
