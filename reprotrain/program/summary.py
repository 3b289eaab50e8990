"""A program in a form that can be stored: its functions' source, and the values that they can read.

Neither decides whether a run may go on, since most such values are as idle as a log's file name.
They decide how hard to look, and they let a refusal say what has changed.
"""

import contextlib
import functools
import inspect
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

from ..determinism.contents import content_digest
from ..determinism.digests import digest
from . import edits
from .code import Found
from .holders import Holder, Instance, Items, Keys, Names, Numbers
from .memory import Memory

NO_SOURCE = "# no source: "  # begins what stands in for it, which follows Python's version
_MOST_ITEMS = 2_000  # that are looked at, of a longer container
_OF_A_TIME = re.compile(r"time|start|beg[aiu]n|clock|last|since|\b_?(t_?0|tic|t)\b", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def sources_of(functions: Iterable[Found]) -> dict[str, list[str]]:
    """By label. A property or a decorated method has several functions."""
    return _by_label((found.label, _source(found.function.__code__)) for found in functions)


def bytecode_of(functions: Iterable[Found]) -> dict[str, str]:
    """What really ran, should a file have been edited after it was imported."""
    each = _by_label((found.label, _bytecode(found.function.__code__)) for found in functions)
    return {label: digest(digests) for label, digests in each.items()}


def values_of(memory: Memory, roots: Iterable[str | None]) -> dict[str, str]:
    """By path. Text is digested, as it may be a secret."""
    holders = [holder for holder in memory.holders if holder.root in {*roots}]
    held = {id(holder.target) for holder in memory.holders}
    return dict(pair for holder in holders for pair in _described(holder, held))


def bytecode(code: CodeType) -> list[Any]:
    constants = [bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return [code.co_code, code.co_names, constants]


def _bytecode(code: CodeType) -> str:
    return digest(bytecode(code))


def _source(code: CodeType) -> str:
    return _source_in(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _source_in(code: CodeType, file: str) -> str:
    """The file is for the cache, since equal code may stand in two."""
    with contextlib.suppress(OSError, TypeError, SyntaxError, IndexError):
        source = inspect.getsource(code)
        if (function := edits.parsed(source)) is not None and function.name == code.co_name:
            return source
    return f"{NO_SOURCE}{_bytecode(code)}\n"


def _by_label(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for label, text in dict.fromkeys(pairs):
        found.setdefault(label, []).append(text)
    return found


def _described(holder: Holder, held: set[int]) -> Iterator[tuple[str, str]]:
    kept = holder.kept
    if isinstance(holder, Names):
        if isinstance(holder, Keys | Instance) and holder.path != "self":  # one may be added
            yield holder.path, f"{type(holder.target).__name__} {digest([*map(str, kept)])}"
        for name, value in kept.items():
            if not _is_a_time(str(name), value) and (text := _brief(value, held)) is not None:
                yield holder.path_of(name), text
    elif isinstance(holder, Items):
        items = () if isinstance(kept, int) else kept.items() if isinstance(kept, dict) else kept
        is_set = isinstance(holder.target, set)
        yield (
            holder.path,
            digest([len(holder.target), _brief((frozenset if is_set else tuple)(items), held)]),
        )
    else:
        is_counted = isinstance(holder, Numbers) and isinstance(kept, tuple)
        yield holder.path, content_digest(kept[1] if is_counted else kept)


def _brief(value: Any, held: set[int], depth: int = 0) -> str | None:
    """None for what says where or when, and not what."""
    if isinstance(value, PurePath | ModuleType) or _is_a_time("", value):
        return None
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, str):
        return None if len(value) > 1 and os.path.isabs(value) else f"text {digest(value)}"
    if isinstance(value, frozenset):
        return digest(sorted(str(_brief(item, held, depth + 1)) for item in value))
    if isinstance(value, tuple | list) and id(value) not in held and depth < 3:
        some = value[:: len(value) // (_MOST_ITEMS if not depth else 16) + 1]
        return digest([_brief(item, held, depth + 1) for item in some])
    if isinstance(name := getattr(value, "__qualname__", None) if callable(value) else None, str):
        return name
    if id(value) in held or depth:  # it has paths of its own, or is an example
        return type(value).__name__
    with contextlib.suppress(Exception):  # a library's object, such as a `DictConfig`
        return f"{type(value).__name__} {digest(_ADDRESS.sub('', repr(value)))}"
    return None


def _is_a_time(name: str, value: Any) -> bool:
    """As in `self.began = time.time()`. The other clock may be near any number, hence the name."""
    if type(value) is not float or value < 1 or value == round(value, 3):
        return False
    clocks = [time.time, *([time.perf_counter] if _OF_A_TIME.search(name) else [])]
    return any(0 <= clock() - value < 3600 for clock in clocks)
