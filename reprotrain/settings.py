"""Type-checked changes to a config, from keywords, the command line or a stored run.

A mistyped setting must not train for hours, and `lr=1` must be the same run as `lr=1.0`. So each
value is converted to its field's type, or refused.

The conversion is ours, since neither of pydantic's modes accepts what released programs pass and
refuses what they are protected from. The lax one takes "3" for 3 and "no" for False. The strict
one refuses a list for a tuple, text for a path and NumPy's integers. Neither reads an Enum by its
name, which is how run folders store it.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping, MutableSequence, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from .errors import ReprotrainError, nearest, suggestion

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Gives the range of a numeric setting."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        return above and (value < self.high if self.open_high else value <= self.high)

    def __str__(self) -> str:
        low = f"{'above' if self.open_low else 'at least'} {self.low}"
        if self.high == math.inf:
            return low
        return f"{low} and {'below' if self.open_high else 'at most'} {self.high}"


Count = Annotated[int, Bounds(1)]
Positive = Annotated[float, Bounds(0, open_low=True)]
NonNegative = Annotated[float, Bounds(0)]
Fraction = Annotated[float, Bounds(0, 1, open_high=True)]
Location = Annotated[str, Path]  # text that says where something is. As a path, it is no identity

_MOST_OPTIONS = 200  # a dict with more keys is a table
_NAMESPACES = argparse.Namespace, types.SimpleNamespace
_is_a_key = re.compile(r"[\w.-]+").fullmatch
_LISTS = tuple, MutableSequence  # OmegaConf's too
_SHORT_NAMES = {
    "run_dir": "run.dir",
    "lr": "optimizer.lr",
    "checkpoint_every": "checkpoint.every_steps",
    "keep_checkpoints": "checkpoint.keep",
}
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def with_keywords(config: T, keywords: Mapping[str, Any]) -> T:
    """Apply the keywords of `Trainer(...)`: top-level settings, and bare names in sections.

    A keyword that names both a setting of the user's and one of ours means the user's.
    """
    keys = {
        **{name: f"run.{name}" for name in _fields(config.run) if name != "dir"},  # type: ignore[attr-defined]
        **{name: f"trainer.{name}" for name in _fields(config.trainer)},  # type: ignore[attr-defined]
        **_SHORT_NAMES,
        **{name: name for name in _fields(config)},
    }
    for name in keywords:
        if name not in keys and "." not in name:
            raise ReprotrainError(f"There is no setting '{name}'. {suggestion(name, keys)}")
    return with_changes(config, {keys.get(name, name): value for name, value in keywords.items()})


def with_changes(config: T, changes: Mapping[str, Any], prefix: str = "") -> T:
    """Return a copy of a dataclass with changes, which may be nested or have dotted keys."""
    hints = _fields(config)
    values: dict[str, Any] = {}
    inner: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        name, _, rest = str(key).partition(".")
        if name not in hints:
            raise unknown_key(prefix + str(key), [prefix + k for k in flatten(to_plain(config))])
        current = getattr(config, name)
        if dataclasses.is_dataclass(current) and (rest or isinstance(value, Mapping)):
            inner.setdefault(name, {}).update({rest: value} if rest else value)
        else:
            value = {**values.get(name, current), rest: value} if rest else value
            values[name] = _checked(value, hints[name], prefix + name)
    for name, section in inner.items():
        values[name] = with_changes(
            values.get(name, getattr(config, name)), section, f"{prefix}{name}."
        )
    try:
        return dataclasses.replace(config, **values)  # type: ignore[type-var]
    except ValueError as error:
        raise ReprotrainError(f"{prefix}{error}.") from None


def unknown_key(key: str, known: Sequence[str]) -> ReprotrainError:
    same_ending = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f"Did you mean '{same_ending[0]}'?" if len(same_ending) == 1 else suggestion(key, known)
    return ReprotrainError(f"There is no setting '{key}'. {hint}")


def to_plain(value: Any, paths: bool = True) -> Any:
    """Return a config as JSON's types. Paths become absolute, or are left out."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        hints = _fields(value)
        kept = (name for name in hints if paths or not _mentions_path(hints[name]))
        return {name: to_plain(getattr(value, name), paths) for name in kept}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item, paths) for key, item in value.items()}
    if isinstance(value, _LISTS):
        return [to_plain(item, paths) for item in value]
    if isinstance(value, Path):
        return os.path.abspath(value)
    return value.name if isinstance(value, enum.Enum) else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested dicts into one with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def options_in(value: Any, seen: dict[int, Any] | None = None) -> dict[str, Any] | None:
    """Return a script's own options, by dotted key, if a value is one of their usual holders."""
    if id(value) in (seen := seen or {}) or len(seen) > _MOST_OPTIONS:  # a graph, or a table
        return None
    holder = value
    if type(value).__module__.startswith("omegaconf."):
        with contextlib.suppress(Exception):  # a value may be missing
            value = to_plain(value)
    elif isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    is_small = isinstance(value, dict) and 0 < len(value) <= _MOST_OPTIONS
    if not (is_small and all(type(key) is str and _is_a_key(key) for key in value)):
        return None
    options: dict[str, Any] = {}
    seen[id(holder)] = holder  # which keeps the id its own
    for key, each in value.items():
        inner = options_in(each, seen)
        options |= {f"{key}.{k}": v for k, v in inner.items()} if inner else {key: each}
    return options


