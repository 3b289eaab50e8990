"""Counting a run's data, and showing what was understood of it before the first step.

A file that is misread trains as reproducibly as any other. So a recipe's data sets say what they
took it for, and a person can see at a glance that the header is an example, or a word its own tag.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import ReprotrainError
from ..program.user_calls import Counters, calling
from ..program.values import content_digest
from .datasets import SPLITS, Data, method_of, name_of
from .rollouts import Rollouts
from .stream import Stream
from .stream_batches import head_of

Described = dict[str, dict[str, Any]]  # by split, or by task and split
STREAMED = "streamed"  # the key of a stream, whose "examples" are only its first
PLAYED = "played"  # that of rollouts, whose "examples" are their items
_LONGEST = 240  # characters of a line


def describe_data(data: Data) -> Described:
    """Build every data set, and return each one's size, own statistics and row in the inventory."""
    tasks, described = data.trainer.config.trainer.tasks, {}
    for task, name in enumerate(tasks):
        for split in SPLITS:
            if (examples := data.get(task, split)) is not None:
                entry = _describe(examples, split, data) | {"row": name_of(task, split)}
                described[f"{name}/{split}" if len(tasks) > 1 else split] = entry
    return described


def counts_by_split(described: Mapping[str, Mapping[str, Any]]) -> Described:
    """Add each split's counts over the tasks."""
    totals: Described = {}
    for name, entry in described.items():
        total = totals.setdefault(name.rpartition("/")[2], {})
        for key, value in entry.items():
            if isinstance(value, int):
                total[key] = value if value is True else total.get(key, 0) + value
    return totals


def _describe(examples: Any, split: str, data: Data) -> dict[str, Any]:
    if isinstance(examples, Stream):  # which has no rows, and is known by its first examples
        head = head_of(examples, data)
        with calling(data.trainer, Counters(), "digest"):
            found = content_digest([head, examples.own_digest()])
        return {"examples": len(head), "truncated": 0, STREAMED: True, "digest": found}
    if isinstance(examples, Rollouts):
        return {"examples": len(examples), "truncated": 0, PLAYED: True}
    is_table = isinstance(examples, Mapping) or hasattr(examples, "iloc")
    if is_table and 0 not in examples:
        raise ReprotrainError(
            f"Examples are looked up by number, but the {type(examples).__name__} that "
            f"{method_of(split)} returned goes by column. Return its rows: "
            "TensorDataset(*columns), a list of dicts, or frame.to_dict('records')."
        )
    with calling(data.trainer, Counters(), "digest"):
        stats = examples.stats() if callable(getattr(examples, "stats", None)) else {}
    return {"examples": len(examples), "truncated": 0, **stats}


def splits_of(data: Data, task: int) -> dict[str, Any]:
    found = {split: each for split in SPLITS if (each := data.get(task, split)) is not None}
    return {k: each.first if isinstance(each, Stream) else each for k, each in found.items()}


def what_was_read(data: Data) -> Iterator[str]:
    """Yield the lines in which the data sets describe themselves. They may also warn."""
    tasks = data.trainer.config.trainer.tasks
    for task, name in enumerate(tasks):
        splits = splits_of(data, task)
        for split, examples in splits.items():
            if summary := getattr(examples, "_reprotrain_summary", None):
                first, *others = summary(None if split == "train" else splits["train"])
                yield f"{name}/{split}: {first}" if len(tasks) > 1 else f"{split}: {first}"
                yield from (f"  {shortened(line)}" for line in others)


def shortened(text: str) -> str:
    """Shorten text to one line. The middle is left out, since an example's label comes last."""
    text, half = " ".join(text.split()), _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"
