"""This module trains one job in this process."""

import ctypes
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import ReprotrainError
from ..events import Event

if TYPE_CHECKING:
    from .compose import Job


def fit(job: "Job", listener: Callable[[Event], None] | None = None) -> None:
    from ..torch_private import is_out_of_memory
    from ..trainer import Trainer

    keep_freed_memory()
    try:
        trainer = job.trainer()
        if listener is not None:
            Trainer.listen(trainer, listener)  # a subclass may use the name for something else
        trainer.fit()
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
            raise
        lines = [
            "There is not enough memory. Check the model's sizes, or raise trainer.shards, which "
            "makes each forward pass smaller.",
            f"Torch says: {error}",
            *getattr(error, "__notes__", []),
        ]
        raise ReprotrainError("\n".join(lines)) from None


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default each is unmapped, and faulted in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 1 << 28)
        mallopt(trim_threshold, (1 << 31) - 1)
