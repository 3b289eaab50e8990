"""Whether a trainer's code reads how long its run is to be.

If it does, as an annealing weight would, a short run is not the beginning of a longer one. We look
for the settings' names in its code, and err on the side of finding them.
"""

import inspect
import types
from typing import Any

from ..storage.limits import Limits
from .provenance import is_users


def reads_limits(cls: type) -> bool:
    """Whether the user's class reads an attribute that is called as a limit is.

    The user's other functions and classes count too, as far as its code names them.
    """
    waiting: list[Any] = [cls]
    seen = set()
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, type):
            waiting += [member for base in item.__mro__ for member in vars(base).values()]
        elif isinstance(item, property | staticmethod | classmethod):
            waiting.append(item.fget if isinstance(item, property) else item.__func__)
        elif inspect.isfunction(item):
            function = inspect.unwrap(item)
            if inspect.isfunction(function) and not _is_library(function.__code__.co_filename):
                names = _names_in(function.__code__)
                if Limits.__annotations__.keys() & names:
                    return True
                waiting += _named_by(function, names)
    return False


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
