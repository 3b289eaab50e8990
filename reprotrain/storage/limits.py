"""Two settings say how long a run is. They may be raised, and it stays the same run."""

import math
from typing import TypedDict

from ..config import TrainerConfig


class Limits(TypedDict):
    """Says how long a run is. None stands for no limit."""

    epochs: int | None  # of each task
    max_steps: int | None


def limits_of(config: TrainerConfig) -> Limits:
    epochs = 1 if config.epochs is None and config.max_steps is None else config.epochs
    return Limits(epochs=epochs, max_steps=config.max_steps)


def lowered(before: Limits, now: Limits) -> bool:
    pairs = (before["epochs"], now["epochs"]), (before["max_steps"], now["max_steps"])
    return any((new or math.inf) < (old or math.inf) for old, new in pairs)
