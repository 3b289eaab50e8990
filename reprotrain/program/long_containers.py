"""Noticing a change within the items of a container that is too long to be walked.

Nothing is copied, so such a change can be neither saved nor undone. It can only be named.
"""

import collections
from collections.abc import Collection
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from ..determinism.digests import digest
from . import code

_MOST_ITEMS = 100_000  # that are looked at, of a longer container
_DEEPEST = 4


def digest_within(container: Any, known: Collection[int]) -> str:
    """Objects whose ids are `known` are left out. They are watched by themselves."""
    hasher = xxhash.xxh3_64()

    def add(value: Any, depth: int) -> None:
        if isinstance(value, bool | int | float | str | np.generic):
            hasher.update(f"{value!a},".encode())
        elif (depth and id(value) in known) or depth > _DEEPEST:
            return
        elif isinstance(value, Tensor | np.ndarray):
            hasher.update(digest(value).encode())
        else:
            items = _items(value)
            for item in items[:: len(items) // _MOST_ITEMS + 1]:
                add(item, depth + 1)

    add(container, 0)
    return hasher.hexdigest()


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, list | tuple | collections.deque):
        return list(value)
    return list(getattr(value, "__dict__", {}).values()) if code.is_users_class(type(value)) else []