def paths_in(config: Any) -> dict[str, Any]:
    """Return the settings that say where something is, by their dotted keys."""
    others = flatten(to_plain(config, paths=False))
    return {key: value for key, value in flatten(to_plain(config)).items() if key not in others}


def _fields(section: Any) -> dict[str, Any]:
    return _hints(section.__class__)


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    """Return each setting's type. A subclass may only narrow one of ours, or allow it None."""
    hints = typing.get_type_hints(cls, include_extras=True)
    for base in (base for base in cls.__mro__[1:] if base.__module__ == "reprotrain.config"):
        for name, ours in _hints(base).items():
            allowed = (*_classes(ours), types.NoneType)
            if not all(issubclass(each, allowed) for each in _classes(hints[name])):
                raise ReprotrainError(
                    f"{cls.__name__}.{name} must be {_describe(ours)}, since {base.__name__} has "
                    "a setting of that name. Give yours another name."
                )
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def _classes(hint: Any) -> tuple[type, ...]:
    """Return the classes that a value of this type may have."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return tuple(cls for option in args for cls in _classes(option))
    if origin is Annotated:
        return _classes(args[0])
    return tuple(map(type, args)) if origin is Literal else (tuple if origin is list else origin,)


def _mentions_path(hint: Any) -> bool:
    return hint is Path or any(map(_mentions_path, typing.get_args(hint)))


def _checked(value: Any, hint: Any, key: str) -> Any:
    try:
        return _convert(value, hint, key)
    except TypeError:
        message = f"{key} must be {_describe(hint)}, not {value!r}."
        if typing.get_origin(hint) is Literal and isinstance(value, str):
            match = nearest(value, map(str, typing.get_args(hint)))
            message += f" Did you mean '{match}'?" if match else ""
        raise ReprotrainError(message) from None


def _convert(value: Any, hint: Any, key: str) -> Any:
    """Return the value as the hinted type, or raise TypeError."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in sorted(args, key=lambda option: option is not type(value)):
            try:
                return _convert(value, option, key)
            except TypeError:
                continue
    elif origin is Annotated:
        value = _convert(value, args[0], key)
        if all(value in bounds for bounds in args[1:] if isinstance(bounds, Bounds)):
            return value
    elif origin is Literal:
        if value in args:
            return value
    elif origin in (tuple, list, Sequence):
        if isinstance(value, _LISTS):
            fixed = origin is tuple and args and args[-1] is not Ellipsis
            kinds = args if fixed else (args[0] if args else Any,) * len(value)
            if len(kinds) == len(value):
                items = [_convert(v, kind, key) for v, kind in zip(value, kinds, strict=True)]
                return items if origin is list else tuple(items)
    elif origin in (dict, Mapping):
        if isinstance(value, Mapping):
            return {k: _convert(v, args[1] if args else Any, key) for k, v in value.items()}
    else:
        return _convert_single(value, origin, key)
    raise TypeError


def _convert_single(value: Any, kind: Any, key: str) -> Any:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind is Any:
        return value
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        if isinstance(value, kind):
            return with_changes(value, vars(value), f"{key}.")
        if isinstance(value, Mapping):
            return with_changes(kind(), value, f"{key}.")
    elif kind is int:
        if number and isinstance(value, numbers.Integral):
            return int(value)
    elif kind is float:
        if number and not math.isnan(value):
            return float(value)
    elif kind is Path:
        if isinstance(value, str | os.PathLike) and value != "":
            return Path(os.path.abspath(Path(value).expanduser()))
    elif kind is str and (isinstance(value, os.PathLike) or type(value).__name__ == "device"):
        return str(value)
    elif isinstance(value, kind):
        return value
    elif issubclass(kind, enum.Enum) and value in kind.__members__:
        return kind[value]
    raise TypeError


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, args))
    if origin is Annotated:
        return _describe(args[0]) + ("" if args[1] is Path else f" ({args[1]})")
    if origin is Literal:
        return " or ".join(map(repr, args))
    if origin in (tuple, list, Sequence) and args:
        size = f" of {len(args)}" if len(args) > 1 and args[-1] is not Ellipsis else ""
        return f"a list{size}, each {_describe(args[0])}"
    if origin is type(None):
        return "null"
    return _NOUNS.get(origin, f"a {getattr(origin, '__name__', origin)}")
