"""What a stream may read of the trainer, as it was at each batch.

A curriculum's stream reads a level that a hook raises. Read again after a resume, it would see the
level as built, or as it is at the end, and give other examples or end at another place. So a pass
notes such values as they change, and a resume puts each back at its batch.
"""

import collections
import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from ..errors import ReprotrainError
from ..program import code
from ..program.holders import ABSENT, WHOLE, Holder, Items, Names, Numbers, Stateful
from ..program.memory import Memory
from ..state.registry import Entry
from ..state.snapshot import Encoded
from .attributes import MOST_ITEMS, check_size, declared_ids
from .protocol import TrainerProtocol, scope_of
from .surroundings import COMPUTING, around_trainer

Key = tuple[str, Any]  # a holder's path, and the name within it
View = dict[Key, list[Any]]  # each value in a list of one, which is empty if the name is gone
_STREAMING = "train_data __iter__ __next__ __call__ set_epoch state_dict load_state_dict".split()


class Changes(NamedTuple):
    """What one process's lanes have done to the trainer."""

    view: View
    unsent: set[str]  # the paths of what a checkpoint could not hold
    computed_with: dict[Key, str]  # the paths of what a step may read


class Sight:
    """Globals and closures are left out, as they are from a checkpoint."""

    def __init__(self, trainer: TrainerProtocol) -> None:
        self.trainer = trainer
        functions = around_trainer(trainer, None, self._modules()).functions
        self.names = code.names_reached(functions, _STREAMING)
        self.computing = code.names_reached(functions, ["collate", "counts", *COMPUTING])
        self.ever: dict[Key, None] = {}  # all that has changed since the trainer was built
        self._look()

    def memory(self) -> Memory:
        return around_trainer(self.trainer, None, self._modules(), self.names)

    def note(self) -> dict[Key, Any]:
        """Return what has changed since the last call, each with what it was."""
        changed = [holder for holder in self.holders.values() if not holder.holds(holder.kept)]
        before = {
            (holder.path, name): holder.kept if name is WHOLE else holder.kept.get(name)
            for holder in changed
            for name in holder.names_changed()
        }
        self.ever |= dict.fromkeys(before)
        values = (self.holders[path].value_of(name) for path, name in before if name is not WHOLE)
        if any(type(value) not in (int, float, str, bool) for value in values):
            self._look()  # a new object may change within
        else:
            for holder in changed:
                holder.keep_anew()
        return before

    def view(self, keys: Iterable[Key]) -> View:
        """Copies of those values that a checkpoint can hold. A holder comes before its contents."""
        names, view = collections.defaultdict[str, list[Any]](list), View()
        for path, name in keys:
            names[path].append(name)
        for path, holder in self.holders.items() if names else ():
            for name in names[path]:
                if (value := _copy_of(holder, name)) is not None:
                    view[path, name] = value
        return view

    def lacks(self, view: View, keys: Iterable[Key]) -> bool:
        """Whether one of the keys has a value that the view could not take, such as a function."""
        return any(key not in view and key[0] in self.holders for key in keys)

    def write(self, view: View) -> None:
        for (path, name), value in copy.deepcopy(view).items():
            self.note()
            if (holder := self.holders.get(path)) is not None and name is WHOLE:
                Entry(holder.target).write(*value)
            elif isinstance(holder, Names):
                holder.assign(name, value[0] if value else ABSENT)
        self.note()

    def changes(self) -> Changes:
        """Since the last `note`, for the other processes."""
        before = self.note()
        holders = {key: self.holders[key[0]] for key in before if key[0] in self.holders}
        view, paths = self.view(holders), {key: h.path_of(key[1]) for key, h in holders.items()}
        computed_with = {
            key: paths[key]
            for key, holder in holders.items()
            if before[key] is not None  # or it may be a cache, which each process fills alike
            if (holder.name if key[1] is WHOLE else key[1]) in self.computing
        }
        return Changes(view, {paths[key] for key in paths if key not in view}, computed_with)

    def join(self, everyone: list[Changes], rank: int) -> None:
        """Bring the trainer to where one process that read all lanes would have it."""
        times = collections.Counter(key for each in everyone for key in each.view)
        for key, path in (item for each in everyone for item in each.computed_with.items()):
            if times[key] > 1:
                raise ReprotrainError(
                    f"The lanes of several processes change {path}, and training reads it. "
                    "Give each lane its own, which no other lane reads, or set run.procs=1."
                )
        theirs = (each.view for number, each in enumerate(everyone) if number != rank)
        if view := {k: v for each in theirs for k, v in each.items() if times[k] == 1}:
            self.write(view)

    def paths_of(self, view: View) -> set[str]:
        return {self.holders[path].path_of(name) for path, name in view if path in self.holders}

    def _look(self) -> None:
        holders = self.memory().holders
        is_shared = any(h.root is None and h.path.startswith("self") for h in holders)
        declared = declared_ids(scope_of(self.trainer).registry) if is_shared else ()
        self.holders = {
            holder.path: holder
            for holder in holders
            if holder.root is not None or id(holder.target) in declared
            if (holder.path, WHOLE) in self.ever or not _is_large(holder)
        }

    def _modules(self) -> set[int]:
        """Their weights are too many to look at in each step."""
        registered = (entry.target for entry in scope_of(self.trainer).registry.values())
        known = [*vars(self.trainer).values(), *registered]
        return {id(each) for each in known if isinstance(each, nn.Module)}


def _is_large(holder: Holder) -> bool:
    if isinstance(holder, Numbers):
        return holder.is_only_digested or holder.kept is None
    return isinstance(holder, Items) and len(holder.target) > MOST_ITEMS


def _copy_of(holder: Holder, name: Any) -> list[Any] | None:
    if (value := holder.value_of(name)) is ABSENT:
        return []
    try:
        if isinstance(holder, Stateful):
            value = Entry(value).read()
        else:
            check_size(value)
        return [Encoded.of(value, "").decoded_copy()]
    except ReprotrainError:
        return None
