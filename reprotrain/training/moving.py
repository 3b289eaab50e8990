"""Moving a batch to a device."""

import copy
import dataclasses
from typing import Any

import torch


def to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, through lists, tuples, dicts and dataclasses."""
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        moved = copy.copy(value)
        for key, item in value.items():
            moved[key] = to_device(item, device)
        return moved
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.init)
        fields = {name: to_device(getattr(value, name), device) for name in names}
        return dataclasses.replace(value, **fields)
    return value
