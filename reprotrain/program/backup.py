"""A backup keeps the values of an inventory's rows, so that they can be put back.

A trainer that has trained holds counters at their last values. To open its run again, or to start
from an earlier checkpoint, it must be as it was built. The next inventory shows whether it is.
"""

import array
import collections
import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..storage.encoding import GENERATORS, is_storable_kind
from ..storage.rows import UNREAD, is_ignored
from .inventory import Inventory
from .registered import Entry
from .replay_buffer import ReplayBuffer
from .rows import ABSENT, Row, assign
from .values import SCALARS

_SMALL = 1 << 20  # bytes up to which a value is copied without being asked for
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


class Contents:
    """Notes what a value holds: each container's very items, and each tensor's numbers.

    An equal copy would not do, since a tensor in a list may be an attribute's too, or a view.
    """

    def __init__(self, value: Any, is_deep: bool) -> None:
        self.held: dict[int, tuple[Any, Any]] = {}
        self.is_whole = True  # else it has an object that may change, and that we cannot enter
        waiting = [value]
        while waiting:
            if type(each := waiting.pop()) in SCALARS or id(each) in self.held:
                continue
            if isinstance(each, _CONTAINERS) and _is_pythons(each):
                items = dict(each) if isinstance(each, dict) else list(each)
                self.held[id(each)] = each, items
                waiting += (items.values() if isinstance(items, dict) else items) if is_deep else ()
            elif isinstance(each, Tensor) and (each.layout is not torch.strided or each.is_nested):
                self.is_whole = False
            elif isinstance(each, Tensor):
                self.held[id(each)] = each, each.detach().clone()
            elif type(each) in (np.ndarray, bytearray, array.array, ReplayBuffer, *GENERATORS):
                self.held[id(each)] = each, copy.deepcopy(each)
            elif is_deep and (
                isinstance(each, (*_CONTAINERS, np.ndarray)) or not is_storable_kind(each)
            ):
                self.is_whole = False

    def put_back(self) -> None:
        for live, content in self.held.values():
            if not isinstance(live, _CONTAINERS):
                overwritten(live, content)
            elif not isinstance(live, tuple | frozenset):
                live.clear()
                (live.update if isinstance(live, dict | set) else live.extend)(content)


def _is_pythons(container: Any) -> bool:
    """Tell whether a container is no library's own, which may not let itself be cleared."""
    return isinstance(container, tuple) or type(container).__module__ in ("builtins", "collections")


class Backup:
    """Keeps each row's object, and a copy of its content if that is small or among `large`."""

    def __init__(self, inventory: Inventory | None = None, large: Collection[str] = ()) -> None:
        rows = inventory.rows if inventory else {}
        self.rows = {path: row for path, row in rows.items() if self.covers(row)}
        self.digests = inventory.digests if inventory else {}
        self.objects = {id(row.value) for row in self.rows.values()}
        self.copies: dict[str, Contents] = {}
        self.copy([*large, *(path for path, row in self.rows.items() if row.size <= _SMALL)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Backup, ()  # a copy of the trainer has other objects

    def covers(self, row: Row) -> bool:
        """Leave out the model's rows, since it is built anew: a copy would fill its device."""
        return row.root != "model" and not (row.alias_of or "").startswith(("model", "optimizer"))

    def include(self, inventory: Inventory, holders: Collection[str]) -> None:
        """Add the rows within some others, from a second inventory of the same moment."""
        rows = {path: row for path, row in inventory.rows.items() if is_ignored(path, holders)}
        self.rows |= rows
        self.objects |= {id(row.value) for row in rows.values()}
        self.copy([path for path, row in rows.items() if row.size <= _SMALL])

    def copy(self, paths: Collection[str]) -> None:
        """Copy the content of further rows, which must still be as they were."""
        wanted = (self.rows.keys() & paths) - self.copies.keys()
        for row in (self.rows[path] for path in wanted if self.digests.get(path) != UNREAD):
            if not (type(row.value) in SCALARS or row.covered_by or row.alias_of):
                self.copies[row.path] = Contents(row.value, is_deep=not row.has_rows)

    def restore(self, now: Inventory, only: Collection[str] | None = None) -> None:
        """Delete the rows that are new, and put back those that have changed."""
        wanted = self.rows.keys() | now.rows.keys() if only is None else only
        for path, row in now.rows.items():
            is_new = path in wanted and path not in self.rows and self.covers(row)
            if is_new and id(row.owner) in self.objects and row.parent is not None:
                assign(row.owner, row.key, ABSENT)
        for path, row in self.rows.items():
            if path not in wanted or not (path in now.rows or row.parent in self.rows):
                continue
            is_same = path in now.rows and now.rows[path].value is row.value
            is_as_it_was = is_same and now.digests.get(path) == self.digests.get(path)
            if path in self.copies and not is_as_it_was:
                self.copies[path].put_back()
            if row.owner is not None and not is_same and not _is_method(row):
                assign(row.owner, row.key, row.value)


class WithTheModel(Backup):
    def covers(self, row: Row) -> bool:
        return True


def overwritten(live: Any, value: Any) -> Any:
    """Give `live` the value at every depth, and return it. What cannot take it is replaced."""
    if isinstance(live, Tensor) and isinstance(value, Tensor) and _kind(live) == _kind(value):
        if live.grad_fn is not None or live.is_sparse or 0 in live.stride():
            return value
        live.detach().copy_(value)
    elif type(live) is not type(value):
        return value
    elif isinstance(live, np.ndarray) and live.flags.writeable and _kind(live) == _kind(value):
        live[...] = value
    elif isinstance(live, (set, ReplayBuffer, *GENERATORS)):
        Entry(live).write(Entry(value).read())
    elif isinstance(live, dict):
        Entry(live).write({key: _item(live.get(key), item) for key, item in value.items()})
    elif isinstance(live, list | collections.deque):
        Entry(live).write([*map(_item, live, value), *list(value)[len(live) :]])
    elif isinstance(live, bytearray | array.array):
        live[:] = value
    else:
        return value
    return live


def _item(live: Any, value: Any) -> Any:
    """Overwrite an item, unless it is a tensor, which a container may hold more than once."""
    is_shared = isinstance(live, Tensor | np.ndarray) and not getattr(live, "requires_grad", False)
    return value if is_shared else overwritten(live, value)


def _kind(numbers: Any) -> tuple[Any, ...]:
    return numbers.shape, numbers.dtype, getattr(numbers, "device", None)


def _is_method(row: Row) -> bool:
    return isinstance(row.owner, type) and (callable(row.value) or type(row.value) is tuple)
