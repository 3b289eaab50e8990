"""This part saves the state that nobody declared: the rows that training has changed.

A hook that lowers a dropout rate, or a loss that counts its calls, keeps state in a plain
attribute. A resume would build that anew, at its first value. So a changed row is saved if JSON and
tensors can hold it. Otherwise it is *lost*, and a resume must replay steps to bring it back.
"""

import io
from collections.abc import Collection, Iterable
from typing import Any, Self

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from .. import slices
from ..errors import ReprotrainError
from ..program.backup import overwritten
from ..program.inventory import SINK, Inventory
from ..program.left_out import is_sink
from ..program.registered import Entry
from ..program.replay_buffer import ReplayBuffer
from ..program.rows import ABSENT, Lost, Row, assign, value_at
from ..program.user_calls import scope_of
from ..program.values import SCALARS
from ..storage.checkpoint import Checkpoint
from ..storage.encoding import decode, encode
from ..storage.manifest import Program
from ..storage.rows import UNREAD, differing, is_ignored, is_opaque
from ..storage.snapshot import Encoded, Layout
from .changed_rows import ChangedRows
from .roots import DataSets
from .state import Part, State

STREAMING = "train_data __iter__ __next__ set_epoch state_dict load_state_dict".split()


class Attributes(ChangedRows, Part):
    name = "attributes"
    layout = Layout(fingerprinted=False)  # it may hold a time. What matters shows in the journal
    for_prediction = True

    at_pass_start: dict[str, str] | None = None  # while a stream cannot save its place
    has_remote_lanes = False  # whose changes to the trainer this process never sees
    may_hurry = False  # at the next save
    lost_caches: Collection[str] = ()  # these two are `CachedCalls`' findings at this save
    unread_caches: Collection[str] = ()

    def __init__(self) -> None:
        super().__init__()
        self.elsewhere: set[str] = set()  # rows that another process has changed, and cannot send

    def from_now(self, state: State) -> Self:
        """Return another watcher, for which the rows are built as they are now."""
        other = type(self)()
        other.data = self.data
        other.built = other.latest = other.glance(state)
        return other

    def watch(self, state: State, data: DataSets | None, built: Inventory | None = None) -> None:
        super().watch(state, data, built)
        self._note_epoch_end()

    def read(self, state: State) -> Encoded:
        """Encode the changed rows. docs/format.md describes each key."""
        now = self.look(state, hurries=self.may_hurry and self.has_read_all_lately())
        changed = self.changed(now)
        self.by_both |= {path for path in self.by_loop if self.is_trained(path, now, changed)}
        rebuilt = sorted(p for p in self.rebuilt.difference(changed) if not p.startswith("model"))
        saved, unsaved = self.encoded(changed, also=rebuilt)
        lost = [path for path in unsaved if self._is_needed(path, state)]
        passed_over = [path for path in unsaved if path not in lost]
        unread = [path for path, digest in now.digests.items() if digest == UNREAD]
        opaque = [path for path, each in now.digests.items() if is_opaque(each)]
        unknown = [*filter(self.matters, opaque), *self._changed_under_the_stream()]
        unknown += [*self.lost_caches, *sorted(self.elsewhere)]
        unread += self.unread_caches
        compared = sorted(filter(self.matters, {*changed, *self.rebuilt}))
        tree = saved.tree | {
            "rows": {path: now.digests.get(path) for path in compared},
            "passed_over": passed_over,
            "lost": sorted({*lost, *unknown} - {*unread}),
            "unread": unread,
            "worth_telling": [
                p for p in lost + unknown if now.digests.get(p) not in (SINK, UNREAD)
            ],
            "is_remade": not unknown and all(map(self._is_remade, lost)),
            "earlier": self.earlier,
            "rebuilt": sorted(self.rebuilt),
            "by_loop": sorted(self.by_loop),
            "by_both": sorted(filter(self.is_read, self.by_both)),
        }
        if state.progress.phase == "closed":
            self._note_epoch_end()
        return Encoded(tree, saved.tensors)

    def encoded(
        self, paths: Iterable[str], also: Collection[str] = ()
    ) -> tuple[Encoded, list[str]]:
        """Encode rows as at the last look. List those that cannot be, unless they are in `also`."""
        entries, tensors, unsaved = [], dict[str, Tensor](), list[str]()
        for path in [*paths, *also]:
            if is_ignored(path, unsaved):  # it lies within such a row
                continue
            if (row := self.row(path)) and (entry := self._entry(row, tensors)):
                entries.append(entry)
            elif path not in also:
                unsaved.append(path)
        on_device = [name for name, tensor in tensors.items() if not tensor.is_cpu]
        return Encoded({"changed": entries, "on_device": on_device}, tensors), unsaved

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        """Write the saved rows. Those of the user's loop wait for its body, if there is one."""
        tree, scope = checkpoint.tree(self.name), scope_of(state.trainer)
        self.earlier, self.rebuilt = dict(tree["earlier"]), set(tree["rebuilt"])
        spared = [
            *self.stuck(state),
            *scope.results,
            *(tree["by_loop"] if scope.is_looping else ()),
        ]
        self.write_all(state, Encoded(tree, checkpoint.tensors(self.name)), spared)

    def write_all(self, state: State, rows: Encoded, spared: Collection[str] = ()) -> None:
        moved = {name: rows.tensors[name].to(state.device) for name in rows.tree["on_device"]}
        tensors = rows.tensors | moved
        for entry in rows.tree["changed"]:
            row = self.built.rows.get(entry["path"])
            owner = row.owner if row and entry["key"] is not None else None
            if not is_ignored(entry["path"], spared):
                owner = self._object_at(entry["parent"], state) if owner is None else owner
                self._write(entry, row, owner, tensors)

    def mark_lost(self, state: State, checkpoint: Checkpoint) -> None:
        """Put a `Lost` in the place of each row that has changed and could not be saved."""
        tree = checkpoint.tree(self.name)
        others = {*self.stuck(state), *(entry["path"] for entry in tree["changed"])}
        for path in (tree["rows"].keys() & tree["worth_telling"]) - others:
            row, (parent, _, key) = self.built.rows.get(path), path.rpartition(".")
            owner, key = (row.owner, row.key) if row else (self._object_at(parent, state), key)
            if owner is not None:
                assign(vars(owner) if isinstance(owner, Module) else owner, key, Lost(path))

    def stuck(self, state: State) -> list[str]:
        """List the rows that a past state shares with the live one, and must leave alone."""
        rows = scope_of(state.trainer).stuck.values()
        return [row.path for row in rows if row.current() is row.value]

    def _object_at(self, path: str | None, state: State) -> Any:
        """Find a row's value, or a parameter: it has no row, but may have been given attributes."""
        if path in self.built.rows:
            return self.built.rows[path].value
        try:
            return state.model.get_parameter(str(path).removeprefix("model."))
        except AttributeError:
            return None

    def differences(self, state: State, checkpoint: Checkpoint) -> list[str]:
        """List the rows in which a state is not the one that a checkpoint was saved from."""
        tree, now = checkpoint.tree(self.name), self.look(state)
        self._note_epoch_end()
        expected = {k: v for k, v in (self.built.digests | tree["rows"]).items() if v is not None}
        ignored = [*now.walk.ignored, *tree["passed_over"], *tree["by_loop"]]
        return [*filter(self.matters, differing(expected, now.digests, ignored))]

    def _entry(self, row: Row, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Encode a row for a checkpoint. Return None if that cannot hold it."""
        entry = {"path": row.path, "parent": row.parent, "key": row.key}
        if row.covered_by == "registered" and type(row.value) not in SCALARS:
            return None
        if row.path not in self.latest.digests:  # it has been deleted
            return entry
        if row.has_secret:
            return None
        if row.alias_of:
            return entry | {"alias_of": row.alias_of}
        own, value, built = dict[str, Tensor](), row.value, self.built.rows.get(row.path)
        is_whole = not row.has_rows and not is_opaque(self.latest.digests[row.path])
        has_a_state = isinstance(value, Optimizer | io.IOBase) and is_whole
        if (has_a_state or isinstance(value, ReplayBuffer)) and built and built.value is value:
            if is_sink(value):
                return None
            value, entry["is_state"] = Entry(value).read(), True
        try:
            entry["value"] = encode(value, f"{self.name}/{row.path}", own)
        except (ReprotrainError, RecursionError):
            return None
        if any(map(slices.is_sliced, own.values())):  # process 0 alone saves these rows
            return None
        tensors.update(own)
        return entry | {"is_rebound": self.is_rebound(row.path), "size": row.size}

    def _write(
        self, entry: dict[str, Any], row: Row | None, owner: Any, tensors: dict[str, Tensor]
    ) -> None:
        """Write in place what training has changed in place, since others may hold that object."""
        value = decode(entry["value"], tensors) if "value" in entry else ABSENT
        if row and entry.get("is_state"):
            return Entry(row.current()).write(value)
        if home := self.built.rows.get(entry.get("alias_of", "")):
            value = home.current()
        elif "value" in entry and (row or owner is not None):
            live = row.current() if row else value_at(owner, entry["key"])
            is_as_built = row is not None and live is row.value
            if not (entry["is_rebound"] and is_as_built) or isinstance(live, Parameter):
                value = overwritten(live, value)
        if owner is not None:
            assign(owner, entry["key"], value)

    def _is_needed(self, path: str, state: State) -> bool:
        """Tell whether a resume needs a row that cannot be saved. A logger need only be there."""
        if not self.matters(path):
            return False
        if self.latest.digests.get(path) != SINK:
            return path not in self.by_loop
        if self._is_remade(path):
            is_within_epoch = state.progress.phase == "open" or state.progress.cut
            return is_within_epoch or path not in self._ids_at_epoch_end
        return path not in self.built.rows

    def _is_remade(self, path: str) -> bool:
        """Tell whether a row has been given another object in this epoch, as its first hook may."""
        row = self.latest.rows.get(path)
        return row is not None and id(row.value) != self._ids_at_epoch_end.get(path)

    def _note_epoch_end(self) -> None:
        self._ids_at_epoch_end = {path: id(row.value) for path, row in self.latest.rows.items()}

    def _changed_under_the_stream(self) -> list[str]:
        """List what keeps a stream from being read up to its place again, as it was read before."""
        start = self.built.digests if self.has_remote_lanes else self.at_pass_start
        if start is None:
            return []
        now = self.latest
        names = now.code.functions.names(STREAMING, only_reads=True)
        paths = (p for p in differing(start, now.digests, now.walk.unread) if p in now.rows)
        return [p for p in paths if now.rows[p].names & names and start.get(p) != UNREAD]


def with_aliases(paths: Collection[str], program: Program | None) -> list[str]:
    """Add the paths that rows have from the trainer, in an inventory without the model."""
    shared = program["shared"].items() if program else ()
    within = ((home, own, p) for home, own in shared for p in paths if is_ignored(p, [home]))
    return [*paths, *(own + path.removeprefix(home) for home, own, path in within)]


def changed_paths(checkpoint: Checkpoint | None) -> list[str]:
    """List the rows that training had changed by a checkpoint, whether it holds them or not."""
    if checkpoint is None:
        return []
    tree = checkpoint.tree(Attributes.name)
    return [*(entry["path"] for entry in tree["changed"]), *tree["rows"], *tree["passed_over"]]
