"""The parts that every run has: weights, buffers, the optimizer, the counters, the assets.

`training/parts.py` lists them beside the optional ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..determinism.keys import generator_states
from ..errors import ReprotrainError
from ..model import pruning, weights
from ..optim.clipping import LossScale
from ..optim.optimization import ONLY, Optimization, by_name, one_or_all
from ..optim.optimizers import parameters_of, regroup, take_moments
from ..program.registered import Entry, tensors_of
from ..program.replay_buffer import ReplayBuffer
from ..program.user_calls import overrides, scope_of
from ..storage.checkpoint import Checkpoint
from ..storage.encoding import decode
from ..storage.snapshot import Encoded, Layout
from .averaging import final_weights
from .state import Part, State


class Generators(Part):
    """Saves the RNG states for readers of the format. None is loaded: each call is keyed anew."""

    name = "generators"
    layout = Layout(fingerprinted=False)

    def read(self, state: State) -> Encoded:
        return Encoded.of(generator_states(state.device), self.name)


class Registered(Part):
    """Saves what the user has declared with `self.register`. Of a buffer, only its digest."""

    name = "registered"
    for_prediction = True

    def read(self, state: State) -> Encoded:
        encoded = self._live(state)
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

    def _live(self, state: State) -> Encoded:
        buffers = _replay_buffers(state)
        values = {
            name: buffers[name].digest() if name in buffers else state.registry[name].read()
            for name in sorted(state.registry)
        }
        return Encoded.of(values, self.name)

    def _stored(self, state: State, checkpoint: Checkpoint) -> dict[str, Any]:
        is_final = not state.optimizations  # such a state only predicts
        read = final_weights if is_final else Checkpoint.tensors
        tensors = read(checkpoint, self.name)
        # A CPU's checkpoint cannot tell which bytes belong on a GPU, but the new objects can.
        built = self._live(state).tensors if tensors else {}
        bytes_on_gpu = {k for k, t in built.items() if t.is_cuda and t.dtype == torch.uint8}
        for name in {*checkpoint.state["on_device"], *(bytes_on_gpu & tensors.keys())}:
            tensors[name] = tensors[name].to(state.device)
        stored, apart = decode(checkpoint.tree(self.name), tensors), _replay_buffers(state)
        return {name: value for name, value in stored.items() if name not in apart}


class ReplayBuffers(Part):
    """Saves the examples. The fingerprint has each buffer's digest, and so need not read them."""

    name = "replay"
    layout = Layout(own_file=True, fingerprinted=False)
    for_prediction = True

    def read(self, state: State) -> Encoded | None:
        states = {name: each.state_dict() for name, each in _replay_buffers(state).items()}
        return Encoded.of(states, self.name) if states else None

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        if (buffers := _replay_buffers(state)) and checkpoint.has(self.name):
            for name, stored in checkpoint.part(self.name).items():
                if name in buffers:
                    buffers[name].load_state_dict(stored)

    def inherit(self, state: State, parent: Checkpoint) -> None:
        self.load(state, parent)


def _replay_buffers(state: State) -> dict[str, ReplayBuffer]:
    targets = {name: entry.target for name, entry in state.registry.items()}
    return {name: each for name, each in targets.items() if isinstance(each, ReplayBuffer)}


class Weights(Part):
    """Saves the dense tensors of the model's `state_dict`, under their own names."""

    name = "model"
    layout = Layout(own_file=True)
    for_prediction = True

    def read(self, state: State) -> Encoded:
        encoded = Encoded.named(weights.read(state.model)[0])
        encoded.notes["masked"] = pruning.masked(state.model)
        named = state.model.named_parameters(remove_duplicate=False)
        encoded.frozen = {weights.plain(name) for name, p in named if not p.requires_grad}
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        pruning.add_masks(state.model, checkpoint.state["masked"])
        is_final = not state.optimizations  # such a state only predicts
        weights.write(state.model, model_state(checkpoint, is_final), state.device)


class Buffers(Part):
    """Saves the rest of the model's state, and which parameters are frozen."""

    name = "buffers"
    for_prediction = True

    def read(self, state: State) -> Encoded:
        frozen = [k for k, p in weights.parameters(state.model).items() if not p.requires_grad]
        encoded = Encoded.of({"values": weights.read(state.model)[1], "frozen": frozen}, self.name)
        encoded.frozen = set(encoded.tensors)  # masks and tables of positions, as a rule
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        frozen = checkpoint.tree(self.name)["frozen"]  # the values came with the weights
        for name, parameter in weights.parameters(state.model).items():
            parameter.requires_grad_(name not in frozen)


def model_state(checkpoint: Checkpoint, is_final: bool = False) -> dict[str, Any]:
    """Return both parts of the model as one, since a strict load needs all names at once."""
    values: dict[str, Any] = checkpoint.part(Buffers.name)["values"]
    return (final_weights(checkpoint) if is_final else checkpoint.tensors(Weights.name)) | values


