"""Where a run stands. With the seed, these counters decide all that comes next."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from ..config import Config
from ..parts import selection
from ..parts.meter import Meter
from ..parts.selection import Validation
from ..storage.identity import limits_of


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
    # An epoch is open while it has steps or a validation to come, ended once its hook has
    # run, and closed once its task, if that is over too, has been consolidated.
    phase: Literal["open", "ended", "closed"] = "closed"
    cut: bool = False  # max_steps stopped the run within this epoch
    journal_digest: str = ""
    meter: Meter = field(default_factory=Meter)
    epochs: list[EpochRecord] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    matrix: dict[str, dict[str, Any]] = field(default_factory=dict)  # after task, split, task

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "meter": {name: list(sums) for name, sums in self.meter.items()}}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Progress":
        meter = Meter({name: tuple(sums) for name, sums in plain["meter"].items()})
        return cls(**{**plain, "meter": meter})

    def task_validations(self, config: Config, task: int | None = None) -> list[Validation]:
        name = config.trainer.tasks[self.task if task is None else task]
        return [validation for validation in self.validations if validation["task"] == name]

    def best(self, config: Config, task: int | None = None) -> Validation | None:
        return selection.best(config.validation, self.task_validations(config, task))

    def best_step(self, config: Config, task: int | None = None) -> int:
        """The step of a task's best validation or, without one, its last step."""
        if best := self.best(config, task):
            return best["step"]
        if task is None or task == self.task:
            return self.step
        return max(e["step"] for e in self.epochs if e["task"] == config.trainer.tasks[task])

    def best_regular_step(self, config: Config) -> list[int]:
        """The step of the best validation that is not an extra one, if there is any."""
        regular = [v for v in self.task_validations(config) if not v["extra"]]
        best = selection.best(config.validation, regular)
        return [best["step"]] if best else []

    def stopped_early(self, config: Config) -> bool:
        return selection.out_of_patience(config.validation, self.task_validations(config))

    def at_max_steps(self, config: Config) -> bool:
        return config.trainer.max_steps is not None and self.step >= config.trainer.max_steps

    def task_over(self, config: Config) -> bool:
        """Whether the task ends with the current epoch."""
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
        self.validations = [
            v for v in self.validations if not (v["extra"] and v in self.task_validations(config))
        ]
        self.matrix.pop(config.trainer.tasks[self.task], None)
        if self.cut:
            self.epochs = [record for record in self.epochs if record["index"] != self.epoch]
            self.cut, self.phase = False, "open"
        return True
