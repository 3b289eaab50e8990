"""The kinds of thing in a program that can change. Each keeps what it held when it was found."""

import collections
import contextlib
import copy
import operator
from collections.abc import Collection
from types import MemberDescriptorType
from typing import Any, Final

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from ..determinism.digests import WeightsDigest
from ..state.forward_state import same
from ..state.registry import Entry
from ..torch_private import MODULE_STRUCTURE, times_written

ABSENT: Final = object()  # the value of a name that has none
WHOLE: Final = None  # in place of a name: all that a holder holds
_MOST_ITEMS = 100_000  # of a longer container only the length is kept
_MOST_BYTES = 4 << 20  # a larger tensor or array is not copied
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training", *MODULE_STRUCTURE}
# What its `state_dict` holds, and what a schedule adds.
_OPTIMIZER_INTERNALS = {"state", "param_groups", "defaults", "step", "_opt_called"}
_SCALARS = (int, float, str, bool, bytes)


class Holder:
    """`path` names it as the user would, and `name` is the attribute that it hangs from.

    `root` is the path's beginning. It is None for what is no run's own: globals, closures and
    classes, which other runs may share, and declared state, which is saved as such.
    """

    def __init__(self, target: Any, path: str, name: str, root: str | None) -> None:
        self.target, self.path, self.name, self.root = target, path, name, root
        self.kept = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def holds(self, kept: Any) -> bool:
        return same(self.read(), kept)

    def keep_anew(self) -> None:
        self.kept = self.read()

    def put_back(self) -> None:
        if not self.holds(self.kept):
            Entry(self.target).write(copy.deepcopy(self.kept))

    def names_changed(self) -> list[Any]:
        """For a holder that has changed."""
        return [WHOLE]

    def paths_changed(self) -> list[str]:
        return [self.path_of(name) for name in self.names_changed()]

    def path_of(self, name: Any) -> str:
        return self.path

    def value_of(self, name: Any) -> Any:
        return self.target if name is WHOLE else self.read().get(name, ABSENT)


class Names(Holder):
    """Values under names. A value that changes within is a holder of its own."""

    watched: Collection[str] | None = None

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def only(self, names: Collection[str]) -> None:
        """Disregard all other names."""
        self.watched = names
        self.kept = {name: value for name, value in self.kept.items() if name in names}

    def keep_anew(self) -> None:
        super().keep_anew()
        if self.watched is not None:
            self.only(self.watched)

    def assign(self, name: Any, value: Any) -> None:
        if value is ABSENT:
            self.table().pop(name, None)
        else:
            self.table()[name] = value

    def table(self) -> dict[Any, Any]:
        return self.target  # type: ignore[no-any-return]

    def path_of(self, name: Any) -> str:
        return self.path if name is WHOLE else f"{self.path}.{name}"

    def names_changed(self) -> list[Any]:
        return [*self.rebound(self.kept)]

    def rebound(self, kept: dict[Any, Any]) -> dict[Any, Any]:
        """The names that have another value now, with that value."""
        now = self.read()
        if self.watched is not None:
            now = {name: value for name, value in now.items() if name in self.watched}
        changed = {k: v for k, v in now.items() if not is_same_value(v, kept.get(k, ABSENT))}
        return changed | {name: ABSENT for name in kept if name not in now}

    def holds(self, kept: Any) -> bool:
        return not self.rebound(kept)

    def put_back(self) -> None:
        for name in self.rebound(self.kept):
            self.assign(name, self.kept.get(name, ABSENT))


class Instance(Names):
    def read(self) -> dict[str, Any]:
        skipped: Collection[str] = _MODULE_INTERNALS if isinstance(self.target, nn.Module) else ()
        if isinstance(self.target, Optimizer):
            skipped = _OPTIMIZER_INTERNALS
        found = {
            name: value
            for name, value in self.table().items()
            if name not in skipped and not name.startswith(("_reprotrain_", "_dynamo_"))
        }
        if "_reprotrain_scope" in self.table():
            found.pop("config", None)  # a trainer's, which is ours to replace
        for name, slot in self._slots().items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(self.target)
        return found

    def assign(self, name: str, value: Any) -> None:
        if (slot := self._slots().get(name)) is None:
            super().assign(name, value)
        elif value is ABSENT:
            slot.__delete__(self.target)
        else:
            slot.__set__(self.target, value)

    def table(self) -> dict[str, Any]:
        return vars(self.target) if type(self.target).__dictoffset__ else {}

    def _slots(self) -> dict[str, MemberDescriptorType]:
        classes = (vars(cls) for cls in type(self.target).__mro__ if "__slots__" in vars(cls))
        members = (item for each in classes for item in each.items())
        return {name: slot for name, slot in members if isinstance(slot, MemberDescriptorType)}


