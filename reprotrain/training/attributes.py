"""State that nobody declared: the attributes that training has changed.

A hook that lowers a dropout rate, or a loss that counts its calls, keeps state in a plain
attribute. A resume would build that anew, at its first value. So the attributes of the trainer, the
data sets and the model's layers are noted when the state is built, and each checkpoint holds those
that have changed since. What it cannot hold it names, so that a resume knows to look further.
"""

import collections
import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ReprotrainError
from ..program import code
from ..program.holders import ABSENT, WHOLE, Class, Holder, Names, Stateful, is_same_value
from ..program.long_containers import digest_within
from ..program.memory import Memory
from ..program.overwriting import overwritten
from ..state import pruning
from ..state.encoding import decode, encode
from ..state.registry import GENERATORS, Entry, Registry
from ..state.snapshot import Encoded, Layout
from ..storage.checkpoint import Checkpoint
from ..torch_private import MODULE_STRUCTURE
from .data import Data
from .protocol import scope_of
from .state import Part, State
from .surroundings import (
    COMPUTING,
    MODEL,
    OPTIMIZER,
    UNWITNESSED,
    around_state,
    iterators_in_use,
    names_in_training,
)

# A list that grows with the run would be in each checkpoint, so the cost would be quadratic.
MOST_ITEMS = 1_000
_MUTABLE = (list, dict, set, collections.deque, Tensor, np.ndarray)
# The types of what only tells, or measures time. `_Built` is a recipe's cache.
_NO_STATE = re.compile(
    r"(_csv|datetime|logging|loguru|matplotlib|mlflow|rich|tqdm|wandb|reprotrain)\..*"
    r"|.*(Logger|Writer|Executor|Thread|Timer)"
)

Change = tuple[Holder, Any]  # and the name within it


