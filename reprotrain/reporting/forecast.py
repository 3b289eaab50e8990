"""A forecast says once how long a task will take, while it is still cheap to stop it."""

import itertools
import statistics
import time

from tqdm import tqdm

from ..state.state import State
from ..storage.limits import limits_of

_WARM_UP = 3  # steps, in which kernels are chosen and memory is first touched
_LEAST_STEPS, _LEAST_SECONDS = 5, 10.0  # that are timed
_WORTH_SAYING = 60.0  # seconds


class Forecast:
    def __init__(self, state: State) -> None:
        self.state, self.task = state, state.progress.task
        self.ends: list[float] | None = []  # of the task's steps, until the forecast is made

    def after_step(self, epoch_length: int | None) -> str | None:
        if self.task != self.state.progress.task:
            self.task, self.ends = self.state.progress.task, []
        if (ends := self.ends) is None:
            return None
        ends.append(time.perf_counter())
        if len(ends) < _WARM_UP + _LEAST_STEPS or ends[-1] - ends[_WARM_UP - 1] < _LEAST_SECONDS:
            return None
        self.ends = None
        # The median passes over the steps that a validation or a save has held up.
        pace = statistics.median(b - a for a, b in itertools.pairwise(ends[_WARM_UP - 1 :]))
        if (left := self._most_steps_left(epoch_length)) * pace < _WORTH_SAYING:
            return None
        whose = "this task" if len(self.state.config.trainer.tasks) > 1 else "the run"
        return (
            f"There are up to {left:,} more steps in {whose}. At this pace they take "
            f"{tqdm.format_interval(left * pace)}, and validations add to that."
        )

    def _most_steps_left(self, epoch_length: int | None) -> int:
        """Return the most steps that the task can have left, or 0 if that cannot be told."""
        config, progress, length = self.state.config, self.state.progress, None
        if (epochs := limits_of(config.trainer)["epochs"]) and epoch_length:
            length = (epochs - progress.task_epochs + 1) * epoch_length  # from this epoch's start
        return progress.steps_left(length, config) or 0
