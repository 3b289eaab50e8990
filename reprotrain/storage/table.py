"""A table keeps examples by column, so that a million of them are a few tensors.

As a list, each example's each tensor would be digested, sent and saved on its own. A table takes
tuples and dicts apart, and stacks what has one type and shape in all examples. The rest stays in a
list. Each example comes back as it went in, but as a copy, and on the CPU.
"""

import collections
import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .encoding import DTYPES, decode, encode

# A kind and its values: for "fields" a tuple or a dict of columns, for "others" a list, and
# else a tensor. A checkpoint has "groups" in the place of "others".
Column = tuple[str, Any]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NUMPY = {np.dtype(code) for code in "? u1 i1 i2 i4 i8 f2 f4 f8 c8".split()}


class Table:
    def __init__(self, column: Column = ("others", []), size: int = 0) -> None:
        self.column, self.size = column, size  # its tensors may have room for more

    @classmethod
    def of(cls, examples: Sequence[Any]) -> Self:
        return cls(_column_of(examples), len(examples))

    @classmethod
    def from_state(cls, state: tuple[Column, int]) -> Self:
        return cls(_ungrouped(state[0]), state[1])

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return _value_at(self.column, range(self.size)[index])

    def rows(self, places: list[int]) -> "Table":
        return Table(_taken(self.column, places), len(places))

    def batch(self, places: list[int]) -> Any:
        """Return what `default_collate` would make of these examples."""
        return _collated(_taken(self.column, places))

    def state(self) -> tuple[Column, int]:
        """Return what a checkpoint is to hold. It shares this table's memory."""
        return _grouped(_taken(self.column, slice(self.size))), self.size

    def put(self, places: list[int], new: "Table", most: int) -> None:
        """Write examples to distinct places, which may lie at the end. Never grow beyond `most`."""
        if not places:
            return
        size = max(self.size, max(places) + 1)
        column = self.column if self.size else _taken(new.column, [])
        self.column, self.size = _put(column, self.size, places, new.column, size, most), size


def _form_of(value: Any) -> tuple[Any, ...]:
    """Return a column's kind, and what values must have in common to share such a column."""
    kind = type(value)
    if isinstance(value, Tensor) and value.layout is torch.strided and value.dtype in DTYPES:
        return "tensors", value.dtype, value.shape, value.is_cpu
    is_numpys = isinstance(value, np.generic) or (kind is np.ndarray and value.ndim)
    if is_numpys and value.dtype in _NUMPY:
        return "arrays", value.dtype, value.shape
    if kind in _NUMBERS and (kind is not int or value.bit_length() < 64):
        return "numbers", kind
    if kind in (tuple, dict) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return "fields", kind.__name__, (*value,) if kind is dict else len(value)
    return ("others",)


def _column_of(values: Sequence[Any]) -> Column:
    forms = [*map(_form_of, values)]
    kind = forms[0][0] if forms and forms.count(forms[0]) == len(forms) else "others"
    match kind:
        case "fields":
            return kind, _by_field(values[0], lambda key: _column_of([v[key] for v in values]))
        case "tensors":
            with torch.no_grad(), torch.autocast(values[0].device.type, enabled=False):
                return kind, torch.stack([*values]).cpu()
        case "arrays":
            return kind, torch.from_numpy(np.array(values))
        case "numbers":
            return kind, torch.tensor(values, dtype=_NUMBERS[type(values[0])], device="cpu")
    tensors: dict[str, Tensor] = {}
    tree = encode([*values], "examples", tensors)  # which refuses what no checkpoint could hold
    return kind, decode(tree, {name: each.to("cpu", copy=True) for name, each in tensors.items()})


def _grouped(column: Column) -> Column:
    """Stack the values of each form, or texts of mixed lengths would be a tensor each."""
    kind, values = column
    if kind == "fields":
        return kind, _by_field(values, lambda key: _grouped(values[key]))
    by_form = collections.defaultdict(list)
    for place, value in enumerate(values if kind == "others" else ()):
        by_form[_form_of(value)].append(place)
    if by_form.keys() <= {("others",)}:
        return column
    groups = [(places, _column_of([values[n] for n in places])) for places in by_form.values()]
    return "groups", [(_as_tensor(places), _grouped(group)) for places, group in groups]


def _ungrouped(column: Column) -> Column:
    """Undo that, in a copy."""
    kind, values = column
    if kind == "fields":
        return kind, _by_field(values, lambda key: _ungrouped(values[key]))
    if kind != "groups":
        return kind, values.clone() if torch.is_tensor(values) else [*values]
    found: dict[int, Any] = {}
    for places, stored in values:
        group = _ungrouped(stored)
        found |= {place: _value_at(group, n) for n, place in enumerate(places.tolist())}
    return "others", [found[place] for place in range(len(found))]


def _by_field(like: Any, make: Callable[[Any], Any]) -> Any:
    """Make a tuple or a dict like another, from a function of each key."""
    if isinstance(like, dict):
        return {key: make(key) for key in like}
    return getattr(like, "_make", tuple)(map(make, range(len(like))))


def _value_at(column: Column, place: int) -> Any:
    match column:
        case "fields", fields:
            return _by_field(fields, lambda key: _value_at(fields[key], place))
        case "tensors", values:
            return values[place].clone()
        case "arrays", values:
            return values.numpy()[place].copy()
        case "numbers", values:
            return values[place].item()
    return copy.deepcopy(column[1][place])


def _taken(column: Column, places: list[int] | slice) -> Column:
    kind, values = column
    if kind == "fields":
        return kind, _by_field(values, lambda key: _taken(values[key], places))
    if isinstance(places, slice):
        return kind, values[places]
    if kind == "others":
        return kind, [values[place] for place in places]
    return kind, values.index_select(0, _as_tensor(places))


def _collated(column: Column, gather: Any = list) -> Any:
    kind, values = column
    if kind == "fields":
        gather = list if isinstance(values, dict) else tuple  # in which torch leaves text
        fields = _by_field(values, lambda key: _collated(values[key], gather))
        return [*fields] if type(fields) is tuple else fields
    return default_collate(gather(copy.deepcopy(values))) if kind == "others" else values


def _put(column: Column, used: int, places: list[int], new: Column, size: int, most: int) -> Column:
    """Write into a column that has `used` values, and is to have `size`."""
    if _outline(column) != _outline(new):
        column, new = _as_others(column, used), _as_others(new, len(places))
    (kind, values), (_, added) = column, new
    if kind == "fields":
        return kind, _by_field(
            values, lambda k: _put(values[k], used, places, added[k], size, most)
        )
    if kind == "others":
        values += [None] * (size - len(values))
        for place, value in zip(places, added, strict=True):
            values[place] = value
        return kind, values
    if size > len(values):  # doubling, so that adding costs the same at any size
        values, old = values.new_empty(min(2 * size, most), *values.shape[1:]), values
        values[:used] = old[:used]
    return kind, values.index_copy_(0, _as_tensor(places), added)


def _outline(column: Column) -> tuple[Any, ...]:
    kind, values = column
    return (kind, values.dtype, values.shape[1:]) if torch.is_tensor(values) else _form_of(values)


def _as_others(column: Column, size: int) -> Column:
    if column[0] == "others":
        return column
    return "others", [_value_at(column, place) for place in range(size)]


def _as_tensor(places: list[int]) -> Tensor:
    return torch.from_numpy(np.array(places, np.int64))
