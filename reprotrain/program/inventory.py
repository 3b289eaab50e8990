"""The inventory is a table of digests of all that training can reach, from one read-only walk.

A list of things to check misses what is not on the list, and a few steps computed again miss what
acts at another step. Then an edited program is served the old result, or a resume lacks a counter.
So nothing is chosen here. Each attribute, variable and function that can be reached from the
trainer, the model and the data gets a *row*, and two programs or states are equal if all rows are.
"""

import collections
import copyreg
import functools
import inspect
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..config import CheckpointConfig, RunConfig
from ..credentials import Secrets, is_doubtful
from ..model import pruning
from ..model.weights import has_extra_state
from ..storage.encoding import is_storable_kind
from ..storage.rows import OPAQUE, UNREAD, is_ignored
from ..torch_private import (
    MODULE_HOOKS,
    MODULE_INTERNALS,
    MODULE_TABLES,
    OPTIMIZER_HOOKS,
    hook_tables,
)
from . import left_out
from .code import CACHED, EVALUATING
from .code_rows import CodeRows
from .rows import ABSENT, Row
from .values import CODE, SCALARS, Digester, Opaque, has_own_digest, reduced

SINK = "only written to"
MOST_ROWS = 1000  # a longer container of objects is one row. It is digested in full all the same
_BRIEF = 4096  # bytes up to which a row is searched for secrets
_OF_ANY_OPTIMIZER = ("state", "param_groups", "defaults", "step", *OPTIMIZER_HOOKS)


@dataclass
class Walk:
    """Says where a walk begins, and what it is to pass over."""

    roots: list[Row]
    secrets: Secrets
    declared: Mapping[int, str]  # names of what is saved otherwise
    registered: Collection[int]
    ignored: Collection[str]
    places: Mapping[str, str]  # see `Digester`
    sinks: frozenset[str]  # attributes that are only written to, as "self.logger"
    unread: Mapping[str, Row]  # for lack of time, as last read
    apart: Collection[int] = ()  # the ids of lists whose items get rows, whatever they are


