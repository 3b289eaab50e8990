"""The inventory: a table of digests of all that training can reach, made by one read-only walk.

A list of things to check misses what is not on the list, and a few steps computed again miss what
acts at another step. Then an edited program is served the old result, or a resume lacks a counter.
So nothing is chosen here. Each attribute, variable and function that can be reached from the
trainer, the model and the data gets a *row*, and two programs or states are equal if all rows are.
"""

import collections
import copyreg
import dataclasses
import functools
import inspect
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..config import CheckpointConfig, Config, RunConfig
from ..determinism.digests import digest
from ..model import pruning
from ..storage.encoding import is_storable_kind
from ..storage.rows import OPAQUE, UNREAD, is_ignored
from ..torch_private import MODULE_HOOKS, MODULE_INTERNALS, MODULE_TABLES
from . import code, left_out
from .values import CODE, SCALARS, Digester, Opaque, has_own_digest, reduced

ABSENT: Any = object()  # the value of a variable that has none
SINK = "only written to"
_MOST_ROWS = 1000  # a longer container of objects is one row. It is digested in full all the same
_NEVER_CALLED = {"predict", "read_inputs", "on_finish", "__repr__", "__str__", "extra_repr"}
_OF_ANY_OPTIMIZER = ("state", "param_groups", "defaults", "step")
_HOOKS = ("on_epoch_start", "on_step_end", "on_epoch_end")


@dataclass(slots=True)
class Row:
    """A value, and the place where the program keeps it."""

    path: str  # as in "self.criterion.delta"
    value: Any
    root: str  # "data", "model", "self", or "code" for what a class or a function holds
    owner: Any = None  # an object, a class, a module, a container or a closure's cell
    key: Any = None  # its name or index there
    parent: str | None = None  # the owner's row
    names: frozenset[str] = frozenset()  # code that touches the value must mention one of these
    # "registered", "digest" or "cache", if something else answers for the value.
    covered_by: str | None = None
    has_rows: bool = False  # its parts have rows of their own
    alias_of: str | None = None
    size: int = 0
    paths: Collection[str] = ()  # the text within it that may name files

    def current(self) -> Any:
        """Return what is in this place now."""
        owner = self.owner
        if owner is None:
            return self.value
        if isinstance(owner, CellType):
            return _content(owner)
        if isinstance(owner, dict | list | tuple) and not hasattr(owner, "__dict__"):
            return (owner if type(owner) is dict else dict(enumerate(owner))).get(self.key, ABSENT)
        own, inherited = getattr(owner, "__dict__", {}), getattr(type(owner), self.key, None)
        if isinstance(owner, nn.Module) and self.key not in own and inherited is None:
            return getattr(owner, self.key, ABSENT)  # from its tables
        if self.key in own or not inspect.isdatadescriptor(inherited):
            return own.get(self.key, ABSENT)
        return getattr(owner, self.key, ABSENT)


@dataclass
class Scope:
    """Where a walk begins, and what it is to pass over."""

    roots: list[Row]
    declared: Mapping[int, str] = field(default_factory=dict)  # names of what is saved otherwise
    registered: Collection[int] = ()
    ignored: Collection[str] = ()
    places: Mapping[str, str] = field(default_factory=dict)  # see `Digester`
    metric: str = ""  # that picks the best epoch
    unread: Collection[str] = ()  # rows that there is no time for


