"""What `functools.cache` remembers is state, which pickle does not show.

A cached function that draws a random projection would draw another after a resume. One that read a
file before training would go on to hide an edit of that file. Most caches hold nothing of the kind,
but only a comparison can tell. So we note the calls that each has answered, and digest the answers.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..storage.rows import OPAQUE
from .inventory import Inventory
from .values import Digester, Opaque

# For each function, the hashes of the calls that it had answered before any run of this process.
_before_training = weakref.WeakKeyDictionary[Any, set[int]]()


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def on(self, function: Any) -> Any:
        return function(*self.arguments, **dict(self.keywords))


class Cache:
    """Tells a function's answers from before training, which are the program's, from later ones."""

    def __init__(self, function: Any, built: Inventory) -> None:
        self.function, self.built = function, built
        held = remembered(function)
        self._early = _before_training.setdefault(function, {*map(hash, held)})
        early = sorted((call for call in held if hash(call) in self._early), key=repr)
        self.as_built = {call: held[call] for call in early}
        self.is_inherited = len(early) < len(held)  # from another run of this process
        self.digest_as_built = self.digest(self.as_built.values())

    def later(self) -> dict[Call, Any]:
        """Return the answers that training has added."""
        held = remembered(self.function).items()
        return {call: answer for call, answer in held if hash(call) not in self._early}

    def is_as_built(self) -> bool:
        """Tell whether the early answers are unchanged. A list or a generator may not be."""
        return self.digest(self.as_built.values()) == self.digest_as_built

    def forget(self) -> None:
        """Put it back as it was before training, which can only be done if it was empty."""
        if not self._early:
            self.function.cache_clear()

    def digest(self, values: Iterable[Any]) -> str:
        try:
            return _BesideTheInventory(self.built).digest([*values])
        except Opaque as error:
            return f"{OPAQUE} {error}"


def remembered(function: Any) -> dict[Call, Any]:
    """Read a cache without using it. Only the garbage collector is shown what it holds.

    It is shown the type; then a key, an answer and a type for each entry, if the size is limited;
    then the table, the function, and the mark that comes before a key's keywords.
    """
    parts = gc.get_referents(function)
    end = max(index for index, part in enumerate(parts) if part is function.__wrapped__) - 1
    entries, table, mark = parts[1:end], parts[end], parts[end + 2]
    pairs = zip(entries[::3], entries[1::3], strict=True) if entries else table.items()
    is_typed = function.cache_parameters()["typed"]
    return {_call(key, mark, is_typed): answer for key, answer in pairs}


def _call(key: Any, mark: object, is_typed: bool) -> Call:
    """Take apart a key: the arguments, the mark, each keyword and its value, and all the types."""
    key = key if type(key) is tuple else (key,)
    marks = [index for index, each in enumerate(key) if each is mark]
    if not marks:
        return Call(key[: len(key) // 2] if is_typed else key, ())
    arguments, rest = key[: marks[0]], key[marks[0] + 1 :]
    if is_typed:
        rest = rest[: (len(rest) - len(arguments)) // 3 * 2]
    return Call(arguments, tuple(zip(rest[::2], rest[1::2], strict=True)))


class _BesideTheInventory(Digester):
    """Stops at the objects that have rows of their own, such as a data set or the model."""

    def __init__(self, built: Inventory) -> None:
        super().__init__(built.walk.places, blanks_clocks=True)
        self.built = built

    def known(self, value: Any) -> str | None:
        home = self.built.homes.get(id(value))
        return home.path if home else self.built.walk.declared.get(id(value))
