"""`reproduce`: train a run again from what its folder holds, and compare.

A fork's past was computed by other programs, one for each ancestor. Each of these *legs* runs in a
process of its own, from its own copy of the source, and hands its last state to the next.
"""

import contextlib
import logging
import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import ReprotrainError
from ..log import log
from ..processes.local import can_fork
from ..program.user_calls import TrainerProtocol, scope_of
from ..rebuild import provenance
from ..rebuild.importing import stop_if_only_importing
from ..rebuild.source_copy import import_from_copy
from ..rebuild.trainers import Factory
from ..run.changes import other_arithmetic
from ..run.comparison import Comparison, Diverged, differing_score
from ..run.driver import Driver
from ..run.session import driving
from ..settings import with_changes, with_keywords
from ..storage import journal
from ..storage.differences import changes_between, listed
from ..storage.folder import PathLike, RunFolder
from ..storage.journal import Divergence
from ..training.loop_events import BetweenSteps, EpochClosed
from .fork.api import grafting
from .fork.parent_state import Point, point_of
from .fork.trainers import changed_trainer, later_attributes
from .inspect import Overview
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
    stop: int
    work: RunFolder


def reproduce(run: PathLike, *, factory: Factory | None = None, **settings: Any) -> Reproduction:
    """Train again from the seed, through all forks, in a temporary folder.

    It runs the Python files that the folder holds. Keywords are for data that has moved.
    """
    stop_if_only_importing()
    record = Overview(run)
    if record.newest is None:
        raise ReprotrainError(
            f"{record.folder.path} has no checkpoint, so nothing to compare with."
        )
    lineage = record.manifest.lineage
    folders = [*map(record.folder.ancestor, range(len(lineage))), record.folder]
    stops = [*(fork["step"] for fork in lineage), record.progress["step"]]
    before: tuple[RunFolder, Point | None] | None = None
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Interpreter(hash_seed=0)) as interpreter,
    ):
        for number, (folder, stop) in enumerate(zip(folders, stops, strict=True)):
            leg = _Leg(folder, stop, RunFolder(Path(scratch, str(number))))
            if stop:
                _say_what_runs(leg, factory)
                found, point = interpreter.call(
                    _train, leg, record.folder, before, factory, settings
                )
                if found is not None:
                    return _outcome(folders, found.step, str(found))
                before = leg.work, point
    return _outcome(folders, stops[-1], None)


def _say_what_runs(leg: _Leg, factory: Factory | None) -> None:
    manifest = leg.folder.existing_manifest()
    origin = manifest.trainer["class"]
    if factory is None and manifest.sources:
        code = f"{', '.join(sorted(manifest.sources))} from {leg.folder.source}"
    else:
        code = "the factory" if factory else f"{origin['module']} as it is installed or lies here"
    log.info(f"Training {origin['name']} again up to step {leg.stop}. Running {code}.")


def _outcome(folders: list[RunFolder], step: int, cause: str | None) -> Reproduction:
    packages: list[str] = []
    install = []
    for folder in folders:
        recorded = folder.existing_manifest().environment.packages
        if changes := changes_between(recorded, provenance.versions_of(recorded)):
            packages += map(str, changes)
            pins = [
                f"{c.key}=={c.before}" for c in changes if c.key not in ("python", "reprotrain")
            ]
            wanted = (
                ["-r", str(folder.requirements)] if folder.requirements.exists() else ["--", *pins]
            )
            install.append(shlex.join(["python", "-m", "pip", "install", *wanted]))
    return Reproduction(cause is None, step, cause, [*dict.fromkeys(packages)], install)


def _train(
    leg: _Leg,
    record: RunFolder,
    before: tuple[RunFolder, Point] | None,
    factory: Factory | None,
    settings: dict[str, Any],
) -> tuple[Divergence | None, Point | None]:
    """In a process of its own. Return where it parts from the record, or the next leg's point."""
    manifest, is_last = leg.folder.existing_manifest(), leg.folder.path == record.path
    log.setLevel(logging.INFO)
    if factory is None:
        import_from_copy(leg.folder, manifest)
    here = Path.cwd()

    def trainer() -> TrainerProtocol:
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

        made = changed_trainer(
            manifest, factory, {} if factory else later_attributes(manifest), change
        )
        scope_of(made).listeners.is_absent = True
        return made

    with contextlib.suppress(OSError, IndexError):  # the program's own paths may be relative
        os.chdir(manifest.starts[-1]["directory"])
    if before is not None:
        with grafting(trainer(), before[0]) as graft:
            graft.write(before[1], manifest.lineage[-1], leg.work.path)
    try:
        with driving(made := trainer()) as driver:
            _compare(driver, Overview(record.path), leg.stop, is_last)
    except Diverged as error:
        found, cause = error.divergence, other_arithmetic(manifest, made)
        return found._replace(values=f"it needs {cause}") if cause else found, None
    return None, None if is_last else point_of(leg.work, leg.stop, leg.work.path, factory, {})


def _compare(driver: Driver, record: Overview, stop: int, ends: bool) -> None:
    """Train up to a step, and leave a checkpoint there. Raise `Diverged` at a difference."""
    progress = driver.state.progress
    assert record.newest is not None and driver.checkpointer is not None
    if (
        journal.digest_up_to(record.folder.journal, record.progress["step"])
        != record.progress["journal_digest"]
    ):
        raise ReprotrainError(f"{record.folder.journal} is damaged, or lacks steps.")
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
