"""An optimizer, its scheduler and its loss scale are kept and saved together.

A schedule or a loss scale that is saved apart from its optimizer is easily saved at another step,
or not at all, and the resumed run then has another learning rate.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import ReprotrainError
from ..torch_private import mark_stepped
from .clipping import LossScale

ONLY = ""  # the name of the optimizer in a run that has one
Interval = Literal["step", "epoch", "validation"]


@dataclass
class Optimization:
    optimizer: Optimizer
    scheduler: Any
    interval: Interval | None  # when the scheduler moves
    loss_scale: LossScale | None

    @classmethod
    def of(cls, optimizer: Optimizer, schedule: Any, scales_loss: bool) -> Self:
        """Wrap an optimizer and what `Trainer.build_scheduler` returned for it."""
        interval: Interval | None
        if isinstance(schedule, tuple):
            scheduler, interval = schedule
        elif isinstance(schedule, ReduceLROnPlateau):
            scheduler, interval = schedule, "validation"
        else:
            scheduler, interval = schedule, "step" if schedule else None
        if interval not in (None, *get_args(Interval)):
            raise ReprotrainError(
                f"A schedule moves by step, epoch or validation, not '{interval}'."
            )
        return cls(optimizer, scheduler, interval, LossScale() if scales_loss else None)

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def reads_scores(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def end_step(self) -> None:
        """Step the scheduler, even after a skipped update: the learning rate follows the step."""
        if self.interval == "step":
            mark_stepped(self.optimizer)
            self.scheduler.step()


def one_or_all(each: Mapping[str, Any]) -> Any:
    """Return the only optimizer's value, or else all by name. So it is stored and shown."""
    return each[ONLY] if ONLY in each else dict(each)


def by_name(value: Any, is_one: bool) -> dict[str, Any]:
    """Undo `one_or_all`."""
    return {ONLY: value} if is_one else dict(value)
