"""Which rows of the inventory has training changed, and which of those matter?

The inventory is taken as a task's state is built, and again whenever it is looked at. A row whose
digest differs is state. The body of the user's loop may change rows too. Those are told apart,
since a resume runs that body again.
"""

import time
from collections.abc import Collection, Iterable, Mapping

from ..errors import ReprotrainError
from ..program import code
from ..program.caches import CACHE, Cache
from ..program.inventory import Inventory
from ..program.rows import Row
from ..program.values import is_unseeded
from ..storage.rows import differing, is_ignored, is_opaque
from ..torch_private import tree_leaves
from .roots import DataSets, inventory_of
from .state import State

SLOW = 0.05  # seconds, from which a row that has never changed is not read at every look
PATIENCE = 100  # so that reading such rows takes a hundredth of the time at most
_SEARCHED = 1 << 16  # bytes of a container that is searched for generators


class ChangedRows:
    built: Inventory  # as this task's model was built
    latest: Inventory

    def __init__(self) -> None:
        self.data: DataSets | None = None
        self.earlier: dict[str, bool] = {}  # rows that earlier tasks changed; True if they rebound
        self.rebuilt: set[str] = set()  # rows that a later task's `build_` methods have changed
        self.by_loop: dict[str, str | None] = {}  # as the body of the user's loop has left them
        self.by_both: set[str] = set()  # rows that training changes as well as that body
        self.caches: dict[str, Cache] = {}
        self._before_the_build: dict[str, tuple[str | None, int]] = {}
        self._slow: dict[str, Row] = {}
        self._read_all_at = 0.0

    def watch(self, state: State, data: DataSets | None, built: Inventory | None = None) -> None:
        """Take the inventory of a state that has just been built, unless it is given."""
        self.data, before = data, self._before_the_build
        self.built = self.latest = built = built or inventory_of(state.trainer, data, state)
        self._slow, state.functions = _slow_rows(built), built.code.functions
        known = {cache.function: cache for cache in self.caches.values()}  # of the last task
        self.caches = {
            name: known.get(function) or Cache(name, function, built)
            for name, function in (built.caches.items() if data else ())
            if not is_ignored(CACHE + name, built.walk.ignored)
        }
        for cache in self.caches.values():
            cache.built = built
        for path in {**before, **built.digests} if before else ():
            (digest, identity), row = before.get(path, (None, 0)), built.rows.get(path)
            if is_changed := digest != built.digests.get(path):
                self.rebuilt.add(path)
            if is_changed or (row and id(row.value) != identity):
                self.earlier.pop(path, None)

    def leave_task(self, state: State) -> None:
        """Note what training has changed so far, since the trainer outlives the task's model."""
        now = self.look(state)
        changed = self.changed(now)
        self.earlier = {p: self.is_rebound(p) for p in changed if not p.startswith("model")}
        self.rebuilt |= set(changed) - set(self.earlier)
        self._before_the_build = {
            path: (digest, id(now.rows[path].value) if path in now.rows else 0)
            for path, digest in now.digests.items()
        }
        del self.built, self.latest  # which would keep the model on its device
        for cache in self.caches.values():
            del cache.built

    def look(self, state: State, *, hurries: bool = False) -> Inventory:
        """Take the inventory as it is now. In a hurry, pass over large rows that never changed."""
        self.latest = (
            self.glance(state) if hurries else inventory_of(state.trainer, self.data, state)
        )
        if not hurries:
            unchanged = self._slow.keys() - self.changed(self.latest)
            self._slow = {p: row for p, row in _slow_rows(self.latest).items() if p in unchanged}
            self._read_all_at = time.monotonic()
        return self.latest

    def glance(self, state: State) -> Inventory:
        """Take the inventory in a hurry, and note nothing."""
        return inventory_of(state.trainer, self.data, state, self._slow)

    def has_read_all_lately(self) -> bool:
        seconds = sum(row.seconds for row in self._slow.values())
        return time.monotonic() - self._read_all_at < PATIENCE * seconds

    def program(self) -> dict[str, str]:
        """Return the digests that describe the program as it was built."""
        rows = self.built.rows
        answers = {k: v for cache in self.caches.values() for k, v in cache.rows().items()}
        return answers | {
            path: each
            for path, each in self.built.digests.items()
            if path not in rows or rows[path].covered_by in (None, "registered")
            if not is_opaque(each) or self.matters(path)
        }

    def not_as_built(self, digests: Mapping[str, str]) -> list[str]:
        """List the rows in which a state, built a second time, differs from the first."""
        return [*filter(self.matters, differing(digests, self.built.digests))]

    def changed(self, now: Inventory) -> list[str]:
        """List the rows that have changed, in this task or an earlier one."""
        return [*dict.fromkeys([*changes_between(self.built, now), *self.earlier])]

    def changed_rows(self) -> list[Row]:
        """List the rows that this task's training had changed at the last look."""
        paths = changes_between(self.built, self.latest)
        return [row for path in paths if (row := self.row(path)) and path not in self.by_loop]

    def note_loop(self, before: Inventory, after: Inventory) -> dict[str, str | None]:
        """Note what the user's loop body has changed, and return the rows that training reads."""
        paths, by_training = changes_between(before, after), self.changed(before)
        for path in paths:
            row = self.row(path, before)
            is_registered = row is not None and row.covered_by == "registered"
            if is_registered or self.is_trained(path, before, by_training):
                self.by_both.add(path)
            self.by_loop[path] = after.digests.get(path)
        return {path: self.by_loop[path] for path in paths if self.is_read(path, before)}

    def row(self, path: str, *others: Inventory) -> Row | None:
        inventories = (self.latest, *others, self.built)
        return next((each.rows[path] for each in inventories if path in each.rows), None)

    def is_rebound(self, path: str) -> bool:
        """Tell whether a row has been given another object, and not only changed in place."""
        before, after = self.built.rows.get(path), self.latest.rows.get(path)
        return self.earlier.get(path) or not (before and after and before.value is after.value)

    def is_trained(self, path: str, now: Inventory, changed: Collection[str]) -> bool:
        """Tell whether training has changed a row, and not only the body of the user's loop."""
        if path in self.by_loop:
            return now.digests.get(path) != self.by_loop[path]
        return path in changed

    def is_read(self, path: str, *others: Inventory) -> bool:
        row = self.row(path, *others)
        return not row or is_read(row, self.built)

    def matters(self, path: str) -> bool:
        """Tell whether training may read a row, and nothing else answers for it."""
        row = self.row(path)
        return not (row and row.covered_by) and self.is_read(path)


