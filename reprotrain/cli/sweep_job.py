"""Hydra's launcher calls a `Task` for each job of a sweep, which starts a process for it.

A launcher may run several jobs in one process, where the first could leave flags and globals for
the next. So each is `python -m reprotrain` in a process of its own, exactly as if typed alone.
"""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from .. import events
from ..commands.listing import rows_for
from ..errors import ReprotrainError
from ..log import log
from ..processes.signals import die_with, handled_by
from ..storage.files import replace_json
from ..storage.folder import InUse
from .compose import Job
from .fitting import fit
from .hydra_runner import Command
from .interpolation import lines_that_depend_on_the_sweep
from .overrides import quoted
from .sweep_folders import Folders

_VARIABLE = "REPROTRAIN_SWEEP"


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
            return fit(job, tell)
        except InUse as taken:  # by an equal job, or by one that a killed sweep left on a cluster
            log.info(f"Waiting for the run that is using {taken.folder.path}.")
            with taken.folder.locked(patience=-1):
                pass