class Class(Names):
    def read(self) -> dict[str, Any]:
        members = vars(self.target).items()
        return {k: v for k, v in members if callable(v) or not k.startswith(("__", "_abc_"))}

    def assign(self, name: str, value: Any) -> None:
        if value is ABSENT:
            delattr(self.target, name)
        else:
            setattr(self.target, name, value)


class Global(Names):
    """One variable of a module."""

    def read(self) -> dict[str, Any]:
        return {self.name: self.target[self.name]} if self.name in self.target else {}


class Cell(Names):
    """One variable of a closure."""

    def read(self) -> dict[str, Any]:
        try:
            return {self.name: self.target.cell_contents}
        except ValueError:  # it is still empty
            return {}

    def assign(self, name: str, value: Any) -> None:
        if value is ABSENT:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value


class Keys(Names):
    """A small dict."""

    def read(self) -> dict[Any, Any]:
        return dict(_items(self.target))

    def path_of(self, name: Any) -> str:
        return self.path if name is WHOLE else f"{self.path}[{name!r}]"

    def names_changed(self) -> list[Any]:
        return super().names_changed() if list(self.read()) == list(self.kept) else [WHOLE]

    def holds(self, kept: Any) -> bool:
        return list(self.read()) == list(kept) and super().holds(kept)

    def put_back(self) -> None:
        if not self.holds(self.kept):
            _refill(self.target, self.kept)


class Items(Holder):
    """A list, a set, a deque or a large dict."""

    def read(self) -> Any:
        target = self.target
        if len(target) > _MOST_ITEMS:
            return len(target)
        return dict(_items(target)) if isinstance(target, dict) else list(target)

    def holds(self, kept: Any) -> bool:
        if isinstance(kept, int) or len(kept) != len(self.target):
            return isinstance(kept, int) and kept == len(self.target)
        if isinstance(self.target, set):
            return self.target == set(kept)
        now = self.read()
        pairs = [(now, kept), (now.values(), kept.values())] if type(now) is dict else [(now, kept)]
        return all(all(map(operator.is_, *p)) or all(map(is_same_value, *p)) for p in pairs)

    def put_back(self) -> None:
        if not self.holds(self.kept) and not isinstance(self.kept, int):
            _refill(self.target, self.kept)


class Numbers(Holder):
    """A tensor or an array. It is copied to the host if it is small, and else only digested."""

    def __init__(
        self, target: Any, path: str, name: str, root: str | None, always_copied: bool = False
    ) -> None:
        self.always_copied = always_copied
        super().__init__(target, path, name, root)

    @property
    def is_only_digested(self) -> bool:
        return isinstance(self.kept, tuple | bytes)

    def keep_a_copy(self) -> None:
        self.always_copied = True
        self.kept = self.read()

    def read(self) -> Any:
        target = self.target
        if isinstance(target, np.ndarray):
            if target.nbytes <= _MOST_BYTES or self.always_copied:
                return np.array(target)
            if isinstance(target, np.memmap) or not target.flags.writeable:
                return None
            return xxhash.xxh3_64_digest(np.ravel(target, "K").view(np.uint8).data)
        if target.layout is not torch.strided or target.is_meta or nn.parameter.is_lazy(target):
            return None
        if target.nbytes <= _MOST_BYTES or self.always_copied:
            return target.detach().to("cpu", copy=True)
        return times_written(target), WeightsDigest([target])() if target.is_contiguous() else ""

    def holds(self, kept: Any) -> bool:
        is_copy = isinstance(kept, Tensor)
        return same(self.target.detach().cpu() if is_copy else self.read(), kept)

    def put_back(self) -> None:
        if isinstance(self.kept, Tensor | np.ndarray):
            super().put_back()


class Stateful(Holder):
    """A random generator, or a library's object with a `state_dict`."""

    def read(self) -> Any:
        return copy.deepcopy(Entry(self.target).read())


def is_same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _SCALARS and a == b)


def _items(table: dict[Any, Any]) -> Any:
    """Past a subclass's own `items`, which may compute."""
    is_ordered = isinstance(table, collections.OrderedDict)
    return (collections.OrderedDict if is_ordered else dict).items(table)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
