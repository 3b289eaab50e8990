"""The inventory's walk through code: the user's functions and classes, and all that they name.

A function gets a row for its syntax tree, and one for each variable that it reads. A library's is
known by its name, and by the library's version. A method that no code names cannot be called, so
its row waits until some code does.
"""

import ast
import builtins
import collections
import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ..config import Config
from . import code
from .left_out import NEVER_CALLED, OF_THE_PROCESS
from .rows import ABSENT, Row, value_at


class CodeRows:
    """Finds further rows, and puts them into `waiting` for the inventory to digest."""

    def __init__(
        self, trainer: Any, sinks: frozenset[str], waiting: collections.deque[Row]
    ) -> None:
        self.trainer_class, self.sinks, self.waiting = type(trainer), sinks, waiting
        self.settings = {base for cls in _sections(trainer.config) for base in cls.__mro__}
        self.digests: dict[str, str] = {}  # of the functions
        self.logs = collections.defaultdict[str, list[Any]](list)  # what makes each logged metric
        self.functions = code.Functions()
        self.names: set[str] = set()  # all that the code mentions
        self.reads: set[str] = set()
        self._unnamed = collections.defaultdict[str, list[Row]](list)  # until code mentions them
        self._unread = collections.defaultdict[str, list[Row]](list)  # until code reads them
        self._seen: dict[int, tuple[str, Any]] = {}  # it keeps the object, so that its id stays its
        self._globals: set[tuple[int, str]] = set()  # that have rows, by their modules' ids

    def visit(self, value: Any) -> str:
        """Return the name of a function, a class or a module, and find its rows."""
        if id(value) not in self._seen:
            name = self._qualified(value)
            self._seen[id(value)] = name, value
            if isinstance(value, FunctionType):
                self._add_function(value, name)
            elif isinstance(value, type):
                self._add_class(value, name)
            elif isinstance(value, ModuleType) and self.is_users(value):
                for key, member in vars(value).items():
                    self._add_once_named(_variable(f"{name}.{key}", member, value, key))
        return self._seen[id(value)][0]

    def note_function(self, function: FunctionType, called_as: Any) -> code.Summary:
        """Note what one of the user's functions mentions, under a name that it is called by."""
        summary = self._summary_of(function)
        if called_as == "__init__":
            called_as = function.__qualname__.split(".")[-2:][0]
        if summary not in (known := self.functions.setdefault(str(called_as), [])):
            known.append(summary)
            of_others = {f".{name}" for owner, name in summary.dotted if owner != "self"}
            self._mention(summary.names, summary.reads | of_others)
        return summary

    def add_once_read(self, row: Row, name: str) -> None:
        """Add a row as soon as any code reads a name, or ".name" of anything but `self`."""
        (self.waiting if name in self.reads else self._unread[name]).append(row)

    def is_idle_hook(self, name: str) -> bool:
        """Tell whether a hook does nothing but report, and hides no other than `Trainer`'s."""
        function = getattr(self.trainer_class, name, None) if name in code.HOOKS else None
        return (
            isinstance(function, FunctionType)
            and self._summary_of(function).is_empty
            and sum(name in vars(cls) for cls in self.trainer_class.__mro__) == 2
        )

    def is_users(self, value: Any) -> bool:
        """Tell whether code is the user's. The trainer's package is, even if it is installed."""
        if isinstance(value, FunctionType) and code.is_generated(value):
            return False
        module, own = _module_of(value), self.trainer_class.__module__.partition(".")[0]
        return module.partition(".")[0] == own != "reprotrain" or code.is_users_module(module)

    def _add_function(self, function: FunctionType, name: str) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = [_variable(f"{name}.{k}", value_at(cell, k), cell, k) for k, cell in cells]
        if not self.is_users(function):  # it may wrap one that is
            wrapped = vars(function).get("__wrapped__")
            inner = [wrapped, *vars(function).get("registry", {}).values()]  # singledispatch's
            self.waiting += [_variable(f"{name}()", inner)] if wrapped else variables
            return
        summary = self.note_function(function, function.__name__)
        while f"the code of {name}" in self.digests:  # two functions of one name
            name += "'"
        self.digests[f"the code of {name}"] = summary.digest
        self._note_logs(function)
        for key, value in vars(function).items():
            self.waiting.append(_variable(f"{name}.{key}", value, function, key))
        for imported in filter(None, map(code.users_module, sorted(summary.imports))):
            self.visit(imported)
        if defaults := [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            self.waiting.append(_variable(f"the defaults of {name}", defaults))
        module, prefix = function.__globals__, self._prefix(_module_of(function))
        for key in code.globals_in(function.__code__):
            is_builtin = key not in module and hasattr(builtins, key)
            if key in summary.names and not is_builtin and (id(module), key) not in self._globals:
                self._globals.add((id(module), key))
                variables.append(_variable(prefix + key, module.get(key, ABSENT), module, key))
        for library, key in sorted(summary.dotted):
            self._add_library_variable(module.get(library), key)
        for row in variables:
            self.add_once_read(row, row.key)

    def _add_library_variable(self, module: Any, key: str) -> None:
        """Add what code reads of a library's own globals, such as `sys.argv` or `wandb.config`."""
        if isinstance(module, ModuleType) and (id(module), key) not in self._globals:
            self._globals.add((id(module), key))
            path, value = f"{module.__name__}.{key}", vars(module).get(key)
            is_code = value is None or callable(value) or isinstance(value, ModuleType)
            if not (is_code or path in OF_THE_PROCESS or self.is_users(module)):
                self.waiting.append(_variable(path, value))

    def _note_logs(self, function: FunctionType) -> None:
        """Note each `self.log` that was left out of a function, with the globals that it reads."""
        for metric, statements in self._summary_of(function).logs.items():
            names = (n.id for s in statements for n in ast.walk(s) if isinstance(n, ast.Name))
            values = [function.__globals__.get(name) for name in names]
            self.logs[metric].append((statements, values))

    def _add_class(self, cls: type, name: str) -> None:
        """Find a class's members. Of a trainer, a config or a layer, only named methods count."""
        if not self.is_users(cls):
            if cls.__module__.startswith("reprotrain.recipes."):  # it may call a subclass's methods
                codes = [each.__code__ for each in vars(cls).values() if hasattr(each, "__code__")]
                names = {name for each in codes for name in code.names_in(each)}
                self._mention(names, names)
            return
        is_trainer = cls in self.trainer_class.__mro__  # a mixin too, which has no base of ours
        bases = (self.trainer_class if is_trainer else cls).__mro__
        libraries = [base for base in bases if not self.is_users(base)]
        has_idle_methods = is_trainer or issubclass(cls, nn.Module | Config)
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        # What these do shows in the attributes and in the settings.
        skipped = {each.name for each in fields} | ({"__init__", "name"} if is_trainer else set())
        self.waiting.append(_variable(f"the bases of {name}", cls.__bases__))
        for each in fields if cls not in self.settings else ():
            defaults = [
                d for d in (each.default, each.default_factory) if d is not dataclasses.MISSING
            ]
            self.waiting.append(_variable(f"the default of {name}.{each.name}", defaults))
        for key, member in vars(cls).items():
            value = _unwrapped(member)
            inner = inspect.unwrap(value) if type(value) is code.CACHED else value
            is_function = isinstance(inner, FunctionType) and not code.is_generated(inner)
            is_pythons = key.startswith(("__", "_abc_")) and not self.is_users(type(value))
            is_own = is_function or not is_pythons
            if key in skipped or value is ABSENT or not is_own:
                continue
            if is_trainer and self.is_idle_hook(key):
                self._note_logs(value)
                continue
            row = _variable(f"{name}.{key}", value, cls, key)
            overrides = key.startswith("__") or any(key in vars(base) for base in libraries)
            is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
            if not is_method or (key not in NEVER_CALLED and (overrides or not has_idle_methods)):
                self.waiting.append(row)
            else:
                self._add_once_named(row)

    def _summary_of(self, function: FunctionType) -> code.Summary:
        is_method = any(
            function.__qualname__.startswith(f"{cls.__qualname__}.")
            for cls in self.trainer_class.__mro__
        )
        return code.summary_of(function, self.sinks if is_method else frozenset())

    def _add_once_named(self, row: Row) -> None:
        is_method = isinstance(row.owner, type)
        if row.key in self.names or (is_method and code.reflects(self.names)):
            self.waiting.append(row)
        else:
            self._unnamed[row.key].append(row)

    def _mention(self, names: Collection[str], reads: Collection[str]) -> None:
        self.names.update(names)
        self.reads.update(reads)
        for name in sorted(self._unnamed if code.reflects(names) else self._unnamed.keys() & names):
            for row in self._unnamed.pop(name):
                self._add_once_named(row)
        for name in sorted(self._unread.keys() & reads):
            self.waiting += self._unread.pop(name)

    def _qualified(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            return value.__name__
        name = value.__code__.co_qualname if isinstance(value, FunctionType) else value.__qualname__
        module = _module_of(value)
        return (self._prefix(module) if self.is_users(value) else f"{module}.") + name

    def _prefix(self, module: str) -> str:
        """Name a module, but not the script: that has the same rows if it is run or imported."""
        return "" if module in ("__main__", self.trainer_class.__module__) else f"{module}."


def _sections(config: Any) -> Iterator[type]:
    """Yield the classes of a config and of its sections."""
    if dataclasses.is_dataclass(config):
        yield type(config)
        for each in dataclasses.fields(config):
            yield from _sections(getattr(config, each.name))


def _variable(path: str, value: Any, owner: Any = None, key: Any = None) -> Row:
    return Row(path, value, "code", owner, key, names=frozenset([key] if key else []))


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
