"""This module writes a fork's folder: its parent's past, and the state as the fork takes it."""

import contextlib
import copy
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data.stream_place import OtherExamples, StreamPass
from ...errors import ReprotrainError
from ...log import log, log_level
from ...optim.optimization import ONLY, by_name, one_or_all
from ...program.user_calls import TrainerProtocol
from ...rebuild.blueprint import header_of
from ...rebuild.source_copy import has_our_requirements, keep_source
from ...rebuild.trainers import reconfigure
from ...run.history import History
from ...run.identity import Description, new_manifest
from ...run.recheck import copy_past
from ...settings import with_changes
from ...state.cached_calls import CachedCalls
from ...state.core_parts import OptimizerState, Schedule
from ...state.progress import Progress
from ...storage import journal
from ...storage.checkpoint import Checkpoint
from ...storage.files import sync_folder, writing
from ...storage.folder import RunFolder
from ...storage.manifest import Fork, Manifest
from ...storage.saver import copy_checkpoint
from ...storage.snapshot import Encoded
from ...training import building
from ..stored import opened, save_state
from .optimizer_changes import (
    InitialSetup,
    initial_setup,
    merged_groups,
    merged_schedule,
    planned_length,
)
from .parent_state import ParentState
from .rules import Changes


class _Adapted(Checkpoint):
    """Reads the parent's checkpoint, with some parts as the fork is to load them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.counters = Progress.from_plain(super().progress())
        self.replaced: dict[str, Any] = {}

    def progress(self) -> dict[str, Any]:
        return copy.deepcopy(self.counters.to_plain())

    def part(self, part: str) -> Any:
        return copy.deepcopy(self.replaced[part]) if part in self.replaced else super().part(part)


@contextlib.contextmanager
def fork_writer(
    trainer: TrainerProtocol, parent: RunFolder, edited: Iterable[str] = ()
) -> Iterator["ForkWriter"]:
    """Build the fork's program, and work under its flags."""
    # The parent's folder has the copy of what `trainer.init_from` named.
    reconfigure(trainer, with_changes(trainer.config, {"run.dir": parent.path}))
    with opened(trainer, parent) as (history, description), log_level(logging.ERROR):
        yield ForkWriter(history, description, edited)


