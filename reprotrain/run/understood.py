"""Showing what was understood of the data, before the first step.

A file that is misread trains as reproducibly as any other. So a recipe's data sets say what they
took it for, and a person can see at a glance that the header is an example, or a word its own tag.
"""

from collections.abc import Iterator
from typing import Any

from ..log import log
from ..training.data import SPLITS, Data
from ..training.stream import Stream

_LONGEST = 240  # characters of a line


def splits_of(data: Data, task: int) -> dict[str, Any]:
    found = {split: each for split in SPLITS if (each := data.get(task, split)) is not None}
    return {k: each.first if isinstance(each, Stream) else each for k, each in found.items()}


def what_was_read(data: Data) -> Iterator[str]:
    """What cannot be meant is logged as a warning, on the way."""
    tasks = data.trainer.config.trainer.tasks
    for task, name in enumerate(tasks):
        splits = splits_of(data, task)
        for split, examples in splits.items():
            if summary := getattr(examples, "_reprotrain_summary", None):
                first, *others = summary(None if split == "train" else splits["train"])
                yield f"{name}/{split}: {first}" if len(tasks) > 1 else f"{split}: {first}"
                yield from (f"  {shortened(line)}" for line in others)


def tell_what_was_read(data: Data) -> None:
    for line in what_was_read(data):
        log.info(line)


def shortened(text: str) -> str:
    """As one line. The middle is left out, since an example's label comes last."""
    text, half = " ".join(text.split()), _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"
