"""Which code is the user's, and what of it can be called.

Python cannot tell for certain what a function will call. But to call a thing, code nearly always
has to name it. So we follow the names, and err on the side of finding too much.
"""

import dis
import functools
import inspect
import itertools
import os
import re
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
_WRITING = {
    *"write writelines writerow writerows write_text write_bytes dump".split(),
    *"save savez savetxt savefig save_image to_csv to_json".split(),
    *"mkdir makedirs rmtree unlink touch".split(),
}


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


def may_write_files(functions: Iterable[Found], roots: Iterable[str]) -> bool:
    """Whether the functions called `roots` seem to. No check of ours could undo that."""
    functions = list(functions)
    names = names_reached(functions, roots)
    constants = (c for f in functions if f.name in names for c in f.function.__code__.co_consts)
    has_mode = any(isinstance(c, str) and re.fullmatch(r"[wax][bt+]*", c) for c in constants)
    return not _WRITING.isdisjoint(names) or ("open" in names and has_mode)


def only_collects(functions: Iterable[Found], name: str) -> bool:
    """Whether all that they do with a variable or an attribute is to append to it."""
    return all(_only_collects(found.function.__code__, name) for found in functions)


def _only_collects(code: CodeType, name: str) -> bool:
    steps = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    reads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    uses = (
        then for op, then in itertools.pairwise(steps) if op.opname in reads and op.argval == name
    )
    inner = (constant for constant in code.co_consts if inspect.iscode(constant))
    return all(use.argval in ("append", "extend", "add") for use in uses) and all(
        _only_collects(each, name) for each in inner
    )
