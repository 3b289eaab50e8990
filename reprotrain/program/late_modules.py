"""The user's modules that are imported only once training is under way.

Their functions cannot be found by a walk at the start, and to import them early could change the
run. So each is known by the digest of its file.
"""

import contextlib
import dis
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType

import xxhash

from .code import Found, is_users


def imported_within(functions: Iterable[Found]) -> set[str]:
    """The names that their `import` statements may stand for."""
    names = set[str]()
    for _, _, function in functions:
        names.update(_imports(function.__code__, function.__globals__.get("__package__")))
    return names


def digests_of(names: Iterable[str]) -> dict[str, str]:
    """Of those that are the user's modules. Nothing is imported."""
    digests = {}
    for name in sorted(names):
        with contextlib.suppress(ImportError, LookupError, OSError, ValueError):
            if (file := _file_of(name)) and is_users(file):
                digests[name] = xxhash.xxh3_64_hexdigest(Path(file).read_bytes())
    return digests


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            yield from (name, *(f"{name}.{member}" for member in members.argval or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)


def _file_of(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__dict__", {}).get("__file__")
    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first)
    for part in rest:
        folders = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec.origin if spec and spec.has_location else None
