"""What an evaluation changes in plain attributes is noticed, and put back.

A loss that counts its calls would count validation's too, and the bits would follow how often the
run validates. A hidden state that validation leaves would be the next step's. Only results stay:
what `score` keeps, and what is collected for a hook or in a global, if the loss does not name it.
"""

from typing import Self

from torch import nn

from ..determinism.digests import WeightsDigest
from ..program.backup import Backup
from ..program.rows import Row
from ..program.user_calls import HOOKS, LOADING
from ..state.attributes import Attributes
from ..state.changed_rows import changes_between
from ..state.shard_merge import ForwardState
from ..state.state import State


class Traces:
    """Compares the state with that at its creation. On exit it puts back what its last look saw."""

    def __init__(self, state: State, declared: ForwardState) -> None:
        self.state, self.declared, self.attributes = state, declared, state.part(Attributes)
        self.weights = WeightsDigest(state.parameters())()
        self.before = self.attributes.glance(state)
        functions = self.attributes.built.code.functions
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

    def look(self) -> None:
        now = self.attributes.glance(self.state)
        paths = changes_between(self.before, now)
        rows = (now.rows.get(path) or self.before.rows.get(path) for path in paths)
        self.changed = [row for row in rows if row and row.covered_by in (None, "digest")]

    def has_any(self) -> bool:
        """Tell whether anything at all has changed: a row, declared state or a parameter."""
        self.look()
        has_moved = WeightsDigest(self.state.parameters())() != self.weights
        return bool(self.changed or self.declared.rewind()) or has_moved

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:  # the pass may be made again
            self.look()
        paths = {row.path for row in self.changed if failure or not self._is_result(row)}
        if paths:
            now = self.attributes.glance(self.state)
            self.backup.restore(now, spared=(now.rows.keys() | self.before.rows.keys()) - paths)

    def _is_result(self, row: Row) -> bool:
        if row.root in ("model", "data"):
            return row.root == "data"  # each split has its own, and may keep a cache
        is_wanted = row.root == "code" or bool(row.names & self.of_hooks)
        return is_wanted and not row.names & self.of_training
