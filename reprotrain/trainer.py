"""The class to subclass."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import order, slices
from .config import Config
from .data import loader
from .data.batched import Batched
from .determinism import portable
from .determinism.flags import fix_cublas_workspace, likely_device
from .errors import ReprotrainError
from .events import Event
from .lines import read_lines
from .losses.whole_batch import WholeBatch
from .optim import optimizers, schedules
from .optim.optimization import Interval
from .processes.launcher import local_rank
from .program.registered import Merge
from .program.replay_buffer import ReplayBuffer
from .program.user_calls import STOP, STOP_EPOCH, Scope, holds_the_defaults
from .rebuild.origin import Origin
from .reporting.result import Result
from .run.epoch import Epoch
from .run.session import Session
from .run.users_loop import UsersLoop, epochs_of
from .settings import with_changes, with_keywords
from .state.best import maximizes
from .training import evaluation
from .training.held import registered_parameters

_READ_ONLY = ("config", "step", "epoch", "task", "device", "assets")


@holds_the_defaults
class Trainer:
    """Override `build_model`, `train_data` and `loss`, then iterate or call `fit`.

    Keywords are settings: `Trainer(run_dir="runs/a", seed=7, epochs=3, lr=0.01)`. To add
    your own, subclass `Config` and annotate the trainer with `config: YourConfig`.
    """

    config: Config
    name: ClassVar[str | None] = None  # starts the default run folder's name
    unit: ClassVar[str] = "examples"  # what `counts` counts, for the progress bar

    def __init__(self, config: Config | Mapping[str, Any] | None = None, **settings: Any) -> None:
        base = config if isinstance(config, Config) else config_class(type(self))()
        changes = vars(config) if isinstance(config, Config) else config or {}
        own = with_keywords(with_changes(base, changes), settings)
        vars(self)["config"] = self._reprotrain_origin.imposed or own
        fix_cublas_workspace()
        if self.config.trainer.portable:
            portable.request()

    # Running

    def iter_train(self, *, initial: bool = False, only_cached: bool = False) -> Iterator[Epoch]:
        """Yield each epoch: first the finished ones, from the run folder, then the new.

        `initial` first yields epoch 0, the untrained state. `only_cached` trains and
        writes nothing. Leaving the loop early leaves the run resumable.
        """
        return self._reprotrain_loop.begin(epochs_of(self, initial, only_cached))

    def __iter__(self) -> Iterator[Epoch]:
        return self.iter_train()

    def fit(self) -> dict[str, Any]:
        """Train to the end, test the best epoch, and return `result.json` plus "run_dir"."""
        self._reprotrain_loop.end()
        with contextlib.closing(Session(self)) as session:
            return Result(session.fit(), run_dir=str(self._reprotrain_scope.run_dir))

    def listen(self, function: Callable[[Event], object]) -> None:
        """Have a function called with each of `reprotrain.events`, on the main process."""
        self._reprotrain_scope.listeners.functions.append(function)

    # Required

    def build_model(self) -> nn.Module:
        """Return a new model. It is called again for each task and for `epoch.model()`."""
        raise _missing(self, "build_model(self)")

    def train_data(self) -> Any:
        """Return anything with `__len__` and `__getitem__`, a `DataLoader`, or a stream.

        For data that the model makes, return `Rollouts`.
        """
        raise _missing(self, "train_data(self)")

    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Tensor] | WholeBatch:
        """Return a mean, or a dict of named means, over one shard of a batch; or a `WholeBatch`.

        With several optimizers, it is given the phase's name as a third argument.
        """
        raise _missing(self, "loss(self, model, batch)")

    # Data

    def prepare(self) -> Mapping[str, Any] | None:
        """Return assets, such as a vocabulary. They become `self.assets`, in every checkpoint.

        With `init_from`, `self.assets` holds the parent's meanwhile, to be extended.
        """
        return None

    def batches(self, data: Any, epoch: int) -> Iterable[Sequence[int]]:
        """Return the batches of one pass over the data, as lists of indices."""
        if isinstance(data, Batched):
            return data.batches(epoch)
        # A buffer's order is asked for after each round, and few of its batches are taken.
        is_a_buffer = isinstance(data, loader.InColumns) and data.is_a_buffer
        shuffled = order.scattered if is_a_buffer else order.shuffled
        return shuffled(len(data), self.config.trainer.batch_size, self.config.seed, epoch)

    def collate(self, examples: list[Any]) -> Any:
        return loader.default_batch(examples)

    def counts(self, batch: Any) -> float | Tensor | Mapping[str, float | Tensor]:
        """Return what the loss is a mean over in this shard, or that for each named loss."""
        return self._reprotrain_scope.call.examples

    # Optimization

    def build_optimizer(self, model: Any) -> Optimizer | Mapping[str, Optimizer]:
        """Return an optimizer, or a dict of them: then each has a phase in every step."""
        parameters = dict.fromkeys([*model.parameters(), *registered_parameters(self)])
        return optimizers.build_optimizer(self.config.optimizer, list(parameters))

    def build_scheduler(
        self, optimizer: Optimizer, steps: int
    ) -> LRScheduler | tuple[LRScheduler, Interval] | None:
        """Return a schedule for a task of `steps` steps, and optionally when it moves."""
        maximize = maximizes(self.config)
        return schedules.build_scheduler(self.config.schedule, optimizer, steps, maximize)

    def phases(self) -> Sequence[str]:
        """Name the optimizers that move in this step, in order, if there is a dict of them."""
        return self._reprotrain_scope.optimizer_names

    def update(self, model: Any, optimizer: Optimizer) -> None:
        """Change the weights. The gradients are already summed and clipped."""
        optimizer.step()

    def distribution(self, model: Any, batch: Any) -> Distribution | None:
        """Return the model's distribution over targets, for EWC's true Fisher."""
        return None

    def fsdp_units(self, model: Any) -> Iterable[nn.Module]:
        """Return the layers that `run.fsdp` gathers one at a time. The choice changes no bit."""
        return slices.default_units(model)

    # Evaluation and prediction

    def eval_data(self, split: str) -> Any:
        """Return the data of "valid" or "test", or None if there is none."""
        return None

    def eval_batches(self, data: Any) -> Iterable[Sequence[int]]:
        if isinstance(data, Batched):
            return data.batches()
        size = self.config.trainer.eval_batch_size or self.config.trainer.batch_size
        return [range(at, min(at + size, len(data))) for at in range(0, len(data), size)]

    def eval_step(self, model: Any, batch: Any) -> Any:
        """Return what `score` needs of one batch."""
        return evaluation.losses_of(self, model, batch)

    def score(self, outputs: list[Any]) -> Mapping[str, Any]:
        """Return metrics from the outputs of `eval_step`, which come in data order."""
        return evaluation.mean_of(self, outputs)

    def derived_metrics(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Return metrics that follow from means, as perplexity does from a mean loss."""
        return {}

    def read_inputs(self, path: Path) -> Iterable[Any]:
        """Return the inputs in a file given to the `predict` command: by default, its lines."""
        return read_lines(path)

    def predict(self, model: Any, inputs: list[Any]) -> Sequence[Any]:
        """Return one output for each input."""
        raise _missing(self, "predict(self, model, inputs)")

    # Hooks. They run on every process. A model that one leaves wholly in eval mode is put back.

    def on_epoch_start(self, model: Any) -> None: ...

    def on_step_end(self, model: Any, metrics: Mapping[str, float]) -> None: ...

    def on_epoch_end(self, model: Any, metrics: Mapping[str, float]) -> None: ...

    def on_finish(self, model: Any, result: Mapping[str, Any]) -> None:
        """Act on the best model and the result plus "run_dir", on the main process."""

    # For use in the methods above

    def register(self, name: str, obj: Any, *, merge: Merge | Literal["mean"] | None = None) -> Any:
        """Declare more state, to be saved, restored and fingerprinted. Returns `obj`.

        If the loss changes it, `merge(start, states)` must combine the shards' states.
        "mean" is for a moving average: a tensor, or a module's float buffers.
        """
        self._reprotrain_scope.registry.add(name, obj, merge)
        return obj

    def ignore(self, name: str) -> None:
        """Leave something that changes no result out of all comparisons and checkpoints.

        The name is an attribute's, or a row's as a message shows it: "train_data().cache", "$HOST".
        """
        self._reprotrain_scope.ignored.add(name)

    def log(self, name: str, value: float | Tensor, count: float | Tensor | None = None) -> None:
        """Add to a running mean. `count` is what the value is a mean over: by default, examples."""
        self._reprotrain_scope.log(name, value, count)

    def stop(self) -> None:
        """End the task after this step, as early stopping does."""
        self._reprotrain_scope.stop(STOP)

    def stop_epoch(self) -> None:
        """End the epoch after this step, and go on with the next."""
        self._reprotrain_scope.stop(STOP_EPOCH)

    @property
    def run_dir(self) -> Any:
        """The run's folder: until the run is open, `run.dir`. A subclass may set its own."""
        return vars(self).get("run_dir", self._reprotrain_scope.run_dir or self.config.run.dir)

    @run_dir.setter
    def run_dir(self, value: Any) -> None:
        vars(self)["run_dir"] = value

    @property
    def assets(self) -> Mapping[str, Any]:
        return self._reprotrain_scope.assets

    @property
    def step(self) -> int:
        """The number of steps finished."""
        return self._reprotrain_scope.counters.step

    @property
    def epoch(self) -> int:
        return self._reprotrain_scope.counters.epoch

    @property
    def task(self) -> str:
        return self.config.trainer.tasks[self._reprotrain_scope.counters.task]

    @property
    def device(self) -> torch.device:
        scope = self._reprotrain_scope
        if scope.device is None:
            scope.device = likely_device(self.config.run.device, local_rank())
        return scope.device

    # Our own attributes. Their long names leave all others to subclasses.

    _reprotrain_scope: Scope
    _reprotrain_origin: Origin
    _reprotrain_loop: UsersLoop

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init__`: `register` works before `super().__init__`, and another process
        # repeats the call with the subclass's own arguments.
        self = super().__new__(cls)
        names = [*inspect.signature(cls.__init__).parameters][1:]
        vars(self).update(
            _reprotrain_scope=Scope(dict(zip(names, args, strict=False)) | kwargs),
            _reprotrain_origin=Origin(args, kwargs),
            _reprotrain_loop=UsersLoop(),
        )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READ_ONLY:
            raise AttributeError(f"'{name}' belongs to Trainer and is read-only. Use another name.")
        old = vars(self).get(name)
        if ReplayBuffer in (type(old), type(value)) and self._reprotrain_scope.registry.sealed:
            raise ReprotrainError(
                f"self.{name} cannot gain or lose a ReplayBuffer during training. Make it in "
                "__init__ or build_model, so that a resumed run has it, and empty it by clear()."
            )
        self._reprotrain_origin.note_assignment(name)
        super().__setattr__(name, value)


def _missing(trainer: Trainer, method: str) -> ReprotrainError:
    return ReprotrainError(f"{type(trainer).__name__} must define {method}.")


def config_class(cls: type[Trainer]) -> type[Config]:
    """Return the class that the nearest `config:` annotation names."""
    owner = next(base for base in cls.__mro__ if "config" in getattr(base, "__annotations__", {}))
    found = owner.__annotations__["config"]
    if isinstance(found, str):
        found = getattr(sys.modules[owner.__module__], found, found)
    if not (isinstance(found, type) and issubclass(found, Config)):
        raise ReprotrainError(
            f"{owner.__name__}.config must be annotated with a subclass of Config."
        )
    if unknown := set(found.__annotations__) - {field.name for field in dataclasses.fields(found)}:
        raise ReprotrainError(
            f"Put @dataclass(frozen=True) on {found.__name__}, or it ignores {sorted(unknown)}."
        )
    return found
