"""What an evaluation changes in plain attributes is noticed, and put back.

A loss that counts its calls would count validation's too, and the bits would follow how often the
run validates. A hidden state that validation leaves would be the next step's. Only results stay:
what is collected for whoever comes after the evaluation, if training has no part in it.
"""

import re

from torch import nn

from ..program.backup import Backup
from ..program.rows import Row
from ..program.user_calls import LOADING
from .attributes import Attributes
from .changed_rows import changes_between
from .state import State

_READERS = ("on_epoch_end", "on_finish")


class _WithTheModel(Backup):
    def covers(self, row: Row) -> bool:
        return True


class Traces:
    """Compares the inventory with that at its creation."""

    def __init__(self, state: State) -> None:
        self.state, self.attributes = state, state.part(Attributes)
        self.before = self.attributes.glance(state)
        functions = state.functions
        self.of_training = functions.names([*LOADING, "loss"])
        named = self.of_training | functions.names(["eval_step", "eval_batches"])
        large = [
            path
            for path, row in self.before.rows.items()
            if row.names & named and row.root != "data" and not isinstance(row.value, nn.Parameter)
        ]
        self.backup = _WithTheModel(self.before, large)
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
        # An attribute stays or goes back as a whole, since its parts may rely on each other.
        kept = {_outermost(row) for row in self.changed if keeps_results and self._is_result(row)}
        if paths := {row.path for row in self.changed if _outermost(row) not in kept}:
            now = self.attributes.glance(self.state)
            self.backup.restore(now, spared=(now.rows.keys() | self.before.rows.keys()) - paths)

    def _is_result(self, row: Row) -> bool:
        """Tell whether a row that the evaluation has changed is to stay so."""
        trainer, functions, built = self.state.trainer, self.state.functions, self.attributes.built
        if row.root == "data":
            return row.path.startswith("eval_data")  # which may keep a cache
        # From the compiled code, since the inventory leaves out `on_finish` and what only reports.
        codes = (getattr(getattr(trainer, name), "__code__", None) for name in _READERS)
        later = {name for each in codes if each for name in each.co_names}
        words = set(re.findall(r"\w+", row.path)[1:])
        if row.root == "model" or row.names & self.of_training:
            is_as_built = self.before.digests.get(row.path) == built.digests.get(row.path)
            return is_as_built and not words.isdisjoint(later)
        is_taken = row.owner is trainer and row.current() is not row.value  # by `score`
        is_only_written = not row.names & built.code.reads
        is_read_later = not words.isdisjoint(later | functions.names(later))
        return is_read_later or is_taken or is_only_written or row.root == "code"


def _outermost(row: Row) -> tuple[str, ...]:
    return tuple(re.split(r"[.\[]", row.path)[:2])
