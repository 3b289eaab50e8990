"""All that training changes, and how it is built, captured and restored."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import ReprotrainError
from ..log import log
from ..parts import ewc, weights
from ..parts.encoding import decode
from ..parts.forward_state import ForwardState
from ..parts.optimizers import LossScale, kind_of, parameters_of, take_moments
from ..parts.randomness import Randomness, generator_states
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Snapshot
from .context import overrides
from .data import Data
from .progress import Progress

if TYPE_CHECKING:
    from ..trainer import Trainer

# Parameters that some state trains. Loading another state into one would overwrite it.
_in_use: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class State:
    model: nn.Module
    optimizer: Optimizer
    scheduler: Any
    interval: str | None  # when the scheduler moves

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.config, self.device = trainer, trainer.config, trainer.device
        self.context, self.registry = trainer._context, trainer._context.registry
        self.randomness = Randomness(self.config.seed, self.device)
        self.scale: LossScale | None = None
        self.terms: dict[str, ewc.Term] = {}

    @property
    def progress(self) -> Progress:
        return self.context.progress

    def move_to(self, progress: Progress) -> None:
        self.context.progress, self.context.task = progress, progress.task

    def forward_state(self) -> ForwardState:
        return ForwardState(self.model, self.registry, self.device)

    # Building

    def begin(self, data: Data, plan: Mapping[str, int | None], parent: Checkpoint | None) -> None:
        """Build the state before the first step, from the seed and the parent, if there is one."""
        self.move_to(Progress())
        self.build_model()
        if parent is not None:
            new = weights.inherit(
                self.model, parent.tensors("model") | parent.part("buffers")["values"], self.device
            )
            if new:
                log.warning(f"Not in the parent run, so newly initialised: {', '.join(new)}.")
            for task, term in ewc.from_tensors(parent.part("ewc"), parent.tensors("ewc")).items():
                taken = task in self.config.trainer.tasks
                self.terms[f"{task}@{parent.fingerprint[:8]}" if taken else task] = term
        self.build_optimizer(self._horizon(data, plan))
        if parent is not None:
            self.registry.inherit(self._registered(parent))
            if self.config.trainer.init_optimizer:
                self._inherit_optimizer(parent.part("optimizer"))

    def begin_next_task(self, data: Data, plan: Mapping[str, int | None], best: "State") -> None:
        """Go on from the last task's best weights, with a new optimizer and schedule."""
        learned, rest = weights.read(best.model)
        optimizer, named = best.optimizer, weights.parameters(best.model)  # `best` may be `self`
        carried = Snapshot()
        carried.add("registered", best.registry.read())
        carried.detach({})
        progress = self.progress
        progress.task, progress.task_epochs, progress.cursor = progress.task + 1, 0, 0
        self.move_to(progress)
        self.build_model()
        weights.inherit(self.model, learned | rest, self.device)
        self.build_optimizer(self._horizon(data, plan))
        if self.config.trainer.keep_optimizer:
            self._keep_optimizer(optimizer, named)
        states = decode(carried.trees["registered"], carried.tensors["registered"])
        self.registry.inherit(states)

    def reopen(self) -> None:
        """If the run has been extended, forget what was done only because it ended here."""
        if self.progress.step and self.progress.reopen(self.config):
            self.terms.pop(self.trainer.task, None)

    def build_model(self) -> None:
        self.registry.unseal(building=True)
        self.randomness.key("model", self.progress.task)
        model = self.trainer.build_model()  # on the CPU, so that every device starts equal
        if not isinstance(model, nn.Module):
            raise ReprotrainError(
                f"build_model() must return an nn.Module, not a {type(model).__name__}."
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ReprotrainError(
                "The model has lazy parameters. Run a batch through it in build_model()."
            )
        trained = {id(p): p for p in model.parameters() if p.requires_grad}
        if any(key in _in_use for key in trained):
            raise ReprotrainError(
                "build_model() returned parameters that it has returned before. "
                "It must build a new "
                "model each time; copy.deepcopy one that you were given."
            )
        _in_use.update(trained)
        self.model = model.to(self.device)
        self.model.train()
        self.model.zero_grad()

    def build_optimizer(self, horizon: int) -> None:
        self.progress.horizon = horizon
        self.randomness.key("optimizer", self.progress.task)
        optimizer = self.trainer.build_optimizer(self.model)
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
            raise ReprotrainError(
                f"build_optimizer() returned a {type(optimizer).__name__}. Several optimizers and "
                "closures are not supported: return one optimizer, "
                "with parameter groups if need be."
            )
        self.optimizer = optimizer
        built = self.trainer.build_scheduler(optimizer, horizon)
        usual = "validation" if isinstance(built, ReduceLROnPlateau) else "step" if built else None
        self.scheduler, self.interval = built if isinstance(built, tuple) else (built, usual)
        if self.interval not in (None, "step", "epoch", "validation"):
            raise ReprotrainError(
                f"A schedule moves by step, epoch or validation, not '{self.interval}'."
            )
        self.scale = LossScale() if self.config.trainer.precision == "fp16" else None
        self.registry.sealed = True

    def _horizon(self, data: Data, plan: Mapping[str, int | None]) -> int:
        read = self.config.schedule.name in ("cosine", "linear")
        return data.horizon(self.trainer, plan, read or overrides(self.trainer, "build_scheduler"))

    def _inherit_optimizer(self, stored: dict[str, Any]) -> None:
        """Take over the moments. The rate and other settings stay this run's."""
        parameters = parameters_of(self.optimizer)
        count = sum(len(group["params"]) for group in stored["param_groups"])
        if stored["kind"] != type(self.optimizer).__name__ or count != len(parameters):
            raise ReprotrainError(
                f"trainer.init_optimizer: the parent has {stored['kind']} over {count} tensors, "
                f"and this run {type(self.optimizer).__name__} over {len(parameters)}. "
                "Set it to false."
            )
        take_moments(self.optimizer, stored["state"])

    def _keep_optimizer(self, before: Optimizer, named: Mapping[str, Tensor]) -> None:
        """Take over the moments by name, since a task's model may have other layers."""
        if kind_of(before) != kind_of(self.optimizer):
            log.warning(
                f"Task {self.trainer.task} has another kind of optimizer, which starts anew."
            )
            return
        by_name = {name: before.state[p] for name, p in named.items() if p in before.state}
        own: Mapping[str, Tensor] = weights.parameters(self.model)
        kept = {p: by_name[name] for name, p in own.items() if name in by_name}
        places = enumerate(parameters_of(self.optimizer))
        take_moments(self.optimizer, {place: kept[p] for place, p in places if p in kept})

    def parameters(self) -> list[Tensor]:
        """The model's parameters, then any others that the optimizer has."""
        own = dict.fromkeys(self.model.parameters())
        others = [p for p in parameters_of(self.optimizer) if p not in own]
        declared: set[Tensor] = set()
        for entry in self.registry.values() if others else ():
            if isinstance(entry.target, nn.Module | Tensor):
                declared.update(
                    [entry.target]
                    if isinstance(entry.target, Tensor)
                    else entry.target.parameters()
                )
        if lost := [list(p.shape) for p in others if p not in declared]:
            raise ReprotrainError(
                f"The optimizer trains tensors of shapes {lost} that are not in the model, so no "
                "checkpoint would hold them. Put them in the model, or self.register them."
            )
        return [*own, *others]

    # Capturing and restoring

    def capture(self) -> Snapshot:
        """Return the state as it is stored. It shares the live tensors until it is detached."""
        self.randomness.key("snapshot", self.progress.step)
        snapshot = Snapshot()
        snapshot.add("generators", generator_states(self.device))
        learned, rest = weights.read(self.model)
        frozen = [name for name, p in weights.parameters(self.model).items() if not p.requires_grad]
        snapshot.add_named("model", learned)
        snapshot.add("buffers", {"values": rest, "frozen": frozen})
        snapshot.add(
            "optimizer", {"kind": type(self.optimizer).__name__, **self.optimizer.state_dict()}
        )
        snapshot.add("schedule", self.scheduler and self.scheduler.state_dict())
        snapshot.add("scaler", self.scale and vars(self.scale))
        snapshot.add_named("ewc", ewc.to_tensors(self.terms), list(self.terms))
        snapshot.add("registered", self.registry.read())
        tensors = snapshot.tensors["registered"]
        snapshot.notes["on_device"] = [
            name
            for name, t in tensors.items()
            if t.device == self.device and t.dtype != torch.uint8
        ]
        return snapshot

    def complete(self, snapshot: Snapshot, constants: Snapshot) -> None:
        """Add what makes a snapshot a checkpoint: the progress, the config and the assets."""
        progress = self.progress
        snapshot.add("progress", progress.to_plain())
        snapshot.trees |= constants.trees
        snapshot.tensors |= {part: dict(tensors) for part, tensors in constants.tensors.items()}
        snapshot.notes |= {"step": progress.step, "best_step": progress.best_step(self.config)}
        snapshot.notes |= constants.notes

    def restore(self, checkpoint: Checkpoint) -> None:
        """Build the state that a checkpoint holds."""
        self.move_to(Progress.from_plain(checkpoint.progress()))
        self.build_model()
        self.build_optimizer(self.progress.horizon)
        self.load(checkpoint)

    def load(self, checkpoint: Checkpoint) -> None:
        """Load into a built state, strictly."""
        stored = set(checkpoint.state["parts"]["registered"])
        if stored != set(self.registry):
            raise ReprotrainError(
                f"{checkpoint.path} holds the registered state {sorted(stored)}, but the trainer "
                f"registers {sorted(self.registry)}."
            )
        self.load_model(checkpoint)
        self.optimizer.load_state_dict(checkpoint.part("optimizer"))
        if self.scheduler is not None:
            self.scheduler.load_state_dict(checkpoint.part("schedule"))
        if self.scale is not None:
            self.scale = LossScale(**checkpoint.part("scaler"))
        self.terms = ewc.from_tensors(checkpoint.part("ewc"), checkpoint.tensors("ewc"))

    def load_model(self, checkpoint: Checkpoint) -> None:
        """Load what a forward pass needs: weights, buffers and registered state."""
        buffers = checkpoint.part("buffers")
        for name, state in self._registered(checkpoint).items():
            if name in self.registry:
                self.registry[name].write(state)
        weights.write(self.model, checkpoint.tensors("model") | buffers["values"], self.device)
        for name, parameter in weights.parameters(self.model).items():
            parameter.requires_grad_(name not in buffers["frozen"])

    def _registered(self, checkpoint: Checkpoint) -> dict[str, Any]:
        tensors = checkpoint.tensors("registered")
        for name in checkpoint.state["on_device"]:
            tensors[name] = tensors[name].to(self.device)
        return decode(checkpoint.state["parts"]["registered"], tensors)  # type: ignore[no-any-return]
