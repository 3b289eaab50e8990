"""A row of the inventory is a value, with the place where the program keeps it."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from types import CellType
from typing import Any, NoReturn

from torch import nn

from ..errors import ReprotrainError

ABSENT: Any = object()  # the value of a variable that has none


@dataclass(slots=True)
class Row:
    path: str  # as in "self.criterion.delta"
    value: Any
    root: str  # "data", "model", "self", or "code" for what a class or a function holds
    owner: Any = None  # an object, a class, a module's globals, a container or a closure's cell
    key: Any = None  # its name or index there
    parent: str | None = None  # the owner's row
    names: frozenset[str] = frozenset()  # code that touches the value must mention one of these
    # "registered", "digest" or "cache", if something else answers for the value.
    covered_by: str | None = None
    has_rows: bool = False  # its parts have rows of their own
    alias_of: str | None = None
    has_secret: bool = False
    size: int = 0
    seconds: float = 0.0  # that its digest has taken
    code: Collection[Any] = ()  # the functions, classes and modules within it
    paths: Collection[str] = ()  # the text within it that may name files

    def current(self) -> Any:
        """Return what is in this row's place now."""
        return self.value if self.owner is None else value_at(self.owner, self.key)

    def part(self, suffix: str, key: Any, value: Any) -> "Row":
        """Make the row of one of this value's attributes or items."""
        names = self.names | {key} if type(key) is str else self.names
        if self.root == "model" and isinstance(value, nn.Module):  # a parent calls it unnamed
            names = frozenset()
        path = self.path + suffix
        return Row(path, value, self.root, self.value, key, self.path, names, self.covered_by)


class NotSaved(ReprotrainError):
    """A past state's code has used a value that its checkpoint could not hold."""


class Lost:
    """Stands for such a value. Most are never used, or are set anew first, and cost nothing."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotSaved(
            f"No checkpoint holds {self._path}, so only a replay can give it back. To spare that, "
            "make it once and declare it with self.register."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # which `copy` and `pickle` look for
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __contains__ = __iter__ = __next__ = __len__ = __bool__ = _refuse


def value_at(owner: Any, key: Any) -> Any:
    """Read an attribute, a variable or an item, without falling back on the class's."""
    if isinstance(owner, CellType):
        try:
            return owner.cell_contents
        except ValueError:
            return ABSENT
    if isinstance(owner, dict | list | tuple) and not hasattr(owner, "__dict__"):
        return (owner if type(owner) is dict else dict(enumerate(owner))).get(key, ABSENT)
    own, inherited = getattr(owner, "__dict__", {}), getattr(type(owner), key, None)
    is_in_tables = isinstance(owner, nn.Module) and inherited is None
    if key not in own and (is_in_tables or inspect.isdatadescriptor(inherited)):
        return getattr(owner, key, ABSENT)
    return own.get(key, ABSENT)


def assign(owner: Any, key: Any, value: Any) -> None:
    """Set an attribute, a variable or an item; or with `ABSENT`, delete it."""
    if value_at(owner, key) is value or isinstance(owner, tuple):
        return
    if isinstance(owner, CellType):
        key = "cell_contents"
    if isinstance(owner, dict | list):
        if value is not ABSENT:
            owner[key] = value
        elif isinstance(owner, dict):
            del owner[key]
        else:
            del owner[key:]
    elif key in getattr(owner, "__dict__", ()) and not isinstance(owner, type):
        assign(vars(owner), key, value)  # past a frozen dataclass, or any `__setattr__`
    elif value is ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
