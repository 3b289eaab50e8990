"""`reproduce`: train a run again from what its folder holds, and compare.

A fork's past was computed by other programs, one for each ancestor. Each of these *legs* runs in a
process of its own, from its own copy of the source, and hands its last state to the next.
"""

import contextlib
import itertools
import json
import logging
import os
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import ReprotrainError
from ..log import log
from ..parallel.local import can_fork
from ..run import provenance
from ..run.driver import Driver
from ..run.importing import stop_if_only_importing
from ..run.rebuild import Factory
from ..run.session import driving
from ..run.source_copy import import_from_copy
from ..settings import with_changes, with_keywords
from ..storage import journal
from ..storage.changes import changes_between, listed
from ..storage.folder import PathLike, RunFolder
from ..storage.limits import Limits
from ..storage.manifest import Manifest
from ..training.events import BetweenSteps, EpochClosed, Stepped, Validated
from ..training.protocol import TrainerProtocol, scope_of
from .diff import Divergence, divergence_of
from .fork.api import grafting
from .fork.point import Point, point_of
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
    """Train again from the seed, through all forks and extensions, in a temporary folder.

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

    def trainer(limits: Limits) -> TrainerProtocol:
        def change(config: Config) -> Config:
            own: dict[str, Any] = {
                "trainer": {**limits, "init_from": record.parent if manifest.parent else None},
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
        scope_of(made).audience.is_absent = True
        return made

    with contextlib.suppress(OSError, IndexError):  # the program's own paths may be relative
        os.chdir(manifest.starts[-1]["directory"])
    stretches = _stretches(manifest, leg.stop)
    if before is None and stretches[0][0] != manifest.plan:  # which its schedule follows
        stretches.insert(0, (manifest.plan, 1))
    if before is not None:
        with grafting(trainer(stretches[0][0]), before[0], manifest.plan) as graft:
            graft.write(before[1], manifest.lineage[-1], leg.work.path)
    for limits, stop in stretches:
        ends = is_last and stop == leg.stop
        with driving(trainer(limits)) as driver:
            found = next(_differences(driver, Overview(record.path), stop, ends), None)
        if found is not None:
            return found, None
    return None, None if is_last else point_of(leg.work, leg.stop, leg.work.path, factory, {})


def _stretches(manifest: Manifest, stop: int) -> list[tuple[Limits, int]]:
    """The limits that the run was trained under in turn, each with its last step."""
    starts = [(start.get("limits", manifest.limits), start["step"]) for start in manifest.starts]
    turns = [next(each) for _, each in itertools.groupby(starts, lambda start: start[0])]
    turns = turns or [(manifest.limits, 0)]
    ends = [*(min(step, stop) for _, step in turns[1:]), stop]
    lasting = [
        (limits, end) for (limits, begin), end in zip(turns, ends, strict=True) if end > begin
    ]
    return lasting or [(turns[0][0], stop)]


def _differences(driver: Driver, record: Overview, stop: int, ends: bool) -> Iterator[Divergence]:
    """Train up to a step, and leave a checkpoint there."""
    progress, names = driver.state.progress, ("loss", driver.state.config.validation.metric)
    initial = {each.initial_digests["model"] for each in (driver.run.manifest, record.manifest)}
    if not progress.step and not record.manifest.lineage and len(initial) > 1:
        yield Divergence(0, "the initial weights")
    first = progress.step
    steps = (each for each in journal.read(record.folder.journal) if each["step"] > first)
    fingerprints = {epoch["step"]: epoch["fingerprint"] for epoch in record.epochs}
    scores = {validation["step"]: validation["metrics"] for validation in record.validations}
    for event in driver.all_events():
        step = progress.step
        if isinstance(event, Stepped):
            # What is logged may be a time.
            pair = [each | {"metrics": None} for each in (next(steps, {}), json.loads(event.line))]
            if pair[0].get("step") != step:
                raise ReprotrainError(f"{record.folder.journal} lacks step {step}.")
            yield from filter(None, [divergence_of(*pair)])
        elif isinstance(event, Validated):
            yield from _scores(
                step, "validation", names, scores.get(step, {}), event.validation["metrics"]
            )
        elif isinstance(event, EpochClosed):
            recorded = fingerprints.get(step)
            if recorded not in (None, event.record["fingerprint"]):
                yield Divergence(step, "the fingerprint")
        if isinstance(event, BetweenSteps | EpochClosed) and step >= stop:
            break
    if progress.step < stop:
        yield Divergence(progress.step, "its end, which came later")
    assert driver.checkpointer is not None
    driver.checkpointer.save_and_wait()
    if ends and driver.run.finished and record.result.get("status") == "finished":
        tests = (result["metrics"]["test"] for result in (record.result, driver.finish()))
        yield from _scores(stop, "the test", names, *tests)


def _scores(
    step: int, kind: str, names: tuple[str, ...], recorded: dict[str, Any], now: dict[str, Any]
) -> Iterator[Divergence]:
    for name in names:
        if recorded.get(name) is not None and not journal.agree(recorded[name], now.get(name)):
            yield Divergence(step, f"{kind}'s {name}", f"{recorded[name]} against {now.get(name)}")
