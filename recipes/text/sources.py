"""Where a split's files are: the user's own, a named public data set's, or generated."""

import itertools
import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from reprotrain import ReprotrainError
from reprotrain.log import log

from . import hub_data
from .cache import cache_folder, publishing
from .config import DataConfig
from .downloads import check, download

T = TypeVar("T")
USUAL_SHARE, _MOST_SHARE, _ENOUGH = 0.05, 0.2, 200  # of a small file, enough rows to rank epochs
DATASETS: dict[str, dict[str, dict[str, str]]] = json.loads(
    (Path(__file__).parent / "datasets.json").read_text()
)


@dataclass(frozen=True)
class Source:
    """A file, or the part of it that is held out for validation, or the rest."""

    path: Path
    part: Literal["all", "held", "rest"] = "all"
    share: float | Literal["auto"] = 0.0
    by: Literal["content", "row"] = "content"
    is_trained_on: bool = False

    def chosen(self, inputs: Iterable[str]) -> NDArray[np.bool_]:
        """Tell of each of the file's inputs whether it is in this part. No seed moves one."""
        keys = np.fromiter(map(content_key, inputs), np.uint64)
        wanted = max(USUAL_SHARE * len(keys), min(_MOST_SHARE * len(keys), _ENOUGH))
        share = wanted / max(1, len(keys)) if self.share == "auto" else self.share
        held = _by_content(keys, share) if self.by == "content" else _by_row(len(keys), share)
        return held if self.part == "held" else ~held

    def describe(self) -> str:
        return f"{self.path} (the held-out share)" if self.part == "held" else str(self.path)

    def empty(self, lack: str) -> ReprotrainError:
        hint = " Set data.valid_share=0 to train on all of it." if self.part == "rest" else ""
        kind = NothingHeldOut if self.part == "held" else ReprotrainError
        return kind(f"{self.path} has {lack}.{hint}")


def content_key(text: str) -> int:
    """Texts are equal if they differ only in case, punctuation and spaces."""
    words = re.findall(r"\w+", unicodedata.normalize("NFC", text).casefold())
    return xxhash.xxh3_64_intdigest((" ".join(words) or text).encode(errors="replace"))


def _by_content(keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """Hold out the lowest keys, but for an input so frequent that it would make up the score."""
    distinct, counts = np.unique(keys, return_counts=True)
    wanted = round(share * len(keys))
    fits = counts <= max(1, wanted / 4)
    return np.isin(keys, distinct[fits][counts[fits].cumsum() <= wanted])


def _by_row(count: int, share: float) -> NDArray[np.bool_]:
    """Hold out one row of every block."""
    borders = (
        [round(block / share) for block in range(math.ceil(count * share) + 2)] if count else []
    )
    places = [
        start + (xxhash.xxh32_intdigest(b"%d" % start) % (end - start) if start else 1)
        for start, end in itertools.pairwise(borders)
    ]
    return np.isin(np.arange(count), places)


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
        return Source(train, is_trained_on=True) if split == "train" else None
    part: Literal["held", "rest"] = "rest" if split == "train" else "held"
    return Source(train, part, data.valid_share, data.valid_by, split == "train")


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
