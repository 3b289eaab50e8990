"""The order of the data is a function of (seed, epoch), for use in `Trainer.batches`.

A shuffling loader keeps its place in a generator, so a resumed run repeats some examples and skips
others. An order that is a function has no place to lose: a checkpoint only counts the batches.

It is built on PCG64's raw output, which NumPy keeps stable. `randperm` and the methods
of NumPy's `Generator` make no such promise.
"""

import functools
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

__all__ = ["bucketed", "draws", "permutation", "scattered", "shuffled"]

Indices = NDArray[np.int64]
LONGEST_TABLE = 1 << 27  # examples up to which `shuffled` holds its order in memory
_POOL = 200  # batches whose examples are sorted by length together
_ROUNDS = 6
_ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it carries each bit to the high ones


def draws(count: int, *key: int | str) -> NDArray[np.uint64]:
    """Return `count` random 64-bit numbers that depend on the key alone."""
    seed = xxhash.xxh3_128_intdigest("\0".join(map(str, key)).encode())
    return np.asarray(np.random.PCG64(seed).random_raw(count), np.uint64)


def permutation(size: int, *key: int | str) -> Indices:
    """Return 0 to size - 1 in an order that depends on the key alone."""
    # With its index in the low bits no two draws tie, so any sort gives the same order.
    mask = np.uint64((1 << size.bit_length()) - 1)
    keys = draws(size, *key) & ~mask | np.arange(size, dtype=np.uint64)
    keys.sort()
    return (keys & mask).view(np.int64)


def shuffled(size: int, batch_size: int, seed: int, epoch: int) -> Sequence[list[int]]:
    """Return batches of indices that hold each example once. The last may be smaller.

    Above 2^27 examples this is `scattered`, since a table of the order would be too large.
    """
    if size > LONGEST_TABLE:
        return scattered(size, batch_size, seed, epoch)
    return _in_batches(_table(int(size), str(seed), str(epoch)), batch_size)


@functools.lru_cache(maxsize=1)
def _table(size: int, seed: str, epoch: str) -> Indices:
    """Return the order, and cache it: a replay asks for the same one as training."""
    forget()  # first, so that two are not held
    table = permutation(size, "order", seed, epoch)
    table.flags.writeable = False
    return table


def forget() -> None:
    """Free the memory of the last order."""
    _table.cache_clear()


def scattered(size: int, batch_size: int, seed: int, epoch: int) -> Sequence[list[int]]:
    """Return batches like `shuffled`, in an order that needs no table of 24 bytes an example."""
    return _in_batches(_Feistel(size, "order", seed, epoch), batch_size)


def _in_batches(order: "Indices | _Feistel", batch_size: int) -> Sequence[list[int]]:
    starts = range(0, order.size, batch_size)
    return _Batches(order, starts, range(batch_size, order.size + batch_size, batch_size))


def bucketed(
    lengths: ArrayLike,
    seed: int,
    epoch: int,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
) -> Sequence[list[int]]:
    """Return shuffled batches of examples of like length, which hold each example once.

    A batch has at most `batch_size` examples and, padding included, `max_tokens` tokens;
    an example longer than that is a batch of its own. Within a batch the order is
    random, so that its shards take like time.
    """
    sizes = np.asarray(lengths)
    if not (batch_size or max_tokens):
        raise ValueError("bucketed() needs batch_size or max_tokens")
    order = permutation(len(sizes), "order", seed, epoch)
    typical = max(1, int((max_tokens or 0) / max(1.0, sizes.mean()))) if len(sizes) else 1
    pool = _POOL * min(n for n in (batch_size, max_tokens and typical) if n)
    starts: list[int] = []
    for first in range(0, len(order), pool):
        members = order[first : first + pool]
        rank = np.argsort(sizes[members], kind="stable")[::-1]
        longest = sizes[members][rank]
        at = 0
        while at < len(rank):
            fits = max(1, max_tokens // max(1, int(longest[at]))) if max_tokens else len(rank)
            size = min(fits, batch_size or fits)
            rank[at : at + size].sort()
            starts.append(first + at)
            at += size
        members[:] = members[rank]
    edges = np.array([*starts, len(order)])
    turn = permutation(len(starts), "buckets", seed, epoch)
    return _Batches(order, edges[turn], edges[turn + 1])


class _Batches(Sequence[list[int]]):
    """Cuts a batch out of an order when it is asked for, so reaching a late one costs nothing."""

    def __init__(
        self, order: "Indices | _Feistel", starts: Indices | range, stops: Indices | range
    ) -> None:
        self.order, self.starts, self.stops = order, starts, stops

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[list[int]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Batches(self.order, self.starts[index], self.stops[index])
        return self.order[self.starts[index] : self.stops[index]].tolist()


class _Feistel:
    """Computes a permutation index by index.

    A Feistel network permutes the numbers of some even count of bits, whatever its rounds compute.
    A result that is too large goes through it again, which permutes those below `size`.
    """

    def __init__(self, size: int, *key: int | str) -> None:
        self.size, self.keys = size, draws(_ROUNDS, *key)
        self.half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))

    def __getitem__(self, places: slice) -> NDArray[np.uint64]:
        numbers = self._mixed(np.arange(*places.indices(self.size), dtype=np.uint64))
        while (outside := numbers >= self.size).any():
            numbers[outside] = self._mixed(numbers[outside])
        return numbers

    def _mixed(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        left, right = np.divmod(numbers, np.uint64(1) << self.half)
        for key in self.keys:
            mixed = (right ^ key) * _ODD
            mixed = (mixed ^ mixed >> np.uint64(32)) * _ODD
            left, right = right, left ^ mixed >> (np.uint64(64) - self.half)
        return np.asarray(left << self.half | right, np.uint64)