def is_read(row: Row, inventory: Inventory) -> bool:
    """Tell whether training may read a row. It cannot read an attribute that it never names."""
    reads = inventory.code.reads
    return row.root != "self" or code.reflects(reads) or bool(row.names & reads)


def check_seeds(changed: Iterable[Row]) -> None:
    """Refuse a NumPy generator that has been drawn from, if the system has seeded it."""
    for row in (row for row in changed if not row.has_rows and row.size <= _SEARCHED):
        if any(map(is_unseeded, tree_leaves(row.value))):
            raise ReprotrainError(
                f"Training draws from {row.path}, which has no seed, so no two runs would be "
                "alike. Give it one, as in default_rng(seed), env.reset(seed=seed) or "
                "env.action_space.seed(seed). One of over 100 bits is taken for none."
            )


def _slow_rows(inventory: Inventory) -> dict[str, Row]:
    rows = inventory.rows.values()
    return {row.path: row for row in rows if row.seconds > SLOW and not row.has_rows}


def changes_between(before: Inventory, now: Inventory) -> list[str]:
    """List the rows that have other digests. An opaque one is not among them: nobody knows."""
    unread = [*before.walk.unread, *now.walk.unread]
    paths = (p for p in {**now.digests, **before.digests} if not is_ignored(p, unread))
    return [path for path in paths if _exact(before, path) != _exact(now, path)]


def _exact(inventory: Inventory, path: str) -> str:
    return inventory.digests.get(path, "").partition("~")[0]
