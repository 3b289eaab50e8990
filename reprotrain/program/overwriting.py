"""Giving an object a stored value, so that whatever else holds that object sees it too."""

import collections
from typing import Any

import numpy as np
from torch import Tensor


def overwritten(live: Any, value: Any) -> Any:
    """`live` with the value, at every depth. What cannot take it is replaced by the value."""
    if type(live) is not type(value) or live is value:
        return value
    if isinstance(live, Tensor | np.ndarray):
        is_fixed = isinstance(live, np.ndarray) and not live.flags.writeable
        if is_fixed or _kind(live) != _kind(value):
            return value
        (live.detach() if isinstance(live, Tensor) else live)[...] = value
    elif isinstance(live, dict):
        entries = {key: overwritten(live.get(key), item) for key, item in value.items()}
        live.clear()
        live.update(entries)
    elif isinstance(live, set):
        live.clear()
        live.update(value)
    elif isinstance(live, list | collections.deque):
        items = [*map(overwritten, live, value), *list(value)[len(live) :]]
        live.clear()
        live.extend(items)
    else:
        return value
    return live


def _kind(numbers: Any) -> tuple[Any, ...]:
    return numbers.shape, numbers.dtype, numbers.device