class Inventory:
    """Walks the program as it is now. `digests` is the result, and `rows` has the places."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.rows: dict[str, Row] = {}
        self.digests: dict[str, str] = {}
        self.homes = {id(row.value): row for row in reversed(walk.roots)}  # each object's first row
        self.caches: dict[str, Any] = {}  # the user's cached functions, by name
        self.called_as: dict[Any, frozenset[str]] = {}  # for each of those, as `Row.names`
        self._trainer = next(row.value for row in walk.roots if row.path == "self")
        self._waiting = collections.deque[Row]()
        self.code = CodeRows(self._trainer, walk.sinks, self._waiting)
        for root in walk.roots:  # one after the other, so that data keeps its own rows
            self._waiting.append(root)
            while self._waiting:
                self._add(self._waiting.popleft())
        self.digests |= self.code.digests
        self._hide_secrets()

    def note_cache(self, function: Any, row: Row) -> None:
        """Note a cached function that a row holds, if it is the user's."""
        if not self.code.is_users(inner := inspect.unwrap(function)):
            return
        name = getattr(inner, "__qualname__", row.path)
        if function not in self.called_as:
            while name in self.caches:  # two functions of one name
                name += "'"
            self.caches[name] = function
        own = {getattr(inner, "__name__", ""), *row.names}
        self.called_as[function] = self.called_as.get(function, frozenset()) | own

    def may_decide(self, secret: str) -> bool:
        """Tell whether what is taken for a secret of this name may decide a result all the same."""
        if is_doubtful(secret):
            return secret in self.code.reads
        roots = [*EVALUATING, "update", "predict"]
        return secret in self.code.functions.names(roots, only_reads=True)

    def _hide_secrets(self) -> None:
        """Digest small rows without their secrets, unless those may decide a result."""
        for row in self.rows.values():
            kinds = (str,) if row.root == "data" else (str, bytes, dict, list, tuple)
            if type(row.value) in kinds and 0 < row.size < _BRIEF and not row.has_rows:
                row.has_secret = self.walk.secrets.are_in(row.value, str(row.key))
            if row.has_secret and not self.may_decide(str(row.key)):
                hidden = self.walk.secrets.hide(row.value, str(row.key))
                self.digests[row.path] = self._digest(hidden, row)

    def _add(self, row: Row) -> None:
        if is_ignored(row.path, self.walk.ignored):
            return
        while row.path in self.rows:  # two functions of one name
            row.path += "'"
        self.rows[row.path] = row
        if id(row.value) in self.walk.registered:
            row.covered_by = "registered"
        if row.path in self.walk.unread:
            self.homes.setdefault(id(row.value), row)
            self.digests[row.path] = UNREAD
            for each in self.walk.unread[row.path].code:
                self.code.visit(each)
        elif row.value is not ABSENT:
            began = time.thread_time()
            try:
                self.digests[row.path] = self._digest_of_row(row)
            except Opaque as error:
                self.digests[row.path] = f"{OPAQUE} {error}"
            row.seconds = time.thread_time() - began

    def _digest_of_row(self, row: Row) -> str:
        value = row.value
        if isinstance(value, FunctionType) and self.code.is_users(value):
            self.code.note_function(value, row.key)
        if type(value) in SCALARS or isinstance(value, CODE):
            return self._digest(value, row)
        if left_out.is_sink(value):
            if name := left_out.settings_in(value):
                part = row.part(f".{name}", name, getattr(value, name))
                self.code.add_once_read(part, f".{name}")
            return SINK
        if id(value) in self.walk.declared and not isinstance(value, Optimizer):
            return self.walk.declared[id(value)]
        home = self.homes.setdefault(id(value), row)
        if home is not row and not isinstance(value, tuple | frozenset):
            row.alias_of = home.path
            return f"the same as {home.path}"
        outline, parts = self._taken_apart(row)
        if parts is not None:
            row.has_rows = not isinstance(value, Tensor)
            self._waiting.extend(parts)
        return self._digest(outline, row)

    def _digest(self, value: Any, row: Row) -> str:
        """Digest a value. One that holds a clock's reading gets a second digest, without that."""
        digester = _RowDigester(self, row)
        found = digester.digest(value)
        row.size, row.paths, row.code = digester.size, digester.paths, [*digester.code.values()]
        if digester.has_clock:
            return f"{found}~{_RowDigester(self, row, blanks_clocks=True).digest(value)}"
        return found

    def _taken_apart(self, row: Row) -> tuple[Any, Iterable[Row] | None]:
        """Return what to digest in the row itself, and the rows of its parts if it has any."""
        value = row.value
        if value is self._trainer:
            own = {k: v for k, v in vars(value).items() if not k.startswith("_reprotrain_")}
            return type(value), self._attributes(row, own)
        if isinstance(value, nn.Module):
            return self._module(row)
        if id(value) in self.walk.declared:
            return self._optimizer(row)
        if isinstance(value, Tensor):
            learns = value.is_leaf and value.requires_grad and not row.covered_by
            return value, self._attributes(row, {"grad": value.grad}) if learns else None
        if isinstance(value, Optimizer):  # a further one, which is known by its `state_dict`
            return value, None
        if has_own_digest(value):
            return value, self._scalars(row)
        is_apart = id(value) in self.walk.apart and not all(type(v) in SCALARS for v in value)
        if is_apart or (type(value) in (list, tuple, dict) and len(value) <= MOST_ROWS):
            items = value if type(value) is dict else dict(enumerate(value))
            are_named = all(type(key) in (str, int) for key in items)
            if is_apart or (are_named and not all(map(is_storable_kind, items.values()))):
                parts = (row.part(f"[{key!r}]", key, item) for key, item in items.items())
                return [type(value), *items], parts
        elif not left_out.stand_in(value) and (state := _attributes_by_pickle(value)) is not None:
            return type(value), self._attributes(row, state)
        return value, None

    def _module(self, row: Row) -> tuple[Any, Iterable[Row]]:
        module = row.value
        own = vars(module)
        tables = {name: dict(getattr(module, name).items()) for name in MODULE_TABLES}
        hooks = [pruning.without_masks(own[name].values()) for name in MODULE_HOOKS if name in own]
        for tables_of_one in map(hook_tables, module.parameters(recurse=False)):
            hooks.append([hook for table in tables_of_one for hook in table.values()])
        is_wrapper = type(module).__module__.startswith(("torch.jit", "torch._dynamo"))
        plain = {k: v for k, v in own.items() if k not in MODULE_INTERNALS and not is_wrapper}
        members = {k: v for table in tables.values() for k, v in table.items()}
        parts = [
            part
            for part in self._attributes(row, members | plain)
            if part.key in plain or id(part.value) not in self.walk.declared
            if part.key in plain or part.value is not None
        ]
        if row.covered_by == "registered" and not has_extra_state(module):
            for part in (part for part in parts if part.key in plain):  # no `state_dict` has it
                part.covered_by = None
        for name, tensor in members.items():  # an `update` may keep its moments on the parameters
            if id(tensor) in self.walk.declared and isinstance(tensor, Tensor) and vars(tensor):
                holder = row.part(f".{name}", name, tensor)
                parts += self._attributes(holder, vars(tensor))
        return [
            type(module),
            [name for name, _ in module.named_children()],
            pruning.unmasked(members),
            hooks,
        ], parts

    def _optimizer(self, row: Row) -> tuple[Any, Iterable[Row]]:
        """Take apart what an optimizer has besides its `state_dict`, which is saved as such."""
        own, is_users = vars(row.value), self.code.is_users(type(row.value))
        names = (name for name in own if is_users or not name.startswith("_"))
        plain = {name: own[name] for name in names if name not in _OF_ANY_OPTIMIZER}
        hooks = [list(own.get(name, {}).values()) for name in OPTIMIZER_HOOKS]
        return [type(row.value), hooks], self._attributes(row, plain)

    def _attributes(self, row: Row, attributes: Mapping[str, Any]) -> Iterator[Row]:
        for name, value in attributes.items():
            if name.endswith(left_out.WHERE_FROM) and not self.code.is_users(type(row.value)):
                continue
            part = row.part(f".{name}", name, value)
            if isinstance(getattr(type(row.value), name, None), functools.cached_property):
                part.covered_by = None if isinstance(value, nn.Module) else "cache"  # drawn anew
            yield part

    def _scalars(self, row: Row) -> Iterator[Row]:
        """Yield the numbers beside an object's own `digest`, since a hook may set one."""
        own = getattr(row.value, "__dict__", {}) if self.code.is_users(type(row.value)) else {}
        for part in self._attributes(row, {k: v for k, v in own.items() if type(v) in SCALARS}):
            part.covered_by = "digest"
            yield part


