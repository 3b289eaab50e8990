"""The fork's side: a run folder with the parent's past, and the state as the fork takes it."""

import copy
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...data.stream_place import OtherExamples, StreamPass
from ...errors import ReprotrainError
from ...log import log
from ...optim.optimization import ONLY, by_name, one_or_all
from ...program.user_calls import scope_of
from ...rebuild.source_copy import keep_source
from ...rebuild.trainers import header_of
from ...run.history import History
from ...run.identity import Description, new_manifest
from ...run.recheck import copy_past
from ...state.averaging import Average
from ...state.core_parts import OptimizerState, Schedule
from ...state.progress import Progress
from ...state.state import State
from ...storage import journal
from ...storage.checkpoint import Checkpoint
from ...storage.files import sync_folder, writing
from ...storage.folder import RunFolder
from ...storage.limits import Limits
from ...storage.manifest import Fork, Manifest
from ...storage.saver import copy_checkpoint, write_checkpoint
from ...storage.snapshot import Encoded
from ...training import building
from .optimizer_changes import Built, as_built, merged_groups, merged_schedule, planned_length
from .parent_state import Point
from .rules import Changed


class _Adapted(Checkpoint):
    """The parent's checkpoint, with some parts as the fork is to load them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.counters = Progress.from_plain(super().progress())
        self.replaced: dict[str, Any] = {}

    def progress(self) -> dict[str, Any]:
        return copy.deepcopy(self.counters.to_plain())

    def part(self, part: str) -> Any:
        return copy.deepcopy(self.replaced[part]) if part in self.replaced else super().part(part)


class Graft:
    def __init__(self, description: Description, parent: RunFolder, edited: Iterable[str]) -> None:
        self.description, self.parent = description, parent
        self.trainer, self.data = description.trainer, description.data
        self.theirs = theirs = parent.existing_manifest()
        self.history = History(self.trainer, self.data, parent, theirs)
        self.changed = Changed(theirs, description.identity, self.trainer.config, edited)
        scope_of(self.trainer).registry.reset()

    def write(self, point: Point | None, fork: Fork, path: Path) -> None:
        """Whole or not at all. At step 0 there is no point, and only the lineage is written."""
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
                folder = RunFolder(Path(scratch, "fork"))
                folder.checkpoints.mkdir(parents=True)
                manifest = self._from(point, folder) if point else new_manifest(self.description)
                manifest.lineage = [*self._keep_ancestors(folder), fork]
                keep_source(folder, manifest, 0)
                folder.write_manifest(manifest)
                try:
                    os.rename(folder.path, path)
                except OSError:
                    if not RunFolder(path).manifest.exists():  # else another process was quicker
                        raise
            sync_folder(path.parent)

    def _from(self, point: Point, folder: RunFolder) -> Manifest:
        base = self._with_counters(point)
        with self.history.rehearsal():
            built = as_built(building.blank_state(self.trainer, base))
        self.changed.check_built(point.built, built)
        self._adapt_optimizers(base, point.built, built)
        if self.changed.every and self.data.streams():
            self._adapt_stream(base)
        state = building.restored_state(self.trainer, base, self.data)
        state.reopen()
        if state.progress.finished(state.config):
            self.changed.check_there_are_none(state.progress.step)
        for path in [] if self.changed.rescores else point.best:
            self._keep_best(Checkpoint(path), point.built, built, folder)
        return dataclasses.replace(
            new_manifest(self.description),
            initial_fingerprint=self._store(state, folder),
            initial_digests=self.theirs.initial_digests,
            parent=self.theirs.parent,
            drift=[each for each in self.theirs.drift if each["step"] < state.progress.step],
        )

    def _with_counters(self, point: Point) -> _Adapted:
        base, config = _Adapted(point.state), self.trainer.config
        progress = base.counters
        self.changed.task = config.trainer.tasks[min(progress.task, len(config.trainer.tasks) - 1)]
        self.changed.stream = next(
            (s for s in self.data.streams() if s.task == progress.task), None
        )
        self.changed.switches_average = base.has(Average.name) != Average.is_used(self.trainer)
        self.changed.check_settings(config, progress)
        if self.changed.rescores:
            name = config.trainer.tasks[progress.task]
            progress.validations = [each for each in progress.validations if each["task"] != name]
        was_over = progress.task_over(_with_limits(config, base.state["config"]["trainer"]))
        self.changed.check_goes_on(config, progress, was_over)
        if self.changed.reorders and progress.pass_goes_on(config):
            progress.data_pass, progress.cursor = progress.data_pass + 1, 0
        with self.history.rehearsal():
            length = planned_length(building.blank_state(self.trainer, base), self.data)
        if length != point.length:
            progress.horizon = length
        return base

    def _adapt_optimizers(self, base: _Adapted, old: Built, new: Built) -> None:
        is_one = ONLY in old.optimizing
        moments, schedules = (
            by_name(base.part(p.name), is_one) for p in (OptimizerState, Schedule)
        )
        for name, before in old.optimizing.items():
            now = new.optimizing[name]
            moments[name]["param_groups"] = merged_groups(
                moments[name]["param_groups"], before, now
            )
            schedules[name] = merged_schedule(schedules[name], before, now)
            if self.changed.rescores:  # a plateau's best score is of another kind
                schedules[name] = now.schedule
        base.replaced = {
            OptimizerState.name: one_or_all(moments),
            Schedule.name: one_or_all(schedules),
        }

    def _adapt_stream(self, base: _Adapted) -> None:
        """Let the present pass go on if the stream gives it again, and else begin a new one."""
        progress = base.counters
        if self.changed.reorders:
            base.replaced[StreamPass.name] = {"pass": None}
        try:
            with self.history.rehearsal():
                building.restored_state(self.trainer, base, self.data)
        except OtherExamples:
            base.replaced[StreamPass.name] = {"pass": None}
            if progress.pass_goes_on(self.trainer.config):
                progress.data_pass, progress.cursor = progress.data_pass + 1, 0
            log.info("The stream gives other examples in the fork, so it begins a new pass.")

    def _keep_best(self, best: Checkpoint, old: Built, new: Built, folder: RunFolder) -> None:
        """Only its weights and moments are used, but the fork's schedule must load it."""
        kinds = [[each.schedule_kind for each in built.optimizing.values()] for built in (old, new)]
        if kinds[0] != kinds[1]:
            schedules = one_or_all({name: each.schedule for name, each in new.optimizing.items()})
            best.state["parts"][Schedule.name] = Encoded.of(schedules, Schedule.name).tree
        best.state |= header_of(self.trainer)  # `load` takes the settings from there
        copy_checkpoint(best, folder.checkpoints / best.path.name)

    def _store(self, state: State, folder: RunFolder) -> str:
        """The journal and the records so far, and the first checkpoint. Return its fingerprint."""
        progress = state.progress
        if journal.digest_up_to(self.parent.journal, progress.step) != progress.journal_digest:
            raise ReprotrainError(
                f"{self.parent.journal} is damaged, so the fork would lack its past."
            )
        copy_past(self.parent, folder, vars(progress))
        snapshot = state.complete(state.capture())
        snapshot.notes |= header_of(self.trainer) | {"journal_bytes": folder.journal.stat().st_size}
        write_checkpoint(folder.checkpoint_path(progress.step), snapshot)
        return snapshot.fingerprint()

    def _keep_ancestors(self, folder: RunFolder) -> list[Fork]:
        """What `reproduce` needs of each. Return the parent's own lineage."""
        parent, lineage = self.parent, self.theirs.lineage
        if parent.parent.exists():
            shutil.copytree(parent.parent, folder.parent)
        for number, each in enumerate([*map(parent.ancestor, range(len(lineage))), parent]):
            own = folder.ancestor(number)
            own.path.mkdir(parents=True)
            shutil.copy(each.manifest, own.manifest)
            if each.source.exists():
                shutil.copytree(each.source, own.source)
            if each.requirements.exists():
                shutil.copy(each.requirements, own.requirements)
        return lineage


def _with_limits(config: Any, stored: dict[str, Any]) -> Any:
    limits = {name: stored[name] for name in Limits.__annotations__}
    return dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, **limits))
