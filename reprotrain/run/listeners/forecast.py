"""How long a run will take, said once, while it is still cheap to stop it."""

import time

from tqdm import tqdm

from ...storage.limits import limits_of
from ...training.state import State

_WARM_UP = 3  # steps, in which kernels are chosen and memory is first touched
_LEAST_STEPS, _LEAST_SECONDS = 5, 10.0  # that are timed
_WORTH_SAYING = 60.0  # seconds


class Forecast:
    def __init__(self, state: State) -> None:
        self.state, self.steps, self.began, self.is_made = state, -_WARM_UP, 0.0, False

    def after_step(self, epoch_length: int | None) -> str | None:
        if self.is_made:
            return None
        self.steps, now = self.steps + 1, time.perf_counter()
        self.began = self.began if self.steps > 0 else now
        if self.steps < _LEAST_STEPS or now - self.began < _LEAST_SECONDS:
            return None
        self.is_made, left = True, self._steps_left(epoch_length)
        if (seconds := left * (now - self.began) / self.steps) < _WORTH_SAYING:
            return None
        whose = "this task" if len(self.state.config.trainer.tasks) > 1 else "the run"
        return (
            f"At this pace, the {left:,} steps left in {whose} take "
            f"{tqdm.format_interval(seconds)}, and validations add to that."
        )

    def _steps_left(self, epoch_length: int | None) -> int:
        """0 if that cannot be told."""
        limits, progress, counts = limits_of(self.state.config.trainer), self.state.progress, []
        if limits["max_steps"] is not None:
            counts.append(limits["max_steps"] - progress.step)
        if limits["epochs"] is not None and epoch_length is not None:
            epochs = limits["epochs"] - progress.task_epochs + 1
            counts.append(epochs * epoch_length - progress.epoch_steps)
        return min(counts, default=0)
