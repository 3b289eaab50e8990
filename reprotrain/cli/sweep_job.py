"""Hydra's launcher calls a `Task` for each job of a sweep, which starts a process for it.

A launcher may run several jobs in one process, where the first could leave flags and globals for
the next. So each is `python -m reprotrain` in a process of its own, exactly as if typed alone.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import xxhash
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from .. import events
from ..commands.listing import rows_for
from ..errors import ReprotrainError
from ..log import log
from ..processes.signals import die_with, handled_by
from ..storage.files import replace_json
from ..storage.folder import InUse
from .compose import Job
from .hydra_runner import Command
from .interpolation import lines_that_depend_on_the_sweep
from .overrides import grid, quoted

_VARIABLE = "REPROTRAIN_SWEEP"
_LONGEST = 120
_LIMITS = {"trainer.epochs", "trainer.max_steps"}


@dataclass(frozen=True)
class Folders:
    """Gives each job a folder, whose name lets the same command find it again."""

    keys: set[str]  # those that differ among the jobs
    shared: set[Path]  # the values of run.dir that several jobs have
    home: Path | None  # in place of the default folders, where a longer job would extend a shorter
    names: dict[tuple[str, ...], str]  # of a grid's jobs, by their own lines

    @classmethod
    def plan(cls, overrides: Sequence[Override], jobs: Sequence[Job], is_a_grid: bool) -> Self:
        swept = [each for each in overrides if each.is_sweep_override()]
        folders = Counter(job.config.run.dir for job in jobs if job.config.run.dir)
        if not is_a_grid:
            lines = [str(each.input_line) for each in overrides if not each.is_hydra_override()]
            home = _home(lines) if _LIMITS & {each.key_or_group for each in swept} else None
            return cls({each.get_key_element() for each in swept}, set(folders), home, {})
        keys = {o.get_key_element() for o in swept if len(set(o.sweep_string_iterator())) > 1}
        home = None
        if len({(job.config.trainer.epochs, job.config.trainer.max_steps) for job in jobs}) > 1:
            home = _home(grid([each for each in overrides if not each.is_hydra_override()]))
        plan = cls(keys, {folder for folder, count in folders.items() if count > 1}, home, {})
        for number, lines in enumerate(grid(overrides)):
            if (own := plan.own_lines(lines)) not in plan.names:
                name = _as_name(own)[:_LONGEST] or str(number)
                plan.names[own] = f"{name}-{_hash(own)}" if name in plan.names.values() else name
        return plan

    def own_lines(self, lines: Sequence[str]) -> tuple[str, ...]:
        return tuple(line for line in lines if line.partition("=")[0] in self.keys)

    def choose(self, lines: Sequence[str], given: Path | None) -> Path | None:
        """Return the job's folder, or None if it keeps the one that it would have alone."""
        own = self.own_lines(lines)
        name = self.names.get(own) or f"{_as_name(own)[:_LONGEST]}-{_hash(own)}".lstrip("-")
        home = self.home if given is None else given if given in self.shared else None
        return home and home / name


def _as_name(lines: Sequence[str]) -> str:
    return re.sub(r"[^\w.,]+", "-", ",".join(lines)).strip("-.")


def _home(lines: object) -> Path:
    return Path("runs", f"sweep-{_hash(lines)}")


def _hash(value: object) -> str:
    return xxhash.xxh32_hexdigest(repr(value).encode())


@dataclass(frozen=True)
class Outcome:
    code: int
    note: str
    folder: str | None
    score: float | None


@dataclass(frozen=True)
class Task:
    command: Command
    folders: Folders
    reports: Path  # a folder, since the launcher may be on another host
    raises: bool  # whether the sweeper takes an exception for a failed job, and goes on
    sweep_pid: int = field(default_factory=os.getpid)

    def __call__(self, tree: DictConfig) -> float:
        """Return the best validation's score."""
        if os.getppid() == self.sweep_pid:  # a worker of joblib's would outlive a kill
            die_with(self.sweep_pid)
        lines: Any = OmegaConf.to_container(tree.hydra.overrides.task)
        number, own = tree.hydra.job.num, " ".join(self.folders.own_lines(lines))
        report = self.reports / f"{number:06}"
        try:
            code = _run(self._arguments(lines, tree), report)
        except ReprotrainError as error:  # a value that a search has tried is out of bounds, say
            log.warning(f"Job {number} cannot run: {error}")
            code = error.exit_code
        folder = os.fsdecode(report.read_bytes()) if report.exists() else None
        score = rows_for([Path(folder)])[0].score if folder and not code else None
        outcome = Outcome(code, f"{own}  exit code {code}".strip(), folder, score)
        replace_json(report.with_suffix(".json"), vars(outcome))
        if score is None and self.raises:
            raise ReprotrainError(f"Job {number} has given no validation score.")
        return math.nan if score is None else score

    def outcomes(self) -> list[Outcome]:
        return [Outcome(**json.loads(f.read_bytes())) for f in sorted(self.reports.glob("*.json"))]

    def _arguments(self, lines: list[str], tree: DictConfig) -> list[str]:
        composed = self.command.with_lines(lines).composed()
        given = dataclasses.replace(composed, tree=tree).job().config.run.dir
        arguments = [*self.command.flags, *lines, *lines_that_depend_on_the_sweep(tree)]
        if folder := self.folders.choose(lines, given):
            arguments.append(f"run.dir={quoted(str(folder))}")
        return arguments


def _run(arguments: list[str], report: Path) -> int:
    """Run the job, and return its exit code. A signal acts here only after the job has saved."""
    environment = os.environ | {_VARIABLE: json.dumps([os.getpid(), str(report)])}
    child = subprocess.Popen([sys.executable, "-m", "reprotrain", *arguments], env=environment)
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(number)

    try:
        with handled_by(pass_on):
            code = child.wait()
    finally:  # submitit leaves by an exception when it queues the job again
        child.terminate()
        child.wait()
    if received:
        signal.raise_signal(received[0])
    return 128 - code if code < 0 else code


def is_a_job() -> bool:
    return _VARIABLE in os.environ


def serve_the_sweep(compose: Callable[[], Job]) -> None:
    """Train in the job's own process, and tell the sweep in which folder."""
    parent, report = json.loads(os.environ.pop(_VARIABLE))
    die_with(parent)

    def tell(event: events.Event) -> None:
        if isinstance(event, events.Started):
            is_near = event.run_dir.is_relative_to(Path.cwd())
            folder = event.run_dir.relative_to(Path.cwd()) if is_near else event.run_dir
            with contextlib.suppress(OSError):  # the sweep may be gone
                Path(report).write_bytes(os.fsencode(folder))

    job = compose()
    while True:
        try:
            return job.fit(tell)
        except InUse as taken:  # by an equal job, or by one that a killed sweep left on a cluster
            log.info(f"Waiting for the run that is using {taken.folder.path}.")
            with taken.folder.locked(patience=-1):
                pass
