"""Training data that can only be read from its start: a stream.

An iterator that lives as long as the run carries its past along, so a resume would have to read
every earlier pass again. Here `train_data` is called anew for each pass, which is then a function
of the seed and its own number, as an order is.
"""

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..errors import ReprotrainError
from ..program import code
from ..program.user_calls import Counters, TrainerProtocol, calling
from .loader import shard_of


@dataclasses.dataclass
class Lanes:
    """Holds streams that are read side by side. Lane i feeds shard i mod `trainer.shards`.

    A process reads only its own shards' lanes, and a shard takes from its lanes in turn.
    """

    streams: Iterable[Iterable[Any]]

    def __post_init__(self) -> None:
        self.streams = list(self.streams)


def is_indexed(data: Any) -> bool:
    has_both = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return has_both and not isinstance(data, IterableDataset | DataLoader)


def saves_its_place(lane: Any) -> bool:
    return all(callable(getattr(lane, name, None)) for name in ("state_dict", "load_state_dict"))


class Stream:
    """Opens a task's stream. `first` is what `train_data` first returned, and is not read."""

    def __init__(self, trainer: TrainerProtocol, task: int, first: Any) -> None:
        self.trainer, self.task, self.first = trainer, task, first
        self.has_lanes = isinstance(first, Lanes)
        self._at_the_start: dict[int, Any] = {}  # by id, the states of lanes that are used again
        self._check()

    @property
    def pieces(self) -> int:
        """Count the parts of a batch that are read apart from each other."""
        return self.trainer.config.trainer.shards if self.has_lanes else 1

    @property
    def saves_its_place(self) -> bool:
        return all(map(saves_its_place, _lanes_of(self.first)))

    def stated_batches(self) -> int | None:
        """Count a pass's batches, if all lanes have a length. Only a schedule relies on it."""
        try:
            lengths = [len(lane) for lane in _lanes_of(self.first)]
        except TypeError:  # a wrapper may pass the question on to a stream that has no answer
            return None
        batch, count = range(self.trainer.config.trainer.batch_size), self.pieces
        shares = (sum(lengths[n::count]) / len(shard_of(batch, count, n)) for n in range(count))
        return math.ceil(max(shares))

    def own_digest(self) -> list[Any] | None:
        """Return what the lanes' own `digest` methods give, if all have one."""
        lanes = _lanes_of(self.first)
        has_digest = all(callable(getattr(lane, "digest", None)) for lane in lanes)
        return [lane.digest() for lane in lanes] if has_digest else None

    def open(self, data_pass: int) -> list[list[Any]]:
        """Return each piece's lanes, as they are at the start of a pass."""
        counters = Counters(0, data_pass, self.task)
        variant = f"/{data_pass}" if data_pass > 1 else ""
        with calling(self.trainer, counters, "data/train", self.task, variant=variant):
            lanes = [self._rewound(lane) for lane in _lanes_of(self.trainer.train_data())]
            for lane in lanes:
                if callable(getattr(lane, "set_epoch", None)) and not _is_cut_from_a_shuffle(lane):
                    lane.set_epoch(data_pass - 1)
        return [lanes[piece :: self.pieces] for piece in range(self.pieces)]

    def _rewound(self, lane: Any) -> Any:
        """Return a lane at its start. The trainer may hold one object, and return it each time."""
        if not any(lane is known for known in _lanes_of(self.first)):
            return lane
        if not saves_its_place(lane):
            if isinstance(lane, Iterator):
                raise ReprotrainError(
                    f"train_data() returns the same {type(lane).__name__} each time, which can be "
                    "read only once. Make it within train_data()."
                )
            return lane
        if not code.is_users_module(type(lane).__module__):  # so reading leaves the trainer alone
            return copy.deepcopy(lane, {id(self.trainer): self.trainer})
        if id(lane) not in self._at_the_start:
            self._at_the_start[id(lane)] = copy.deepcopy(lane.state_dict())
        lane.load_state_dict(copy.deepcopy(self._at_the_start[id(lane)]))
        return lane

    def _check(self) -> None:
        config, lanes = self.trainer.config.trainer, _lanes_of(self.first)
        for lane in lanes:
            _check_lane(lane)
        if self.has_lanes and min(len(lanes), config.batch_size) < config.shards:
            raise ReprotrainError(
                f"Each of trainer.shards={config.shards} needs a lane and an example of each "
                f"batch, but there are {len(lanes)} lanes and trainer.batch_size is "
                f"{config.batch_size}."
            )
        if config.ewc_lambda and config.ewc_examples is None:
            raise ReprotrainError(
                "The Fisher is taken from a stream's first examples. Set trainer.ewc_examples."
            )
        if code.is_users_module(self.trainer.batches.__module__):
            raise ReprotrainError(
                "batches() chooses examples by index, and a stream has none: its batches are "
                "consecutive examples. Remove batches(), and shuffle or sort within the stream."
            )


def _lanes_of(data: Any) -> list[Any]:
    return list(data.streams) if isinstance(data, Lanes) else [data]


def _is_cut_from_a_shuffle(lane: Any, is_cut: bool = False) -> bool:
    """Tell whether `set_epoch` would shuffle a `datasets` stream beneath its `skip` or `take`."""
    is_cut |= hasattr(lane, "block_sources_order_when_shuffling")
    own = getattr(lane, "__dict__", {})
    if is_cut and "generator" in own:
        return True
    sources = [own.get("_ex_iterable"), own.get("ex_iterable"), *own.get("ex_iterables", ())]
    return any(_is_cut_from_a_shuffle(each, is_cut) for each in sources if each is not None)


def _check_lane(lane: Any) -> None:
    gave = f"train_data() returned a {type(lane).__name__}"
    if isinstance(lane, DataLoader) and lane.batch_sampler is not None:
        raise ReprotrainError(
            f"{gave}, which makes batches from a stream, or by an __iter__ of yours. "
            "Return its data set, or give it batch_size=None."
        )
    if isinstance(lane, set | frozenset):
        raise ReprotrainError(f"{gave}, whose order differs between processes. Sort it.")
    if not isinstance(lane, Iterable):
        raise ReprotrainError(
            f"{gave}. Return an object with __len__ and __getitem__, or one with __iter__."
        )
