"""What the engine asks of a trainer.

`Trainer` starts the engine, and the engine calls the trainer. If each imported the other, neither
could be read first. So all that lies below `trainer.py` knows a trainer by this protocol, and the
methods are described there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer

from ..config import Config
from .scope import Scope

C = TypeVar("C", bound=type)
_defaults: set[Callable[..., Any]] = set()


class TrainerProtocol(Protocol):
    config: Config
    name: ClassVar[str | None]
    unit: ClassVar[str]
    _reprotrain_scope: Scope

    @property
    def device(self) -> torch.device: ...
    @property
    def _reprotrain_averages(self) -> bool: ...

    def prepare(self) -> Mapping[str, Any] | None: ...
    def train_data(self) -> Any: ...
    def batches(self, data: Any, epoch: int) -> Iterable[Sequence[int]]: ...
    def collate(self, examples: list[Any]) -> Any: ...
    def counts(self, batch: Any) -> float | Tensor | Mapping[str, float | Tensor]: ...

    def build_model(self) -> nn.Module: ...
    def build_optimizer(self, model: Any) -> Optimizer | Mapping[str, Optimizer]: ...
    def build_scheduler(self, optimizer: Optimizer, steps: int) -> Any: ...
    @property
    def loss(self) -> Callable[..., Any]: ...  # with the phase, if there are several

    def update(self, model: Any, optimizer: Optimizer) -> None: ...
    def distribution(self, model: Any, batch: Any) -> Distribution | None: ...

    def eval_data(self, split: str) -> Any: ...
    def eval_batches(self, data: Any) -> Iterable[Sequence[int]]: ...
    def eval_step(self, model: Any, batch: Any) -> Any: ...
    def score(self, outputs: list[Any]) -> Mapping[str, Any]: ...
    def derived_metrics(self, metrics: Mapping[str, float]) -> Mapping[str, float]: ...
    def predict(self, model: Any, inputs: list[Any]) -> Sequence[Any]: ...

    def on_epoch_start(self, model: Any) -> None: ...
    def on_step_end(self, model: Any, metrics: Mapping[str, float]) -> None: ...
    def on_epoch_end(self, model: Any, metrics: Mapping[str, float]) -> None: ...
    def on_finish(self, model: Any, result: Mapping[str, Any]) -> None: ...


def scope_of(trainer: TrainerProtocol) -> Scope:
    return trainer._reprotrain_scope


def holds_the_defaults(cls: C) -> C:
    """Mark the class whose methods `overrides` compares with."""
    _defaults.update(member for member in vars(cls).values() if callable(member))
    return cls


def overrides(trainer: TrainerProtocol, method: str) -> bool:
    """Whether the user has replaced a method. If not, the work around it can often be skipped."""
    return getattr(getattr(trainer, method), "__func__", None) not in _defaults
