"""What is said about text that is longer than `model.max_len`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reprotrain import ReprotrainError
from reprotrain.log import log

from .accounting import is_few

NO_LIMIT = 1 << 30  # tokens


def too_long(where: str, tokens: int, max_len: int, marks: int = 2) -> ReprotrainError:
    """`marks` are the special tokens around a text."""
    beside = " beside the start and end tokens" if marks else ""
    return ReprotrainError(
        f"{where} has {tokens:,} tokens, and model.max_len={max_len} leaves room for "
        f"{max_len - marks:,}{beside}. Raise model.max_len, or change data.overflow."
    )


class Cut(NamedTuple):
    texts: int
    tokens: int


def report_cut(
    where: str, sizes: Any, room: int, max_len: int, policy: str, can_window: bool = False
) -> Cut:
    """Warn of the texts that have more tokens than there is room for. `auto` allows only a few."""
    excess = (np.asarray(sizes, np.int64) - room).clip(min=0)
    cut, total = Cut(int(np.count_nonzero(excess)), int(excess.sum())), int(np.sum(sizes))
    if policy == "auto" and not is_few(cut.texts, len(excess)):
        raise ReprotrainError(
            f"{where}: {cut.texts:,} of {len(excess):,} texts are longer than model.max_len="
            f"{max_len}. Raise that, to {max_len + excess.max()} for all of them, or set "
            "data.overflow=truncate to cut them."
        )
    if cut.texts:
        log.warning(
            f"{where}: truncated {cut.texts:,} texts to model.max_len={max_len}, which cuts "
            f"{cut.tokens:,} of {total:,} tokens ({cut.tokens / max(1, total):.1%})."
            + " data.overflow=window would keep them all."
            * can_window
        )
    return cut


def check_inputs(sizes: Sequence[int], max_len: int, policy: str, marks: int = 2) -> None:
    """Refuse, or report, the inputs to a prediction that are too long."""
    for line, size in enumerate(sizes, 1) if policy == "error" else ():
        if size > max_len - marks:
            raise too_long(f"Line {line} of the input", size, max_len, marks)
    report_cut("input", sizes, max_len - marks, max_len, "truncate")
