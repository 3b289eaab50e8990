"""What `functools.cache` remembers is state, which pickle does not show.

A cached function that draws a random projection would draw another after a resume. One that read a
file before training would go on to hide an edit of that file. Most caches hold nothing of the kind,
but only a comparison can tell. So we note the calls that each has answered, and digest the answers.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ..storage.rows import OPAQUE
from .inventory import MOST_ROWS, Inventory
from .left_out import is_sink
from .rows import ABSENT
from .values import Digester, Opaque

CACHE = "the cache of "  # begins the name of a cache's rows


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def values(self) -> list[Any]:
        return [*self.arguments, *(value for _, value in self.keywords)]

    def on(self, function: Any) -> Any:
        return function(*self.arguments, **dict(self.keywords))


class Answer(NamedTuple):
    digest: str
    has_graph: bool  # gradients flow through it, as through a slice of a parameter
    has_sink: bool


class Cache:
    """Tells a function's answers from before training, which are the program's, from later ones."""

    def __init__(self, name: str, function: Any, built: Inventory) -> None:
        self.name, self.function, self.built = CACHE + name, function, built
        self.early = dict(sorted(self.held().items(), key=lambda each: repr(each[0])))
        self._early_digest = self.describe([*self.early.values()]).digest

    def rows(self) -> dict[str, str]:
        """Return the early answers as rows of the program. Another start may have other calls."""
        if len(self.early) > MOST_ROWS:
            return {self.name: self._early_digest}
        return {
            f"{self.name} ({self.describe(call).digest})": self.describe(answer).digest
            for call, answer in self.early.items()
        }

    def held(self) -> dict[Call, Any]:
        """Return what it remembers, but for loggers and the like, and for other models' calls."""
        kinds = {type(row.value) for row in self.built.homes.values() if row.has_rows}

        def is_another_copy(value: Any) -> bool:
            is_by_identity = type(value) in kinds and hash(value) == object.__hash__(value)
            return is_by_identity and id(value) not in self.built.homes

        return {
            call: answer
            for call, answer in remembered(self.function).items()
            if not (is_sink(answer) or any(map(is_another_copy, call.values())))
        }

    def later(self) -> tuple[bool, dict[Call, Any]]:
        """Tell whether an early answer is gone. Return all that is held if so, and else the new."""
        held = self.held()
        if any(held.get(call, ABSENT) is not answer for call, answer in self.early.items()):
            return True, held
        return False, {call: answer for call, answer in held.items() if call not in self.early}

    def is_as_built(self) -> bool:
        """Tell whether the early answers are unchanged. A list or a generator may not be."""
        return self.describe([*self.early.values()]).digest == self._early_digest

    def describe(self, value: Any) -> Answer:
        digester = _BesideTheInventory(self.built)
        try:
            found = digester.digest(value)
        except Opaque as error:
            found = f"{OPAQUE} {error}"
        return Answer(found, digester.has_graph, digester.has_sink)


class Additions:
    """Takes back what is added to some caches from now on. A cache can only be emptied whole.

    What one run has left there would be hidden from the next: its draws, and the files it read.
    """

    _left_by_ended_runs: ClassVar[MutableMapping[Any, int]] = weakref.WeakKeyDictionary()

    def __init__(self, functions: Iterable[Any]) -> None:
        self.before = {function: remembered(function) for function in functions}

    def forget(self, *, rebuilds: bool = False) -> None:
        """Empty those that were empty; or all, if the program is built again and then compared."""
        for function in self._added_to():
            if rebuilds or not self.before[function]:
                function.cache_clear()

    def forget_later(self) -> None:
        """Leave that until the next run opens, since the trained model may still need them."""
        for function in self._added_to():
            if not self.before[function]:
                self._left_by_ended_runs[function] = function.cache_info().misses

    @classmethod
    def forget_ended_runs(cls) -> None:
        while cls._left_by_ended_runs:
            function, misses = cls._left_by_ended_runs.popitem()
            if function.cache_info().misses == misses:  # or the program has added its own since
                function.cache_clear()

    def _added_to(self) -> Iterator[Any]:
        for function, before in self.before.items():
            now = remembered(function)
            has_more = any(before.get(call, ABSENT) is not each for call, each in now.items())
            if has_more and not any(map(is_sink, now.values())):  # a log must not be opened again
                yield function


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
        self.has_graph = self.has_sink = False

    def known(self, value: Any) -> str | None:
        self.has_graph |= isinstance(value, Tensor) and value.grad_fn is not None
        self.has_sink |= is_sink(value)
        home = self.built.homes.get(id(value))
        return home.path if home else self.built.walk.declared.get(id(value))
