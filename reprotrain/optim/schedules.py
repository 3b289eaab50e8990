"""This module builds the learning rate schedules that the config can name.

Powers go through `math`, which universal arithmetic can replace. It cannot replace `**`.
"""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..config import ScheduleConfig

_WARMUP_SHARE = 0.06


def build_scheduler(
    config: ScheduleConfig, optimizer: Optimizer, steps: int, maximize: bool
) -> LRScheduler | None:
    if config.name == "plateau":
        return ReduceLROnPlateau(
            optimizer,
            "max" if maximize else "min",
            config.factor,
            config.patience,
            threshold=0.0,
            min_lr=[group["lr"] * config.min_ratio for group in optimizer.param_groups],
        )
    if config.name == "constant" and config.warmup_steps == 0:
        return None
    return LambdaLR(optimizer, lambda done: rate_factor(config, done + 1, steps))


def rate_factor(config: ScheduleConfig, step: int, steps: int) -> float:
    """Return the factor on `optimizer.lr` at a step, counted from 1, out of `steps`."""
    warmup = config.warmup_steps
    if warmup is None:
        warmup = max(1, math.ceil(_WARMUP_SHARE * steps))
    if config.name == "noam":
        falling, rising = math.pow(step, -0.5), step * math.pow(warmup, -1.5)
        return math.pow(config.width, -0.5) * min(falling, rising)
    if step <= warmup:
        return step / warmup
    if config.name == "step":
        start = config.start_step or config.every_steps + 1
        return math.pow(config.factor, max(0, (step - start) // config.every_steps + 1))
    if config.name == "constant":
        return 1.0
    # Past its end, in an extended run, a schedule stays at the rate of its last step.
    progress = max(0, min(step, steps) - warmup - 1) / max(1, steps - warmup)
    shape = (1 + math.cos(math.pi * progress)) / 2 if config.name == "cosine" else 1 - progress
    return config.min_ratio + (1 - config.min_ratio) * shape
