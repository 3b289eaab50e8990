"""State that a forward pass changes, under a rule that cannot depend on placement.

On one process, BatchNorm's second shard would start from the statistics that the first left. On
two it would not. So each shard sees the state as the step began, and the shards' results are then
merged in shard order. A buffer or a parameter takes what the shards agree on, or what only one has
written. Else the mean is right for a moving average, and wrong for a queue or a sum, which are
refused. All other state needs the merge that it was registered with.
"""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import slices
from ..errors import ReprotrainError
from ..gpu.transfers import Later, on_host
from ..model import weights
from ..program.registered import Entry, Registry
from ..program.replay_buffer import Additions, ReplayBuffer
from ..torch_private import buffer_table

_MOST_COPIED = 1 << 28  # bytes of parameters that may be copied in each step
_NOTICEABLE = 1e-5  # a share that rounding does not explain
_TELLING = 4  # examples. A count of calls may well be a multiple of fewer
Changes = dict[str, Any]
Trial = Callable[[str], bool]  # tells whether the buffer of a name is a moving average
Equal = Callable[[Tensor, Tensor], bool]


class _Buffer(Entry):
    def __init__(self, module: nn.Module, name: str, device: torch.device, merge: Any) -> None:
        is_a_norms = name in (*weights.STATISTICS, "num_batches_tracked")
        super().__init__(module, merge or ("mean" if is_a_norms else None))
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
    """Undoes each shard's changes. Call `begin`, `put_aside` after each, `merge`, and `end`."""

    def __init__(
        self, model: nn.Module, registry: Registry, device: torch.device, with_weights: bool
    ) -> None:
        # The parameters that count as buffers do: the smallest, as many as may be copied.
        whole = itertools.filterfalse(slices.is_sliced, model.parameters() if with_weights else ())
        by_size = sorted(whole, key=lambda p: p.nbytes)
        totals = itertools.accumulate(parameter.nbytes for parameter in by_size)
        self.copied = {p for p, total in zip(by_size, totals, strict=True) if total <= _MOST_COPIED}
        self.device = device
        self.entries: dict[str, Entry] = {}
        self.start: dict[str, Any] = {}
        self.replay_buffers: list[ReplayBuffer] = []
        roots, done = {"model": model}, set[nn.Module]()
        merges = {id(entry.target): entry.merge for entry in registry.values()}
        for name, entry in registry.items():
            if isinstance(entry.target, nn.Module) and not callable(entry.merge):
                roots[name] = entry.target
                merges |= {id(each): entry.merge for each in entry.target.modules() if entry.merge}
            elif isinstance(entry.target, ReplayBuffer):
                self.entries[f"state '{name}'"] = Additions(entry.target)
                self.replay_buffers.append(entry.target)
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
            if renorms or parameter in self.copied or merges.get(id(module)):
                self.entries[f"parameter {name}"] = Entry(parameter, merges.get(id(module)))
        if weights.has_extra_state(module):
            self.entries[f"extra state {path}.get_extra_state()"] = _ExtraState(module)

    def begin(self) -> None:
        for each in self.replay_buffers:
            each.log = []
        self.start = copied(self._read())

    def end(self) -> None:
        for each in self.replay_buffers:
            each.log = None

    def rewind(self) -> Changes:
        """Put back the state of `begin`, and return what had changed."""
        return self._undone(changes_between(self.start, self._read(), equal))

    def put_aside(self, shards: int) -> Later[Changes]:
        """Rewind, for a caller that needs the changes only after so many shards."""
        return Later(self.rewind, at_once=True)

    def merge(self, shards: Sequence[tuple[int, Changes]], is_average: Trial) -> None:
        """Apply the (examples, changes) of each shard that was computed, in shard order."""
        merged, examples = {}, [count for count, _ in shards]
        for name, start in self.start.items():
            if any(name in changes for _, changes in shards):
                states = [_whole(start, changes.get(name, start)) for _, changes in shards]
                merged[name] = self._merged(name, states, examples, is_average)
        for name, state in merged.items():  # only now, since a trial rewinds
            self.entries[name].write(state)

    def forgets(self, name: str, compute: Callable[[], object]) -> bool:
        """Tell a moving average from a sum or a queue: what it writes keeps a part of its past."""
        start, ends = self.start[name], []
        shift = 1 + start.abs()
        for sign in (-1, 0, 1):
            self.entries[name].write(start + sign * shift)
            compute()
            ends.append(self.rewind().get(name, start))
        kept = torch.stack(ends).diff(dim=0) / shift
        is_untouched = (ends[1] == start) & ((kept - 1).abs() < _NOTICEABLE).all(0)
        forgets = ((kept > _NOTICEABLE) & (kept < 1 - _NOTICEABLE)).all(0)
        return bool(forgets.any() and (forgets | is_untouched).all())

    def _read(self) -> dict[str, Any]:
        return {name: entry.read() for name, entry in self.entries.items()}

    def _undone(self, changes: Changes) -> Changes:
        kept: Changes = copied(changes)
        for name in changes:
            self.entries[name].write(copied(self.start[name]))
        return kept

    def _agree(self, buffers: list[Tensor | None]) -> bool:
        return all(same(buffers[0], other) for other in buffers[1:])

    def _merged(self, name: str, states: list[Any], examples: list[int], is_average: Trial) -> Any:
        entry, start = self.entries[name], self.start[name]
        if callable(entry.merge):
            return entry.merge(start, states)
        if len(states) == 1:
            return states[0]
        if not (entry.merge or name.startswith(("buffer", "parameter"))):
            raise no_merge(name)
        states = [each.to(self.device) if isinstance(each, Tensor) else each for each in states]
        if self._agree(states) and (entry.merge or not _counts(start, states[0], examples[0])):
            return states[0]
        if len({each.shape if isinstance(each, Tensor) else None for each in (start, *states)}) > 1:
            raise no_merge(name)
        is_buffer = isinstance(entry, _Buffer)
        if not entry.merge and (union := _union(start, states, not is_buffer)) is not None:
            return union
        is_float = isinstance(start, Tensor) and start.is_floating_point()
        if not (is_float and (entry.merge or (is_buffer and is_average(name)))):
            raise no_merge(name)
        total = sum(each.double() * n for each, n in zip(states, examples, strict=True))
        return torch.as_tensor(total / sum(examples)).to(states[0].dtype)


def _counts(start: Any, end: Any, examples: int) -> bool:
    """Tell whether a number has grown with a shard's examples, and so stands for a sum."""
    if examples < _TELLING or not all(
        isinstance(t, Tensor) and t.numel() == 1 for t in (start, end)
    ):
        return False
    return (on_host(end).item() - on_host(start).item()) % examples == 0


def _union(start: Tensor, states: list[Tensor], may_repeat: bool) -> Tensor | None:
    """Join what shards have written to a part each. Return None if they have met in an element."""
    union = start
    for each in states:
        is_written = each != start
        clashes = is_written & (union != start) & ((union != each) | (not may_repeat))
        if clashes.any() or (is_written.all() and not may_repeat):
            return None
        union = torch.where(is_written, each, union)
    return union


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
