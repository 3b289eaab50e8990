"""The class to subclass."""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

from . import order
from .config import Config
from .epoch import Epoch
from .errors import ReprotrainError
from .lines import read_lines
from .parts import optimizers, portable, schedules, selection
from .parts.registry import Merge
from .settings import changed, with_keywords
from .training import evaluation
from .training.context import Context
from .training.session import Session

Interval = Literal["step", "epoch", "validation"]


class Trainer:
    """Override `build_model`, `train_data` and `loss`, then iterate or call `fit`.

    Keywords are settings: `Trainer(run_dir="runs/a", seed=7, epochs=3, lr=0.01)`. To add
    your own, subclass `Config` and annotate the trainer with `config: YourConfig`.
    """

    config: Config
    name: ClassVar[str | None] = None  # starts the default run folder's name
    unit: ClassVar[str] = "examples"  # what `counts` counts, for the progress bar
    _context: Context

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that `register` works before `super().__init__`, and so that another
        # process can repeat the call.
        self = super().__new__(cls)
        vars(self)["_context"] = Context(arguments=(args, kwargs))
        return self

    def __init__(self, config: Config | Mapping[str, Any] | None = None, **settings: Any) -> None:
        base = config if isinstance(config, Config) else config_class(type(self))()
        changes = vars(config) if isinstance(config, Config) else config or {}
        vars(self)["config"] = with_keywords(changed(base, changes), settings)
        if self.config.trainer.portable:
            portable.request()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("config", "step", "epoch", "task", "device", "assets", "_context"):
            raise AttributeError(f"'{name}' belongs to Trainer and is read-only. Use another name.")
        super().__setattr__(name, value)

    # Running

    def iter_train(self, *, initial: bool = False, only_cached: bool = False) -> Iterator[Epoch]:
        """Yield each epoch: first the finished ones, from the run folder, then the new.

        `initial` first yields epoch 0, the untrained state. `only_cached` trains and
        writes nothing. Leaving the loop early leaves the run resumable.
        """
        self._context.close_iterator()
        epochs = self._epochs(initial, only_cached)
        self._context.iterator = weakref.ref(epochs)
        return epochs

    def _epochs(self, initial: bool, only_cached: bool) -> Generator[Epoch, None, None]:
        with contextlib.closing(Session(self, read_only=only_cached)) as session:
            with session.working():
                finished = session.open(initial)
            for epoch in finished:
                yield epoch
                if not session.all_go_on():
                    return
            while session.has_work:
                with session.working():  # outside it, the caller's own settings are in force
                    epoch = session.train_epoch()
                yield epoch
                if not session.all_go_on():
                    return
            if not only_cached:
                with session.working():
                    session.finish()

    def __iter__(self) -> Iterator[Epoch]:
        return self.iter_train()

    def fit(self) -> dict[str, Any]:
        """Train to the end, test the best epoch, and return what `result.json` holds."""
        self._context.close_iterator()
        with contextlib.closing(Session(self)) as session:
            return session.run()

    # Required

    def build_model(self) -> nn.Module:
        """Return a new model. It is called again for each task and for `epoch.model()`."""
        raise self._missing("build_model(self)")

    def train_data(self) -> Any:
        """Return anything with `__len__` and `__getitem__`, and optionally `digest()`."""
        raise self._missing("train_data(self)")

    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """Return a mean, or a dict of named means, over one shard of a batch."""
        raise self._missing("loss(self, model, batch)")

    # Data

    def prepare(self) -> Mapping[str, Any] | None:
        """Return assets, such as a vocabulary. They become `self.assets`, in every checkpoint.

        With `init_from`, `self.assets` holds the parent's meanwhile, to be extended.
        """
        return None

    def batches(self, data: Any, epoch: int) -> Iterable[Sequence[int]]:
        """Return the batches of one pass over the data, as lists of indices."""
        return order.shuffled(len(data), self.config.trainer.batch_size, self.config.seed, epoch)

    def collate(self, examples: list[Any]) -> Any:
        return default_collate(examples)

    def counts(self, batch: Any) -> float | Tensor | Mapping[str, float | Tensor]:
        """Return what the loss is a mean over in this shard, or that for each named loss."""
        return self._context.examples

    # Optimization

    def build_optimizer(self, model: Any) -> Optimizer:
        return optimizers.build_optimizer(self.config.optimizer, model)

    def build_scheduler(
        self, optimizer: Optimizer, steps: int
    ) -> LRScheduler | tuple[LRScheduler, Interval] | None:
        """Return a schedule for a task of `steps` steps, and optionally when it moves."""
        maximize = selection.maximizes(self.config.validation)
        return schedules.build_scheduler(self.config.schedule, optimizer, steps, maximize)

    def update(self, model: Any, optimizer: Optimizer) -> None:
        """Change the weights. The gradients are already summed and clipped."""
        optimizer.step()

    def distribution(self, model: Any, batch: Any) -> Distribution | None:
        """Return the model's distribution over targets, for EWC's true Fisher."""
        return None

    # Evaluation and prediction

    def eval_data(self, split: str) -> Any:
        """Return the data of "valid" or "test", or None if there is none."""
        return None

    def eval_batches(self, data: Any) -> Iterable[Sequence[int]]:
        size = self.config.trainer.eval_batch_size or self.config.trainer.batch_size
        return [range(at, min(at + size, len(data))) for at in range(0, len(data), size)]

    def eval_step(self, model: Any, batch: Any) -> Any:
        """Return what `score` needs of one batch."""
        return self.loss(model, batch)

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
        raise self._missing("predict(self, model, inputs)")

    # Hooks. They run on every process, and the model is put back into train mode after each.

    def on_epoch_start(self, model: Any) -> None: ...

    def on_step_end(self, model: Any, metrics: Mapping[str, float]) -> None: ...

    def on_epoch_end(self, model: Any, metrics: Mapping[str, float]) -> None: ...

    def on_finish(self, model: Any, result: Mapping[str, Any]) -> None:
        """Called on the main process with the best model, and the result plus "run_dir"."""

    # For use in the methods above

    def register(self, name: str, obj: Any, *, merge: Merge | None = None) -> Any:
        """Declare more state, to be saved, restored and fingerprinted. Returns `obj`.

        If the loss changes it, `merge(start, states)` must combine the shards' states.
        """
        self._context.registry.add(name, obj, merge)
        return obj

    def log(self, name: str, value: float | Tensor, count: float | Tensor | None = None) -> None:
        """Add to a running mean. `count` is what the value is a mean over: by default, examples."""
        self._context.log(name, value, count)

    @property
    def assets(self) -> Mapping[str, Any]:
        return self._context.assets

    @property
    def step(self) -> int:
        """The number of steps finished."""
        return self._context.progress.step

    @property
    def epoch(self) -> int:
        return self._context.progress.epoch

    @property
    def task(self) -> str:
        return self.config.trainer.tasks[self._context.task]

    @property
    def device(self) -> torch.device:
        return self._context.find_device(self.config.run.device)

    def _missing(self, method: str) -> ReprotrainError:
        return ReprotrainError(f"{type(self).__name__} must define {method}.")


def config_class(cls: type[Trainer]) -> type[Config]:
    """The class that the nearest `config:` annotation names."""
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
