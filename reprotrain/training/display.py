"""What a run prints: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..log import log
from ..parts.meter import Meter
from ..parts.team import launched_size
from ..storage.folder import RunFolder
from ..storage.identity import limits_of
from ..tables import format_metrics
from .evaluation import with_derived
from .helpers import capacity
from .parent import unprotected_tasks
from .result import data_summary
from .state import State
from .step import Outcome
from .survey import Survey

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{remaining} left{postfix}]"
tqdm.monitor_interval = 0  # no thread of its own: this process forks


class Display:
    """Shows means over the steps since it last spoke."""

    def __init__(self, state: State, shown: bool) -> None:
        self.state, self.shown = state, shown and not state.config.run.quiet
        self.bar: Any = None
        self.every = state.config.run.log_every
        self.steps = 0
        self._restart()

    def epoch_began(self, steps: int) -> None:
        self.steps = steps
        if self.shown and sys.stderr.isatty():
            self.bar = tqdm(
                desc=self.title(),
                total=steps,
                initial=self.state.progress.epoch_steps,
                bar_format=_BAR,
                dynamic_ncols=True,
                leave=False,
            )
        self._restart()

    def stepped(self, outcome: Outcome) -> None:
        if not self.shown:
            return
        self.window.absorb(outcome.meter)
        self.work += outcome.work
        self.made += 1
        progress, seconds = self.state.progress, time.perf_counter() - self.since
        if self.bar is not None:
            self.bar.update()
            if seconds > 0.5 or not self.bar.postfix:
                loss = self.window.means().get("loss", 0.0)
                self.bar.set_postfix_str(f"loss {loss:.4g}, {self._speed(seconds)}")
                self._restart()
        elif progress.step % self.every == 0 if self.every else seconds > 10:
            left = tqdm.format_interval((self.steps - progress.epoch_steps) * seconds / self.made)
            metrics: Mapping[str, float] = with_derived(self.state, self.window.means())
            log.info(
                f"{self.title()}  step {progress.step}  {format_metrics(metrics)}  "
                f"lr {outcome.record['lr']:.3g}  {self._speed(seconds)}  {left} left in the epoch"
            )
            self._restart()

    def title(self) -> str:
        progress, config = self.state.progress, self.state.config.trainer
        epochs = limits_of(config)["epochs"]
        task = f"task {self.state.trainer.task}, " * (len(config.tasks) > 1)
        return f"{task}epoch {progress.task_epochs}" + (f"/{epochs}" if epochs else "")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def _speed(self, seconds: float) -> str:
        return f"{self.work / seconds:,.0f} {self.state.trainer.unit}/s"

    def _restart(self) -> None:
        self.window, self.work, self.made, self.since = Meter(), 0.0, 0, time.perf_counter()


def introduce(state: State, folder: RunFolder, found: Survey, procs: int) -> None:
    config, step = state.config.trainer, state.progress.step
    log.info(f"{f'Resuming from step {step}' if step else 'Starting'} in {_short(folder.path)}")
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    sizes = ", ".join(f"{n['examples']:,} {split}" for split, n in data_summary(found.data).items())
    log.info(
        f"{parameters:,} parameters; examples: {sizes}; "
        f"shards: {config.shards}; processes: {procs} on {state.device.type}"
    )
    if (room := capacity(state.config, state.device)) > procs and launched_size() == 1:
        if config.shards == procs:
            log.info(
                f"There is room for {room} processes: see trainer.shards={room} run.procs=auto."
            )
        elif state.config.run.procs != "auto":
            log.info(f"There is room for {room} processes, with the same result: run.procs=auto.")
    if torch.cuda.is_available() and config.precision == "fp32" and not config.tf32:
        log.info("Found a GPU. +preset=gpu has settings that suit one.")
    if config.ewc_lambda and found.parent and (lost := unprotected_tasks(found.parent)):
        log.warning(
            f"The parent holds no EWC terms for {', '.join(lost)}, so that is not protected. "
            "A run's folder has them for each task that it finished with an ewc_lambda above 0; "
            "an export or an earlier checkpoint does not."
        )


def conclude(
    state: State, folder: RunFolder, result: Mapping[str, Any], was_finished: bool
) -> None:
    config, rule = state.config, state.config.validation
    if was_finished:
        log.info(f"{_short(folder.path)} is finished, so nothing was trained.")
    if result["stopped_early"]:
        log.info(
            f"Stopped early: the {rule.metric} did not improve in {rule.patience} validations."
        )
    where = f"the best step, {state.progress.best_step(config)}" if result["best"] else "the end"
    for split in ("valid", "test"):
        if metrics := result["metrics"][split]:
            log.info(f"{split}, at {where}: {format_metrics(metrics)}")
    inexact = "" if result["exact"] else " (inexact: see drift in manifest.json)"
    log.info(f"fingerprint {result['fingerprint']}{inexact}")


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
