"""What an evaluation changes in plain attributes is noticed, and put back.

A loss that counts its calls would count validation's too, and the bits would follow how often the
run validates. A hidden state that validation leaves would be the next step's. Only results stay:
what `score` keeps, and what is collected for a hook or in a global, if the loss does not name it.
"""

from torch import nn

from ..program.backup import Backup
from ..program.rows import Row
from ..program.user_calls import HOOKS, LOADING
from .attributes import Attributes
from .changed_rows import changes_between
from .state import State


class Traces:
    """Compares the inventory with that at its creation."""

    def __init__(self, state: State) -> None:
        self.state, self.attributes = state, state.part(Attributes)
        self.before = self.attributes.glance(state)
        functions = state.functions
        self.of_training = functions.names([*LOADING, "loss"])
        self.of_hooks = functions.names(HOOKS)
        named = self.of_training | functions.names(["eval_step", "eval_batches"])
        large = [
            path
            for path, row in self.before.rows.items()
            if row.names & named and row.root != "data" and not isinstance(row.value, nn.Parameter)
        ]
        self.backup = Backup(self.before, large, with_model=True)
        self.changed: list[Row] = []

    def look(self) -> bool:
        """Note what has changed by now, and tell whether anything has."""
        now = self.attributes.glance(self.state)
        paths = changes_between(self.before, now)
        rows = (now.rows.get(path) or self.before.rows.get(path) for path in paths)
        self.changed = [row for row in rows if row and row.covered_by in (None, "digest")]
        return bool(self.changed)

    def put_back(self, keeps_results: bool = False) -> None:
        """Put back what has changed. To keep results, only what had at the last look."""
        if not keeps_results:
            self.look()
        if paths := {r.path for r in self.changed if not (keeps_results and self._is_result(r))}:
            now = self.attributes.glance(self.state)
            self.backup.restore(now, spared=(now.rows.keys() | self.before.rows.keys()) - paths)

    def _is_result(self, row: Row) -> bool:
        if row.root in ("model", "data"):
            return row.root == "data"  # each split has its own, and may keep a cache
        is_wanted = row.root == "code" or bool(row.names & self.of_hooks)
        return is_wanted and not row.names & self.of_training