class Inventory:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.rows: dict[str, Row] = {}
        self.digests: dict[str, str] = {}
        self.seconds: dict[str, float] = {}  # that each row's digest has taken
        self.functions = code.Functions()
        self.names: set[str] = set()  # all that the code mentions
        self.reads: set[str] = set()
        self.homes: dict[int, Row] = {}  # by id, the first row of each object
        self._trainer = next(row.value for row in scope.roots if row.path == "self")
        self._waiting = collections.deque[Row]()
        self._unnamed = collections.defaultdict[str, list[Row]](list)  # until code mentions them
        self._unread = collections.defaultdict[str, list[Row]](list)  # until code reads them
        self._code: dict[int, tuple[str, Any]] = {}
        self._globals: set[tuple[int, str]] = set()  # that have rows, by their modules' ids
        self._walk()

    def _walk(self) -> None:
        for root in self.scope.roots:
            self.homes.setdefault(id(root.value), root)
        for root in self.scope.roots:  # one after the other, so that data keeps its own rows
            self._waiting.append(root)
            while self._waiting:
                self._add(self._waiting.popleft())
        summaries = [summary for each in self.functions.values() for summary in each]
        # A logged metric counts once a hook or the choice of the best epoch may read it.
        wanted = {name.removeprefix("valid/") for name in self.names} | {self.scope.metric}
        for name in sorted(wanted):
            if logs := {summary.logs[name] for summary in summaries if name in summary.logs}:
                self.digests[f"the metric {name}"] = digest(logs)

    def _add(self, row: Row) -> None:
        if is_ignored(row.path, self.scope.ignored):
            return
        while row.path in self.rows:  # two functions of one name
            row.path += "'"
        self.rows[row.path] = row
        if id(row.value) in self.scope.registered:
            row.covered_by = "registered"
        if row.path in self.scope.unread:
            self.homes.setdefault(id(row.value), row)
            self.digests[row.path] = UNREAD
        elif row.value is not ABSENT:
            began = time.thread_time()
            try:
                self.digests[row.path] = self._digest_of_row(row)
            except Opaque as error:
                self.digests[row.path] = f"{OPAQUE} {error}"
            self.seconds[row.path] = time.thread_time() - began

    def _digest_of_row(self, row: Row) -> str:
        value = row.value
        if isinstance(value, FunctionType) and self._is_users(value):
            self._note_function(value, row.key)
        if type(value) in SCALARS or isinstance(value, CODE):
            return self._digest(value, row)
        if left_out.is_sink(value):
            return SINK
        if id(value) in self.scope.declared and not isinstance(value, Optimizer):
            return self.scope.declared[id(value)]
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
        """A value with a clock's reading in it gets a second digest, without that."""
        digester = _RowDigester(self, row)
        found = digester.digest(value)
        row.size, row.paths = digester.size, digester.paths
        if digester.has_clock:
            return f"{found}~{_RowDigester(self, row, blanks_clocks=True).digest(value)}"
        return found

    # Objects

    def _taken_apart(self, row: Row) -> tuple[Any, Iterable[Row] | None]:
        """Return what to digest in the row itself, and the rows of its parts if it has any."""
        value = row.value
        if value is self._trainer:
            own = {k: v for k, v in vars(value).items() if not k.startswith("_reprotrain_")}
            return type(value), self._attributes(row, own)
        if isinstance(value, nn.Module):
            return self._module(row)
        if id(value) in self.scope.declared:  # an optimizer, whose own state is saved as such
            is_own = self._is_users(type(value))
            own = {k: v for k, v in vars(value).items() if k not in _OF_ANY_OPTIMIZER}
            return type(value), self._attributes(row, own if is_own else {})
        if isinstance(value, Tensor):
            learns = value.is_leaf and value.requires_grad and not row.covered_by
            return value, self._attributes(row, {"grad": value.grad}) if learns else None
        if has_own_digest(value):
            return value, self._scalars(row, "digest")
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ROWS:
            items = value if type(value) is dict else dict(enumerate(value))
            are_named = all(type(key) in (str, int) for key in items)
            if are_named and not all(map(is_storable_kind, items.values())):
                parts = (self._part(row, f"[{key!r}]", key, item) for key, item in items.items())
                return [type(value), *items], parts
        elif not left_out.stand_in(value) and (state := _attributes_by_pickle(value)) is not None:
            return type(value), self._attributes(row, state)
        return value, None

    def _module(self, row: Row) -> tuple[Any, Iterable[Row]]:
        module = row.value
        own = vars(module)
        tables = {name: dict(own[name].items()) for name in MODULE_TABLES}
        hooks = [pruning.without_masks(own[name].values()) for name in MODULE_HOOKS if name in own]
        is_wrapper = type(module).__module__.startswith(("torch.jit", "torch._dynamo"))
        plain = {k: v for k, v in own.items() if k not in MODULE_INTERNALS and not is_wrapper}
        members = {k: v for table in tables.values() for k, v in table.items()}
        parts = [
            part
            for part in self._attributes(row, members | plain)
            if part.key in plain or id(part.value) not in self.scope.declared
            if part.key in plain or part.value is not None
        ]
        for name, tensor in members.items():  # an `update` may keep its moments on the parameters
            if id(tensor) in self.scope.declared and isinstance(tensor, Tensor) and vars(tensor):
                holder = self._part(row, f".{name}", name, tensor)
                parts += self._attributes(holder, vars(tensor))
        return [
            type(module),
            [name for name, _ in module.named_children()],
            pruning.unmasked(members),
            hooks,
        ], parts

    def _attributes(self, row: Row, attributes: Mapping[str, Any]) -> Iterator[Row]:
        for name, value in attributes.items():
            part = self._part(row, f".{name}", name, value)
            if isinstance(getattr(type(row.value), name, None), functools.cached_property):
                part.covered_by = "cache"
            yield part

    def _scalars(self, row: Row, covered_by: str) -> Iterator[Row]:
        """A hook may set a plain attribute of a data set that has a `digest`, such as a level."""
        own = getattr(row.value, "__dict__", {}) if self._is_users(type(row.value)) else {}
        for part in self._attributes(row, {k: v for k, v in own.items() if type(v) in SCALARS}):
            part.covered_by = covered_by
            yield part

    def _part(self, row: Row, suffix: str, key: Any, value: Any) -> Row:
        is_layer = row.root == "model" and isinstance(value, nn.Module)
        names = (
            frozenset[str]() if is_layer else row.names | {key} if type(key) is str else row.names
        )
        return Row(
            row.path + suffix, value, row.root, row.value, key, row.path, names, row.covered_by
        )

    # Code

    def name_of_code(self, value: Any) -> str:
        """Name a function, a class or a module. One of the user's gets rows of its own."""
        if id(value) not in self._code:
            name = self._qualified(value)
            self._code[id(value)] = name, value
            if isinstance(value, FunctionType):
                self._add_function(value, name)
            elif isinstance(value, type):
                self._add_class(value, name)
            elif isinstance(value, ModuleType) and self._is_users(value):
                for key, member in vars(value).items():
                    row = _variable(f"{name}.{key}", member, value, key)
                    self._once_named(row, self._unnamed, self.names)
        return self._code[id(value)][0]

    def _add_function(self, function: FunctionType, name: str) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = [_variable(f"{name}.{k}", _content(cell), cell, k) for k, cell in cells]
        if not self._is_users(function):  # it is known by its version, but may wrap the user's
            wrapped = vars(function).get("__wrapped__")
            self._waiting += [_variable(f"{name}()", wrapped)] if wrapped else variables
            return
        summary = self._note_function(function, function.__name__)
        while (path := f"the code of {name}") in self.digests:
            name += "'"
        self.digests[path] = summary.digest
        self.rows[path] = Row(path, function, "code", paths=sorted(summary.names))
        if defaults := [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            self._waiting.append(_variable(f"the defaults of {name}", defaults))
        module, prefix = function.__globals__, self._prefix(function.__globals__.get("__name__"))
        for key in code.globals_in(function.__code__):
            is_builtin = key not in module and key in function.__builtins__
            if not is_builtin and (id(module), key) not in self._globals:
                variables.append(_variable(prefix + key, module.get(key, ABSENT), module, key))
        for row in (row for row in variables if row.key in summary.names):
            self._globals.add((id(module), row.key))
            self._once_named(row, self._unread, self.reads)

    def _note_function(self, function: FunctionType, name: Any) -> code.Summary:
        summary = code.summary_of(function)
        # What it imports may not be imported yet, so those files count as a whole.
        for module, whole in code.imported_files(summary.imports).items():
            self.digests[f"the module {module}"] = whole.digest
            summary = summary._replace(
                names=summary.names | whole.names, reads=summary.reads | whole.reads
            )
        called_as = function.__qualname__.split(".")[-2:][0] if name == "__init__" else name
        if summary not in (known := self.functions.setdefault(str(called_as), [])):
            known.append(summary)
            self._mention(summary.names, summary.reads)
        return summary

    def _add_class(self, cls: type, name: str) -> None:
        """A trainer, a config or a layer keeps only the members that some code names."""
        if not self._is_users(cls):
            is_recipe = cls.__module__.startswith("reprotrain.recipes.")
            codes = [getattr(member, "__code__", None) for member in vars(cls).values()]
            names = {n for each in codes if each and is_recipe for n in code.names_in(each)}
            self._mention(names, names)
            return
        libraries = [base for base in cls.__mro__ if not self._is_users(base)]
        is_trainer = isinstance(self._trainer, cls)
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        skipped = {each.name for each in fields} | ({"__init__", "name"} if is_trainer else set())
        self._waiting.append(_variable(f"the bases of {name}", cls.__bases__))
        for key, member in vars(cls).items():
            value = _unwrapped(member)
            is_function = isinstance(value, FunctionType) and not code.is_generated(value)
            is_own = is_function or not key.startswith(("__", "_abc_"))
            if key in skipped or value is ABSENT or not is_own or self._is_idle_hook(key, value):
                continue
            row = _variable(f"{name}.{key}", value, cls, key)
            is_inherited = key.startswith("__") or any(key in vars(base) for base in libraries)
            is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
            has_idle_methods = is_trainer or issubclass(cls, nn.Module | Config)
            is_called = key not in _NEVER_CALLED and (is_inherited or not has_idle_methods)
            if is_called or not is_method:
                self._waiting.append(row)
            else:
                self._once_named(row, self._unnamed, self.names)

    def _is_idle_hook(self, name: str, function: Any) -> bool:
        """Tell whether a hook does nothing but report, and hides no other than `Trainer`'s."""
        return (
            name in _HOOKS
            and isinstance(function, FunctionType)
            and code.summary_of(function).is_empty
            and sum(name in vars(cls) for cls in type(self._trainer).__mro__) == 2
        )

    def _once_named(self, row: Row, waiting: dict[str, list[Row]], names: set[str]) -> None:
        is_named = row.key in names or (code.reflects(self.names) and isinstance(row.owner, type))
        (self._waiting if is_named else waiting[row.key]).append(row)

    def _mention(self, names: Collection[str], reads: Collection[str]) -> None:
        self.names.update(names)
        self.reads.update(reads)
        for name in sorted(self._unnamed.keys() & names):
            self._waiting += self._unnamed.pop(name)
        for name in sorted(self._unread.keys() & reads):
            self._waiting += self._unread.pop(name)
        for rows in self._unnamed.values() if code.reflects(names) else ():
            self._waiting += [row for row in rows if isinstance(row.owner, type)]
            rows[:] = [row for row in rows if not isinstance(row.owner, type)]

    def _is_users(self, value: Any) -> bool:
        """The package that defines the trainer is the user's even if it is installed."""
        if isinstance(value, FunctionType) and code.is_generated(value):
            return False
        module, own = _module_of(value), type(self._trainer).__module__.partition(".")[0]
        return module.partition(".")[0] == own != "reprotrain" or code.is_users_module(module)

    def _qualified(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            return value.__name__
        name = value.__code__.co_qualname if isinstance(value, FunctionType) else value.__qualname__
        module = _module_of(value)
        return (self._prefix(module) if self._is_users(value) else f"{module}.") + name

    def _prefix(self, module: str | None) -> str:
        """A script has the same rows whether it is run, imported or renamed."""
        return "" if module in ("__main__", type(self._trainer).__module__) else f"{module}."


class _RowDigester(Digester):
    def __init__(self, inventory: Inventory, row: Row, blanks_clocks: bool = False) -> None:
        super().__init__(inventory.scope.places, blanks_clocks=blanks_clocks)
        self.inventory, self.row = inventory, row

    def known(self, value: Any) -> str | None:
        inventory = self.inventory
        if isinstance(value, CODE):
            is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
            return None if is_bound else inventory.name_of_code(value)
        if isinstance(value, RunConfig | CheckpointConfig):
            return "how it runs"
        home = inventory.homes.get(id(value))
        if home and home is not self.row and (home.has_rows or home.owner is None):
            return home.path
        return inventory.scope.declared.get(id(value))


def _variable(path: str, value: Any, owner: Any = None, key: Any = None) -> Row:
    return Row(path, value, "code", owner, key, names=frozenset([key] if key else []))


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _module_of(value: Any) -> str:
    if isinstance(value, FunctionType):  # whose `__module__` a decorator may have copied
        return str(value.__globals__.get("__name__"))
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _unwrapped(member: Any) -> Any:
    """Return the function behind a member of a class; `ABSENT` for what only gives access."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget if member.fset is None else (member.fget, member.fset)
    if isinstance(member, functools.cached_property):
        return member.func
    return ABSENT if inspect.isdatadescriptor(member) else member


def _attributes_by_pickle(value: Any) -> dict[str, Any] | None:
    """Return an object's attributes, if pickle would need nothing else of it."""
    try:
        make, arguments, state, *items = [*reduced(value), None]
    except Exception:
        return None
    is_bare = (make, arguments) in ((copyreg.__newobj__, (type(value),)), (type(value), ()))  # type: ignore[attr-defined]
    if not is_bare or any(each is not None for each in items):
        return None
    if type(state) is tuple and hasattr(value, "__slots__") and len(state) == 2:
        return {**(state[0] or {}), **state[1]}
    is_own = type(state) is dict and state.keys() <= getattr(value, "__dict__", {}).keys()
    return state if is_own else {} if state is None else None
