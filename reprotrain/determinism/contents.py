"""A digest of any object's whole content.

`digest` knows an object without a `__dict__` only by its type, and must stay so, as it names run
folders. This one asks such an object what a copy of it would need, and notes if there is no answer.
"""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from .digests import digest

_PLAIN = (type(None), str, bytes, int, float, complex)


class Contents:
    """`size` counts the bytes so far. A path stands for its file, if that fits in `most_bytes`."""

    def __init__(self, most_bytes: int = 0) -> None:
        self.most_bytes, self.size = most_bytes, 0
        self.unread: set[str] = set()  # what could not be digested, by its type
        self._hasher = xxhash.xxh3_64()

    def hexdigest(self) -> str:
        return self._hasher.hexdigest()

    def add(self, value: Any, within: tuple[int, ...] = ()) -> None:
        if type(value) is tuple and set(map(type, value)) == {torch.Tensor}:  # the usual example
            self._update(b"(")
            for tensor in value:
                self._add_numbers(tensor)
            self._update(b")")
        elif isinstance(value, _PLAIN):
            self._update(f"{value!a},".encode())
        elif isinstance(value, torch.Tensor) or _is_array(value):
            self._add_numbers(value)
        elif isinstance(value, PurePath):
            self._add_file(value)
        elif type(value) is list and set(map(type, value)) == {int}:  # as below, but quicker
            self._update(f"({','.join(map(str, value))},)".encode())
        elif id(value) not in within:
            self._update(b"(")
            for item in self._items(value):
                self.add(item, (*within, id(value)))
            self._update(b")")

    def _update(self, data: bytes) -> None:
        self._hasher.update(data)
        self.size += len(data)

    def _add_numbers(self, value: Any) -> None:
        self._hasher.update(digest(value).encode())
        self.size += value.itemsize * math.prod(value.shape)

    def _add_file(self, path: PurePath) -> None:
        """Not its place, since data may move."""
        self.add(path.name)
        if os.path.isfile(path):
            self.size += os.path.getsize(path)
            if self.size <= self.most_bytes:
                with open(path, "rb") as file:
                    self._hasher.update(file.read())

    def _items(self, value: Any) -> Iterable[Any]:
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: content_digest(item[0]))
        if isinstance(value, set | frozenset):
            return sorted(map(content_digest, value))
        if isinstance(value, np.ndarray):
            return value.tolist() if value.ndim else [value.item()]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if hasattr(value, "__qualname__"):  # a function or a class
            return [value.__qualname__]
        if hasattr(value, "tobytes"):  # an image, whose other attributes may say where it lay
            self._update(value.tobytes())
            return []
        if hasattr(value, "to_numpy"):  # a table or a row, whose inner layout follows its version
            return [value.to_numpy()]
        return self._for_a_copy(value)

    def _for_a_copy(self, value: Any) -> list[Any]:
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:
            self.unread.add(type(value).__name__)
            return []
        if isinstance(recipe, str):
            return [recipe]
        return [type(value).__name__, *recipe[1:3], *(list(items or ()) for items in recipe[3:5])]


def content_digest(value: Any) -> str:
    contents = Contents()
    contents.add(value)
    return contents.hexdigest()


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
