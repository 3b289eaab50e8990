"""The state that a user declares with `Trainer.register`.

Whatever training changes and no checkpoint holds, a resume silently resets. A registered object is
saved, fingerprinted, and loaded back in place, so the user's own references to it stay good.
"""

import collections
import copy
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ReprotrainError
from ..model import weights
from ..storage.encoding import GENERATORS, generator_state, set_generator_state

Merge = Callable[[Any, list[Any]], Any]  # (state as the step began, each shard's state) -> state
HELD = "self."  # begins the name of an attribute that is registered without being asked
_NOT_NOTED = ...  # None is a state like any other
_CONTAINERS = (dict, list, set, collections.deque)


@dataclass
class Entry:
    """Reads and writes one registered object."""

    target: Any
    merge: Merge | Literal["mean"] | None = None
    with_model: bool = False  # made anew by each build_model or build_optimizer
    # An object that outlives the model is put back to this state when a run is opened.
    untrained: Any = _NOT_NOTED

    def read(self) -> Any:
        """Return the object's state, which may share memory with it."""
        target = self.target
        if isinstance(target, nn.Module):
            return dict(collections.ChainMap(*weights.read(target)))
        if hasattr(target, "state_dict"):
            return target.state_dict()
        if isinstance(target, GENERATORS):
            return generator_state(target)
        if isinstance(target, io.IOBase):
            return target.tell()
        return target.detach() if isinstance(target, Tensor) else target

    def write(self, state: Any) -> None:
        """Load a state in place. The object may keep it."""
        target = self.target
        if isinstance(target, nn.Module):
            weights.write(target, state, _device_of(target))
        elif isinstance(target, Optimizer):
            _load_in_place(target, state)
        elif hasattr(target, "state_dict"):
            target.load_state_dict(state)
        elif isinstance(target, io.IOBase):
            target.seek(state)
        elif isinstance(target, GENERATORS):
            set_generator_state(target, state)
        elif isinstance(target, Tensor):
            if target.shape == state.shape:
                target.detach().copy_(state)
            else:
                target.data = state.to(target.device, copy=True)
        elif isinstance(target, np.ndarray):
            target[...] = state
        elif state is not target:
            if isinstance(target, dict):
                state = {key: _in_place(target.get(key), item) for key, item in state.items()}
            elif isinstance(target, list) and isinstance(state, list):
                state = [*map(_in_place, target, state), *state[len(target) :]]
            target.clear()
            fill = target.update if isinstance(target, dict | set) else target.extend
            fill(state)


class Registry(dict[str, Entry]):
    sealed = False  # once training starts, since a resumed run would not know a later entry
    building = False  # while the model and its optimizer are built

    def add(self, name: str, target: Any, merge: Merge | Literal["mean"] | None) -> None:
        if self.sealed:
            raise ReprotrainError(
                f"register('{name}') was called during training. Call it in __init__, prepare "
                "or a build_ method, so that a resumed run has the object to load into."
            )
        stateful = hasattr(target, "state_dict") and hasattr(target, "load_state_dict")
        if not (stateful or isinstance(target, (Tensor, np.ndarray, *GENERATORS, *_CONTAINERS))):
            raise ReprotrainError(
                f"register('{name}') got a {type(target).__name__}, which cannot be loaded in "
                "place. Give an object with state_dict and load_state_dict, a tensor, an array, "
                "a random generator, or a dict, list or set (which may hold plain values)."
            )
        self[name] = Entry(target, merge, self.building)

    def note_untrained(self) -> None:
        """Note each object's untrained state."""
        for entry in self.values():
            if entry.untrained is _NOT_NOTED and not entry.with_model:
                entry.untrained = copy.deepcopy(entry.read())

    def unseal(self, building: bool = False) -> None:
        self.sealed, self.building = False, building

    def reset(self) -> None:
        """Return to the untrained state, dropping what is built with the model."""
        self.unseal()
        self.note_untrained()
        for name, entry in list(self.items()):
            if entry.with_model:
                del self[name]
            else:
                entry.write(copy.deepcopy(entry.untrained))

    def untrained_copy(self, memo: dict[int, Any]) -> "Registry":
        """Copy the objects that outlive the model. `memo` is `deepcopy`'s, and gains the copies."""
        copies = Registry()
        for name, entry in self.items():
            if entry.untrained is not _NOT_NOTED:
                target = copy.deepcopy(entry.target, memo)
                copies[name] = Entry(target, entry.merge, untrained=entry.untrained)
        copies.reset()
        return copies

    def target_ids(self) -> set[int]:
        return {id(entry.target) for entry in self.values()}

    def read(self) -> dict[str, Any]:
        return {name: self[name].read() for name in sorted(self)}

    def inherit(self, states: Mapping[str, Any]) -> None:
        """Take over an earlier task's or run's state, where the names match."""
        for name in (name for name in self if name in states):
            target = self[name].target
            if isinstance(target, nn.Module) and weights.parameters(target):
                weights.inherit(target, states[name], _device_of(target))
            else:
                self[name].write(states[name])


def tensors_of(target: Any) -> list[Tensor]:
    """List the tensors of a registered object that an optimizer could train."""
    if isinstance(target, nn.Module):
        return list(target.parameters())
    return [target] if isinstance(target, Tensor) else []


def _in_place(live: Any, item: Any) -> Any:
    """Return a container's new item. A parameter stays the object that the model trains."""
    if isinstance(live, nn.Parameter) and isinstance(item, Tensor) and live.shape == item.shape:
        live.detach().copy_(item)
        return live
    return item


def _load_in_place(optimizer: Optimizer, stored: dict[str, Any]) -> None:
    """Load an optimizer into its own groups and states, which one that wraps it may share."""
    groups, states = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(stored)
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        olds: list[Any] = [states, *groups]
        for old, new in zip(olds, [optimizer.state, *optimizer.param_groups], strict=True):
            old.clear()
            old.update(new)
        optimizer.param_groups, optimizer.state = groups, states


def _device_of(module: nn.Module) -> torch.device:
    tensors = [*module.parameters(), *module.buffers()]
    return tensors[0].device if tensors else torch.device("cpu")
