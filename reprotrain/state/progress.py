"""Where a run stands. With the seed, these counters decide all that comes next.

A loop that keeps its place in local variables can only be resumed at an epoch's start. Ours keeps
it here, and this is saved with each checkpoint. An epoch goes through three phases:

    closed --begin_epoch--> open --its steps, end_epoch--> ended --end_task, close_epoch--> closed

`max_steps` may end a run within an epoch. That epoch is then `cut`: its hook does not run, and its
last validation is an `extra` one. If the run is extended, `reopen` takes all that back.

The fields' names are in the stored format.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

from ..config import Config
from ..determinism.sums import Meter
from ..program.user_calls import STOP, Counters
from ..storage import journal
from ..storage.limits import limits_of
from .best import Validation, best_of, decisive, out_of_patience

Scores = dict[str, dict[str, dict[str, float]]]  # by split, then by task, the metrics


class Position(NamedTuple):
    """Names a place in the training data."""

    data_pass: int
    cursor: int  # batches taken from this pass


class EpochRecord(TypedDict):
    index: int
    step: int
    task: str
    metrics: dict[str, float]
    fingerprint: str


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    task: int = 0
    task_epochs: int = 0  # epochs begun in this task
    epoch_steps: int = 0  # steps made in this epoch
    data_pass: int = 0  # equals the epoch, unless epochs are a fixed number of steps
    cursor: int = 0  # batches taken from this pass
    horizon: int = 0  # the length of this task's schedule
    phase: Literal["open", "ended", "closed"] = "closed"
    cut: bool = False  # max_steps stopped the run within this epoch
    journal_digest: str = ""  # of all its lines so far
    meter: Meter = field(default_factory=Meter)  # of this epoch
    # Of these two lists only the decisive records are kept. `storage/records.py` has them all.
    epochs: list[EpochRecord] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    matrix: dict[str, Scores] = field(default_factory=dict)  # after each task

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "meter": {name: list(sums) for name, sums in self.meter.items()}}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Progress":
        meter = Meter({name: tuple(sums) for name, sums in plain["meter"].items()})
        return cls(**{**plain, "meter": meter})

    def counters(self, task: int | None = None) -> Counters:
        return Counters(self.step, self.epoch, self.task if task is None else task)

    @property
    def position(self) -> Position:
        return Position(self.data_pass, self.cursor)

    def pass_goes_on(self, config: Config) -> bool:
        """Tell whether the next step may take its batch from the present pass."""
        return self.phase == "open" or self.cut or config.trainer.steps_per_epoch is not None

    def begin_next_task(self) -> None:
        self.task += 1
        self.task_epochs = self.cursor = 0

    def begin_epoch(self, config: Config) -> None:
        # Epochs of a fixed number of steps go on through a pass, until the task ends.
        if not self.task_epochs or config.trainer.steps_per_epoch is None:
            self.data_pass, self.cursor = self.data_pass + 1, 0
        self.epoch += 1
        self.task_epochs += 1
        self.epoch_steps, self.meter, self.phase = 0, Meter(), "open"

    def count_step(self, after: Position, line: bytes, meter: Meter) -> None:
        self.step += 1
        self.epoch_steps += 1
        self.data_pass, self.cursor = after
        self.journal_digest = journal.chained(self.journal_digest, line)
        self.meter.absorb(meter)

    def add_validation(self, validation: Validation, config: Config) -> None:
        self.validations.append(validation)
        self.keep_decisive(config)

    def add_epoch(self, record: EpochRecord, config: Config) -> None:
        self.epochs.append(record)
        self.keep_decisive(config)

    def keep_decisive(self, config: Config) -> None:
        """Drop the records that decide nothing. `reopen` may take an epoch back, so two stay."""
        tasks = range(self.task + 1)
        by_task = [[e for e in self.epochs if e["task"] == config.trainer.tasks[t]] for t in tasks]
        self.epochs = [record for records in by_task for record in records[-2:]]
        needed = (decisive(config, self.task_validations(config, t)) for t in tasks)
        self.validations = [validation for each in needed for validation in each]

    def first_step_of_task(self, config: Config) -> int:
        """Count the steps that were finished when this task began."""
        name = config.trainer.tasks[self.task]
        return max((record["step"] for record in self.epochs if record["task"] != name), default=0)

    def steps_left(self, epoch_length: int | None, config: Config) -> int | None:
        """Count the steps left in this epoch. None if only the data's end will stop it."""
        limits = (epoch_length, self.epoch_steps), (config.trainer.max_steps, self.step)
        return min((most - made for most, made in limits if most is not None), default=None)

    def epochs_left(self, config: Config) -> int:
        """Count the epochs to come after one that has just ended, if none is stopped early."""
        limits, tasks = limits_of(config.trainer), len(config.trainer.tasks) - self.task
        left = [limits["epochs"] * tasks - self.task_epochs] if limits["epochs"] else []
        if limits["max_steps"]:
            left.append(math.ceil((limits["max_steps"] - self.step) / max(self.epoch_steps, 1)))
        return 0 if self.finished(config) else min(left)

    def task_validations(self, config: Config, task: int | None = None) -> list[Validation]:
        name = config.trainer.tasks[self.task if task is None else task]
        return [validation for validation in self.validations if validation["task"] == name]

    def best(self, config: Config, task: int | None = None) -> Validation | None:
        return best_of(config, self.task_validations(config, task))

    def best_step(self, config: Config, task: int | None = None) -> int:
        """Return the step of a task's best validation or, without one, its last step."""
        if best := self.best(config, task):
            return best["step"]
        if task is None or task == self.task:
            return self.step
        return max(e["step"] for e in self.epochs if e["task"] == config.trainer.tasks[task])

    def steps_to_keep(self, config: Config) -> list[int]:
        """List the steps whose checkpoints are needed again: each task's best."""
        steps = [self.best_step(config, task) for task in range(self.task + 1)]
        # An extended run forgets its last, extra validation, and falls back on the best before it.
        regular = [v for v in self.task_validations(config) if not v["extra"]]
        if best := best_of(config, regular):
            steps.append(best["step"])
        return steps

    def stopped_early(self, config: Config) -> bool:
        return self.was_stopped() or out_of_patience(config, self.task_validations(config))

    def was_stopped(self, by: str = STOP) -> bool:
        """Tell whether the user has called that method in this epoch, which has made a step."""
        scores = [v["metrics"] for v in self.validations[-1:] if v["epoch"] == self.epoch]
        return bool(self.epoch_steps) and (by in self.meter or any(by in each for each in scores))

    def at_max_steps(self, config: Config) -> bool:
        return config.trainer.max_steps is not None and self.step >= config.trainer.max_steps

    def task_over(self, config: Config) -> bool:
        """Tell whether the task ends with the current epoch."""
        epochs = limits_of(config.trainer)["epochs"]
        enough = epochs is not None and self.task_epochs >= epochs and not self.cut
        return enough or self.at_max_steps(config) or self.stopped_early(config)

    def finished(self, config: Config) -> bool:
        last = self.task == len(config.trainer.tasks) - 1 or self.at_max_steps(config)
        return self.phase == "closed" and last and self.task_over(config)

    def reopen(self, config: Config) -> bool:
        """Undo what was done only because training ended here, if the limits now reach further."""
        if self.task_over(config):
            return False
        task = config.trainer.tasks[self.task]
        self.validations = [v for v in self.validations if not (v["extra"] and v["task"] == task)]
        self.matrix.pop(task, None)
        if self.cut:
            self.epochs = [record for record in self.epochs if record["index"] != self.epoch]
            self.cut, self.phase = False, "open"
        return True
