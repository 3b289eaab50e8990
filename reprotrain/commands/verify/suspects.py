"""This module watches the user's Python code for what differs from one process to the next."""

import ast
import contextlib
import linecache
import os
import sys
import time
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ...program.code import is_users
from .tracing import source_line

_CLOCK = "reads the clock. Use self.step instead"
_CLOCKS = "time", "monotonic", "perf_counter"
_CALLS: dict[Any, str] = {
    **{getattr(time, name + unit): _CLOCK for name in _CLOCKS for unit in ("", "_ns")},
    os.getpid: "reads the process id",
    os.listdir: "lists a folder, in no fixed order. Sort the names",
    hash: "calls hash(), which follows PYTHONHASHSEED. Use zlib.crc32 or hashlib",
}
_UNSEEDED = (
    "makes an unseeded generator, as np.random.default_rng() does. "
    "Use np.random.<function>, random or torch, which are keyed for each shard"
)
_SET = (
    "builds a set, whose order follows PYTHONHASHSEED. If that order is used, wrap it in sorted()"
)
_ORDERLESS = ("sorted", "len", "min", "max")


class Suspects:
    def __init__(self) -> None:
        self.calls: dict[str, str] = {}  # by line
        self._ran: dict[str, set[CodeType]] = {}  # the user's code, by file

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.setprofile(self._see)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if direct := is_users(file := frame.f_code.co_filename):
            self._ran.setdefault(file, set()).add(frame.f_code)
        if event != "c_call":
            return
        if function is os.urandom:
            caller: FrameType | None = frame
            while caller and caller.f_globals.get("__name__") in ("random", "secrets"):
                caller = caller.f_back
            if caller and is_users(caller.f_code.co_filename):
                self.calls.setdefault(source_line(caller), _UNSEEDED)
        elif direct and (what := _what_is_suspect(function)):
            self.calls.setdefault(source_line(frame), what)

    def sets(self) -> dict[str, str]:
        """Return the lines that build a set, in the code that has run."""
        found = {}
        for file, codes in self._ran.items():
            lines = {line for code in codes for *_, line in code.co_lines()}
            with contextlib.suppress(SyntaxError):
                building = _set_lines(ast.parse("".join(linecache.getlines(file))))
                for number in sorted(building.intersection(lines)):
                    found[f"{file}:{number}: {linecache.getline(file, number).strip()}"] = _SET
        return found


def _what_is_suspect(function: Any) -> str | None:
    if function.__qualname__ in ("datetime.now", "datetime.utcnow"):
        return _CLOCK
    return _CALLS.get(function)


def _set_lines(tree: ast.AST) -> set[int]:
    def calls(node: ast.AST, names: tuple[str, ...]) -> bool:
        return isinstance(node, ast.Call) and getattr(node.func, "id", "") in names

    sets, harmless = set(), set()
    for node in ast.walk(tree):
        if calls(node, _ORDERLESS) or isinstance(node, ast.Compare):
            harmless |= {*ast.walk(node)}
        elif calls(node, ("set", "frozenset")) or isinstance(node, ast.Set | ast.SetComp):
            sets.add(node)
    return {getattr(node, "lineno", 0) for node in sets - harmless}