class Attributes(Part):
    name = "attributes"
    layout = Layout(fingerprinted=False)  # it may hold a time. What matters shows in the journal
    for_prediction = True

    def __init__(self) -> None:
        self.data: Data | None = None
        self.built = Memory()
        self.within: dict[str, tuple[Any, str]] = {}  # long containers by path, with digests
        self.from_earlier_tasks: dict[tuple[str, Any], Any] = {}  # values, by path and name
        self.left_to_the_loop: set[str] = set()  # paths that the body of the user's loop changes
        self.steering: set[str] = set()  # those of them that training seems to read
        self.elsewhere: set[str] = set()  # paths whose value only another process has
        self.in_use: dict[tuple[str, Any], Any] = {}  # objects that a reopened stream may hold

    def watch(self, state: State, data: Data | None) -> None:
        """Note the attributes as built. Without `data`, the state has only its model to itself."""
        self.data, self.built = data, around_state(state, data)
        # Those that only loading names are the examples, which would take long to read.
        names = code.names_reached(self.built.functions, COMPUTING) if data else set()
        declared = declared_ids(state.registry)
        self.within = {
            path: (container, digest_within(container, self.built.seen))
            for container, path, name in self.built.long
            if name in names and id(container) not in declared
        }

    def leave_task(self) -> None:
        """The trainer's attributes outlive the model, and so must the list of their changes."""
        self.from_earlier_tasks = {
            (holder.path, name): holder.value_of(name)
            for holder, name in self._changes()
            if not _is_models(holder)
        }
        self.built, self.within = Memory(), {}  # which would keep the model on its device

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
        missing = []  # what a resume within this epoch would not find at all
        for holder, name in self._changes():
            path, value = holder.path_of(name), holder.value_of(name)
            if _is_models(holder) and holder.name in MODULE_STRUCTURE:
                if pruning.unpruned(holder.kept) != pruning.unpruned(holder.read()):
                    unsaved.append(f"the layers or hooks of {holder.path.rpartition('.')[0]}")
            elif path in self.elsewhere:
                unsaved.append(path)
            elif path not in self.left_to_the_loop:
                try:
                    entries.append(_entry(holder, name, value, met, tensors))
                except ReprotrainError:
                    is_read = name in names_in_training(self.built)
                    unsaved += [path] if _may_be_state(value, is_read) else []
                    missing += [path] if is_read and self._began_with_epoch(holder, name) else []
        unsaved += self._changed_within(entries) + self._shared_and_unwitnessed(state)
        tree = {
            "changed": entries,
            "on_device": [name for name, tensor in tensors.items() if not tensor.is_cpu],
            "unsaved": sorted(set(unsaved)),
            "missing": missing if state.progress.phase == "open" or state.progress.cut else [],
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
                _write(holder, entry, tensors, self.in_use.get((holder.path, entry.get("name"))))
        self.in_use = {}

    def undo_what_is_saved(self, checkpoint: Checkpoint) -> None:
        """Before `load`, which writes only what the checkpoint has otherwise than as built."""
        unsaved = stored_list(checkpoint, "unsaved")
        for holder, name in [*self._changes()]:
            with contextlib.suppress(ReprotrainError):
                if holder.path_of(name) not in unsaved:
                    _entry(holder, name, value := holder.value_of(name), set(), {})
                    if isinstance(holder, Names) and name is not WHOLE:
                        if id(value) not in self.built.seen:
                            self.in_use[holder.path, name] = value
                        holder.assign(name, holder.kept.get(name, ABSENT))
                    else:
                        holder.put_back()

    def _own(self, state: State) -> Iterator[Holder]:
        scope = scope_of(state.trainer)
        trainers = (scope.original or scope).untrained.memory.seen  # such as a shared backbone
        for holder in self.built.holders:
            is_mine = _is_models(holder) and id(holder.target) not in trainers
            if is_mine or (holder.root is not None and self.data is not None):
                yield holder

    def _began_with_epoch(self, holder: Holder, name: Any) -> bool:
        """As a progress bar or a timer may, which `on_epoch_start` makes."""
        named = code.names_reached(self.built.functions, ["on_epoch_start"])
        return name in named and holder.kept.get(name) is None

    def _shared_and_changed(self) -> list[str]:
        """Globals and closures. Other runs may use them too, so they are only named."""
        shared = (holder for holder in self.built.holders if holder.root is None)
        changed = (h for h in shared if not h.path.startswith("self") and not h.holds(h.kept))
        paths = {path for holder in changed for path in holder.paths_changed()}
        return sorted(paths - self.left_to_the_loop)

    def _shared_and_unwitnessed(self, state: State) -> list[str]:
        """Those that `update` or a hook seems to read. No witness would show their loss."""
        shared = (holder for holder in self.built.holders if holder.root is None)
        changed = [h for h in shared if not h.holds(h.kept)]
        names = code.names_reached(self.built.functions, UNWITNESSED) if changed else set()
        readers = [found for found in self.built.functions if found.name in names]
        declared = declared_ids(state.registry) if changed else ()
        return [
            holder.path_of(name)
            for holder in changed
            if id(holder.target) not in declared
            for name in holder.names_changed()
            for variable in [name if isinstance(holder, Class) else holder.name]
            if variable in names and not code.only_collects(readers, variable)
            if holder.path_of(name) not in self.left_to_the_loop
        ]

    def _changed_within(self, saved: list[dict[str, Any]]) -> list[str]:
        whole = {entry["path"] for entry in saved if "name" not in entry} | self.left_to_the_loop
        return [
            path
            for path, (container, digest) in self.within.items()
            if path not in whole and digest_within(container, self.built.seen) != digest
        ]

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
    """One of the part's lists: `changed`, `unsaved`, `missing`, `shared` or `steering`."""
    return list(checkpoint.tree(Attributes.name)[key]) if checkpoint.has(Attributes.name) else []


def _is_models(holder: Holder) -> bool:
    """Or its optimizer's, which is built anew with it."""
    return holder.root is not None and holder.root.partition(".")[0] in (MODEL, OPTIMIZER)


def declared_ids(registry: Registry) -> Collection[int]:
    """The ids of the registered objects, and of all within them."""
    return Memory().add({name: entry.target for name, entry in registry.items()}).seen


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
        check_size(value)
        met.add(id(value))
    own = dict(tensors)
    entry["value"] = encode(value, f"{Attributes.name}/{holder.path_of(name)}", own)
    tensors.update(own)
    return entry


def _write(holder: Holder, entry: dict[str, Any], tensors: dict[str, Tensor], live: Any) -> None:
    value = decode(entry["value"], tensors) if "value" in entry else ABSENT
    if "name" not in entry:
        Entry(holder.target).write(value)
    elif isinstance(holder, Names):
        holder.assign(entry["name"], overwritten(live, value))


def check_size(value: Any) -> None:
    if _count(value, MOST_ITEMS) > MOST_ITEMS:
        raise ReprotrainError("It has too many items.")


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


def _may_be_state(value: Any, is_read: bool) -> bool:
    """Not so a library's logger, open file or progress bar."""
    kinds = (*_MUTABLE, *GENERATORS, tuple, bytearray, nn.Module, Optimizer, Iterator)
    if callable(value) or code.is_users_class(type(value)):
        return True
    only_tells = _NO_STATE.fullmatch(f"{type(value).__module__}.{type(value).__name__}")
    return not hasattr(value, "fileno") and (
        isinstance(value, kinds) or (is_read and not only_tells)
    )
