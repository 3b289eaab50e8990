"""Records from a corpus that is too large to read first: a folder's files, or a `datasets` stream.

A *record* is some texts that stay together: a sentence pair, a document, or a block of lines.
"""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from reprotrain import ReprotrainError, order

from . import hub_data, objects
from .blocks import block_of, count_blocks, digest_of, is_plain
from .config import StreamConfig
from .corpus import files_in
from .fields import Field
from .rows import Lines, suffix_of
from .tables import read_table

Record = tuple[str, ...]


class Records(Protocol):
    def read(self, seed: int, epoch: int, state: Any) -> Iterator[Record]:
        """One pass, from its start or from a `state`."""

    def state(self) -> Any:
        """The place after the last record read."""

    def listing(self) -> Any:
        """What tells this corpus from another, short of reading all of a large one."""


class Piece(NamedTuple):
    """Files that are read together, as parts that can each be reached at once.

    `read(part, place)` gives the records after a place, or all for None, each with its own place.
    """

    paths: Sequence[Path]
    parts: int
    read: Callable[[int, Any], Iterable[tuple[Any, Record]]]


class Files:
    """The parts of all pieces, in another order in each pass."""

    def __init__(self, root: Path, pieces: Sequence[Piece]) -> None:
        self.root, self.pieces = root, pieces
        self.starts = [0, *itertools.accumulate(piece.parts for piece in pieces)]
        self.place: list[Any] = [0, None]  # parts that are finished, and the place in the next

    def read(self, seed: int, epoch: int, state: Any) -> Iterator[Record]:
        first, within = state or (0, None)
        turns = order.scattered(self.starts[-1], 1, seed, epoch)
        for turn in range(first, len(turns)):
            [part] = turns[turn]
            number = bisect.bisect_right(self.starts, part) - 1
            piece, start = self.pieces[number], within if turn == first else None
            for place, record in piece.read(part - self.starts[number], start):
                self.place = [turn, place]
                yield record

    def state(self) -> Any:
        return self.place

    def digest(self) -> str:
        """Leave out where the files lie and how far they are read. The assets have `listing`."""
        return f"{self.starts[-1]} parts"

    def listing(self) -> Any:
        paths = [path for piece in self.pieces for path in piece.paths]
        names = [str(path.relative_to(self.root)) for path in paths] if self.root.is_dir() else []
        return names, digest_of(paths)


def corpus_files(root: Path) -> list[Path]:
    if not root.exists():
        raise ReprotrainError(f"There is no file or folder {root}.")
    if not (files := [path for path in files_in(root) if path.stat().st_size]):
        raise ReprotrainError(f"{root} holds no text.")
    return files


def sequential(paths: Sequence[Path], records: Callable[[], Iterable[Record]]) -> Piece:
    """Files that can only be read from their start. A place is a count of records."""
    return Piece(paths, 1, lambda _, taken: _after(records(), taken))


def in_blocks(path: Path, records: Callable[[list[str]], Iterable[Record]]) -> Piece:
    """A plain file, whose parts are the `records` of each block's lines."""
    return Piece(
        [path], count_blocks(path), lambda n, taken: _after(records(block_of(path, n)), taken)
    )


def table(path: Path, fields: Sequence[Field], config: StreamConfig) -> Piece:
    """Only JSON Lines can be entered anywhere: a CSV's line may lie within a quoted text."""

    def whole() -> Iterator[Record]:
        return (tuple(texts) for _, texts in read_table(path, fields, config))

    @functools.cache
    def routes() -> list[list[objects.Route]]:
        first = itertools.islice(objects.read(Lines(path, config.encoding)), objects.SAMPLE)
        return objects.routes_to(path, first, fields, {})

    def of_lines(lines: list[str]) -> list[Record]:
        try:
            records = objects.values_at(path, objects.on_lines(path, lines), fields, routes())
            return [tuple(texts) for _, texts in records]
        except ReprotrainError:
            collections.deque(whole(), maxlen=0)  # it fails too, with the line's true number
            raise

    if suffix_of(path) in (".jsonl", ".ndjson") and is_plain(path, config.encoding):
        return in_blocks(path, of_lines)
    return sequential([path], whole)


def _after(records: Iterable[Record], taken: int | None) -> Iterator[tuple[int, Record]]:
    return itertools.islice(enumerate(records, 1), taken, None)


class Dataset:
    """The named columns of a `datasets` stream. Its files are taken in another order each pass."""

    def __init__(self, config: StreamConfig, task: str, fields: Sequence[Field]) -> None:
        self.name, self.fields = str(config.dataset).replace("{task}", task), fields
        try:
            builder = hub_data.builder_of(self.name, config.subset)
            self.rows = builder.as_streaming_dataset(config.split)
        except (OSError, ValueError) as error:
            raise ReprotrainError(f"Cannot open data.dataset={self.name}: {error}") from None
        self.files = [*map(str, (builder.config.data_files or {}).get(config.split, []))]
        first = enumerate(builder.as_streaming_dataset(config.split).take(objects.SAMPLE), 1)
        self.routes = objects.routes_to(Path(self.name), first, fields, {})

    def read(self, seed: int, epoch: int, state: Any) -> Iterator[Record]:
        self.rows.set_epoch(1 + int(order.draws(1, "files", seed, epoch)[0]) % 1_000_000)
        if state is not None:
            self.rows.load_state_dict(state)
        return map(self._record, self.rows)

    def state(self) -> Any:
        return self.rows.state_dict()

    def digest(self) -> str:
        """Leave out the stream, which differs between processes. The assets have `listing`."""
        return f"{self.rows.num_shards} parts"

    def listing(self) -> Any:
        """The address of a file on the hub has its revision."""
        addresses = [file for file in self.files if not Path(file).is_file()]
        local = [Path(file) for file in self.files if Path(file).is_file()]
        return self.rows.num_shards, addresses, digest_of(local)

    def _record(self, row: dict[str, Any]) -> Record:
        [(_, texts)] = objects.values_at(
            Path(self.name), iter([(0, row)]), self.fields, self.routes
        )
        return tuple(texts)


def locate(
    config: StreamConfig, task: str, fields: Sequence[Field], pieces: Callable[[Path], list[Piece]]
) -> Records:
    if (config.train is None) == (config.dataset is None):
        raise ReprotrainError(
            "data=stream needs either data.train=FILE_OR_FOLDER or data.dataset=NAME_OR_FOLDER."
        )
    if config.train is None:
        return Dataset(config, task, fields)
    root = Path(str(config.train).replace("{task}", task))
    return Files(root, pieces(root))
