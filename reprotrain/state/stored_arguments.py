"""The arguments of a cached call are stored so that another process can pass the same keys.

Data is stored by value. An object, such as the `self` of a method, is known by its row.
"""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..errors import ReprotrainError
from ..program.inventory import Inventory
from ..storage.encoding import decode, encode


class StoredArguments:
    """Turns arguments into JSON trees and back. `tensors` has those of NumPy's numbers."""

    def __init__(self, built: Inventory, tensors: dict[str, Tensor], part: str) -> None:
        self.built, self.tensors, self.part = built, tensors, part

    def encode(self, value: Any) -> dict[str, Any]:
        """Encode an argument, or raise `LookupError` if it is neither data nor in a row."""
        if isinstance(value, torch.device):  # whose number follows the process
            return {"device": value.type}
        if type(value) is tuple:
            return {"items": [*map(self.encode, value)]}
        if home := self.built.homes.get(id(value)):
            return {"row": home.path}
        if not isinstance(value, Tensor):  # a copy of one would be another key
            with contextlib.suppress(ReprotrainError):
                return {"value": encode(value, f"{self.part}/{len(self.tensors)}", self.tensors)}
        for row in self.built.rows.values():  # code has no home
            if row.value is value or type(row.value) is value:
                return {"row" if row.value is value else "type_of": row.path}
        if dataclasses.is_dataclass(type(value)):
            names = (each.name for each in dataclasses.fields(value) if each.init)
            fields = {name: self.encode(getattr(value, name)) for name in names}
            return {"class": self.encode(type(value)), "fields": fields}
        raise LookupError(type(value).__name__)

    def decode(self, entry: dict[str, Any], device: torch.device) -> Any:
        match entry:
            case {"device": kind}:
                return device if kind == device.type else torch.device(kind)
            case {"items": items}:
                return tuple(self.decode(item, device) for item in items)
            case {"row": path}:
                return self.built.rows[path].value
            case {"type_of": path}:
                return type(self.built.rows[path].value)
            case {"class": cls, "fields": fields}:
                values = {name: self.decode(each, device) for name, each in fields.items()}
                return self.decode(cls, device)(**values)
        return decode(entry["value"], self.tensors)
