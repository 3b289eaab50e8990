"""The files of one split, and all that is made from them and cached.

A cache whose key is listed by hand serves stale tokens as soon as one setting is forgotten. Here
nobody lists a key. What is cached comes from a function that is given the corpus and its arguments,
and can reach nothing else. The key is made of just those.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import numpy as np

from reprotrain.log import gathering_warnings, log, warn_once

from . import overflow, summary
from .cache import Arrays, Notes, cached, file_digest
from .config import DataConfig, read_by_readers
from .rows import suffix_of
from .sources import Source

C = TypeVar("C", bound=DataConfig, covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
Rows = Iterable[Sequence[Any]]  # each has a sequence of numbers for each column


@dataclass(frozen=True)
class Corpus(Generic[C]):
    source: Source
    files: tuple[Path, ...]
    settings: C  # those that readers may use; the others are at their defaults
    usual: tuple[str, ...] = ()  # names of columns, to look for first
    _chosen: list[Any] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @classmethod
    def of(cls, source: Source, settings: C, files: Iterable[Path] | None = None) -> Self:  # type: ignore[misc]
        """`files` are needed if the source's path is a folder or a prefix."""
        fields = dataclasses.fields(settings)
        hidden: dict[str, Any] = {f.name: f.default for f in fields if not read_by_readers(f)}
        files = [source.path] if files is None else files
        return cls(source, tuple(files), dataclasses.replace(settings, **hidden))

    @property
    def cuts_training(self: "Corpus[Any]") -> bool:
        """Tell whether long examples lose their ends, where those to be scored never do."""
        return self.settings.overflow == "truncate" and self.source.is_trained_on

    def select(
        self, read: Callable[[Notes], Iterable[T]], input_of: Callable[[T], str], notes: Notes
    ) -> Iterator[T]:
        """Yield the records of the source's part, out of all that `read` gives."""
        if self.source.part == "all":
            return iter(read(notes))
        if not self._chosen:
            self._chosen.append(self.source.chosen(map(input_of, read({}))))
        return itertools.compress(read(notes), self._chosen[0])

    def arrays(
        self,
        columns: dict[str, str],
        rows: Callable[Concatenate[Self, Notes, P], Rows],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Arrays:
        """Return, as memory-mapped columns, what `rows(corpus, notes, ...)` yields.

        `columns` gives each column's name, and its type code in the `array` module.
        """
        key = self._key(rows, columns, args, kwargs)
        arrays = self._cached(key, columns.values(), lambda n: rows(self, n, *args, **kwargs))
        for warning in arrays.notes.get("warnings", []):
            log.warning(f"{self.files[0]}: {warning}")
        return arrays

    def value(
        self, make: Callable[Concatenate[Self, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `make(corpus, ...)`, which must be of JSON's types, as a vocabulary is."""

        def rows(notes: Notes) -> Rows:
            notes["value"] = make(self, *args, **kwargs)
            return []

        value: T = self._cached(self._key(make, args, kwargs), [], rows).notes["value"]
        return value

    def _cached(self, key: Any, types: Iterable[str], rows: Callable[[Notes], Rows]) -> Arrays:
        """The readers' warnings are kept too, less the path: equal files share an entry."""
        path = str(self.source.path)

        def heard(notes: Notes) -> Rows:
            with gathering_warnings() as said:
                yield from rows(notes)
            notes["said"] = [text.removeprefix(path) for text in sorted(said)]

        arrays = cached(key, types, heard)
        for text in arrays.notes["said"]:
            warn_once(path + text)
        return arrays

    def _key(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        if not inspect.isfunction(function) or function.__closure__:
            raise TypeError(f"{function} could read what is not in the cache's key.")
        part = _plain(vars(self.source) | {"path": self.source.path.is_dir()})
        name = function.__module__, function.__qualname__
        return [self._contents, part, name, self.usual, _plain(self.settings), _plain(arguments)]

    @functools.cached_property
    def _contents(self) -> list[tuple[str, str]]:
        """A suffix picks the reader. Among several files, a name may be a document's id."""
        several = len(self.files) > 1
        return [(file_digest(f), f.name if several else suffix_of(f)) for f in self.files]


class Tokenised:
    """The base of the recipes' data sets: an example for each row of some cached columns."""

    noun = "texts"
    compared, shortest = 0, 0  # the column that tells examples apart, and from which length on
    vocabulary = ""

    def __init__(self, corpus: Corpus[Any], arrays: Arrays, lack: str) -> None:
        self.source, self.arrays = corpus.source, arrays
        self.policy = corpus.settings.overflow
        if not len(arrays.columns[0]):
            raise corpus.source.empty(lack)

    def __len__(self) -> int:
        return len(self.arrays.columns[0])

    def digest(self) -> Any:
        return self.arrays.digest

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def show(self, example: Any) -> str:
        raise NotImplementedError

    def label_counts(self) -> dict[str, int]:
        return {}

    def _reprotrain_summary(self, train: Any) -> Iterator[str]:
        """`train` is None for the training data itself."""
        where, cut = self.source.describe(), self.stats()["tokens_cut"]
        yield f"{summary.size_of(len(self), self.noun, self.tokens, cut)}, from {where}"
        chosen = self.arrays.notes.get("columns")
        if chosen and not (
            isinstance(train, Tokenised) and chosen == train.arrays.notes.get("columns")
        ):
            yield summary.columns(chosen, self.arrays.notes.get("unread", []))
        if train is None:
            yield f"first example: {self.show(self[0])}"
            if counts := self.label_counts():
                yield summary.counted("labels", counts)
            if self.vocabulary:
                yield f"vocabulary: {self.vocabulary}"
        elif (self.source.part, self.source.by) == ("held", "content") and not self.shortest:
            yield "overlap: none, since equal inputs are held out together"
        elif type(train) is type(self):
            own, trained = (each.arrays.columns[self.compared] for each in (self, train))
            yield summary.overlap(where, *summary.shared_rows(own, trained, self.shortest))

    def report_cut(self, sizes: Any, room: int, max_len: int, can_window: bool = False) -> None:
        """Account for what is cut from texts of these sizes."""
        where, self.tokens = self.source.describe(), int(np.sum(sizes))
        self.cut = overflow.report_cut(where, sizes, room, max_len, self.policy, can_window)

    def stats(self) -> dict[str, int]:
        skipped = self.arrays.notes.get("skipped", 0)
        return {"truncated": self.cut.texts, "tokens_cut": self.cut.tokens, "skipped": skipped}


def files_in(root: Path) -> list[Path]:
    """A file, or all that a folder holds outside hidden files and folders."""
    if not root.is_dir():
        return [root]
    files = (path for path in root.rglob("*") if path.is_file())
    return sorted(f for f in files if not any(name[0] == "." for name in f.relative_to(root).parts))


def _plain(value: Any) -> Any:
    """An argument as JSON. An object stands for itself by its `digest`; any other is refused."""
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else value.digest
