"""Describing a run's data by its content.

A path says where the data lies, not what it is. The file may be edited, or moved. So a run knows
its data by a digest of the examples.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from .. import order
from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..training.data import SPLITS, Data, method_of
from ..training.door import calling
from ..training.scope import Counters

Described = dict[str, dict[str, Any]]  # by split, or by task and split
_SAMPLE = 32
_WHOLE_LIST = 100_000  # examples up to which a list is digested in full


def describe_data(data: Data) -> Described:
    """Build every data set, and return each one's size, digest and own statistics."""
    tasks = data.trainer.config.trainer.tasks
    described = {}
    for task, name in enumerate(tasks):
        for split in SPLITS:
            if (examples := data.get(task, split)) is not None:
                with calling(data.trainer, Counters(), "digest"), _explaining(examples, split):
                    described[f"{name}/{split}" if len(tasks) > 1 else split] = _describe(examples)
    return described


def counts_by_split(described: Mapping[str, Mapping[str, Any]]) -> Described:
    """Each split's counts, added over the tasks."""
    totals: Described = {}
    for name, entry in described.items():
        total = totals.setdefault(name.rpartition("/")[2], {})
        for key, value in entry.items():
            if isinstance(value, int):
                total[key] = total.get(key, 0) + value
    return totals


@contextlib.contextmanager
def _explaining(examples: Any, split: str) -> Iterator[None]:
    """This is the first use of a data set, so the place where a wrong kind of object shows."""
    try:
        yield
    except Exception as error:
        source = f"the {type(examples).__name__} that {method_of(split)} returned"
        is_table = isinstance(examples, Mapping) or hasattr(examples, "iloc")
        if is_table and isinstance(error, KeyError):
            raise ReprotrainError(
                f"Examples are looked up by number, but {source} goes by column. Return its rows: "
                "TensorDataset(*columns), a list of dicts, or frame.to_dict('records')."
            ) from None
        error.add_note(f"While reading {source}")
        raise


def _describe(examples: Any) -> dict[str, Any]:
    stats = examples.stats() if callable(getattr(examples, "stats", None)) else {}
    content, how = _digest(examples)
    return {"examples": len(examples), "truncated": 0, **stats, "digest": content, "digested": how}


def _digest(examples: Any) -> tuple[str, str]:
    """Return the digest, and how it was taken."""
    if callable(getattr(examples, "digest", None)):
        own = examples.digest()
        return own if isinstance(own, str) else digest(own), "by the data set"
    if type(examples) is TensorDataset:
        return digest(examples.tensors), "in full"
    size = len(examples)
    is_short_list = type(examples) in (list, tuple) and size <= _WHOLE_LIST
    if is_short_list or isinstance(examples, torch.Tensor | np.ndarray):
        return digest(examples), "in full"
    sample = range(size) if size <= _SAMPLE else (order.draws(_SAMPLE, "sample") % size).tolist()
    how = f"its length and a sample of {len(sample)} examples"
    return digest([digest(examples[index]) for index in sample]), how
