"""What a function given to `Trainer.listen` is called with. docs/loggers.md has the order."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

__all__ = ["EpochEnded", "Event", "Finished", "Started", "Stepped", "Validated"]


@dataclass(frozen=True)
class Started:
    """The run is open. Steps after `step` may have been heard by a start that was killed."""

    run_dir: Path
    step: int


@dataclass(frozen=True)
class Stepped:
    step: int
    epoch: int
    task: str
    metrics: Mapping[str, float]  # "loss", "grad_norm", "lr", and what the trainer has logged


@dataclass(frozen=True)
class Validated:
    step: int
    epoch: int
    task: str
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class EpochEnded:
    """An epoch has ended, and its checkpoint has been written."""

    step: int
    epoch: int
    task: str
    metrics: Mapping[str, float]
    fingerprint: str


@dataclass(frozen=True)
class Finished:
    """The run is finished, whether by this start or by an earlier one."""

    step: int
    result: Mapping[str, Any]  # as in result.json


Event = Started | Stepped | Validated | EpochEnded | Finished
