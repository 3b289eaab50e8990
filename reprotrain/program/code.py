"""Which code is the user's, and what of it can be called.

Python cannot tell for certain what a function will call. But to call a thing, code nearly always
has to name it. So we follow the names, and err on the side of finding too much.
"""

import dis
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..installation import PACKAGE, RECIPES

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *(f"{folder}{os.sep}" for folder in (PACKAGE, RECIPES)),
)


class Found(NamedTuple):
    """One of the user's functions."""

    label: str  # as in "Mine.loss"
    name: str  # by which other code would call it
    function: FunctionType


@functools.cache
def is_users(file: str | None) -> bool:
    """Whether a source file is neither ours, nor Python's, nor an installed package's."""
    return file is not None and "-packages" not in file and not file.startswith((*_LIBRARIES, "<"))


def is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    if file.startswith("<"):  # a notebook's cell, `python -c`, or what a dataclass has generated
        is_generated = file == "<string>" and "__create_fn__" in function.__code__.co_qualname
        return not is_generated and is_users_module(function.__globals__.get("__name__", ""))
    return is_users(file)


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "__main__":
        return True
    files = (getattr(sys.modules.get(n), "__dict__", {}).get("__file__") for n in (name, package))
    file = next(filter(None, files), None)
    return is_users(file) if file else package not in sys.stdlib_module_names


def is_users_class(cls: type) -> bool:
    return is_users_module(str(cls.__module__))


def unwrapped(item: Any) -> list[Any]:
    """What a method, a property or a decorator stands for."""
    if isinstance(item, property):
        return [item.fget, item.fset]
    if isinstance(item, functools.partial | functools.partialmethod):
        return [item.func, item.args, item.keywords]
    if isinstance(item, functools.cached_property):
        return [item.func]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if inspect.ismethod(item):
        return [item.__self__, item.__func__]
    wrapped = inspect.getattr_static(item, "__wrapped__", None) if callable(item) else None
    return [] if wrapped is None else [wrapped]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes and outer variables that code mentions."""
    inner = (names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return frozenset(code.co_names + code.co_freevars).union(*inner)


@functools.lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")]
    inner = [name for c in code.co_consts if inspect.iscode(c) for name in globals_in(c)]
    return tuple(dict.fromkeys(names + inner))


def names_reached(functions: Iterable[Found], roots: Iterable[str]) -> set[str]:
    """All that is named by the functions called `roots`, by those that they name, and so on."""
    names, waiting = set(roots), list(functions)
    while reached := [found for found in waiting if found.name in names]:
        waiting = [found for found in waiting if found.name not in names]
        for found in reached:
            names |= names_in(found.function.__code__)
    return names


def reads_argument(function: Any, place: int) -> bool:
    """Whether a function uses one of its arguments. One that takes `*args` is taken to."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or place >= code.co_argcount:
        return True
    name = code.co_varnames[place]
    loads = (op.argval for op in dis.get_instructions(code) if "LOAD_FAST" in op.opname)
    is_loaded = any(name in (load if isinstance(load, tuple) else (load,)) for load in loads)
    return is_loaded or name in code.co_cellvars