class OptimizerState(Part):
    """Saves the optimizer's `state_dict`, or each one's under its name."""

    name = "optimizer"
    layout = Layout(own_file=True)

    def read(self, state: State) -> Encoded:
        def moments(each: Optimization) -> dict[str, Any]:
            return {"kind": type(each.optimizer).__name__, **each.optimizer.state_dict()}

        encoded = Encoded.of(_of_each(state, moments), self.name)
        # A `state_dict` only numbers the parameters, and training may have added some.
        groups = _of_each(state, lambda each: group_names(state, each.optimizer))
        names = [name for name in state.optimizations if name != ONLY]
        encoded.notes = {"parameter_groups": groups, "optimizers": names}
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        names = [name for name in state.optimizations if name != ONLY]
        if (stored := checkpoint.state["optimizers"]) != names:
            raise ReprotrainError(
                f"{checkpoint.path} holds {stored or 'one optimizer'}, but build_optimizer() "
                f"returns {names or 'one optimizer'}."
            )
        built = [] if overrides(state.trainer, "build_optimizer") else state.optimized()
        for each, groups in _paired(state, checkpoint.state["parameter_groups"]):
            if groups:
                regroup(each.optimizer, groups, trainable(state, state.model))
        for each, moments in _paired(state, checkpoint.part(self.name)):
            Entry(each.optimizer).write(moments)
        taken = set(state.optimized())  # a release's default optimizer lacked the held modules
        state.optimization.optimizer.param_groups[0]["params"] += [
            p for p in built if p not in taken
        ]

    def inherit(self, state: State, parent: Checkpoint) -> None:
        """Take over the moments. The rate and other settings stay this run's."""
        if not state.config.trainer.init_optimizer:
            return
        is_one = not parent.state["optimizers"]
        theirs = by_name(parent.part(self.name), is_one) if parent.has(self.name) else {}
        for name, each in state.optimizations.items():
            stored = theirs.get(name, {"kind": "no optimizer", "param_groups": []})
            old = stored["kind"], sum(len(group["params"]) for group in stored["param_groups"])
            new = type(each.optimizer).__name__, len(parameters_of(each.optimizer))
            if old != new:
                raise ReprotrainError(
                    f"trainer.init_optimizer: {name and name + ': '}the parent has {old[0]} over "
                    f"{old[1]} tensors, and this run {new[0]} over {new[1]}. Set it to false."
                )
            take_moments(each.optimizer, stored["state"])


def _of_each(state: State, read: Callable[[Optimization], Any]) -> Any:
    return one_or_all({name: read(each) for name, each in state.optimizations.items()})


def _paired(state: State, stored: Any) -> list[tuple[Optimization, Any]]:
    """Pair each optimization with its share of what `_of_each` gave."""
    shares = by_name(stored, ONLY in state.optimizations)
    return [(each, shares[name]) for name, each in state.optimizations.items()]


def group_names(state: State, optimizer: Optimizer) -> list[list[str | None]]:
    """Name the parameters of each of an optimizer's groups."""
    names = {parameter: name for name, parameter in trainable(state, state.model).items()}
    return [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]


def trainable(state: State, model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that an optimizer may hold, under names that a later start knows too."""
    registered = {
        f"registered/{name}/{place}": tensor
        for name, entry in state.registry.items()
        for place, tensor in enumerate(tensors_of(entry.target))
    }
    return {**registered, **weights.parameters(model)}


class Schedule(Part):
    name = "schedule"

    def read(self, state: State) -> Encoded:
        states = _of_each(state, lambda each: each.scheduler and each.scheduler.state_dict())
        return Encoded.of(states, self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        for each, stored in _paired(state, checkpoint.part(self.name)):
            if each.scheduler is not None:
                each.scheduler.load_state_dict(stored)


class Scaler(Part):
    name = "scaler"

    def read(self, state: State) -> Encoded:
        scales = _of_each(state, lambda each: each.loss_scale and vars(each.loss_scale))
        return Encoded.of(scales, self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        for each, stored in _paired(state, checkpoint.part(self.name)):
            if each.loss_scale is not None:
                each.loss_scale = LossScale(**stored)


class SavedProgress(Part):
    """Saves the counters. They are read before the state is built: the task decides the model."""

    name = "progress"
    layout = Layout(fingerprinted=False)
    for_prediction = True

    def read(self, state: State) -> Encoded:
        progress = state.progress
        encoded = Encoded.of(progress.to_plain(), self.name)
        encoded.notes = {"step": progress.step, "best_step": progress.best_step(state.config)}
        return encoded


class Assets(Part):
    """Saves what `prepare` returned, for `load` and for a later run. A resume prepares again."""

    name = "assets"
    layout = Layout(fingerprinted=False)  # they are in the identity
    for_prediction = True

    def __init__(self) -> None:
        self._encoded: Encoded | None = None  # once: a large vocabulary would hold up each save

    def read(self, state: State) -> Encoded:
        if self._encoded is None:
            self._encoded = Encoded.of(scope_of(state.trainer).assets, self.name)
            self._encoded.frozen = set(self._encoded.tensors)
        return self._encoded
