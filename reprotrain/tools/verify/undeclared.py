"""Finding state that training changes, and that no checkpoint holds."""

import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ...determinism.digests import digest
from ...program.code import is_users
from ...state.registry import GENERATORS, Entry
from ...training.state import State

_MODULE_OWN = set(vars(nn.Module()))
_DEPTH, _ITEMS = 4, 100_000


class Attribute(NamedTuple):
    kind: str
    digest: str
    feeds_back: bool  # most likely; a list that collects losses, say, does not


def attributes(state: State) -> dict[str, Attribute]:
    """The attributes of the trainer and its modules, less all that is declared."""
    declared = [
        state.model,
        *state.optimizing(),
        *state.model.parameters(),
        *state.model.buffers(),
    ]
    seen = {*map(id, declared), *state.registry.target_ids()}
    found = {} if id(state.trainer) in seen else attributes_of(state.trainer, "self", seen)
    registered = {
        id(entry.target)
        for entry in state.registry.values()
        if not isinstance(entry.target, nn.Module)
    }
    for path, module in state.model.named_modules():
        if (
            type(module).get_extra_state is nn.Module.get_extra_state
            and id(module) not in registered
        ):
            found |= attributes_of(module, f"model.{path}".rstrip("."), seen)
    return found


def attributes_of(owner: Any, path: str, skipped: set[int], depth: int = 0) -> dict[str, Attribute]:
    found: dict[str, Attribute] = {}
    is_module = isinstance(owner, nn.Module)
    for name, value in getattr(owner, "__dict__", {}).items():
        is_ours = name == "config" or name.startswith("_reprotrain_")
        if is_ours or id(value) in skipped or (is_module and name in _MODULE_OWN):
            continue
        if _is_users_object(value) and depth < _DEPTH:
            found |= attributes_of(value, f"{path}.{name}", skipped | {id(value)}, depth + 1)
            continue
        counter = type(value) is int or (is_module and isinstance(value, float | Tensor))
        package = type(value).__module__.partition(".")[0]
        kind = f"{package}.{type(value).__name__}".removeprefix("builtins.")
        feeds_back = counter or isinstance(value, GENERATORS)
        content = digest(list(_leaves(value, skipped, 0)))
        found[f"{path}.{name}"] = Attribute(kind, content, feeds_back)
    return found


def changed(before: dict[str, Attribute], after: dict[str, Attribute]) -> dict[str, Attribute]:
    return {
        name: old
        for name, old in before.items()
        if name in after and after[name].digest != old.digest
    }


def _is_users_object(value: Any) -> bool:
    module = sys.modules.get(type(value).__module__)
    own = type(value).__module__ == "__main__" or is_users(getattr(module, "__file__", None))
    return own and hasattr(value, "__dict__") and not isinstance(value, nn.Module | dict | list)


def _leaves(value: Any, skipped: set[int], depth: int) -> Iterator[Any]:
    if id(value) in skipped or isinstance(value, nn.Parameter | np.memmap | random.SystemRandom):
        return
    if isinstance(value, GENERATORS):
        yield Entry(value).read()
    elif isinstance(value, str | bytes | int | float | Tensor | np.ndarray | np.generic):
        yield value
    elif isinstance(value, list | tuple | dict | set) and depth < _DEPTH:
        yield len(value)
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS):
            yield from _leaves(item, skipped, depth + 1)
