"""A trainer is lent to a past state, and gets all of its own back afterwards.

The best epoch's model with the last epoch's threshold is a model that never existed. A copy of the
trainer would not cure that, since its closures, its data sets and its globals are the original's.
So the trainer itself is taken back to how it was built, for a checkpoint to be loaded into it.
"""

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..program.backup import Backup
from ..program.inventory import SINK, Inventory
from ..program.rows import ABSENT, Row, assign, value_at
from ..program.user_calls import Scope, TrainerProtocol, scope_of
from ..program.values import SCALARS
from ..storage.rows import differing, is_ignored
from .changed_rows import is_read
from .roots import DataSets, inventory_of

Place = tuple[Any, Any, Any]  # an owner, a key, and a value to put there


@contextlib.contextmanager
def assigned(places: Iterable[Place]) -> Iterator[None]:
    """Set attributes, items or variables for a while."""
    with contextlib.ExitStack() as stack:
        for owner, key, value in places:
            stack.callback(assign, owner, key, value_at(owner, key))
            assign(owner, key, value)
        yield


def places_of_copies(rows: Iterable[Row], copies: Mapping[int, Any]) -> list[Place]:
    """Find where a program keeps the objects that `deepcopy` has noted in `copies`."""
    outside = (row for row in rows if row.owner is not None)
    return [
        (row.owner, row.key, copies[id(row.value)])
        for row in outside
        if id(row.value) in copies and copies.get(id(row.owner), row.owner) is row.owner
    ]


class Loan(contextlib.ExitStack):
    """Undoes training in a trainer, until it is closed. `changed` has the rows that training set.

    `lost` has those that the checkpoint lacks. If no row can change, `data` is None, and not read.
    Build and load the state within `loading`. What else is changed after that stays changed, such
    as the outputs that a `score` collects.
    """

    def __init__(
        self,
        trainer: TrainerProtocol,
        data: DataSets | None,
        changed: Collection[str],
        lost: Collection[str],
    ) -> None:
        super().__init__()
        self.trainer, self.data, self.changed, self.lost = trainer, data, changed, lost
        self.not_undone: list[Row] = []  # that training has changed, and may read
        self._touched: set[str] = set()  # the rows to put back
        # The ids of the trainer's objects, and of those among them that have changed rows.
        self._live, self._changing = set[int](), set[int]()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        trainer, scope = self.trainer, scope_of(self.trainer)
        before, copies = dict(vars(trainer)), {id(trainer): trainer}
        lent = replace(scope, registry=scope.registry.untrained_copy(copies), is_looping=False)
        for layer in scope.shared_layers:  # which would get another mode, and other buffers
            copy.deepcopy(layer, copies)
        live = inventory_of(trainer, self.data) if self.data or len(copies) > 1 else None
        backup = Backup(live, self.changed)
        try:
            if live is not None:
                self._undo(live, backup, lent)
                self.enter_context(assigned(places_of_copies(live.rows.values(), copies)))
            for name in scope.ignored:  # so that a replay's hooks add nothing to these
                if type(value := before.get(name)) in (list, dict, set):
                    vars(trainer)[name] = copy.copy(value)
            vars(trainer)["_reprotrain_scope"] = lent
            yield
        finally:
            if live is not None:
                self._put_back_later(backup)
            for name in before.keys() | vars(trainer).keys():
                if (value := before.get(name, ABSENT)) is not vars(trainer).get(name, ABSENT):
                    self.callback(assign, vars(trainer), name, value)

    def detach(self, model: nn.Module) -> None:
        """Give a model that outlives the loan its own copy of what it shares with the trainer."""
        for own in (vars(each) for each in model.modules() if id(each) not in self._live):
            own |= {k: copy.deepcopy(each) for k, each in own.items() if id(each) in self._changing}

    def _undo(self, live: Inventory, backup: Backup, lent: Scope) -> None:
        """Make the changed rows what they were built as, and tell the scope of the exceptions."""
        built = lent.backup
        rows = [row for row in map(backup.rows.get, self.changed) if row and not row.alias_of]
        objects = {id(row.owner if type(row.value) in SCALARS else row.value) for row in rows}
        self._live, self._changing = backup.objects, objects - {id(self.trainer)}
        lent.results = [row.path for row in rows if not is_read(row, live)]
        rows = [row for row in rows if is_read(row, live) and live.digests.get(row.path) != SINK]
        mutable = (row for row in rows if row.path in backup.copies and row.path in built.rows)
        in_place = [row for row in mutable if row.value is built.rows[row.path].value]
        stuck = [row for row in in_place if not backup.copies[row.path].is_whole]
        # With any of those there can be no replay, so what only a replay gives stays too.
        stuck += [row for row in rows if row.path in self.lost] if stuck else []
        lent.stuck = {row.path: row for row in stuck}
        self.not_undone = stuck + [row for row in in_place if row.path not in built.copies]
        spared = [*lent.results, *lent.stuck]
        paths = {
            p for p in self.changed if not is_ignored(p, spared) and live.digests.get(p) != SINK
        }
        self._touched = paths - (built.digests.keys() - built.rows.keys())  # those are the model's
        built.restore(live, only=self._touched)

    def _put_back_later(self, backup: Backup) -> None:
        loaded, touched = inventory_of(self.trainer, self.data), self._touched
        touched.update(differing(backup.digests, loaded.digests))
        touched.update(p for p, row in backup.rows.items() if row.current() is not row.value)

        def put_back() -> None:
            for path in sorted(touched & backup.copies.keys()):  # equal ones may be new objects
                backup.copies[path].put_back()
            backup.restore(inventory_of(self.trainer, self.data), only=touched)

        self.callback(put_back)
