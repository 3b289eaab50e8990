"""A file that has no checksum is compared with its type as it is read.

Damage may leave good JSON with a key misspelt, or text for a number. Found here, it gives a message
that names the file. Found where the value is used, it would give a traceback.
"""

import dataclasses
import functools
import json
import types
import typing
from pathlib import Path
from typing import Any, NotRequired, TypedDict

_DEEPEST = 100  # levels. Whatever walks a deeper tree would run out of stack
Scores = dict[str, float | None]


class Metrics(TypedDict):
    train: Scores
    valid: Scores
    test: Scores


class Best(TypedDict):
    step: int
    epoch: int


class Matrix(TypedDict):
    matrix: dict[str, Scores]
    average: float | None
    forgetting: float | None


class Tasks(TypedDict):
    metric: str
    valid: NotRequired[Matrix]
    test: NotRequired[Matrix]


class StoredResult(TypedDict):
    """Has what the commands read of `result.json`."""

    status: str
    step: int
    best: Best | None
    metrics: Metrics
    parameters: int
    tasks: NotRequired[Tasks]


def read_json(path: Path) -> Any:
    """Read a file of JSON. Return None if it is none, and raise OSError if it cannot be read."""
    try:
        tree = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    level = [tree]
    for _ in range(_DEEPEST):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return None if level else tree


def fits(value: Any, hint: Any) -> bool:
    """Tell whether JSON's values have a type. A dataclass is a dict, and may have further keys."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in args)
    if typing.is_typeddict(hint) or dataclasses.is_dataclass(hint):
        required: frozenset[str] = getattr(hint, "__required_keys__", frozenset())
        if not (isinstance(value, dict) and value.keys() >= required):
            return False
        return all(fits(value[key], each) for key, each in _hints(hint).items() if key in value)
    if origin in (dict, list) and isinstance(value, origin):
        return all(fits(each, args[-1]) for each in (value.values() if origin is dict else value))
    if hint is float:  # we write no infinity, and a mean of larger numbers would be one
        return isinstance(value, int | float) and abs(value) < 1e300
    return hint is Any or isinstance(value, origin)


_hints = functools.cache(typing.get_type_hints)