class _RowDigester(Digester):
    """Digests one row, and stops at code and at objects that have rows of their own."""

    def __init__(self, inventory: Inventory, row: Row, blanks_clocks: bool = False) -> None:
        super().__init__(inventory.walk.places, blanks_clocks=blanks_clocks)
        self.inventory, self.row = inventory, row
        self.code: dict[int, Any] = {}

    def known(self, value: Any) -> str | None:
        inventory = self.inventory
        if type(value) is CACHED:
            inventory.note_cache(value, self.row)
        if isinstance(value, CODE):
            is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
            if is_bound:
                return None
            self.code[id(value)] = value
            return inventory.code.visit(value)
        if isinstance(value, RunConfig | CheckpointConfig):
            return "how it runs"
        home = inventory.homes.get(id(value))
        if home and home is not self.row and (home.has_rows or home.owner is None):
            return home.path
        return inventory.walk.declared.get(id(value))


def _attributes_by_pickle(value: Any) -> dict[str, Any] | None:
    """Return an object's attributes, if pickle would need nothing else of it."""
    try:
        recipe: list[Any] = [*reduced(value), None]
        make, arguments, state, *items = recipe
    except Exception:
        return None
    is_bare = (make, arguments) in ((copyreg.__newobj__, (type(value),)), (type(value), ()))  # type: ignore[attr-defined]
    if not is_bare or any(each is not None for each in items):
        return None
    if type(state) is tuple and hasattr(value, "__slots__") and len(state) == 2:
        return {**(state[0] or {}), **state[1]}
    is_own = type(state) is dict and state.keys() <= getattr(value, "__dict__", {}).keys()
    return state if is_own else {} if state is None else None
