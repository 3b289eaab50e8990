"""Whether a trainer's code reads how long its run is to be.

If it does, as an annealing weight would, a short run is not the beginning of a longer one. We look
for the settings' names in its code, and err on the side of finding them.
"""

import dataclasses
import functools
import inspect
import types
from typing import Any

from ..program.code import is_users
from ..storage.limits import Limits


def reads_limits(cls: type) -> bool:
    """Whether the user's class reads an attribute that is called as a limit is.

    The user's other functions and classes count too, as far as its code names them.
    """
    waiting: list[Any] = [cls]
    seen: dict[int, Any] = {}  # which also keeps them alive, so that no id is used twice
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if inspect.isfunction(item) and not _is_library(item.__code__.co_filename):
            names = _names_in(item.__code__)
            if Limits.__annotations__.keys() & names:
                return True
            waiting += _named_by(item, names)
        waiting += _within(item)
    return False


def _within(item: Any) -> list[Any]:
    """A class's members, or the function that a decorator wraps."""
    if isinstance(item, type):
        members = [member for base in item.__mro__ for member in vars(base).values()]
        return [m for m in members if not (dataclasses.is_dataclass(item) and _is_generated(m))]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, functools.cached_property | functools.partial | functools.partialmethod):
        return [item.func]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    return [inspect.getattr_static(item, "__wrapped__", None)]


def _is_generated(member: Any) -> bool:
    """A dataclass's own `__init__`, `__eq__` and `__repr__` name each field, and use none."""
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename == "<string>" and code.co_name.startswith("__")


def _is_library(file: str) -> bool:
    return not file.startswith("<") and not is_users(file)  # "<...>" is a notebook's cell


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


def _named_by(function: Any, names: set[str]) -> list[Any]:
    """The globals that a function names, and what it may name within those that are modules."""
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(item) for item in found if inspect.ismodule(item)]
    return found + [module[name] for module in modules for name in names if name in module]
