"""The table of parts: all that a checkpoint holds.

To save something new, write a `Part` and add it to `PARTS`, at the end of this file. Unless its
`Layout` says otherwise it is in the fingerprint, so give it an `is_used` that only its own setting
turns on. All parts' notes share one namespace.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..determinism.keys import generator_states
from ..errors import ReprotrainError
from ..optim.gradients import LossScale
from ..optim.moments import take_moments
from ..optim.optimizers import parameters_of, regroup
from ..state import pruning, weights
from ..state.encoding import decode
from ..state.registry import Entry, tensors_of
from ..state.snapshot import Encoded, Layout
from ..storage.checkpoint import Checkpoint
from .attributes import Attributes
from .consolidation import Consolidation
from .orders import SavedOrders
from .protocol import scope_of
from .state import Part, State


class Generators(Part):
    """For readers of the format. Nothing loads them: each call is keyed anew."""

    name = "generators"
    layout = Layout(fingerprinted=False)

    def read(self, state: State) -> Encoded:
        return Encoded.of(generator_states(state.device), self.name)


class Registered(Part):
    """What the user has declared with `self.register`."""

    name = "registered"
    for_prediction = True

    def read(self, state: State) -> Encoded:
        encoded = Encoded.of(state.registry.read(), self.name)
        # A generator's state is a tensor of bytes, which stays on the CPU wherever the run moves.
        encoded.notes["on_device"] = [
            name
            for name, tensor in encoded.tensors.items()
            if tensor.device == state.device and not (tensor.is_cpu and tensor.dtype == torch.uint8)
        ]
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        for name, value in self._stored(state, checkpoint).items():
            if name in state.registry:  # to predict, `build_optimizer` has not registered its own
                state.registry[name].write(value)

    def inherit(self, state: State, parent: Checkpoint) -> None:
        state.registry.inherit(self._stored(state, parent))

    def _stored(self, state: State, checkpoint: Checkpoint) -> dict[str, Any]:
        tensors = checkpoint.tensors(self.name)
        for name in checkpoint.state["on_device"]:
            tensors[name] = tensors[name].to(state.device)
        return dict(decode(checkpoint.tree(self.name), tensors))


class Weights(Part):
    """The dense tensors of the model's `state_dict`, under their own names."""

    name = "model"
    layout = Layout(own_file=True)
    for_prediction = True

    def read(self, state: State) -> Encoded:
        encoded = Encoded.named(weights.read(state.model)[0])
        encoded.notes["masked"] = pruning.masked(state.model)
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        pruning.add_masks(state.model, checkpoint.state.get("masked", []))
        weights.write(state.model, model_state(checkpoint), state.device)


class Buffers(Part):
    """The rest of the model's state, and which parameters are frozen."""

    name = "buffers"
    for_prediction = True

    def read(self, state: State) -> Encoded:
        frozen = [
            name for name, p in weights.parameters(state.model).items() if not p.requires_grad
        ]
        return Encoded.of({"values": weights.read(state.model)[1], "frozen": frozen}, self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        frozen = checkpoint.tree(self.name)["frozen"]  # the values came with the weights
        for name, parameter in weights.parameters(state.model).items():
            parameter.requires_grad_(name not in frozen)


def model_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Both parts of the model as one, since a strict load needs all its names at once."""
    values: dict[str, Any] = checkpoint.part(Buffers.name)["values"]
    return checkpoint.tensors(Weights.name) | values


class Moments(Part):
    """The optimizer's `state_dict`."""

    name = "optimizer"
    layout = Layout(own_file=True)

    def read(self, state: State) -> Encoded:
        optimizer = state.optimization.optimizer
        encoded = Encoded.of(
            {"kind": type(optimizer).__name__, **optimizer.state_dict()}, self.name
        )
        # A `state_dict` only numbers the parameters, and training may have added some.
        encoded.notes["parameter_groups"] = group_names(state)
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        optimizer, stored = state.optimization.optimizer, checkpoint.part(self.name)
        if groups := checkpoint.state.get("parameter_groups"):
            regroup(optimizer, groups, trainable(state, state.model))
        Entry(optimizer).write(stored)

    def inherit(self, state: State, parent: Checkpoint) -> None:
        """Take over the moments. The rate and other settings stay this run's."""
        if not state.config.trainer.init_optimizer:
            return
        optimizer = state.optimization.optimizer
        absent: dict[str, Any] = {"kind": "no optimizer", "param_groups": []}
        stored = parent.part(self.name) if parent.has(self.name) else absent
        theirs = stored["kind"], sum(len(group["params"]) for group in stored["param_groups"])
        ours = type(optimizer).__name__, len(parameters_of(optimizer))
        if theirs != ours:
            raise ReprotrainError(
                f"trainer.init_optimizer: the parent has {theirs[0]} over {theirs[1]} tensors, "
                f"and this run {ours[0]} over {ours[1]}. Set it to false."
            )
        take_moments(optimizer, stored["state"])


def group_names(state: State) -> list[list[str | None]]:
    """The parameters of each of the optimizer's groups, by name."""
    names = {parameter: name for name, parameter in trainable(state, state.model).items()}
    groups = state.optimization.optimizer.param_groups
    return [[names.get(parameter) for parameter in group["params"]] for group in groups]


def trainable(state: State, model: nn.Module) -> dict[str, Tensor]:
    """The tensors that an optimizer may hold, each under a name that a later start knows too."""
    registered = {
        f"registered/{name}/{place}": tensor
        for name, entry in state.registry.items()
        for place, tensor in enumerate(tensors_of(entry.target))
    }
    return {**registered, **weights.parameters(model)}


class Schedule(Part):
    name = "schedule"

    def read(self, state: State) -> Encoded:
        scheduler = state.optimization.scheduler
        encoded = Encoded.of(scheduler and scheduler.state_dict(), self.name)
        encoded.notes["last_rates"] = state.optimization.last_rates
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        state.optimization.last_rates = checkpoint.state.get("last_rates")
        if state.optimization.scheduler is not None:
            state.optimization.scheduler.load_state_dict(checkpoint.part(self.name))


class Scaler(Part):
    name = "scaler"

    def read(self, state: State) -> Encoded:
        scale = state.optimization.loss_scale
        return Encoded.of(scale and vars(scale), self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        if state.optimization.loss_scale is not None:
            state.optimization.loss_scale = LossScale(**checkpoint.part(self.name))


class SavedProgress(Part):
    """It is read before the state is built, since the task decides the model."""

    name = "progress"
    layout = Layout(fingerprinted=False)
    for_prediction = True

    def read(self, state: State) -> Encoded:
        progress = state.progress
        encoded = Encoded.of(progress.to_plain(), self.name)
        encoded.notes = {"step": progress.step, "best_step": progress.best_step(state.config)}
        return encoded


class Assets(Part):
    """What `prepare` returned. Training prepares them again; `load` and a later run read these."""

    name = "assets"
    layout = Layout(fingerprinted=False)  # they are in the identity
    for_prediction = True

    def __init__(self) -> None:
        self._encoded: Encoded | None = None  # once: a large vocabulary would hold up each save

    def read(self, state: State) -> Encoded:
        if self._encoded is None:
            self._encoded = Encoded.of(scope_of(state.trainer).assets, self.name)
        return self._encoded


# In the order of loading. A registered module may be within the model, whose own values come last.
PARTS: list[type[Part]] = [
    Generators,
    Registered,
    Weights,
    Buffers,
    Moments,
    Schedule,
    Scaler,
    Consolidation,
    SavedProgress,
    SavedOrders,
    Attributes,
    Assets,
]
