"""Every call into the user's code goes through `calling`, which keys the RNGs first.

A call that nothing keys draws from whatever the call before it left in the generators, and that
differs with the process, the loader and the last resume. A stale `self.step` goes wrong in the same
way. So `calling` keys the generators, copies the counters into the trainer's `Scope`, and collects
what is logged.

`Trainer` starts the engine, and the engine calls the trainer. So that imports point one way, the
engine knows a trainer by `TrainerProtocol`. `trainer.py` describes its methods.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, SupportsFloat, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer

from .. import events
from ..config import Config
from ..credentials import Secrets
from ..determinism.keys import key_generators
from ..determinism.sums import Reading
from ..errors import ReprotrainError
from ..gpu.transfers import number_in
from ..settings import options_in, to_plain
from .backup import Backup
from .code import HOOKS, is_users
from .inputs import Recorder
from .registered import Registry
from .rows import Row

PROVENANCE = "_provenance_"  # the asset that says where the others came from, not what they are
NOT_COMPARED = PROVENANCE, "_derived_"  # the latter follows from the other assets and the data
STOP = "self.stop"  # is logged, so that it reaches every process and each checkpoint
STOP_EPOCH = "self.stop_epoch"  # likewise
Counts = float | dict[str, float]  # what the loss is a mean over, or that for each named loss


@dataclass(slots=True)
class Counters:
    step: int = 0
    epoch: int = 0
    task: int = 0


@dataclass(slots=True)
class Call:
    """Describes the call into the user's code that is under way."""

    purpose: str = ""
    counter: int = 0
    examples: int = 1  # in the shard or batch at hand
    readings: list[Reading] | None = None  # where `log` writes; None drops what is logged


@dataclass
class Listeners:
    """Lists who hears of training, besides the console."""

    functions: list[Callable[[events.Event], object]] = field(default_factory=list)
    is_absent: bool = False  # in a trial, which no logger is to take for a run

    def __reduce__(self) -> tuple[Any, ...]:
        return Listeners, ([], self.is_absent)  # a function may hold an open file


