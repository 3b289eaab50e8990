"""Describing a run's data by its content.

A path says where the data lies, not what it is. The file may be edited, or moved. So a run knows
its data by a digest of the examples. There are two. One is in the run's identity, and so in its
folder's name: it must stay as it is, and samples most kinds of data set. The other reads them all.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from .. import order
from ..determinism.contents import Contents, content_digest
from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..training.data import SPLITS, Data, method_of
from ..training.door import calling
from ..training.scope import Counters
from ..training.stream import Stream
from ..training.stream_source import head_of
from ..training.surroundings import around_trainer, silenced, undone

Described = dict[str, dict[str, Any]]  # by split, or by task and split
SAMPLED = "sampled"  # the key of a split that was not read in full
STREAMED = "streamed"  # that of a stream, whose "examples" are only its first
_MOST_EXAMPLES, _MOST_BYTES = 100_000, 256 << 20  # up to which one is
_SPREAD = 1_000  # examples that are read of a longer one
_SAMPLE = 32
_WHOLE_LIST = 100_000  # examples up to which a list is digested in full


def describe_data(data: Data) -> Described:
    """Build every data set, and return each one's size, digest and own statistics."""
    tasks = data.trainer.config.trainer.tasks
    described = {}
    for task, name in enumerate(tasks):
        for split in SPLITS:
            key, examples = f"{name}/{split}" if len(tasks) > 1 else split, data.get(task, split)
            if isinstance(examples, Stream):
                described[key] = _describe_stream(examples, data)
            elif examples is not None:
                with calling(data.trainer, Counters(), "digest"), _explaining(examples, split):
                    entry = _describe(examples)
                    with undone(around_trainer(data.trainer, data)), silenced():
                        entry |= _contents(examples, entry["digest"])
                described[key] = entry
    return described


def counts_by_split(described: Mapping[str, Mapping[str, Any]]) -> Described:
    """Each split's counts, added over the tasks."""
    totals: Described = {}
    for name, entry in described.items():
        total = totals.setdefault(name.rpartition("/")[2], {})
        for key, value in entry.items():
            if key in (SAMPLED, STREAMED) and value is True:
                total[key] = True
            elif isinstance(value, int):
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
    return {"examples": len(examples), "truncated": 0, **stats, "digest": _digest(examples)}


def _describe_stream(stream: Stream, data: Data) -> dict[str, Any]:
    """A resume compares more of it: see `stream_pass.py`."""
    head = head_of(stream, data)
    entry: dict[str, Any] = {"examples": len(head), "truncated": 0, STREAMED: True}
    with calling(data.trainer, Counters(), "digest"):
        own = stream.own_digest()
    found = content_digest([head, own])
    entry |= {"digest": found, "content_digest": found, "digested": "by the data set"}
    if own is None:
        entry |= {"digested": f"its first {len(head)} examples, and some last ones", SAMPLED: True}
    return entry


def _digest(examples: Any) -> str:
    if callable(getattr(examples, "digest", None)):
        own = examples.digest()
        return own if isinstance(own, str) else digest(own)
    if type(examples) is TensorDataset:
        return digest(examples.tensors)
    size = len(examples)
    is_short_list = type(examples) in (list, tuple) and size <= _WHOLE_LIST
    if is_short_list or isinstance(examples, torch.Tensor | np.ndarray):
        return digest(examples)
    sample = range(size) if size <= _SAMPLE else (order.draws(_SAMPLE, "sample") % size).tolist()
    return digest([digest(examples[index]) for index in sample])


def _contents(examples: Any, first_digest: str) -> dict[str, Any]:
    """The second digest, and how it was taken."""
    if callable(getattr(examples, "digest", None)):
        return {"content_digest": first_digest, "digested": "by the data set"}
    is_array = isinstance(examples, np.ndarray) and not examples.dtype.hasobject
    if is_array or type(examples) is TensorDataset or isinstance(examples, torch.Tensor):
        return {"content_digest": first_digest, "digested": "in full"}
    size, contents, count = len(examples), Contents(_MOST_BYTES), 0
    indices = range(0, size, 1 if size <= _MOST_EXAMPLES else size // _SPREAD)
    for count, index in enumerate(indices, 1):
        try:
            example = examples[index]
        except Exception as error:  # training reports it, if it ever asks for this one
            example = type(error).__name__
        contents.add(example)
        expected = contents.size / count * len(indices) if count >= _SAMPLE else contents.size
        if expected > _MOST_BYTES:
            break
    entry: dict[str, Any] = {"content_digest": contents.hexdigest(), "digested": "in full"}
    if count < size or contents.size > _MOST_BYTES:
        entry |= {"digested": f"its length and a sample of {count:,} examples", SAMPLED: True}
    elif contents.unread:
        entry |= {"digested": f"all but its {', '.join(sorted(contents.unread))}", SAMPLED: True}
    return entry
