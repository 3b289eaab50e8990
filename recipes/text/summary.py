"""The lines in which a data set says what was read."""

from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from reprotrain.log import log

from .cache import Ragged

_MOST_SHARED = 0.05  # of a split. Short texts do recur by chance


def size_of(count: int, noun: str, tokens: int, cut: int) -> str:
    share = f"{cut:,} ({cut / tokens:.1%})" if cut else "none"
    return f"{count:,} {noun} of {tokens:,} tokens, {share} cut"


def columns(chosen: Mapping[str, str], unread: Sequence[str] = ()) -> str:
    ours = (f"{key} is {column}" for key, column in chosen.items() if key.startswith("data."))
    return f"columns: {', '.join(ours)}" + f"; not read: {', '.join(unread)}" * bool(unread)


def counted(noun: str, counts: Mapping[str, int]) -> str:
    ranked = [f"{name} {n:,}" for name, n in sorted(counts.items(), key=lambda item: -item[1]) if n]
    shown = ranked if len(ranked) <= 6 else [*ranked[:3], "...", *ranked[-2:]]
    return f"{len(ranked):,} {noun}: {', '.join(shown)}"


def shared_rows(held: Ragged, train: Ragged, shortest: int) -> tuple[int, int]:
    """How many of the first's rows the second has too, and how many were long enough to count."""
    own, trained = (_hashes(rows, shortest) for rows in (held, train))
    return int(np.isin(own, trained).sum()), len(own)


def overlap(where: str, shared: int, total: int) -> str:
    text = f"{shared:,} of {total:,} ({shared / max(1, total):.1%}) are in the training data too"
    if shared > _MOST_SHARED * total:
        log.warning(f"{where}: {text}, so the scores on them are too good.")
    return f"overlap: {text}"


def _hashes(rows: Ragged, shortest: int) -> np.ndarray:
    long = np.flatnonzero(rows.lengths >= shortest).tolist()
    return np.fromiter((xxhash.xxh3_64_intdigest(rows[row].tobytes()) for row in long), np.uint64)