@dataclass
class Scope:
    """Holds all that the engine keeps on a trainer, under one attribute."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # the constructor's, by name
    counters: Counters = field(default_factory=Counters)
    call: Call = field(default_factory=Call)
    batch_counts: Sequence[Counts] = ()  # of the last evaluation, for the default `score`
    registry: Registry = field(default_factory=Registry)
    ignored: set[str] = field(default_factory=set)
    sinks: frozenset[str] | None = None  # its loggers and the like, at the first inventory
    backup: Backup = field(default_factory=Backup)  # of the trainer and its data, as built
    inputs: Recorder = field(default_factory=Recorder)
    is_looping: bool = False  # in `for epoch in trainer`, whose body runs again after a resume
    assets: Mapping[str, Any] = field(default_factory=dict)
    listeners: Listeners = field(default_factory=Listeners)
    device: torch.device | None = None  # chosen on first use
    run_dir: Path | None = None  # once the run is open
    stuck: Mapping[str, Row] = field(default_factory=dict)  # rows that a `Loan` cannot undo
    results: Collection[str] = ()  # and those that it need not, as training never reads them
    shared_layers: Sequence[nn.Module] = ()  # frozen, and in each model that is built
    secrets: Secrets | None = None  # as at the first inventory
    optimizer_names: tuple[str, ...] = ()  # if there are several, for the default `eval_step`
    reserved_metrics: tuple[str, ...] = ("loss",)

    def log(self, name: str, value: Any, count: Any) -> None:
        if name in self.reserved_metrics or name in self.optimizer_names:
            raise ReprotrainError(f"The metric '{name}' is logged already. Choose another name.")
        if self.call.readings is not None:
            weight = self.call.examples if count is None else _without_waiting(count, name)
            self.call.readings.append((name, _without_waiting(value, name), weight))

    def stop(self, name: str) -> None:
        if self.call.purpose in (*HOOKS, "play", "compute", "update", "eval/score"):
            self.log(name, 1, 1)
        elif not self.call.purpose.startswith(("eval", "fisher")):  # which call the loss too
            raise ReprotrainError(f"Call {name}() in loss, update, score or a hook.")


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


C = TypeVar("C", bound=type)
_defaults: set[Callable[..., Any]] = set()


class TrainerProtocol(Protocol):
    config: Config
    name: ClassVar[str | None]
    unit: ClassVar[str]
    _reprotrain_scope: Scope

    @property
    def device(self) -> torch.device: ...

    def prepare(self) -> Mapping[str, Any] | None: ...
    def train_data(self) -> Any: ...
    def batches(self, data: Any, epoch: int) -> Iterable[Sequence[int]]: ...
    def collate(self, examples: list[Any]) -> Any: ...
    def counts(self, batch: Any) -> float | Tensor | Mapping[str, float | Tensor]: ...

    def build_model(self) -> nn.Module: ...
    def fsdp_units(self, model: Any) -> Iterable[nn.Module]: ...
    def build_optimizer(self, model: Any) -> Optimizer | Mapping[str, Optimizer]: ...
    def build_scheduler(self, optimizer: Optimizer, steps: int) -> Any: ...
    @property
    def loss(self) -> Callable[..., Any]: ...  # with the phase, if there are several

    def phases(self) -> Sequence[str]: ...
    def update(self, model: Any, optimizer: Optimizer) -> None: ...
    def distribution(self, model: Any, batch: Any) -> Distribution | None: ...

    def eval_data(self, split: str) -> Any: ...
    def eval_batches(self, data: Any) -> Iterable[Sequence[int]]: ...
    def eval_step(self, model: Any, batch: Any) -> Any: ...
    def score(self, outputs: list[Any]) -> Mapping[str, Any]: ...
    def derived_metrics(self, metrics: Mapping[str, float]) -> Mapping[str, float]: ...
    def predict(self, model: Any, inputs: list[Any]) -> Sequence[Any]: ...
    def on_finish(self, model: Any, result: Mapping[str, Any]) -> None: ...


def scope_of(trainer: TrainerProtocol) -> Scope:
    return trainer._reprotrain_scope


def secrets_of(trainer: TrainerProtocol) -> Secrets:
    """Find the secrets in a trainer's settings, arguments and attributes, and in global names."""
    scope = scope_of(trainer)
    if scope.secrets is None:
        modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
        own = [each for each in modules if is_users(each.get("__file__"))]
        named = [pair for each in (scope.arguments, vars(trainer), *own) for pair in each.items()]
        named = [pair for pair in named if not pair[0].startswith(("__", "_reprotrain_"))]
        named += [pair for _, each in named for pair in (options_in(each) or {}).items()]
        texts = ({name: each} for name, each in named if type(each) is str)
        scope.secrets = Secrets(to_plain(trainer.config), *texts)
    return scope.secrets


def holds_the_defaults(cls: C) -> C:
    """Mark the class whose methods `overrides` compares with."""
    _defaults.update(member for member in vars(cls).values() if callable(member))
    return cls


def overrides(trainer: TrainerProtocol, method: str) -> bool:
    """Tell whether the user has replaced a method. If not, work around it can often be skipped."""
    return getattr(getattr(trainer, method), "__func__", None) not in _defaults


@contextlib.contextmanager
def calling(
    trainer: TrainerProtocol,
    counters: Counters,
    purpose: str,
    counter: int = 0,
    *,
    examples: int = 1,
    keys: Literal["all", "host", "none"] = "all",
    logs: bool = True,
    variant: str = "",
) -> Iterator[list[Reading]]:
    """Key a call by (seed, purpose, counter), and yield the list that `log` fills.

    `keys="host"` leaves a GPU's generator alone, which a loader worker must not touch.
    `keys="none"` is for a call that goes on from the draws of the keyed call just before it.
    `variant` tells apart the calls of one purpose within a step, as its phases make them.
    """
    scope, readings = scope_of(trainer), list[Reading]()
    outer, scope.call = scope.call, Call(purpose, counter, examples, readings if logs else None)
    scope.counters = counters
    try:
        if keys != "none":
            device = trainer.device if keys == "all" else None
            key_generators(trainer.config.seed, purpose + variant, counter, device)
        yield readings
    finally:
        scope.call = outer


def show(trainer: TrainerProtocol, counters: Counters) -> None:
    """Set the counters for the user's code outside `calling`, such as the body of their loop."""
    scope_of(trainer).counters = counters
