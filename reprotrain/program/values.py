"""Any value can be digested by its content, and is not changed by that.

`hash` and the bytes of a pickle differ from one process to the next, and `repr` hides what it
likes. So a value is taken apart as pickle would take it apart, down to numbers, text and tensors.
Nothing is ever unpickled, and what cannot be taken apart is *opaque*.
"""

import collections
import copyreg
import enum
import io
import itertools
import os
import pickle
import re
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import slices
from ..determinism.digests import digest
from ..storage.encoding import GENERATORS
from . import left_out
from .registered import Entry

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_BULK = 256  # items from which a container is first offered to pickle's C code
is_like_a_path = re.compile(r"/[^\n\0]{1,1000}|[^\n\0]{0,1000}[^\s.]\.\w{1,12}").fullmatch
_END = object()


class Opaque(Exception):
    """A value cannot be read."""


class Digester:
    """Digests one value, and notes what it meets on the way. A subclass may know some objects."""

    def __init__(self, places: Mapping[str, str] = {}, *, blanks_clocks: bool = False) -> None:
        self.places = places  # folders and files that may move, each with the name to use for it
        self.blanks_clocks = blanks_clocks
        self.has_clock = False
        self.paths: list[str] = []
        self.size = 0  # in bytes, roughly
        self._done: dict[int, tuple[str, Any]] = {}  # it keeps the object, so that its id stays its

    def known(self, value: Any) -> str | None:
        """Return a name for an object whose content is digested elsewhere."""
        return None

    def digest(self, value: Any) -> str:
        """Digest a value, or raise `Opaque`. A stack of our own allows any depth."""
        stack: list[tuple[Any, Iterator[Any], Any]] = [(None, iter([value]), xxhash.xxh3_64())]
        while True:
            whole, parts, hasher = stack[-1]
            if (part := next(parts, _END)) is _END:
                found: str = stack.pop()[2].hexdigest()
                if not stack:
                    return found
                self._done[id(whole)] = found, whole
                stack[-1][2].update(found.encode())
            elif (text := self._text(part)) is not None:
                self.size += len(text)
                hasher.update(f"{text},".encode())
            else:
                self._done[id(part)] = f"a cycle to level {len(stack)}", part
                kind = type(part).__qualname__.encode()
                stack.append((part, iter(self._parts(part)), xxhash.xxh3_64(kind)))

    def _text(self, value: Any) -> str | None:
        """Describe a value that has no parts."""
        if left_out.is_clock_reading(value):
            self.has_clock = True
            if self.blanks_clocks:
                return "the time"
        kind = type(value)
        if isinstance(value, PurePath) or (kind is str and is_like_a_path(value)):
            return ascii(self._placed(os.fspath(value)))
        if kind in SCALARS:
            return hex(value) if kind is int else ascii(value)
        if id(value) in self._done:
            return self._done[id(value)][0]
        if (name := self.known(value)) is not None:
            return name
        if isinstance(value, CODE):
            return getattr(value, "__qualname__", value.__name__)
        if isinstance(value, torch.device):  # whose number follows the process
            return value.type
        return "only written to" if left_out.is_sink(value) else None

    def _placed(self, path: str) -> str:
        self.paths.append(path)
        for place, name in self.places.items():
            if is_within(path, place):
                return name + path[len(place) :]
        return path

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (list, tuple, dict, collections.deque):
            if len(value) > _BULK and (found := self._of_bulk(value)):
                return [found]
            return itertools.chain(*value.items()) if kind is dict else value
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        try:
            return self._parts_of_object(value)
        except Exception as error:
            raise Opaque(kind.__name__) from error

    def _parts_of_object(self, value: Any) -> Iterable[Any]:
        if isinstance(value, np.memmap) and value.mode == "r" and value.filename:
            return [
                PurePath(value.filename),
                _offset(value),
                value.strides,
                value.shape,
                value.dtype.str,
            ]
        if isinstance(value, enum.Enum):
            return [type(value), value.name, value.value]
        if isinstance(value, Tensor) or (type(value) is np.ndarray and not value.dtype.hasobject):
            self.size += (
                value.element_size() * value.numel() if torch.is_tensor(value) else value.nbytes
            )
            return [
                digest(slices.own_rows(value)),
                isinstance(value, nn.Parameter) and value.requires_grad,
            ]
        if is_unseeded(value) and _is_untouched(value.bit_generator):  # as in gymnasium's spaces
            return [type(value), "without a seed"]
        if isinstance(value, (*GENERATORS, Optimizer)):
            return [type(value), Entry(value).read()]
        if has_own_digest(value):
            return [type(value), value.digest()]
        if isinstance(value, io.IOBase) and hasattr(value, "name"):
            return [PurePath(value.name), value.tell()]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, types.MappingProxyType):
            return [dict(value)]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return [value.__wrapped__] if not isinstance(value, nn.Module) else [vars(value)]
        if stand_in := left_out.stand_in(value):
            return [type(value), stand_in(value)]
        recipe = reduced(value)
        if isinstance(recipe, str):
            return [recipe]
        return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]

    def _of_bulk(self, container: Any) -> str | None:
        """Digest many rows of numbers and text, 20 times as fast. Return None for other rows."""
        items = iter(container.items() if type(container) is dict else container)
        sample = Digester()
        sample.digest(first := next(items))
        if sample.paths or sample.size > 1 << 16:  # which may be an object that all rows share
            return None
        pickler, items = _HashingPickler(), itertools.chain([first], items)
        try:
            while chunk := list(itertools.islice(items, 4096)):
                pickler.dump(chunk)
        except (Opaque, ValueError, RecursionError, OverflowError):
            return None
        self.size += pickler.size
        return pickler.hasher.hexdigest()


def content_digest(value: Any) -> str:
    """Digest a value, or only its type if it cannot be read."""
    try:
        return Digester().digest(value)
    except Opaque:
        return type(value).__name__


def is_within(path: str, place: str) -> bool:
    return path == place or path.startswith(place + os.sep)


def is_unseeded(value: Any) -> bool:
    """Tell whether a value is a NumPy generator that the system has seeded."""
    if not isinstance(value, np.random.Generator):
        return False
    seed = getattr(value.bit_generator.seed_seq, "entropy", None)
    return type(seed) is int and seed >> 100 > 0


def _is_untouched(bits: Any) -> bool:
    is_at_its_start = digest(bits.state) == digest(type(bits)(bits.seed_seq).state)
    return is_at_its_start and not bits.seed_seq.n_children_spawned


def has_own_digest(value: Any) -> bool:
    return callable(getattr(type(value), "digest", None))


def reduced(value: Any) -> Any:
    """Ask an object what pickle would ask it: how to make it, its state, and its items."""
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(4)


def _offset(view: Any) -> int:
    """Find where a memory map's values begin in its file. A slice has the `offset` of the whole."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return int(view.offset + view.ctypes.data - whole.ctypes.data)


class _HashingPickler(pickle.Pickler):
    """Hashes numbers, text, lists, tuples and dicts alike in each process, and refuses the rest."""

    def __init__(self) -> None:
        super().__init__(self, protocol=3)  # the last that asks `reducer_override` about a set
        self.fast = True  # no memo, so which objects are shared leaves no trace
        self.hasher, self.size = xxhash.xxh3_64(), 0

    def write(self, data: Any) -> None:
        """Take the pickle's bytes, in the place of a file."""
        self.hasher.update(data)
        self.size += len(data)

    def reducer_override(self, value: Any) -> Any:
        raise Opaque(type(value).__name__)
