"""A recipe's training data as a stream: records, shuffled and tokenised a pool at a time.

A shuffle buffer is state that is too large to save. A pool needs none: it is made again from the
place where it began, so a resume costs one pool at any step.
"""

import copy
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import xxhash

from reprotrain import ReprotrainError
from reprotrain.log import log

from . import sources
from .config import StreamConfig
from .streamed_records import Record, Records

T = TypeVar("T")
_ASSET = "stream"


class Sample(NamedTuple):
    """The start of a fixed order, which no seed moves."""

    rest: list[Record]  # to learn the vocabulary from
    held: list[Record]  # for validation. Training passes over these, and any that are equal

    @classmethod
    def of(cls, records: Records, config: StreamConfig) -> "Sample":
        first = _take(records.read(0, 0, None), config.sample)
        if not any(text.strip() for record in first for text in record):
            raise ReprotrainError(f"{config.train or config.dataset} holds no text.")
        if config.valid is not None or not config.valid_share:
            return cls(first, [])
        source = sources.Source(Path(), "held", config.valid_share, config.valid_by)
        held = source.chosen(map(config.input_of, first))
        return cls(list(itertools.compress(first, ~held)), list(itertools.compress(first, held)))


def with_stream(
    assets: Mapping[str, Any], task: str, records: Records, sample: Sample, config: StreamConfig
) -> Any:
    """The assets, with a task's corpus. Since they are in the identity, other text is a new run."""
    listing = xxhash.xxh3_64_hexdigest(json.dumps([records.listing(), sample]).encode())
    entry = {"listing": listing, "held_out": " ".join(_name(r, config) for r in sample.held)}
    return {**assets, _ASSET: {**assets.get(_ASSET, {}), task: entry}}


def held_out(assets: Mapping[str, Any], task: str) -> frozenset[str]:
    return frozenset(assets[_ASSET][task]["held_out"].split())


def held_out_file(rows: Iterable[Mapping[str, str]], config: StreamConfig) -> Path | None:
    """As a file, which the recipe then reads as it would `data.valid`."""
    if lines := [*map(json.dumps, rows)]:
        return sources.generated("held-out.jsonl", lines)
    if config.valid_share:
        log.warning("The corpus is too small to hold any out, so there is no validation.")
    return None


class Pools(Generic[T]):
    """`examples(records, key, given)` makes a pool's examples, in the order to train on.

    `key` is for its shuffle, and `given` counts the examples before it in the pass.
    """

    def __init__(
        self,
        records: Records,
        examples: Callable[[list[Record], int, int], Sequence[T]],
        show: Callable[[T], str],
        held: Collection[str],
        config: StreamConfig,
        seed: int,
    ) -> None:
        self.records, self.examples, self.show = records, examples, show
        self.held, self.config, self.seed, self.epoch = held, config, seed, 0
        self.place: dict[str, Any] = {"records": None, "pool": 0, "before": 0, "given": 0}

    def _reprotrain_summary(self, train: None) -> Iterator[str]:
        first = next(copy.deepcopy(self.records).read(0, 0, None))
        yield f"a stream, which passes over the {len(self.held):,} records that are held out"
        yield f"a record: {' | '.join(first[:5])}"

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch + 1

    def state_dict(self) -> dict[str, Any]:
        return self.place

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.place = state

    def __iter__(self) -> Iterator[T]:
        records = self.records.read(self.seed, self.epoch, self.place["records"])
        kept = (r for r in records if not self.held or _name(r, self.config) not in self.held)
        while pool := _take(kept, self.config.pool):
            place = self.place
            examples = self.examples(pool, self.epoch << 32 | place["pool"], place["before"])
            for example in examples[place["given"] :]:
                place["given"] += 1
                yield example
            self.place = {
                "records": self.records.state(),
                "pool": place["pool"] + 1,
                "before": place["before"] + len(examples),
                "given": 0,
            }


def _take(records: Iterator[Record], characters: int) -> list[Record]:
    taken = []
    for record in records:
        taken.append(record)
        if (characters := characters - sum(len(text) + 1 for text in record)) <= 0:
            break
    return taken


def _name(record: Record, config: StreamConfig) -> str:
    if config.valid_by == "content":
        return f"{sources.content_key(config.input_of(record)):x}"
    return xxhash.xxh3_64_hexdigest("\0".join(record).encode(errors="replace"))
