"""What an evaluation changes in plain attributes is noticed, and put back.

A loss that counts its calls would count validation's too, and the bits would follow how often the
run validates. A hidden state that validation leaves would be the next step's. Only results stay:
what is collected for whoever comes after the evaluation, if training has no part in it.
"""

import functools
import inspect
import re

from torch import nn

from ..program.backup import WithTheModel
from ..program.code import HOOKS, LOADING
from ..program.rows import Row
from ..storage.encoding import GENERATORS
from .attributes import Attributes
from .changed_rows import changes_between, check_seeds
from .state import State


class Traces:
    """Compares the inventory with that at its creation."""

    def __init__(self, state: State) -> None:
        self.state, self.attributes = state, state.part(Attributes)
        self.before = self.attributes.glance(state)
        functions = state.functions
        self.read_by_steps = functions.names([*LOADING, "loss", "update"], only_reads=True)
        self.named = functions.names([*LOADING, "loss", "eval_step", "eval_batches"])
        large = [
            path
            for path, row in self.before.rows.items()
            if row.names & self.named and row.root != "data"
            if not isinstance(row.value, nn.Parameter)
        ]
        self.backup = WithTheModel(self.before, large)
        self.changed: list[Row] = []

    def look(self) -> bool:
        """Note what has changed by now, and tell whether anything has."""
        now = self.attributes.glance(self.state)
        paths = changes_between(self.before, now)
        rows = (now.rows.get(path) or self.before.rows.get(path) for path in paths)
        self.changed = [row for row in rows if row and row.covered_by in (None, "digest")]
        check_seeds(self.changed)  # once it is put back, it would look unused
        return bool(self.changed)

    def put_back(self, keeps_results: bool = False) -> None:
        """Put back what has changed. To keep results, only what had at the last look."""
        if not keeps_results:
            self.look()
        # An attribute stays as a whole, since its parts may rely on each other.
        kept = {_outermost(row) for row in self.changed if keeps_results and self._is_result(row)}
        rows = (row for row in self.changed if _outermost(row) not in kept or self._feeds_back(row))
        if paths := {row.path for row in rows}:
            self.backup.restore(self.attributes.glance(self.state), only=paths)

    def _feeds_back(self, row: Row) -> bool:
        """Tell whether a step reads the very value, and not only an object that has it."""
        return row.key in self.read_by_steps or isinstance(row.value, GENERATORS)

    def _is_result(self, row: Row) -> bool:
        """Tell whether a row that the evaluation has changed is for someone to read later."""
        if row.root == "data":
            return False
        trainer, built = self.state.trainer, self.attributes.built
        words = re.findall(r"\w+", row.path)[1:]
        is_read_later = not self._named_by_hooks.isdisjoint(words)
        if not self.read_by_steps.isdisjoint(words) and row.key not in self.named:
            # A library has set it, within something that the loss calls, such as a metric.
            has_been_fed = self.before.digests.get(row.path) != built.digests.get(row.path)
            return is_read_later and not has_been_fed
        if row.root == "model":
            return is_read_later
        is_taken = row.owner is trainer and row.current() is not row.value  # by `score`
        return is_read_later or is_taken or row.root == "code" or not row.names & built.code.reads

    @functools.cached_property
    def _named_by_hooks(self) -> set[str]:
        """Read the compiled code too: the inventory leaves out `on_finish`, and mere reports."""
        hooks = (inspect.unwrap(getattr(self.state.trainer, n)) for n in (*HOOKS, "on_finish"))
        codes = (each.__code__ for each in hooks if hasattr(each, "__code__"))
        names = {name for each in codes for name in each.co_names}
        return names | self.state.functions.names(names)


def _outermost(row: Row) -> tuple[str, ...]:
    return tuple(re.split(r"[.\[]", row.path)[:2])
