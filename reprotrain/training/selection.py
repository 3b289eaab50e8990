"""The best validation and early stopping, both read off the list of validations.

A counter of bad validations is state that a resume can lose. A list that is saved anyway is not.
"""

import math
from collections.abc import Sequence
from typing import TypedDict

from ..config import ValidationConfig


class Validation(TypedDict):
    step: int
    epoch: int
    task: str
    metrics: dict[str, float]
    warmup: bool  # too early to be the best, or to count against the patience
    extra: bool  # made only because training ended here; an extended run forgets it


def maximizes(config: ValidationConfig) -> bool:
    if config.mode != "auto":
        return config.mode == "max"
    words = config.metric.replace("/", "_").split("_")
    return not {"loss", "perplexity", "ppl", "nll", "error", "mse", "mae", "rmse"} & set(words)


def _gain(config: ValidationConfig, validation: Validation) -> float:
    value = validation["metrics"].get(config.metric, math.nan)
    return value if maximizes(config) else -value


def best(config: ValidationConfig, validations: Sequence[Validation]) -> Validation | None:
    """The earliest validation with the best score. NaN is never the best."""
    rated = [v for v in validations if not v["warmup"] and not math.isnan(_gain(config, v))]
    return max(rated, key=lambda validation: _gain(config, validation), default=None)


def out_of_patience(config: ValidationConfig, validations: Sequence[Validation]) -> bool:
    if config.patience is None:
        return False
    record, bad = -math.inf, 0
    for validation in validations:
        if not validation["warmup"] and not validation["extra"]:
            gain = _gain(config, validation)
            record, bad = (gain, 0) if gain > record + config.min_delta else (record, bad + 1)
    return bad >= config.patience
