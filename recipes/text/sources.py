"""Where a split's files are: the user's own, a named public data set's, or generated."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import xxhash

from reprotrain import ReprotrainError
from reprotrain.log import log

from . import hub_data
from .cache import cache_folder, publishing
from .config import DataConfig
from .downloads import check, download

T = TypeVar("T")
DATASETS: dict[str, dict[str, dict[str, str]]] = json.loads(
    (Path(__file__).parent / "datasets.json").read_text()
)


@dataclass(frozen=True)
class Source:
    """A file, or the part of it that is held out for validation, or the rest."""

    path: Path
    part: Literal["all", "held", "rest"] = "all"
    share: float = 0.0

    def select(self, records: Iterable[T]) -> Iterator[T]:
        """Hold out one record of every block, at a place that no seed or setting moves."""
        if self.part == "all":
            yield from records
            return
        borders, end = (round(block / self.share) for block in itertools.count(1)), 0
        for index, record in enumerate(records):
            if index == end:
                size = (end := next(borders)) - index
                held = index + (xxhash.xxh32_intdigest(b"%d" % index) % size if index else 1)
            if (index == held) == (self.part == "held"):
                yield record

    def describe(self) -> str:
        return f"{self.path} (the held-out share)" if self.part == "held" else str(self.path)

    def empty(self, lack: str) -> ReprotrainError:
        hint = " Set data.valid_share=0 to train on all of it." if self.part == "rest" else ""
        kind = NothingHeldOut if self.part == "held" else ReprotrainError
        return kind(f"{self.path} has {lack}.{hint}")


class NothingHeldOut(ReprotrainError):
    """The training file is too small to spare a share."""


def unless_empty(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except NothingHeldOut:
        log.warning("The training file is too small to hold any out, so there is no validation.")
        return None


def locate(
    data: DataConfig, split: str, task: str, named: Callable[[str], Path | None]
) -> Source | None:
    """Find a split. `named` gives the data set's own file for one, if it has any."""

    def path_of(split: str) -> Path | None:
        own: Path | None = getattr(data, split)
        if own is not None:
            path = Path(str(own).replace("{task}", task))
            return (
                hub_data.split_of(str(path), None, split, True) if hub_data.is_saved(path) else path
            )
        if data.train is None and data.dataset:
            return hub_data.split_of(data.dataset.replace("{task}", task), data.subset, split)
        return named(split) if data.train is None else None

    if split == "train" and data.train and data.dataset:
        raise ReprotrainError("Set either data.train or data.dataset, not both.")
    if split != "train" and (path := path_of(split)) is not None:
        return Source(path)
    if split == "test" or (train := path_of("train")) is None:
        return None
    if not data.valid_share or path_of("valid") is not None:
        return Source(train) if split == "train" else None
    return Source(train, "rest" if split == "train" else "held", data.valid_share)


def unknown_dataset(name: str, known: Sequence[str]) -> ReprotrainError:
    if name == "files":
        return ReprotrainError("Name your training file with data.train=FILE.")
    return ReprotrainError(f"This recipe has no data set '{name}'. It has: {', '.join(known)}.")


def fetch(dataset: str, name: str) -> Path:
    """Return a public file: from $REPROTRAIN_DATA/<dataset>/, or else downloaded once."""
    entry = DATASETS[dataset][name]
    downloaded = cache_folder() / "data" / dataset / name
    root = os.environ.get("REPROTRAIN_DATA")
    if root and (local := Path(root, dataset, name).expanduser().absolute()).exists():
        check(local, entry["sha256"], str(local))
        return local
    return download(entry["url"], entry["sha256"], downloaded, f"FOLDER/{dataset}/{name}")


def generated(name: str, lines: Iterable[str]) -> Path:
    """Store generated text, which is then read as any other file is."""
    content = "".join(f"{line}\n" for line in lines).encode()
    path = cache_folder() / "generated" / f"{xxhash.xxh3_64_hexdigest(content)[:8]}-{name}"
    if not path.exists() or path.read_bytes() != content:
        with publishing(path) as partial:
            partial.write_bytes(content)
    return path
