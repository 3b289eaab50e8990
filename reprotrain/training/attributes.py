"""State that nobody declared: the attributes that training has changed.

A hook that lowers a dropout rate, or a loss that counts its calls, keeps state in a plain
attribute. A resume would build that anew, at its first value. So the attributes of the trainer, the
data sets and the model's layers are noted when the state is built, and each checkpoint holds those
that have changed since. What it cannot hold it names, so that a resume knows to look further.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ReprotrainError
from ..program import code
from ..program.holders import ABSENT, WHOLE, Holder, Names, Stateful, is_same_value
from ..program.memory import Memory
from ..state import pruning
from ..state.encoding import decode, encode
from ..state.registry import GENERATORS, Entry
from ..state.snapshot import Encoded, Layout
from ..storage.checkpoint import Checkpoint
from ..torch_private import MODULE_STRUCTURE
from .data import Data
from .protocol import scope_of
from .state import Part, State
from .surroundings import MODEL, around_state, iterators_in_use, names_in_training

# A list that grows with the run would be in each checkpoint, so the cost would be quadratic.
MOST_ITEMS = 1_000
_MUTABLE = (list, dict, set, collections.deque, Tensor, np.ndarray)

Change = tuple[Holder, Any]  # and the name within it


class Attributes(Part):
    name = "attributes"
    layout = Layout(fingerprinted=False)  # it may hold a time. What matters shows in the journal
    for_prediction = True

    def __init__(self) -> None:
        self.data: Data | None = None
        self.built = Memory()
        self.from_earlier_tasks: dict[tuple[str, Any], Any] = {}  # values, by path and name
        self.left_to_the_loop: set[str] = set()  # paths that the body of the user's loop changes
        self.steering: set[str] = set()  # those of them that training seems to read

    def watch(self, state: State, data: Data | None) -> None:
        """Note the attributes as built. Without `data`, the state has only its model to itself."""
        self.data, self.built = data, around_state(state, data)

    def leave_task(self) -> None:
        """The trainer's attributes outlive the model, and so must the list of their changes."""
        self.from_earlier_tasks = {
            (holder.path, name): holder.value_of(name)
            for holder, name in self._changes()
            if not _is_models(holder)
        }

    def written(self) -> set[str]:
        return {holder.path for holder, name in self._changes() if name is WHOLE}

    @contextlib.contextmanager
    def in_the_users_loop(self, state: State) -> Iterator[None]:
        """A resume runs the body again for each finished epoch, so its changes are not saved."""
        before = around_state(state, self.data)
        try:
            yield
        finally:
            changes = [(h, name) for h in before.changed() for name in h.names_changed()]
            mentioned = names_in_training(before) if changes else set()
            for holder, name in changes:
                self.left_to_the_loop.add(holder.path_of(name))
                if name in mentioned or (holder.name in mentioned and holder.path != "self"):
                    self.steering.add(holder.path_of(name))
            scope_of(state.trainer).untrained.leave_alone(changes)

    def read(self, state: State) -> Encoded:
        tensors: dict[str, Tensor] = {}
        entries, unsaved, met = [], iterators_in_use(self.built), set(self.built.seen)
        for holder, name in self._changes():
            path, value = holder.path_of(name), holder.value_of(name)
            if _is_models(holder) and holder.name in MODULE_STRUCTURE:
                if pruning.unpruned(holder.kept) != pruning.unpruned(holder.read()):
                    unsaved.append(f"the layers or hooks of {holder.path.rpartition('.')[0]}")
            elif path not in self.left_to_the_loop:
                try:
                    entries.append(_entry(holder, name, value, met, tensors))
                except ReprotrainError:
                    unsaved += [path] if _may_be_state(value) else []
        tree = {
            "changed": entries,
            "on_device": [name for name, tensor in tensors.items() if not tensor.is_cpu],
            "unsaved": sorted(set(unsaved)),
            "shared": self._shared_and_changed(),
            "steering": sorted(self.steering),
        }
        return Encoded(tree, tensors)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        if not checkpoint.has(self.name):
            return
        tree, tensors = checkpoint.tree(self.name), checkpoint.tensors(self.name)
        tensors |= {name: tensors[name].to(state.device) for name in tree["on_device"]}
        self.steering = set(tree["steering"])
        holders = {holder.path: holder for holder in self._own(state)}
        for entry in tree["changed"]:
            if (holder := holders.get(entry["path"])) is not None:
                _write(holder, entry, tensors)

    def _own(self, state: State) -> Iterator[Holder]:
        scope = scope_of(state.trainer)
        trainers = (scope.original or scope).untrained.memory.seen  # such as a shared backbone
        for holder in self.built.holders:
            is_mine = _is_models(holder) and id(holder.target) not in trainers
            if is_mine or (holder.root is not None and self.data is not None):
                yield holder

    def _shared_and_changed(self) -> list[str]:
        """Globals and closures. Other runs may use them too, so they are only named."""
        shared = (holder for holder in self.built.holders if holder.root is None)
        changed = (h for h in shared if not h.path.startswith("self") and not h.holds(h.kept))
        paths = {path for holder in changed for path in holder.paths_changed()}
        return sorted(paths - self.left_to_the_loop)

    def _changes(self) -> Iterator[Change]:
        earlier = collections.defaultdict[str, dict[Any, Any]](dict)
        for (path, name), value in self.from_earlier_tasks.items():
            earlier[path][name] = value
        for holder in self.built.holders:
            if holder.root is not None:
                names = [] if holder.holds(holder.kept) else holder.names_changed()
                for name, value in earlier.get(holder.path, {}).items():
                    # Unless this task's `build_` methods have set it anew.
                    if name not in names and is_same_value(value, holder.value_of(name)):
                        names.append(name)
                yield from ((holder, name) for name in names)


