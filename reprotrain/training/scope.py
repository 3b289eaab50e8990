"""What a trainer's own methods can see of the run: `self.step`, `self.assets` and the rest.

`loss(model, batch)` has no argument for the step, and `self.log` no return value, so both pass
through the trainer. If training kept its counters here too, it would be a function of the trainer
and not of the state. So the counters here are a copy, which the door (`door.py`) sets before each
call. The registry and the assets do live here, since the user's code fills them before there is a
state.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch

from .. import events
from ..errors import ReprotrainError
from ..program.backup import Backup
from ..program.inputs import Recorder
from ..state.registry import Registry
from ..transfers import number_in
from .meter import Reading

Counts = float | dict[str, float]  # what the loss is a mean over, or that for each named loss


@dataclass(slots=True)
class Counters:
    step: int = 0
    epoch: int = 0
    task: int = 0


@dataclass(slots=True)
class Call:
    """The call into the user's code that is under way."""

    purpose: str = ""
    counter: int = 0
    examples: int = 1  # in the shard or batch at hand
    readings: list[Reading] | None = None  # where `log` writes; None drops what is logged


@dataclass
class Audience:
    """Who hears of training, besides the console."""

    functions: list[Callable[[events.Event], object]] = field(default_factory=list)
    is_absent: bool = False  # in a trial, which no logger is to take for a run

    def __reduce__(self) -> tuple[Any, ...]:
        return Audience, ([], self.is_absent)  # a function may hold an open file


@dataclass
class Scope:
    counters: Counters = field(default_factory=Counters)
    call: Call = field(default_factory=Call)
    batch_counts: Sequence[Counts] = ()  # of the last evaluation, for the default `score`
    registry: Registry = field(default_factory=Registry)
    ignored: set[str] = field(default_factory=set)
    backup: Backup = field(default_factory=Backup)  # of the trainer and its data, as built
    inputs: Recorder = field(default_factory=Recorder)
    is_looping: bool = False  # in `for epoch in trainer`, whose body runs again after a resume
    assets: Mapping[str, Any] = field(default_factory=dict)
    audience: Audience = field(default_factory=Audience)
    device: torch.device | None = None  # chosen on first use
    original: "Scope | None" = None  # in a twin: that of the trainer which it stands in for
    optimizer_names: tuple[str, ...] = ()  # if there are several, for the default `eval_step`
    reserved_metrics: tuple[str, ...] = ("loss",)

    def log(self, name: str, value: Any, count: Any) -> None:
        if name in self.reserved_metrics or name in self.optimizer_names:
            raise ReprotrainError(f"The metric '{name}' is logged already. Choose another name.")
        if self.call.readings is not None:
            weight = self.call.examples if count is None else _without_waiting(count, name)
            self.call.readings.append((name, _without_waiting(value, name), weight))


def _without_waiting(value: Any, name: str) -> SupportsFloat:
    is_one = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    return number_in(value) if is_one and value.is_cuda else as_number(value, name)


def as_number(value: Any, name: str) -> float:
    try:
        return float(value.item() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        found = list(value.shape) if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ReprotrainError(
            f"'{name}' must be one number, such as a mean, not {found}."
        ) from None
