"""Records from a corpus that is too large to read first: a folder's files, or a `datasets` stream.

A *record* is some texts that stay together: a sentence pair, a document, or a block of lines.
"""

import bisect
import codecs
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from reprotrain import ReprotrainError, order
from reprotrain.lines import MAX_RECORD

from .config import StreamConfig
from .corpus import files_in
from .tables import Field

Record = tuple[str, ...]
_BLOCK = 1 << 15  # bytes of a plain text file that are read at one place


class Records(Protocol):
    def read(self, seed: int, epoch: int, state: Any) -> Iterator[Record]:
        """One pass, from its start or from a `state`."""

    def state(self) -> Any:
        """The place after the last record read."""

    def listing(self) -> Any:
        """What tells this corpus from another, short of reading it."""


class Piece(NamedTuple):
    """Files that are read together, as parts that can each be reached at once."""

    paths: Sequence[Path]
    parts: int
    read: Callable[[int], Iterable[Record]]


class Files:
    """The parts of all pieces, in another order in each pass."""

    def __init__(self, root: Path, pieces: Sequence[Piece]) -> None:
        self.root, self.pieces = root, pieces
        self.starts = [0, *itertools.accumulate(piece.parts for piece in pieces)]
        self.place = [0, 0]  # parts that are finished, and records taken from the next

    def read(self, seed: int, epoch: int, state: Any) -> Iterator[Record]:
        first, taken = state or (0, 0)
        turns = order.scattered(self.starts[-1], 1, seed, epoch)
        for turn in range(first, len(turns)):
            [part] = turns[turn]
            number = bisect.bisect_right(self.starts, part) - 1
            records = enumerate(self.pieces[number].read(part - self.starts[number]), 1)
            for count, record in itertools.islice(records, taken if turn == first else 0, None):
                self.place = [turn, count]
                yield record

    def state(self) -> Any:
        return self.place

    def listing(self) -> Any:
        paths = [path for piece in self.pieces for path in piece.paths]
        is_folder = self.root.is_dir()
        return [(is_folder and str(p.relative_to(self.root)), p.stat().st_size) for p in paths]


def corpus_files(root: Path) -> list[Path]:
    if not root.exists():
        raise ReprotrainError(f"There is no file or folder {root}.")
    if not (files := [path for path in files_in(root) if path.stat().st_size]):
        raise ReprotrainError(f"{root} holds no text.")
    return files


def count_blocks(path: Path, encoding: str | None) -> int | None:
    """None unless the file is UTF-8 with lines, which can be entered at any byte."""
    with open(path, "rb") as file:
        start = file.read(_BLOCK)
    is_packed = start.startswith(b"\x1f\x8b") or b"\0" in start
    is_utf8 = (encoding or "").lower().replace("_", "-") in ("utf-8", "utf8")
    if is_packed or not is_utf8 or (b"\n" not in start and b"\r" in start):
        return None
    return -(-path.stat().st_size // _BLOCK)


def block_of(path: Path, number: int) -> Record:
    """The lines that begin within a block."""
    with open(path, "rb") as file:
        if number:
            file.seek(number * _BLOCK - 1)
            file.readline(_BLOCK + 1)
        start = file.tell()
        data = file.read(max(0, (number + 1) * _BLOCK - start))
        if data and not data.endswith(b"\n"):
            data += file.readline(MAX_RECORD)
    if len(data) > MAX_RECORD:
        raise ReprotrainError(
            f"{path} has a line of over {MAX_RECORD:,} bytes after byte {start:,}. Break it up."
        )
    try:
        text = data.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError as error:
        raise ReprotrainError(
            f"{path} is not UTF-8 at byte {start + error.start:,}. Set data.encoding."
        ) from None
    return tuple(line.rstrip("\r") for line in text.removesuffix("\n").split("\n") if text)


class Dataset:
    """The named columns of a `datasets` stream. Its files are taken in another order each pass."""

    def __init__(self, config: StreamConfig, task: str, fields: Sequence[Field]) -> None:
        try:
            from datasets import load_dataset
        except ImportError:
            raise ReprotrainError(
                "data.dataset needs a package: pip install 'reprotrain[datasets]'"
            ) from None
        self.name, self.fields = str(config.dataset).replace("{task}", task), fields
        try:
            self.rows = load_dataset(self.name, config.subset, split=config.split, streaming=True)
        except (OSError, ValueError) as error:
            raise ReprotrainError(f"Cannot open data.dataset={self.name}: {error}") from None

    def read(self, seed: int, epoch: int, state: Any) -> Iterator[Record]:
        self.rows.set_epoch(1 + int(order.draws(1, "files", seed, epoch)[0]) % 1_000_000)
        if state is not None:
            self.rows.load_state_dict(state)
        return map(self._record, self.rows)

    def state(self) -> Any:
        return self.rows.state_dict()

    def listing(self) -> Any:
        return self.rows.num_shards

    def _record(self, row: dict[str, Any]) -> Record:
        row = row["translation"] if isinstance(row.get("translation"), dict) else row
        names, texts = list(row), []
        for field in self.fields:
            place = field.find(names)
            if place is None or not isinstance(text := row[names[place]], str | None):
                raise ReprotrainError(
                    f"Set {field.key} to a column of text. {self.name} has: {', '.join(names)}."
                )
            texts.append(text or "")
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
