"""State that nobody declared: the rows of the inventory that training has changed.

A hook that lowers a dropout rate, or a loss that counts its calls, keeps state in a plain
attribute. A resume would build that anew, at its first value. So the inventory is taken as the
state is built, and again at each save. A row that has changed is saved if JSON and tensors can hold
it, and is otherwise *lost*: a resume must then compute steps again to bring it back.
"""

import time
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ..errors import ReprotrainError
from ..program import code
from ..program.backup import assign, overwritten
from ..program.inventory import ABSENT, SINK, Inventory, Row
from ..program.user_calls import scope_of
from ..program.values import SCALARS
from ..storage.checkpoint import Checkpoint
from ..storage.encoding import decode, encode
from ..storage.rows import UNREAD, differing, is_ignored, is_opaque
from ..storage.snapshot import Encoded, Layout
from .roots import DataSets, inventory_of
from .state import Part, State

_SLOW = 0.05  # seconds, from which a row that has never changed is not read at every save
_PATIENCE = 100  # so that reading such rows takes a hundredth of the time at most
STREAMING = "train_data __iter__ __next__ set_epoch state_dict load_state_dict".split()


class Attributes(Part):
    name = "attributes"
    layout = Layout(fingerprinted=False)  # it may hold a time. What matters shows in the journal
    for_prediction = True

    built: Inventory  # as this task's model was built
    latest: Inventory

    def __init__(self) -> None:
        self.data: DataSets | None = None
        self.earlier: dict[str, bool] = {}  # rows that earlier tasks changed; True if they rebound
        self.rebuilt: set[str] = set()  # rows that a later task's `build_` methods have changed
        self.by_loop: dict[str, str | None] = {}  # as the body of the user's loop has left them
        self.by_both: set[str] = set()  # rows that training changes as well as that body
        self.at_pass_start: dict[str, str] | None = None  # while a stream cannot save its place
        self.has_remote_lanes = False  # whose changes to the trainer this process never sees
        self.may_hurry = False  # at the next save
        self._ids_at_epoch_end: dict[str, int] = {}
        self._before_the_build: dict[str, tuple[str | None, int]] = {}
        self._slow: dict[str, float] = {}
        self._read_all_at = 0.0

    def watch(self, state: State, data: DataSets | None, built: Inventory | None = None) -> None:
        """Take the inventory of a state that has just been built, unless it is given."""
        self.data, before = data, self._before_the_build
        self.built = self.latest = built = built or inventory_of(state.trainer, data, state)
        self._slow = {path: seconds for path, seconds in built.seconds.items() if seconds > _SLOW}
        self._note_ids()
        for path in {**before, **built.digests} if before else ():
            digest, identity = before.get(path, (None, 0))
            row = built.rows.get(path)
            if digest != built.digests.get(path) or (row and id(row.value) != identity):
                self.rebuilt |= {path} if digest != built.digests.get(path) else set()
                self.earlier.pop(path, None)

    def program(self) -> dict[str, str]:
        """Return the digests that describe the program as it was built."""
        rows = self.built.rows
        return {
            path: each
            for path, each in self.built.digests.items()
            if (row := rows.get(path)) is None or row.covered_by in (None, "registered")
            if not is_opaque(each) or self._matters(row)
        }

    def not_as_built(self, digests: Mapping[str, str]) -> list[str]:
        """List the rows in which a state, built a second time, differs from the first."""
        return [p for p in differing(digests, self.built.digests) if self._matters(self._row(p))]

    def leave_task(self, state: State) -> None:
        """Note what training has changed so far, since the trainer outlives the task's model."""
        now = self.look(state)
        changed = self._changed(now)
        self.earlier = {p: self._is_rebound(p, now) for p in changed if not p.startswith("model")}
        self.rebuilt |= set(changed) - set(self.earlier)
        self._before_the_build = {
            path: (digest, id(now.rows[path].value) if path in now.rows else 0)
            for path, digest in now.digests.items()
        }
        del self.built, self.latest  # which would keep the model on its device

    def look(self, state: State, *, hurries: bool = False) -> Inventory:
        """Take the inventory as it is now. In a hurry, pass over large rows that never changed."""
        self.latest = inventory_of(state.trainer, self.data, state, self._slow if hurries else ())
        if not hurries:
            changed = self._changed(self.latest)
            self._slow = {path: each for path, each in self._slow.items() if path not in changed}
            self._read_all_at = time.monotonic()
        return self.latest

    def changed_rows(self) -> list[Row]:
        """List the rows that this task's training had changed at the last look."""
        paths = _changes(self.built, self.latest)
        return [row for path in paths if (row := self._row(path)) and path not in self.by_loop]

    def note_loop(self, before: Inventory, after: Inventory) -> dict[str, str | None]:
        """Note what the user's loop body has changed, and return the rows that training reads."""
        paths, by_training = _changes(before, after), self._changed(before)
        for path in paths:
            row = self._row(path, before)
            if self._is_moved(path, before, by_training) or (
                row and row.covered_by == "registered"
            ):
                self.by_both.add(path)
            self.by_loop[path] = after.digests.get(path)
        return {
            path: self.by_loop[path] for path in paths if self._is_read(self._row(path, before))
        }

    def read(self, state: State) -> Encoded:
        rest = _PATIENCE * sum(self._slow.values()) - (time.monotonic() - self._read_all_at)
        now = self.look(state, hurries=self.may_hurry and rest > 0)
        changed, tensors = self._changed(now), dict[str, Tensor]()
        self.by_both |= {path for path in self.by_loop if self._is_moved(path, now, changed)}
        entries, lost, passed_over = [], list[str](), list[str]()
        for path in [*changed, *sorted(self.rebuilt.difference(changed))]:
            row, is_rebuilt = self._row(path), path not in changed
            if is_ignored(path, lost + passed_over) or (is_rebuilt and path.startswith("model")):
                continue
            if row is not None and (entry := self._entry(row, now, tensors)):
                entries.append(entry)
            elif not is_rebuilt:
                (lost if self._is_needed(row, state) else passed_over).append(path)
        unread = [path for path, digest in now.digests.items() if digest == UNREAD]
        opaque = [p for p, d in now.digests.items() if is_opaque(d) and self._matters(now.rows[p])]
        streamed = self._changed_under_the_stream(now)
        compared = [path for path in {*changed, *self.rebuilt} if self._matters(self._row(path))]
        tree = {
            "changed": entries,
            "on_device": [name for name, tensor in tensors.items() if not tensor.is_cpu],
            "rows": {path: now.digests.get(path) for path in sorted(compared)},
            "passed_over": passed_over,
            "lost": sorted({*lost, *opaque, *streamed} - {*unread}),
            "unread": unread,
            "worth_telling": [
                p for p in [*lost, *opaque, *streamed] if now.digests.get(p) not in (SINK, UNREAD)
            ],
            "is_remade": not (opaque or streamed) and all(self._is_remade(p) for p in lost),
            "earlier": self.earlier,
            "rebuilt": sorted(self.rebuilt),
            "by_loop": sorted(self.by_loop),
            "by_both": sorted(path for path in self.by_both if self._is_read(self._row(path))),
        }
        if state.progress.phase == "closed":
            self._note_ids()
        return Encoded(tree, tensors)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        """Write the saved rows. Those of the user's loop wait for its body, if there is one."""
        tree, tensors = checkpoint.tree(self.name), checkpoint.tensors(self.name)
        tensors |= {name: tensors[name].to(state.device) for name in tree["on_device"]}
        self.earlier, self.rebuilt = dict(tree["earlier"]), set(tree["rebuilt"])
        scope, rows = scope_of(state.trainer), self.built.rows
        # A twin beside live training must not write to what the two share, such as a backbone.
        shared = scope.original.backup.objects if scope.original and self.data is None else None
        for entry in tree["changed"]:
            path, row, parent = entry["path"], rows.get(entry["path"]), rows.get(entry["parent"])
            owner = (
                row.owner if row and entry["key"] is not None else parent.value if parent else None
            )
            if self.data is None and row and row.root == "code":  # other models use those too
                continue
            if shared and (not path.startswith("model") or id(owner) in shared):
                continue
            if not (scope.is_looping and path in tree["by_loop"]):
                self._write(entry, row, owner, tensors)

    def differences(
        self, state: State, checkpoint: Checkpoint, only_lost: bool = False
    ) -> list[str]:
        """List the rows in which a state is not the one that a checkpoint was saved from.

        After a replay only the lost ones count, since the others may hold what it has timed.
        """
        tree, now = checkpoint.tree(self.name), self.look(state)
        expected = {k: v for k, v in (self.built.digests | tree["rows"]).items() if v is not None}
        ignored = [*now.scope.ignored, *tree["passed_over"], *tree["by_loop"]]
        self._note_ids()
        found = differing(expected, now.digests, ignored)
        found = [path for path in found if not only_lost or is_ignored(path, tree["lost"])]
        return [path for path in found if self._matters(self._row(path))]

    def _changed(self, now: Inventory) -> list[str]:
        return [*dict.fromkeys([*_changes(self.built, now), *self.earlier])]

    def _row(self, path: str, *others: Inventory) -> Row | None:
        inventories = (self.latest, *others, self.built)
        return next((each.rows[path] for each in inventories if path in each.rows), None)

    def _entry(self, row: Row, now: Inventory, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Encode a row for a checkpoint. Return None if that cannot hold it."""
        entry = {"path": row.path, "parent": row.parent, "key": row.key}
        if row.covered_by == "registered" and type(row.value) not in SCALARS:
            return None
        if row.path not in now.digests:
            return entry
        if row.alias_of:
            return entry | {"alias_of": row.alias_of}
        own = dict[str, Tensor]()
        try:
            entry["value"] = encode(row.value, f"{self.name}/{row.path}", own)
        except (ReprotrainError, RecursionError):
            return None
        tensors.update(own)
        return entry | {"is_rebound": self._is_rebound(row.path, now)}

    def _write(
        self, entry: dict[str, Any], row: Row | None, owner: Any, tensors: dict[str, Tensor]
    ) -> None:
        """Write in place what training has changed in place, since others may hold that object."""
        value = decode(entry["value"], tensors) if "value" in entry else ABSENT
        if home := self.built.rows.get(entry.get("alias_of", "")):
            value = home.current()
        elif "value" in entry:
            live = (
                Row("", ABSENT, "", owner, entry["key"]).current() if row is None else row.current()
            )
            is_as_built = row is not None and live is row.value
            if not (entry["is_rebound"] and is_as_built) or isinstance(live, Parameter):
                value = overwritten(live, value)
        if owner is not None:
            assign(owner, entry["key"], value)

    def _is_rebound(self, path: str, now: Inventory) -> bool:
        before, after = self.built.rows.get(path), now.rows.get(path)
        return self.earlier.get(path) or not (before and after and before.value is after.value)

    def _is_moved(self, path: str, now: Inventory, changed: Collection[str]) -> bool:
        """Tell whether training has changed a row, and not only the body of the user's loop."""
        return (
            now.digests.get(path) != self.by_loop[path] if path in self.by_loop else path in changed
        )

    def _is_read(self, row: Row | None) -> bool:
        """Tell whether training may read a row. It cannot read an attribute that it never names."""
        reads = self.built.reads
        return not row or row.root != "self" or code.reflects(reads) or bool(row.names & reads)

    def _matters(self, row: Row | None) -> bool:
        return not (row and row.covered_by) and self._is_read(row)

    def _is_needed(self, row: Row | None, state: State) -> bool:
        """Tell whether a resume needs a row that cannot be saved. A logger need only be there."""
        if row is None or self.latest.digests.get(row.path) != SINK:
            return self._matters(row) and not (row and row.path in self.by_loop)
        is_within_epoch = state.progress.phase == "open" or state.progress.cut
        if self._is_remade(row.path):
            is_each_epochs = row.path in self._ids_at_epoch_end
            return self._matters(row) and (is_within_epoch or not is_each_epochs)
        return self._matters(row) and row.path not in self.built.rows  # None is as good as none

    def _is_remade(self, path: str) -> bool:
        """Tell whether a row has been given another object in this epoch, as its first hook may."""
        row = self.latest.rows.get(path)
        return row is not None and id(row.value) != self._ids_at_epoch_end.get(path)

    def _note_ids(self) -> None:
        self._ids_at_epoch_end = {path: id(row.value) for path, row in self.latest.rows.items()}

    def _changed_under_the_stream(self, now: Inventory) -> list[str]:
        """List what keeps a stream from being read up to its place again, as it was read before."""
        start = self.built.digests if self.has_remote_lanes else self.at_pass_start
        if start is None:
            return []
        names, unread = now.functions.names(STREAMING, only_reads=True), now.scope.unread
        paths = (path for path in differing(start, now.digests, unread) if path in now.rows)
        return [
            path for path in paths if now.rows[path].names & names and start.get(path) != UNREAD
        ]


def _changes(before: Inventory, now: Inventory) -> list[str]:
    """List the rows that have other digests. An opaque one is not among them: nobody knows."""
    unread = [*before.scope.unread, *now.scope.unread]
    paths = (p for p in {**now.digests, **before.digests} if not is_ignored(p, unread))
    return [path for path in paths if _exact(before, path) != _exact(now, path)]


def _exact(inventory: Inventory, path: str) -> str:
    return inventory.digests.get(path, "").partition("~")[0]
