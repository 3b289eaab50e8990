"""A text as hashes. They come from xxHash, so no process's hash seed reaches them."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh32_intdigest

from ..text.scripts import by_character
from ..text.vocabulary import normalized, split_words

ATTRIBUTES = 4
_LONGEST = 40  # characters of a word that its n-grams are taken from


class Features(NamedTuple):
    attributes: Any  # [T * 4]: each token's lower case, prefix, suffix and shape
    pieces: Any  # the tokens' character n-grams, end to end
    piece_counts: Any  # [T]
    ngrams: Any  # rows of the bag
    ngram_weights: Any


def tokens_of(text: str, unspaced: bool) -> list[str]:
    words = split_words(normalized(text))
    return ([piece for word in words for piece in by_character(word)] if unspaced else words) or [
        ""
    ]


def _hashed(kind: int, text: str) -> int:
    return xxh32_intdigest(text.encode(errors="replace"), kind)


@functools.lru_cache(maxsize=1 << 16)
def _of_word(word: str) -> tuple[list[int], list[int]]:
    """A word's attributes, and its character n-grams of 2 to 5."""
    lower = word.lower()
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word
    )
    shape = re.sub(r"(.)\1{4,}", r"\1\1\1\1", "".join(kinds))
    marked = f" {lower[:_LONGEST]} "
    pieces = [marked[at : at + n] for n in range(2, 6) for at in range(len(marked) - n + 1)]
    attributes = [
        _hashed(kind, text) for kind, text in enumerate((lower, word[:1], lower[-3:], shape))
    ]
    return attributes, [_hashed(4, piece) for piece in pieces]


def ngrams_of(tokens: Sequence[str]) -> tuple[list[int], list[int]]:
    """The hashes of the words and pairs of words, and those of the character n-grams."""
    words = [_of_word(token) for token in tokens]
    lower = ["", *(token.lower() for token in tokens), ""]
    pairs = [_hashed(5, f"{first} {second}") for first, second in itertools.pairwise(lower)]
    return [word[0][0] for word in words] + pairs, [piece for word in words for piece in word[1]]


def extended_bag(
    bag: Mapping[str, Any], texts: Iterable[Sequence[str]], most: int
) -> dict[str, Any]:
    """Add the texts' most frequent n-grams after the known ones, whose rows stay."""
    hashes, counts, total = np.empty(0, np.int64), np.empty(0, np.int64), 0
    rows = iter(texts)
    while chunk := [set(itertools.chain(*ngrams_of(t))) for t in itertools.islice(rows, 2000)]:
        found = np.fromiter(itertools.chain(*chunk), np.int64)
        merged = np.concatenate([hashes, found])
        hashes = np.unique(merged)
        places = np.searchsorted(hashes, merged)  # QEMU 7.2 gets return_inverse's argsort wrong
        counts = np.bincount(places, np.concatenate([counts, np.ones_like(found)])).astype(np.int64)
        total += len(chunk)
        if len(hashes) > 40 * most:  # bounds the memory; what is dropped is far too rare to be kept
            kept = np.lexsort((hashes, -counts))[: 20 * most]
            hashes, counts = hashes[kept], counts[kept]
    best = np.lexsort((hashes, -counts))[:most]
    new = best[~np.isin(hashes[best], bag["hashes"])]
    return {  # counts, not logarithms, so that the assets are the same on every CPU
        "hashes": [*map(int, bag["hashes"]), *hashes[new].tolist()],
        "counts": [*map(int, bag["counts"]), *counts[new].tolist()],
        "totals": [*map(int, bag["totals"]), *[total] * len(new)],
    }


class Featurizer:
    def __init__(self, bag: Mapping[str, NDArray[Any]], unspaced: bool) -> None:
        self.split = functools.partial(tokens_of, unspaced=unspaced)
        self.digest = xxh3_64_hexdigest(b"".join(bag[k].tobytes() for k in sorted(bag)), unspaced)
        self.rows = {value: row for row, value in enumerate(bag["hashes"].tolist())}
        pairs = zip(bag["counts"].tolist(), bag["totals"].tolist(), strict=True)
        # Rounded to a multiple of 2^-10, so that a logarithm's last bit cannot matter.
        self.rarity = [round(1024 * (1 + math.log((1 + n) / (1 + k)))) / 1024 for k, n in pairs]

    def __call__(self, tokens: Sequence[str]) -> Features:
        words = [_of_word(token) for token in tokens]
        rows, weights = [], []
        for hashes in ngrams_of(tokens):  # TF-IDF of unit length, for words and characters apart
            counts = collections.Counter(map(self.rows.get, hashes))
            known = [(row, count) for row, count in counts.items() if row is not None]
            values = [math.sqrt(count) * self.rarity[row] for row, count in known]
            length = math.sqrt(math.fsum(value * value for value in values))
            rows += [row for row, _ in known]
            weights += [value / length for value in values]
        return Features(
            [value for word in words for value in word[0]],
            [value for word in words for value in word[1]],
            [len(word[1]) for word in words],
            rows,
            weights,
        )
