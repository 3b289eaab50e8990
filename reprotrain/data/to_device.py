"""Taking a batch, in whatever containers it comes, to the device."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..gpu.transfers import is_dense, sent


def to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, through lists, tuples, dicts and dataclasses."""
    target = torch.device(device)
    return _mapped(lambda x: sent(x, target) if type(x) is Tensor else x.to(device), value)


def copied(value: Any) -> Any:
    """Return `value` with a copy of each of its tensors."""
    return _mapped(
        lambda leaf: leaf.clone() if torch.is_tensor(leaf) else copy.deepcopy(leaf), value
    )


class Upload:
    """Copies a batch to a GPU on a CUDA stream of its own, beside earlier work."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        self.device, self.tensors = device, list[Tensor]()
        stream = _upload_stream(device)
        with torch.cuda.stream(stream):
            self.batch = _mapped(self._send, batch, _filled_copy)
        self.event = stream.record_event()
        self.is_used = False

    def arrived(self) -> Any:
        """Return the batch, for work queued from now on. The GPU waits for it, not the host."""
        stream, self.is_used = torch.cuda.current_stream(self.device), True
        stream.wait_event(self.event)
        for tensor in self.tensors:
            tensor.record_stream(stream)  # or its memory could be reused while this one reads it
        return to_device(self.batch, self.device)  # what has a `to` of its own

    def _send(self, leaf: Any) -> Any:
        if isinstance(leaf, collections.UserDict):  # as a tokenizer returns
            leaf = copy.copy(leaf)
            leaf.data = _mapped(self._send, leaf.data, _filled_copy)
        elif type(leaf) is Tensor and leaf.is_cpu and is_dense(leaf) and not leaf.requires_grad:
            self.tensors.append(leaf := sent(leaf, self.device))
        return leaf


@functools.cache
def _upload_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _filled_copy(value: Any, **fields: Any) -> Any:
    """Copy a dataclass with other fields, but leave its `__post_init__` for `to_device`."""
    changed = copy.copy(value)
    for name, item in fields.items():
        object.__setattr__(changed, name, item)
    return changed


def _mapped(
    function: Callable[[Any], Any], value: Any, replace: Callable[..., Any] = dataclasses.replace
) -> Any:
    if hasattr(value, "to"):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_mapped(function, item, replace) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = _mapped(function, item, replace)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.init)
        fields = {name: _mapped(function, getattr(value, name), replace) for name in names}
        return replace(value, **fields)
    return value