def stored_list(checkpoint: Checkpoint, key: str) -> list[Any]:
    """One of the part's lists: `changed`, `unsaved`, `shared` or `steering`."""
    return list(checkpoint.tree(Attributes.name)[key]) if checkpoint.has(Attributes.name) else []


def _is_models(holder: Holder) -> bool:
    return holder.root is not None and holder.root.partition(".")[0] == MODEL


def _entry(
    holder: Holder, name: Any, value: Any, met: set[Any], tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Raises if a checkpoint cannot hold the value. `met` has the ids of all known objects."""
    entry = {"path": holder.path} | ({} if name is WHOLE else {"name": name})
    if value is ABSENT:
        return entry
    if isinstance(holder, Stateful):
        value = Entry(value).read()
    else:
        if name is not WHOLE and isinstance(value, _MUTABLE) and id(value) in met:
            raise ReprotrainError("It is another name for an object, and a copy would not follow.")
        if _count(value, MOST_ITEMS) > MOST_ITEMS:
            raise ReprotrainError("It has too many items.")
        met.add(id(value))
    own = dict(tensors)
    entry["value"] = encode(value, f"{Attributes.name}/{holder.path_of(name)}", own)
    tensors.update(own)
    return entry


def _write(holder: Holder, entry: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    value = decode(entry["value"], tensors) if "value" in entry else ABSENT
    if "name" not in entry:
        Entry(holder.target).write(value)
    elif isinstance(holder, Names):
        holder.assign(entry["name"], value)


def _count(value: Any, most: int, depth: int = 0) -> int:
    """The items in nested containers. It stops counting above `most`, or at a cycle."""
    if depth > 20:
        return most + 1
    if not isinstance(value, list | tuple | set | frozenset | dict | collections.deque):
        return 1
    count = 0
    for item in value.values() if isinstance(value, dict) else value:
        if (count := count + max(1, _count(item, most - count, depth + 1))) > most:
            break
    return count


def _may_be_state(value: Any) -> bool:
    """Not so a library's logger, open file or progress bar."""
    kinds = (*_MUTABLE, *GENERATORS, tuple, bytearray, nn.Module, Optimizer, Iterator)
    is_file = hasattr(value, "fileno")
    return (
        (isinstance(value, kinds) and not is_file)
        or callable(value)
        or code.is_users_class(type(value))
    )
