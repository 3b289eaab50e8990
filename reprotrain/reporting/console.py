"""The console shows a run's progress: as a bar on a terminal, and as plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import slices
from ..data.summary import PLAYED, STREAMED, counts_by_split
from ..determinism import products
from ..determinism.keys import generators_restored
from ..determinism.sums import Meter
from ..log import log
from ..processes.launcher import launched_size
from ..processes.local import capacity
from ..program.user_calls import overrides
from ..progress_bars import LINE_SECONDS, bar
from ..state.best import Validation
from ..state.progress import EpochRecord
from ..state.state import State
from ..storage.limits import limits_of
from ..storage.manifest import describe_fork
from ..tables import format_matrix, format_metrics
from ..training.evaluation import with_derived
from ..training.loop_events import EpochBegan, EpochClosed, Event, Stepped, TaskEnding, Validated
from ..training.step import StepResult
from .forecast import Forecast
from .open_run import OpenRun
from .result import task_summary

_BAR_SECONDS = 0.5


class _Window:
    """Sums up the steps since the console last printed."""

    def __init__(self) -> None:
        self.meter, self.work, self.steps = Meter(), 0.0, 0
        self.began = time.perf_counter()

    def add(self, result: StepResult) -> None:
        self.meter.absorb(result.meter)
        self.work += result.work
        self.steps += 1


class Console:
    def __init__(self, state: State) -> None:
        self.state = state
        self.bar: Any = None
        self.window = _Window()
        self.epoch_length: int | None = None
        self.forecast = Forecast(state)

    def hear(self, event: Event) -> None:
        match event:
            case Stepped():
                self._stepped(event.result)
            case EpochBegan():
                self._epoch_began(event.steps)
            case Validated():
                self._validated(event.validation)
            case TaskEnding():
                self.close()
                for work in event.work:
                    log.info(f"{work} task {self.state.task_name}.")
            case EpochClosed():
                self.close()
                self._epoch_closed(event.record)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def _epoch_began(self, steps: int | None) -> None:
        self.epoch_length, self.window = steps, _Window()
        if sys.stderr.isatty():
            done = self.state.progress.epoch_steps
            self.bar = bar(desc=self._title(), total=steps, initial=done)

    def _stepped(self, result: StepResult) -> None:
        progress, every, window = self.state.progress, self.state.config.run.log_every, self.window
        window.add(result)
        if forecast := self.forecast.after_step(self.epoch_length):
            log.info(forecast)
        seconds = time.perf_counter() - window.began
        line_is_due = progress.step % every == 0 if every else seconds > LINE_SECONDS
        if self.bar is not None:
            self.bar.update()
            if seconds > _BAR_SECONDS or not self.bar.postfix:
                loss = window.meter.means().get("loss", 0.0)
                self.bar.set_postfix_str(f"loss {loss:.4g}, {self._speed(seconds)}")
                self.window = _Window()
        elif line_is_due:
            with generators_restored(self.state.device):  # when we print must change nothing
                metrics = with_derived(self.state, window.meter.means())
            log.info(
                f"{self._title()}  step {progress.step}  {format_metrics(metrics)}  "
                f"lr {result.record['lr']:.3g}  {self._speed(seconds)}{self._left(seconds)}"
            )
            self.window = _Window()

    def _validated(self, validation: Validation) -> None:
        config = self.state.config
        if config.validation.every_steps:  # else the epoch's line has it
            mark = "  (best)" if self.state.progress.best(config) is validation else ""
            metrics = format_metrics(validation["metrics"])
            log.info(f"step {validation['step']}  valid: {metrics}{mark}")

    def _epoch_closed(self, record: EpochRecord) -> None:
        log.info(
            f"{self._title()}  step {record['step']}  {format_metrics(record['metrics'])}  "
            f"fingerprint {record['fingerprint']}"
        )
        if record["task"] in self.state.progress.matrix:
            tasks = task_summary(self.state.config, self.state.progress)
            for split in ("valid", "test"):
                if split in tasks:
                    log.info(format_matrix(split, tasks["metric"], tasks[split]))

    def _title(self) -> str:
        config = self.state.config.trainer
        task = f"task {self.state.task_name}, " if len(config.tasks) > 1 else ""
        total = f"/{epochs}" if (epochs := limits_of(config)["epochs"]) else ""
        return f"{task}epoch {self.state.progress.task_epochs}{total}"

    def _left(self, seconds: float) -> str:
        if self.epoch_length is None:
            return ""
        left = (self.epoch_length - self.state.progress.epoch_steps) * seconds / self.window.steps
        return f"  {tqdm.format_interval(left)} left in the epoch"

    def _speed(self, seconds: float) -> str:
        return f"{self.window.work / seconds:,.0f} {self.state.trainer.unit}/s"


def introduce(run: OpenRun, procs: int) -> None:
    state, config = run.state, run.state.config.trainer
    start = f"Resuming from step {state.progress.step}" if state.progress.step else "Starting"
    log.info(f"{start} in {_short(run.home.path)}")
    for fork in run.manifest.lineage[-1:]:
        log.info(f"It is a {describe_fork(fork)}.")
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    splits = counts_by_split(run.manifest.data)
    sizes = ", ".join(_size_of(split, counts) for split, counts in splits.items())
    log.info(
        f"{parameters:,} parameters; examples: {sizes}; "
        f"shards: {config.shards}; processes: {procs} on {state.device.type}"
    )
    if slices.current():
        whole = {k: p.numel() for k, p in state.model.named_parameters() if not slices.is_sliced(p)}
        but = (
            f" but {sum(whole.values()):,}, such as {max(whole, key=whole.__getitem__)}"
            if whole
            else ""
        )
        log.info(f"run.fsdp slices all parameters{but}.")
    if run.data.streams() and not (config.steps_per_epoch or config.max_steps):
        log.info(
            "An epoch lasts until the stream ends. An endless one needs trainer.max_steps or "
            "trainer.steps_per_epoch."
        )
    if run.data.streams() and state.config.run.workers:
        log.info("run.workers is not used for a stream, which is read just before each step.")
    if (room := capacity(state.config, state.device)) > procs and launched_size() == 1:
        offer = f"There is room for {room} processes"
        if config.shards == procs and not run.data.rollouts():
            but = ", which at most large products use" if products.cores_in_use() > 1 else ""
            log.info(f"{offer}{but}: see trainer.shards={room} run.procs=auto.")
        elif state.config.run.procs != "auto":
            log.info(f"{offer}, with the same result: run.procs=auto.")
    if torch.cuda.is_available() and config.precision == "fp32" and not config.tf32:
        log.info("Found a GPU. +preset=gpu has settings that suit one.")
    steps, warm_up = state.progress.horizon, state.config.schedule.warmup_steps or 0
    is_trial, is_ours = steps == config.max_steps, not overrides(state.trainer, "build_scheduler")
    if is_ours and 0 < steps < warm_up and not (is_trial or state.progress.step):
        log.warning(
            f"All {steps:,} steps lie within the warm-up of {warm_up:,}, so the rate never reaches "
            "its height. Lower schedule.warmup_steps, or raise trainer.epochs."
        )


def _size_of(split: str, counts: Mapping[str, Any]) -> str:
    if counts.get(STREAMED) is True:
        return f"{split} from a stream"
    return f"{split} from rollouts" if counts.get(PLAYED) else f"{counts['examples']:,} {split}"


def conclude(run: OpenRun, result: Mapping[str, Any], was_finished: bool) -> None:
    config, rule = run.state.config, run.state.config.validation
    if was_finished:
        log.info(f"{_short(run.folder.path)} is finished, so nothing was trained.")
    if result["stopped_early"] and not run.state.progress.was_stopped():
        log.info(
            f"Stopped early: the {rule.metric} did not improve in {rule.patience} validations."
        )
    best = run.state.progress.best_step(config)
    where = f"the best step, {best}" if result["best"] else "the end"
    for split in ("valid", "test"):
        if metrics := result["metrics"][split]:
            log.info(f"{split}, at {where}: {format_metrics(metrics)}")
    inexact = "" if result["exact"] else " (inexact: see drift in manifest.json)"
    log.info(f"fingerprint {result['fingerprint']}{inexact}")


def _short(path: Path) -> Path:
    """Return a path relative to the working directory, if it lies in that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
