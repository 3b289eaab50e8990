"""All that a program can reach and change, as it is at one moment.

Users keep state wherever Python lets them: in attributes, dicts, closures and globals. To save it,
we must see what has changed. To call their code for a check of our own, we must undo what that call
did. Both begin with one walk from the trainer, through the user's objects and code.

The walk stays out of libraries' objects, such as loggers and open files, except for those that
users keep settings and state in. It does not go through the items of a long container.
"""

import argparse
import collections
import dataclasses
import enum
import inspect
import io
import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, Sampler

from ..state.registry import GENERATORS
from . import code
from .holders import Cell, Class, Global, Holder, Instance, Items, Keys, Names, Numbers, Stateful

FEW = 256  # items up to which a container's are looked into
_FEW_TENSORS = 1_000  # the same, if it holds nothing else. A model may have so many
_MOST_HOLDERS = 2_000  # beneath the items of one attribute
_DEEPEST = 40
_LEAVES = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic)
_ENTERED = (nn.Module, Dataset, Sampler, argparse.Namespace, SimpleNamespace)


@dataclasses.dataclass(frozen=True, slots=True)
class _Place:
    path: str
    name: str
    root: str | None
    depth: int = 0


class Memory:
    """Make one with the rules of its walk, and `add` the roots. An object has its first path.

    The walk leaves out the objects whose ids are in `skipped`. Those in `declared`, and what lies
    within them, are no run's own. With `only`, it follows just the attributes of those names.
    """

    def __init__(
        self,
        skipped: Iterable[int] = (),
        declared: Collection[int] = (),
        only: Collection[str] | None = None,
    ) -> None:
        self.holders: list[Holder] = []
        self.functions: list[code.Found] = []
        self.inherited: set[str] = set()  # the user's methods that a library's class has too
        self.iterators: list[tuple[str, str]] = []  # paths and names. Nothing can put one back
        self.long: list[tuple[Any, str, str]] = []  # containers not looked into: paths and names
        self.seen: dict[Any, Any] = dict.fromkeys(skipped)  # by id; the objects are kept alive
        self._declared, self._only = declared, only
        self._shared: collections.deque[tuple[Any, _Place]] = collections.deque()

    def add(self, roots: Mapping[str, Any], enter: bool = False) -> "Memory":
        """`enter` looks into each root, even if it is a library's or was to be skipped."""
        for path, root in roots.items():
            place = _Place(path, path, path)
            if not enter:
                self._visit(root, place)
            elif self.seen.get(id(root)) is None:
                self.seen[id(root)] = root
                self._enter(root, dataclasses.replace(place, root=self._root_of(root, place)))
        while self._shared:  # last, so that what a root holds is its own
            self._visit(*self._shared.popleft())
        return self

    def changed(self) -> Iterator[Holder]:
        return (holder for holder in self.holders if not holder.holds(holder.kept))

    def put_back(self) -> None:
        for holder in self.holders:
            holder.put_back()

    def copy_large(self, paths: Collection[str]) -> None:
        """Large tensors are mostly data, so only those that are known to change are copied."""
        for holder in self.holders:
            if isinstance(holder, Numbers) and holder.path in paths:
                holder.keep_a_copy()

    def _visit(self, value: Any, place: _Place) -> None:
        if isinstance(value, _LEAVES) or place.depth > _DEEPEST:
            return
        if type(value) is FunctionType and code.is_users_function(value):
            self.functions.append(code.Found(place.path, place.name, value))
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value
        place = _Place(place.path, place.name, self._root_of(value, place), place.depth + 1)
        if isinstance(value, Tensor | np.ndarray):
            if not getattr(value.dtype, "hasobject", False):
                self._hold(Numbers, value, place)
        elif isinstance(value, dict | list | tuple | set | collections.deque | bytearray):
            self._visit_container(value, place)
        elif self._has_state(value):
            self._hold(Stateful, value, place)
        elif isinstance(value, type):
            self._visit_class(value)
        elif inspect.isroutine(value) or code.unwrapped(value):
            self._visit_function(value, place)
        elif _is_entered(value):
            self._enter(value, place)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append((place.path, place.name))

    def _has_state(self, value: Any) -> bool:
        if isinstance(value, (*GENERATORS, Optimizer, LRScheduler)):
            return not isinstance(value, random.SystemRandom)
        is_watched = self._only is not None and id(value) in self._declared
        return is_watched and not _is_entered(value)

    def _visit_container(self, value: Any, place: _Place) -> None:
        members = dict.values(value) if isinstance(value, dict) else value
        is_short = len(value) <= FEW or (
            len(value) <= _FEW_TENSORS and all(isinstance(item, Tensor) for item in members)
        )
        is_table = isinstance(value, dict) and is_short
        if is_table and all(type(key) in (str, int) for key in dict.keys(value)):
            items = self._hold(Keys, value, place).kept.items()
        else:
            if not isinstance(value, tuple):
                self._hold(Items, value, place)
            if isinstance(value, set | bytearray):
                return
            items = enumerate(members if is_short else ())
        most = len(self.holders) + _MOST_HOLDERS
        for key, item in items:
            if not isinstance(item, _LEAVES) and len(self.holders) < most:
                self._visit(item, dataclasses.replace(place, path=f"{place.path}[{key!r}]"))
        if not is_short or len(self.holders) >= most:
            self.long.append((value, place.path, place.name))

    def _enter(self, value: Any, place: _Place) -> None:
        is_filtered = code.is_users_class(type(value)) or place.path == "self"
        self._visit_names(self._hold(Instance, value, place), place.depth, is_filtered)
        self._shared.append((type(value), place))

    def _visit_names(self, holder: Names, depth: int, is_filtered: bool = True) -> None:
        if self._only is not None and is_filtered and not isinstance(holder.target, nn.Module):
            holder.only(self._only)
        for name, value in holder.kept.items():
            if not isinstance(value, _LEAVES):
                self._visit(value, _Place(holder.path_of(name), name, holder.root, depth))

    def _visit_class(self, cls: type) -> None:
        if not code.is_users_class(cls) or issubclass(cls, enum.Enum):
            return
        holder = self._hold(Class, cls, _Place(cls.__name__, cls.__name__, None))
        libraries = [vars(base) for base in cls.__mro__ if not code.is_users_class(base)]
        self.inherited |= {name for name in holder.kept if any(name in each for each in libraries)}
        self._visit_names(holder, 0)
        self._shared.extend((base, _Place("", "", None)) for base in cls.__bases__)

    def _visit_function(self, function: Any, place: _Place) -> None:
        shared = dataclasses.replace(place, root=None)
        self._shared.extend((inner, shared) for inner in code.unwrapped(function))
        if type(function) is not FunctionType or not code.is_users_function(function):
            return
        defaults = (function.__defaults__ or (), function.__kwdefaults__ or ())
        self._shared.append((defaults, dataclasses.replace(shared, path=f"{place.path}.defaults")))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._visit_variable(Cell, cell, place.path, name)
        for name in code.globals_in(function.__code__):
            self._visit_global(function.__globals__, name, code.names_in(function.__code__))

    def _visit_global(self, table: dict[str, Any], name: str, names: Collection[str]) -> None:
        """`names` are those that may follow it after a dot, if it is a module."""
        value = table.get(name)
        if not isinstance(value, ModuleType):
            self._visit_variable(Global, table, table.get("__name__", ""), name)
        elif code.is_users_module(value.__name__):
            for inner in sorted(vars(value).keys() & names):
                self._visit_global(vars(value), inner, {*names} - {inner})

    def _visit_variable(self, kind: type[Names], target: Any, path: str, name: str) -> None:
        if (id(target), name) not in self.seen:
            self.seen[id(target), name] = target
            holder = self._hold(kind, target, _Place(path, name, None))
            place = _Place(holder.path_of(name), name, None)
            self._shared.extend((value, place) for value in holder.kept.values())

    def _hold(self, kind: Any, target: Any, place: _Place) -> Any:
        self.holders.append(holder := kind(target, place.path, place.name, place.root))
        return holder

    def _root_of(self, value: Any, place: _Place) -> str | None:
        return None if id(value) in self._declared else place.root


def _is_entered(value: Any) -> bool:
    """A library's callable object counts, since that is what a transform of the data is."""
    if isinstance(value, ModuleType):
        return False
    is_known = isinstance(value, _ENTERED) or dataclasses.is_dataclass(value) or callable(value)
    return is_known or code.is_users_class(type(value))
