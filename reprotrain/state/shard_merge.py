"""State that a forward pass changes, under a rule that cannot depend on placement.

On one process, BatchNorm's second shard would start from the statistics that the first left. On
two it would not. So each shard sees the state as the step began, and the shards' results are then
merged in shard order: float buffers by their mean weighted by examples, integer buffers only if
they agree, and all else by the merge that it was registered with.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ReprotrainError
from ..gpu.transfers import Later
from ..model import weights
from ..program.registered import Entry, Registry
from ..torch_private import buffer_table

Changes = dict[str, Any]
Equal = Callable[[Tensor, Tensor], bool]


class _Buffer(Entry):
    def __init__(self, module: nn.Module, name: str, device: torch.device) -> None:
        super().__init__(module)
        self.name, self.device = name, device

    def read(self) -> Tensor | None:
        buffer: Tensor | None = buffer_table(self.target)[self.name]
        return None if buffer is None else buffer.detach()

    def write(self, state: Tensor | None) -> None:
        weights.set_buffer(self.target, self.name, state, self.device)


class _ExtraState(Entry):
    def read(self) -> Any:
        return self.target.get_extra_state()

    def write(self, state: Any) -> None:
        self.target.set_extra_state(state)


class _Items(dict[Any, Any]):
    """Holds the changed items of a dict. The rest need not travel between processes."""


class ForwardState:
    """Undoes each shard's changes. Call `begin`, `put_aside` after each shard, then `merge`."""

    def __init__(self, model: nn.Module, registry: Registry, device: torch.device) -> None:
        self.device = device
        self.entries: dict[str, Entry] = {f"state '{k}'": entry for k, entry in registry.items()}
        owned = {
            id(module)
            for entry in registry.values()
            if entry.merge and isinstance(entry.target, nn.Module)
            for module in entry.target.modules()
        }
        for key, (module, name) in weights.buffer_slots(model).items():
            if id(module) not in owned:
                self.entries[f"buffer '{key}'"] = _Buffer(module, name, device)
        for path, module in model.named_modules():
            has_extra = type(module).get_extra_state is not nn.Module.get_extra_state
            if has_extra and id(module) not in owned:
                self.entries[f"extra state of '{path or 'the model'}'"] = _ExtraState(module)
        self.has_merges = any(entry.merge for entry in registry.values())
        self.start: dict[str, Any] = {}

    def include_renormed_tables(self, model: nn.Module) -> None:
        """Also watch embeddings with `max_norm`, which shorten each row that they look up."""
        for path, module in model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                self.entries[f"table '{path}'"] = Entry(module.weight)

    def begin(self) -> None:
        self.start = copied(self._read())

    def rewind(self) -> Changes:
        """Put back the state of `begin`, and return what had changed."""
        return self._undone(changes_between(self.start, self._read(), equal))

    def put_aside(self, shards: int) -> Later[Changes]:
        """Rewind, for a caller that needs the changes only after so many shards."""
        return Later(self.rewind, at_once=True)

    def merge(self, shards: Sequence[tuple[int, Changes]]) -> None:
        """Apply the (examples, changes) of each shard that was computed, in shard order."""
        for name, start in self.start.items():
            if not any(name in changes for _, changes in shards):
                continue
            entry = self.entries[name]
            states = [_whole(start, changes.get(name, start)) for _, changes in shards]
            if entry.merge:
                entry.write(entry.merge(start, states))
            elif isinstance(entry, _Buffer):
                entry.write(self._merge_buffers(name, states, [n for n, _ in shards]))
            else:
                raise ReprotrainError(
                    f"The {name} changes while the loss is computed, and with several shards there "
                    "is no rule to combine their changes. Register it with merge=..., change it in "
                    "a hook, or set shards=1. For random draws, use torch's global generator."
                )

    def apply(self, changes: Changes) -> None:
        """Apply the changes of a step's one shard, which need no rule."""
        for name, change in changes.items():
            self.entries[name].write(_whole(self.start[name], change))

    def _read(self) -> dict[str, Any]:
        return {name: entry.read() for name, entry in self.entries.items()}

    def _undone(self, changes: Changes) -> Changes:
        kept: Changes = copied(changes)
        for name in changes:
            self.entries[name].write(copied(self.start[name]))
        return kept

    def _agree(self, buffers: list[Tensor | None]) -> bool:
        return all(same(buffers[0], other) for other in buffers[1:])

    def _merge_buffers(self, name: str, buffers: list[Any], examples: list[int]) -> Tensor | None:
        buffers = [None if buffer is None else buffer.to(self.device) for buffer in buffers]
        first: Tensor | None = buffers[0]
        if self._agree(buffers):
            return first
        if first is not None and all(
            b is not None and b.is_floating_point() and b.shape == first.shape for b in buffers
        ):
            total = sum(b.double() * n for b, n in zip(buffers, examples, strict=True))
            return torch.as_tensor(total / sum(examples)).to(first.dtype)
        raise ReprotrainError(
            f"The shards of this step leave different values in the {name}, and only float buffers "
            "of one shape are averaged. Register its module with merge=..., or set shards=1."
        )


def changes_between(starts: Mapping[str, Any], states: Mapping[str, Any], equal: Equal) -> Changes:
    changes: Changes = {}
    for name, start in starts.items():
        now = states[name]
        if isinstance(now, dict) and isinstance(start, dict) and list(now) == list(start):
            if items := _Items({k: v for k, v in now.items() if not same(v, start[k], equal)}):
                changes[name] = items
        elif not same(now, start, equal):
            changes[name] = now
    return changes


def equal(a: Tensor, b: Tensor) -> bool:
    """Compare two tensors of one shape and dtype, NaN being equal to NaN."""
    if a.is_sparse:
        a, b = a.coalesce(), b.coalesce()
        return same(a.indices(), b.indices()) and same(a.values(), b.values())
    if torch.equal(a, b):
        return True
    return bool(a.isnan().any()) and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def same(a: Any, b: Any, equal: Equal = equal) -> bool:
    """Tell whether two states are equal, NaN being equal to NaN."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and equal(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key], equal) for key in a)
    if isinstance(a, Sequence) and not isinstance(a, str | bytes):
        return len(a) == len(b) and all(same(x, y, equal) for x, y in zip(a, b, strict=True))
    return bool(a == b or (a != a and b != b))


def _whole(start: Any, change: Any) -> Any:
    if not isinstance(change, _Items):
        return change
    state = copy.copy(start)
    for key, value in change.items():
        state[key] = value
    return state


def copied(state: Any) -> Any:
    """Return a deep copy whose tensors have no autograd history."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if isinstance(state, dict):
        result = copy.copy(state)
        for key, value in state.items():
            result[key] = copied(value)
        return result
    return [copied(item) for item in state] if type(state) is list else copy.deepcopy(state)
