"""Testing a setup: a few steps under each condition that must not matter."""

import contextlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ProcessLost
from ...log import log
from ...processes.local import capacity
from ...program.user_calls import TrainerProtocol, overrides
from ...rebuild.trainers import Factory
from ...storage.differences import changes_between, listed
from ...storage.journal import Divergence
from ...training.shared_work import CURE
from ..diff import first_divergence
from ..inspect import Overview
from . import tracing, trials
from .fresh import Interpreter, JobFailed
from .verdict import Check, Verdict

_REPEATED, _RESUMED, _REHASHED = "the same again", "a kill and resume", "another hash seed"


class Trial(NamedTuple):
    name: str
    settings: dict[str, Any]
    interpreter: int = 0  # each has its own hash seed
    killed_at: int | None = None
    skipped: str | None = None  # why it does not apply


_REFERENCE = Trial("the reference", {})


def _trials(factory: Factory, steps: int) -> list[Trial]:
    trainer = factory()
    between = {"validation.every_steps": 2, "validation.patience": None}
    return [
        Trial(_REPEATED, {}),
        Trial(_RESUMED, {"checkpoint.every_steps": steps // 2}, killed_at=steps // 2),
        Trial(_REHASHED, {}, interpreter=1),
        Trial("loader workers", {"run.workers": 2}),
        Trial("another process count", {"run.procs": 2}, skipped=_why_one_process(trainer)),
        Trial("validation in between", between, skipped=_why_no_more_validation(trainer)),
    ]


def _why_one_process(trainer: TrainerProtocol) -> str | None:
    if trainer.config.trainer.shards < 2:
        return "needs trainer.shards of 2 or more"
    if trainer.device.type == "cuda" and capacity(trainer.config, trainer.device) < 2:
        return "needs two GPUs"
    return None


def _why_no_more_validation(trainer: TrainerProtocol) -> str | None:
    if trainer.config.schedule.name == "plateau":
        return "the schedule reads it"
    return None if overrides(trainer, "eval_data") else "there is no validation data"


@dataclass
class SetupTest:
    factory: Factory
    steps: int
    folder: Path
    interpreters: list[Interpreter]

    def run(self) -> Verdict:
        verdict, diverged = Verdict(), []
        log.info(f"Training {self.steps} steps under each condition.")
        reference = Overview(self._train(_REFERENCE)[0])
        for trial in self.interpreters[0].call(_trials, self.factory, self.steps):
            if divergence := self._try(trial, reference, verdict):
                diverged.append((trial, divergence))
        self._probe(verdict)
        if diverged and (culprit := self._trace(*diverged[0])):
            verdict.culprits.insert(0, culprit)
        return verdict

    def _try(self, trial: Trial, reference: Overview, verdict: Verdict) -> Divergence | None:
        """Add a trial's check to the verdict."""
        if trial.skipped:
            verdict.checks.append(Check(trial.name, None, trial.skipped))
            return None
        try:
            run = Overview(self._train(trial)[0])
        except JobFailed as error:
            headline = str(error).partition("\n")[0].replace(f"{self.folder}{os.sep}", "")
            verdict.checks.append(Check(trial.name, False, headline))
            verdict.notes.append(f"With {trial.name}: {error}")
            return None
        built = [change.key for change in changes_between(_built(reference), _built(run))]
        if built:
            finding = "What the trainer builds differs between processes:"
            verdict.culprits.append(f"{finding}\n{listed(built)}")
        if divergence := first_divergence(reference, run):
            detail = f"parts at step {divergence.step}, in {divergence.what}"
        else:
            detail = "other data" if built else ""
        verdict.checks.append(Check(trial.name, not detail, detail))
        return divergence

    def _short_run(self, trial: Trial) -> trials.ShortRun:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        return trials.ShortRun(self.factory, folder, self.steps, trial.settings)

    def _train(
        self, trial: Trial, traced: int | None = None
    ) -> tuple[Path, list[tracing.Operation]]:
        run, interpreter = self._short_run(trial), self.interpreters[trial.interpreter]
        if trial.killed_at:
            with contextlib.suppress(ProcessLost):
                interpreter.call(trials.train_and_die, run, trial.killed_at)
        return run.folder, interpreter.call(trials.train, run, traced)

    def _trace(self, trial: Trial, divergence: Divergence) -> str | None:
        if not divergence.step or divergence.field == "batch":  # then no operation is at fault
            return None
        with contextlib.suppress(JobFailed):
            ours, theirs = (self._train(each, divergence.step)[1] for each in (_REFERENCE, trial))
            return tracing.first_difference(ours, theirs, divergence.step)
        return None

    def _probe(self, verdict: Verdict) -> None:
        def probe(watch: bool) -> trials.Findings:
            return self.interpreters[0].call(trials.probe, self._short_run(_REFERENCE), watch)

        held = {check.name: check.held for check in verdict.checks}
        found = probe(watch=not verdict.ok)
        if verdict.ok and found.data_fault:
            found = probe(watch=True)
        harmful = [name for name, fault in found.state.items() if fault]
        verdict.checks.append(Check("loading a batch twice", not found.data_fault))
        verdict.checks.append(Check("all state is declared", not harmful, ", ".join(harmful)))
        if found.data_fault:
            verdict.culprits.append(found.data_fault)
        for name, fault in found.state.items():
            if fault:
                verdict.culprits.append(f"{name} {fault}\n  {CURE}")
            else:
                verdict.notes.append(f"Note: {name} changes in training. Each checkpoint saves it.")
        by_hash = held[_REHASHED] is False and held[_REPEATED]
        for line, what in (found.calls | (found.sets if by_hash else {})).items():
            verdict.culprits.append(f"{line}\n  This line {what}.")


def _built(run: Overview) -> dict[str, Any]:
    identity = run.manifest.identity
    return {"data": identity.data, "assets": identity.assets, "attributes": identity.attributes}
