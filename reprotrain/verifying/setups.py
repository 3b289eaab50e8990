"""Testing a setup: a few steps under each condition that must not matter."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..config import Config
from ..errors import ProcessLost
from ..log import log
from ..storage.identity import differences
from ..tools.compare import Parting, first_parting
from ..tools.overview import Overview
from ..training.blueprint import Factory
from ..training.context import overrides
from ..training.helpers import capacity
from . import tracing, trials
from .fresh import Interpreter, JobFailed
from .verdict import Check, Verdict


class Trial(NamedTuple):
    name: str
    settings: dict[str, Any]
    interpreter: int = 0
    killed: int | None = None
    skipped: str = ""


def _trials(factory: Factory, steps: int) -> list[Trial]:
    trainer = factory()
    config: Config = trainer.config
    room = capacity(config, trainer.device) if trainer.device.type == "cuda" else 2
    alone = (
        "needs trainer.shards of 2 or more"
        if config.trainer.shards < 2
        else "needs two GPUs" * (room < 2)
    )
    unvalidated = "there is no validation data" * (not overrides(trainer, "eval_data"))
    between = {"validation.every_steps": 2, "validation.patience": None}
    return [
        Trial("the same again", {}),
        Trial("a kill and resume", {"checkpoint_every": steps // 2}, killed=steps // 2),
        Trial("another hash seed", {}, interpreter=1),
        Trial("loader workers", {"workers": 2}),
        Trial("another process count", {"procs": 2}, skipped=alone),
        Trial(
            "validation in between",
            between,
            skipped="the schedule reads it" if config.schedule.name == "plateau" else unvalidated,
        ),
    ]


class SetupTest:
    def __init__(
        self, factory: Factory, steps: int, folder: Path, interpreters: list[Interpreter]
    ) -> None:
        self.factory, self.steps, self.folder, self.interpreters = (
            factory,
            steps,
            folder,
            interpreters,
        )

    def run(self) -> Verdict:
        verdict, failed = Verdict(), []
        log.info(f"Training {self.steps} steps under each condition.")
        reference = Overview(self._train(Trial("", {}))[0])
        for trial in self.interpreters[0].call(_trials, self.factory, self.steps):
            if trial.skipped:
                verdict.checks.append(Check(trial.name, None, trial.skipped))
                continue
            try:
                run = Overview(self._train(trial)[0])
            except JobFailed as error:
                verdict.checks.append(
                    Check(trial.name, False, str(error).partition("\n")[0].rpartition("/")[2])
                )
                verdict.notes.append(f"With {trial.name}: {error}")
                continue
            kinds = ("data", "assets", "attributes")
            ours, theirs = ({k: r.manifest["identity"][k] for k in kinds} for r in (reference, run))
            built = differences(ours, theirs)
            parting = first_parting(reference, run)
            detail = (
                f"parts at step {parting.step}, in {parting.what}"
                if parting
                else "other data" * bool(built)
            )
            verdict.checks.append(Check(trial.name, not detail, detail))
            if built:
                verdict.culprits.append(
                    "What the trainer builds differs between processes:\n  "
                    + "\n  ".join(c.partition(":")[0] for c in built)
                )
            if parting:
                failed.append((trial, parting))
        self._probe(verdict)
        if failed and (culprit := self._trace(*failed[0])):
            verdict.culprits.insert(0, culprit)
        return verdict

    def _train(
        self, trial: Trial, traced: int | None = None
    ) -> tuple[Path, list[tracing.Operation]]:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        call, job = (
            self.interpreters[trial.interpreter].call,
            (self.factory, folder, self.steps, trial.settings),
        )
        if trial.killed:
            with contextlib.suppress(ProcessLost):
                call(trials.train, *job, trial.killed, None)
        return folder, call(trials.train, *job, None, traced)

    def _trace(self, trial: Trial, parting: Parting) -> str | None:
        if not parting.step or parting.what == "the batch":
            return None
        with contextlib.suppress(JobFailed):
            ours, theirs = (self._train(which, parting.step)[1] for which in (Trial("", {}), trial))
            return tracing.first_difference(ours, theirs, parting.step)
        return None

    def _probe(self, verdict: Verdict) -> None:
        def probe(watch: bool) -> trials.Findings:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            return self.interpreters[0].call(trials.probe, self.factory, folder, self.steps, watch)

        held = {check.name: check.held for check in verdict.checks}
        found = probe(watch=not verdict.ok)
        if verdict.ok and found.data_fault:
            found = probe(watch=True)
        harmful = [
            name
            for name, was in found.state.items()
            if was.feeds_back or held["a kill and resume"] is False
        ]
        verdict.checks.append(Check("loading a batch twice", not found.data_fault))
        verdict.checks.append(Check("all state is declared", not harmful, ", ".join(harmful)))
        verdict.culprits += [found.data_fault] if found.data_fault else []
        for name, was in found.state.items():
            line = (
                f"{name} ({was.kind}) changes in training but is not declared, "
                "so a resume loses it."
            )
            cure = "Pass it to self.register (a number goes in a dict), or make it a buffer."
            if name in harmful:
                verdict.culprits.append(f"{line}\n  {cure}")
            else:
                verdict.notes.append(f"Note: {line} That is harmless if training never reads it.")
        by_hash = held["another hash seed"] is False and held["the same again"]
        for line, what in (found.calls | (found.sets if by_hash else {})).items():
            verdict.culprits.append(f"{line}\n  This line {what}.")
