"""What the loop yields. While an event is being handled, the loop and the state stand still."""

from dataclasses import dataclass
from typing import Any

from ..state.best import Validation
from ..state.progress import EpochRecord
from ..storage.snapshot import Snapshot
from .step import StepResult


@dataclass(slots=True)
class EpochBegan:
    """An epoch has begun, or a resumed run goes on within one."""

    steps: int | None  # that it will have at its end; None if only a stream's end will tell


@dataclass(slots=True)
class BetweenSteps:
    """Nothing is left to do for the last step, and another follows: a place to save or to stop."""


@dataclass(slots=True)
class StepBegins:
    indices: list[int]  # the examples, which are not loaded yet
    streamed: list[Any] | None = None  # the examples themselves, if they come from a stream


@dataclass(slots=True)
class Stepped:
    """The step and its hook are done. A validation may still be due."""

    result: StepResult
    line: bytes  # of the journal


@dataclass(slots=True)
class Validated:
    validation: Validation


@dataclass(slots=True)
class TaskEnding:
    """The task's best state is about to be read from its checkpoint."""

    work: list[str]  # what extensions are about to do with it, which may take long


@dataclass(slots=True)
class EpochClosed:
    record: EpochRecord
    snapshot: Snapshot  # that the fingerprint was taken of


@dataclass(slots=True)
class Finished:
    """The final test is done. This comes from the loop's driver, not from the loop."""

    result: dict[str, Any]


_StepEvent = BetweenSteps | StepBegins | Stepped
Event = EpochBegan | _StepEvent | Validated | TaskEnding | EpochClosed | Finished
