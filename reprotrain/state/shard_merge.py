"""State that a forward pass changes, under a rule that cannot depend on placement.

On one process, BatchNorm's second shard would start from the statistics that the first left. On
two it would not. So each shard sees the state as the step began, and the shards' results are then
merged in shard order. A buffer or a parameter takes what the shards agree on, or what only one has
written. Else the mean is right for a moving average, and wrong for a queue or a sum, which are
refused. All other state needs the merge that it was registered with.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ReprotrainError
from ..gpu.transfers import Later
from ..model import weights
from ..program.registered import Entry, Registry
from ..torch_private import buffer_table

_MOST_FROZEN = 1 << 28  # bytes of frozen parameters that may be copied in each step
_NOTICEABLE = 1e-5  # a share that rounding does not explain
Changes = dict[str, Any]
Equal = Callable[[Tensor, Tensor], bool]


class _Buffer(Entry):
    def __init__(self, module: nn.Module, name: str, device: torch.device, merge: Any) -> None:
        super().__init__(module, merge or ("mean" if name.startswith(weights.RUNNING) else None))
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

    def __init__(
        self, model: nn.Module, registry: Registry, device: torch.device, with_frozen: bool
    ) -> None:
        frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
        self.device, self.with_frozen = device, with_frozen and frozen <= _MOST_FROZEN
        self.entries: dict[str, Entry] = {}
        self.start: dict[str, Any] = {}
        self.has_merges = any(callable(entry.merge) for entry in registry.values())
        roots, done = {"model": model}, set[nn.Module]()
        merges = {id(entry.target): entry.merge for entry in registry.values()}
        for name, entry in registry.items():
            if isinstance(entry.target, nn.Module) and not callable(entry.merge):
                roots[name] = entry.target
                merges |= {id(each): entry.merge for each in entry.target.modules() if entry.merge}
            else:
                self.entries[f"state '{name}'"] = entry
                done.update(entry.target.modules() if isinstance(entry.target, nn.Module) else ())
        for prefix, root in roots.items():
            for path, module in root.named_modules(done, prefix):
                self._add(path, module, merges)

    def _add(self, path: str, module: nn.Module, merges: Mapping[int, Any]) -> None:
        for name, buffer in buffer_table(module).items():
            merge = merges.get(id(buffer)) or merges.get(id(module))
            self.entries[f"buffer {path}.{name}"] = _Buffer(module, name, self.device, merge)
        # An embedding with `max_norm` shortens each row that it looks up.
        renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        for name, parameter in module.named_parameters(path, recurse=False):
            if renorms or (self.with_frozen and not parameter.requires_grad):
                self.entries[f"parameter {name}"] = Entry(parameter)
        if weights.has_extra_state(module):
            self.entries[f"extra state {path}.get_extra_state()"] = _ExtraState(module)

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
            if callable(entry.merge):
                entry.write(entry.merge(start, states))
            elif len(states) == 1:
                entry.write(states[0])
            elif entry.merge or name.startswith(("buffer", "parameter")):
                entry.write(self._merge_tensors(name, states, [n for n, _ in shards]))
            else:
                raise no_merge(name)

    def in_dispute(self, shards: Sequence[Changes]) -> dict[str, Tensor]:
        """Find the float buffers that lack a merge and differ by shard, as the first left them."""
        found = {}
        for name in dict.fromkeys(name for changes in shards for name in changes):
            entry, start = self.entries[name], self.start[name]
            states = [changes.get(name, start) for changes in shards]
            is_open = isinstance(entry, _Buffer) and not entry.merge
            if (
                is_open
                and all(_is_float_like(s, start) for s in states)
                and not self._agree(states)
            ):
                found[name] = states[0]
        return found

    def forgets(self, name: str, usual: Tensor, compute: Callable[[], object]) -> bool:
        """Tell a moving average from a sum or a queue: each element keeps a part of its past.

        `compute` has left `usual` in the buffer, and now does the same from other starts.
        """
        start = self.start[name]
        for shift in (1 + start.abs(), -1 - start.abs()):
            self.entries[name].write(start + shift)
            compute()
            found = self.rewind().get(name)
            kept = (found - usual) / shift if _is_float_like(found, usual) else shift * 0
            if not ((kept > _NOTICEABLE) & (kept < 1 - _NOTICEABLE)).all():
                return False
        return True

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

    def _merge_tensors(self, name: str, states: list[Any], examples: list[int]) -> Any:
        if not all(isinstance(each, Tensor | None) for each in states):
            raise no_merge(name)
        states = [None if each is None else each.to(self.device) for each in states]
        start, first = self.start[name], states[0]
        if self._agree(states):
            return first
        if any(each is None or each.shape != first.shape for each in states):
            raise no_merge(name)
        if self.entries[name].merge and first.is_floating_point():
            total = sum(each.double() * n for each, n in zip(states, examples, strict=True))
            return torch.as_tensor(total / sum(examples)).to(first.dtype)
        if start is None or start.shape != first.shape:
            raise no_merge(name)
        merged, may_repeat = start, name.startswith("parameter")  # in a buffer it may be a count
        for each in states:
            is_written = each != start
            if (is_written & (merged != start) & ((merged != each) | (not may_repeat))).any():
                raise no_merge(name)
            merged = torch.where(is_written, each, merged)
        return merged


def _is_float_like(value: Any, other: Any) -> TypeGuard[Tensor]:
    are_tensors = isinstance(value, Tensor) and isinstance(other, Tensor)
    return are_tensors and value.is_floating_point() and value.shape == other.shape


def no_merge(name: str) -> ReprotrainError:
    owner = name.split()[-1].rpartition(".")[0] if not name.startswith("state") else "..."
    return ReprotrainError(
        f"The loss changes the {name}, and no rule says how to combine the shards' changes. "
        f'Give one as the model is built: self.register("name", {owner}, merge="mean") suits a '
        "moving average. A sum or a queue needs merge=lambda start, states: ..., which returns the "
        "new state from the old and each shard's. Or change it in a hook, or set trainer.shards=1."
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