class ForkWriter:
    def __init__(self, history: History, description: Description, edited: Iterable[str]) -> None:
        self.history, self.parent, self.theirs = history, history.folder, history.manifest
        self.description, self.trainer, self.data = description, history.trainer, history.data
        self.changes = Changes(self.theirs, description, edited)

    def write(self, start: ParentState | None, fork: Fork, path: Path) -> None:
        """Write the folder, whole or not at all. At step 0 it has no state, only its lineage."""
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
                folder = RunFolder(Path(scratch, "fork"))
                folder.checkpoints.mkdir(parents=True)
                manifest = new_manifest(self.description)
                if start is not None:
                    self._write_state(start, folder, manifest)
                manifest.lineage = [*self._keep_ancestors(folder), fork]
                keep_source(folder, manifest, 0)
                folder.write_manifest(manifest)
                try:
                    os.rename(folder.path, path)
                except OSError:
                    if not RunFolder(path).manifest.exists():  # else another process was quicker
                        raise
            sync_folder(path.parent)

    def _write_state(self, start: ParentState, folder: RunFolder, manifest: Manifest) -> None:
        base = self._with_progress(start)
        with self.history.rehearsal():
            setup = initial_setup(building.blank_state(self.trainer, base))
        self.changes.check_setup(start.setup, setup)
        self._adapt_optimizers(base, start.setup, setup)
        if self.changes.every and self.data.streams():
            self._adapt_stream(base)
        state = building.restored_state(self.trainer, base, self.data)
        # The parent's program has given its answers again. The fork's may be meant to give others.
        state.part(CachedCalls).refill(state, base)
        state.reopen()
        if state.progress.finished(state.config):
            self.changes.check_there_are_none(state.progress.step)
        for path in [] if self.changes.rescores else start.best:
            self._keep_best(path, start.setup, setup, folder)
        progress, theirs = state.progress, self.theirs
        if journal.digest_up_to(self.parent.journal, progress.step) != progress.journal_digest:
            raise ReprotrainError(f"{self.parent.journal} is damaged, so the fork has no past.")
        copy_past(self.parent, folder, vars(progress))
        path, size = folder.checkpoint_path(progress.step), folder.journal.stat().st_size
        manifest.initial_fingerprint = save_state(state, path, journal_bytes=size).fingerprint
        self.description.additions.forget()
        manifest.initial_digests, manifest.parent = theirs.initial_digests, theirs.parent
        manifest.drift = [each for each in theirs.drift if each["step"] < progress.step]

    def _with_progress(self, start: ParentState) -> _Adapted:
        base, config = _Adapted(start.checkpoint), self.trainer.config
        progress, tasks = base.counters, config.trainer.tasks
        streams = (stream for stream in self.data.streams() if stream.task == progress.task)
        self.changes.task = tasks[min(progress.task, len(tasks) - 1)]
        self.changes.stream = next(streams, None)
        self.changes.check_settings(config, progress)
        if self.changes.rescores:
            name = tasks[progress.task]
            progress.validations = [each for each in progress.validations if each["task"] != name]
        limits = {key: base.state["config"]["trainer"][key] for key in ("epochs", "max_steps")}
        was_over = progress.task_over(replace(config, trainer=replace(config.trainer, **limits)))
        self.changes.check_goes_on(config, progress, was_over)
        if self.changes.reorders and progress.pass_goes_on(config):
            progress.data_pass, progress.cursor = progress.data_pass + 1, 0
        with self.history.rehearsal():
            length = planned_length(building.blank_state(self.trainer, base), self.data)
        if length != start.length:
            progress.horizon = length
        return base

    def _adapt_optimizers(self, base: _Adapted, old: InitialSetup, new: InitialSetup) -> None:
        is_one = ONLY in old.optimizers
        moments = by_name(base.part(OptimizerState.name), is_one)
        schedules = by_name(base.part(Schedule.name), is_one)
        for name, before in old.optimizers.items():
            now, stored = new.optimizers[name], moments[name]
            stored["param_groups"] = merged_groups(stored["param_groups"], before, now)
            schedules[name] = merged_schedule(schedules[name], before, now)
            if self.changes.rescores:  # a plateau's best score is of another kind
                schedules[name] = now.schedule
        base.replaced[OptimizerState.name] = one_or_all(moments)
        base.replaced[Schedule.name] = one_or_all(schedules)

    def _adapt_stream(self, base: _Adapted) -> None:
        """Let the present pass go on if the stream gives it again, and else begin a new one."""
        progress = base.counters
        if self.changes.reorders:
            base.replaced[StreamPass.name] = {"pass": None}
        try:
            with self.history.rehearsal():
                building.restored_state(self.trainer, base, self.data)
        except OtherExamples:
            base.replaced[StreamPass.name] = {"pass": None}
            if progress.pass_goes_on(self.trainer.config):
                progress.data_pass, progress.cursor = progress.data_pass + 1, 0
            log.info("The stream gives other examples in the fork, so it begins a new pass.")

    def _keep_best(self, path: Path, old: InitialSetup, new: InitialSetup, to: RunFolder) -> None:
        """Copy a best checkpoint. Its schedule is never used, but the fork's must load it."""
        best = Checkpoint(path)
        kinds = [[each.schedule_kind for each in s.optimizers.values()] for s in (old, new)]
        if kinds[0] != kinds[1]:
            schedules = one_or_all({name: each.schedule for name, each in new.optimizers.items()})
            best.state["parts"][Schedule.name] = Encoded.of(schedules, Schedule.name).tree
        best.state |= header_of(self.trainer)  # `load` takes the settings from there
        copy_checkpoint(best, to.checkpoints / path.name)

    def _keep_ancestors(self, folder: RunFolder) -> list[Fork]:
        """Copy what `reproduce` needs of each ancestor, and return the parent's own lineage."""
        parent, lineage = self.parent, self.theirs.lineage
        if parent.parent.exists():
            shutil.copytree(parent.parent, folder.parent)
        for number, each in enumerate([*map(parent.ancestor, range(len(lineage))), parent]):
            own = folder.ancestor(number)
            own.path.mkdir(parents=True)
            shutil.copy(each.manifest, own.manifest)
            if each.source.exists():
                shutil.copytree(each.source, own.source)
            if has_our_requirements(each, each.existing_manifest()):
                shutil.copy(each.requirements, own.requirements)
        return lineage
