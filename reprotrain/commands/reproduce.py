"""`reproduce` trains a run again from what its folder holds, and compares.

A fork's past was computed by other programs, one for each ancestor. Each of these *legs* runs in a
process of its own, from its own copy of the source, and hands its last state to the next.
"""

import contextlib
import logging
import os
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import ReprotrainError
from ..log import log
from ..processes.local import can_fork
from ..program.user_calls import scope_of
from ..rebuild import provenance
from ..rebuild.importing import stop_if_only_importing
from ..rebuild.source_copy import NOT_ON_PYPI, copies_of, has_our_requirements
from ..rebuild.trainers import Factory
from ..run.changes import other_arithmetic
from ..run.comparison import Comparison, Diverged, differing_score
from ..run.driver import Driver
from ..run.session import driving
from ..settings import with_changes, with_keywords
from ..storage.differences import changes_between, listed
from ..storage.folder import PathLike, RunFolder
from ..storage.journal import Divergence
from ..training.loop_events import BetweenSteps, EpochClosed
from .fork.parent_state import ParentState, parent_state
from .fork.write_fork import fork_writer
from .inspect import Overview
from .stored import changed_trainer, later_attributes
from .verify.fresh import Interpreter


@dataclass(frozen=True)
class Reproduction:
    ok: bool
    step: int  # the last that was compared, or the first that differs
    cause: str | None
    packages: list[str]  # those that are not as recorded
    install: list[str]  # commands for the recorded ones

    def __str__(self) -> str:
        lines = [f"The run parts from its record at {self.cause}"] if self.cause else []
        lines = lines or [f"Reproduced: all {self.step:,} steps have the recorded bits."]
        if self.packages:
            lines += ["These differ from what the run had:", listed(self.packages)]
            lines += ["To install the recorded packages:", listed(self.install)]
        return "\n".join(lines)


class _Leg(NamedTuple):
    folder: RunFolder  # with its manifest and its source
    start: tuple[RunFolder, ParentState] | None  # the leg before: its `work`, and its last state
    stop: int
    work: RunFolder  # where it is trained again


def reproduce(run: PathLike, *, factory: Factory | None = None, **settings: Any) -> Reproduction:
    """Train again from the seed, through all forks, in a temporary folder.

    It runs the Python files that the folder holds. Keywords are for data that has moved.
    """
    stop_if_only_importing()
    record = Overview(run)
    if record.newest is None:
        raise ReprotrainError(f"{record.folder.path} has no checkpoint to compare with.")
    lineage = record.manifest.lineage
    folders = [*map(record.folder.ancestor, range(len(lineage))), record.folder]
    stops = [*(fork["step"] for fork in lineage), record.progress["step"]]
    start = None
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Interpreter(hash_seed=0)) as interpreter,
    ):
        for number, (folder, stop) in enumerate(zip(folders, stops, strict=True)):
            if stop:
                _say_what_runs(folder, stop, factory)
                leg = _Leg(folder, start, stop, RunFolder(Path(scratch, str(number))))
                found, state = interpreter.call(_train, leg, record.folder, factory, settings)
                if found is not None:
                    return _outcome(folders, found.step, str(found))
                start = (leg.work, state) if state else None
    if not record.has_whole_journal():  # a step that it lacks was compared with nothing
        raise ReprotrainError(f"{record.folder.journal} is damaged, or lacks steps.")
    return _outcome(folders, stops[-1], None)


def _say_what_runs(folder: RunFolder, stop: int, factory: Factory | None) -> None:
    manifest = folder.existing_manifest()
    origin = manifest.trainer["class"]
    if factory is None and manifest.sources:
        code = f"{', '.join(sorted(manifest.sources))} from {folder.source}"
    else:
        code = "the factory" if factory else f"{origin['module']} as it is installed or lies here"
    log.info(f"Training {origin['name']} again up to step {stop}. Running {code}.")


def _outcome(folders: list[RunFolder], step: int, cause: str | None) -> Reproduction:
    packages: list[str] = []
    install = []
    for folder in folders:
        recorded = (manifest := folder.existing_manifest()).environment.packages
        if changes := changes_between(recorded, provenance.versions_of(recorded)):
            packages += map(str, changes)
            pins = [f"{c.key}=={c.before}" for c in changes if c.key not in NOT_ON_PYPI]
            has_file = has_our_requirements(folder, manifest)
            wanted = ["-r", str(folder.requirements)] if has_file else ["--", *pins]
            install.append(shlex.join(["python", "-m", "pip", "install", *wanted]))
    return Reproduction(cause is None, step, cause, [*dict.fromkeys(packages)], install)


def _train(
    leg: _Leg, record: RunFolder, factory: Factory | None, settings: dict[str, Any]
) -> tuple[Divergence | None, ParentState | None]:
    """Train a leg, in a new process. Return where it parts from the record, or its last state."""
    manifest, is_last = leg.folder.existing_manifest(), leg.folder.path == record.path
    log.setLevel(logging.INFO)
    if factory is None:
        sys.meta_path.insert(0, copies_of(leg.folder))  # this process has none of them yet
    here = Path.cwd()

    def change(config: Config) -> Config:
        own: dict[str, Any] = {
            "trainer": {"init_from": record.parent if manifest.parent else None},
            "run.allow_drift": False,
            "run.procs": "auto" if can_fork(config) else 1,  # no other would find the copy
            "checkpoint": {"keep": 1, "every_steps": None},
        }
        with contextlib.chdir(here):  # which the given paths are relative to
            config = with_keywords(with_changes(config, own), settings)
        return with_changes(config, {"run.dir": leg.work.path})

    with contextlib.suppress(OSError, IndexError):  # the program's own paths may be relative
        os.chdir(manifest.starts[-1]["directory"])
    attributes = {} if factory else later_attributes(manifest)
    if leg.start is not None:
        parent, state = leg.start
        with fork_writer(changed_trainer(manifest, factory, attributes, change), parent) as writer:
            writer.write(state, manifest.lineage[-1], leg.work.path)
    trainer = changed_trainer(manifest, factory, attributes, change)
    scope_of(trainer).listeners.is_absent = True
    try:
        with driving(trainer) as driver:
            _compare(driver, Overview(record.path), leg.stop, is_last)
    except Diverged as error:
        found, cause = error.divergence, other_arithmetic(manifest, trainer)
        return found._replace(values=f"it needs {cause}") if cause else found, None
    return None, None if is_last else parent_state(leg.work, leg.stop, leg.work.path, factory, {})


def _compare(driver: Driver, record: Overview, stop: int, ends: bool) -> None:
    """Train up to a step, and leave a checkpoint there. Raise `Diverged` at a difference."""
    progress = driver.state.progress
    assert record.newest is not None and driver.checkpointer is not None
    initial = {each.initial_digests["model"] for each in (driver.run.manifest, record.manifest)}
    if not progress.step and not record.manifest.lineage and len(initial) > 1:
        raise Diverged(Divergence(0, "the initial weights"))
    comparison = Comparison.of(record.folder, record.newest)
    for event in comparison.checked(driver.all_events()):
        if isinstance(event, BetweenSteps | EpochClosed) and progress.step >= stop:
            break
    if progress.step < stop:
        raise Diverged(Divergence(progress.step, "its end, which came later"))
    driver.checkpointer.save_and_wait()
    if ends and driver.run.finished and record.result.get("status") == "finished":
        stored, now = (result["metrics"]["test"] for result in (record.result, driver.finish()))
        if found := differing_score(stop, "the test", stored, now, comparison.metrics):
            raise Diverged(found)
