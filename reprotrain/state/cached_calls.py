"""This part saves the calls that the user's cached functions have answered in training.

A cache cannot be written to, and its answers may be large or no data at all. So a checkpoint has
the calls, and a digest of the answers. A resume makes the calls again, which fills the caches. If
it gets other answers, it must replay the steps that got the first ones.
"""

import contextlib
import itertools
import time
from typing import Any

import torch
from torch import Tensor

from ..determinism.digests import digest
from ..determinism.keys import generator_states
from ..errors import ReprotrainError
from ..program.caches import Cache, Call
from ..storage.checkpoint import Checkpoint
from ..storage.encoding import decode, encode
from ..storage.rows import is_opaque
from ..storage.snapshot import Encoded, Layout
from .attributes import Attributes
from .changed_rows import PATIENCE, SLOW
from .roots import restored_afterwards
from .state import Part, State

CURE = "make the cached value in build_model, and keep it in an attribute"
_SAMPLE = 256  # calls that are made a second time, at most, before a cache is shared


class CachedCalls(Part):
    name = "caches"
    layout = Layout(fingerprinted=False)

    def __init__(self) -> None:
        self._rests_until: dict[str, float] = {}  # for a large cache, as for a large row
        self._is_plain: dict[str, bool] = {}

    def read(self, state: State) -> Encoded:
        attributes, tensors = state.part(Attributes), dict[str, Tensor]()
        tree, lost, unread = {}, [], []
        for cache in attributes.caches.values():
            began = time.monotonic()
            if attributes.may_hurry and began < self._rests_until.get(cache.name, 0):
                unread.append(cache.name)
                continue
            try:
                tree[cache.name] = _record_of(cache, tensors)
            except LookupError:
                lost.append(cache.name)
            if (seconds := time.monotonic() - began) > SLOW:
                self._rests_until[cache.name] = began + PATIENCE * seconds
        attributes.lost_caches, attributes.unread_caches = lost, unread
        return Encoded(tree, tensors)

    def refill(self, state: State, checkpoint: Checkpoint) -> list[str]:
        """Make a checkpoint's calls again. List the caches that do not hold what they did."""
        if not checkpoint.has(self.name):
            return []
        stored, tensors = checkpoint.tree(self.name), checkpoint.tensors(self.name)
        with state.calling("restore", state.progress.step):
            return [
                cache.name
                for cache in state.part(Attributes).caches.values()
                if cache.name not in stored
                or not _answers_alike(cache, stored[cache.name], tensors, state.device)
            ]

    def is_shareable(self, state: State, cache: Cache) -> bool:
        """Tell whether each process would get the same answers. The first calls are made twice."""
        if cache.name not in self._is_plain and (later := cache.later()[1]):
            with (
                restored_afterwards(state.trainer, state.part(Attributes).data),
                state.calling("digest", state.progress.step),
            ):
                sample = itertools.islice(later.items(), _SAMPLE)
                are_plain = (_is_plain(cache, *each, state.device) for each in sample)
                self._is_plain[cache.name] = all(are_plain)
        return self._is_plain.get(cache.name, True) and cache.is_as_built()


def _record_of(cache: Cache, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Describe a cache for a checkpoint. Raise `LookupError` if no calls could bring it back."""
    was_emptied, later = cache.later()
    answers = [*map(cache.describe, later.values())]
    if not cache.is_as_built() or any(is_opaque(each.digest) for each in answers):
        raise LookupError(cache.name)

    def argument(value: Any) -> dict[str, Any]:
        if isinstance(value, torch.device):  # whose number follows the process
            return {"device": value.type}
        if not isinstance(value, Tensor):  # a copy of one would be another key
            with contextlib.suppress(ReprotrainError):
                return {"value": encode(value, f"{CachedCalls.name}/{len(tensors)}", tensors)}
        return {"row": cache.built.path_of(value)}

    calls = [
        [[*map(argument, call.values())], [name for name, _ in call.keywords], answer.has_graph]
        for call, answer in zip(later, answers, strict=True)
    ]
    return {"was_emptied": was_emptied, "calls": calls, "answers": digest(answers)}


def _answers_alike(
    cache: Cache, stored: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
) -> bool:
    """Make the stored calls, which fills the cache, and compare the answers."""

    def argument(entry: dict[str, Any]) -> Any:
        if "device" in entry:
            return device if entry["device"] == device.type else torch.device(entry["device"])
        if "row" in entry:
            return cache.built.rows[entry["row"]].value
        return decode(entry["value"], tensors)

    def answer(entries: list[Any], names: list[str], has_graph: bool) -> Any:
        values, first_named = [*map(argument, entries)], len(entries) - len(names)
        keywords = dict(zip(names, values[first_named:], strict=True))
        with torch.set_grad_enabled(has_graph):
            return cache.function(*values[:first_named], **keywords)

    if stored["was_emptied"]:
        cache.function.cache_clear()
    try:
        answers = [cache.describe(answer(*call)) for call in stored["calls"]]
    except Exception:  # it may need what only training gives it
        return False
    return bool(digest(answers) == stored["answers"])


def _is_plain(cache: Cache, call: Call, answer: Any, device: torch.device) -> bool:
    """Tell whether a call gives its answer again, and draws nothing from the global generators."""
    first, generators = cache.describe(answer), digest(generator_states(device))
    if first.has_sink:  # a second call would open a log again
        return True
    try:
        with torch.set_grad_enabled(first.has_graph):
            second = cache.describe(call.on(cache.function.__wrapped__))
    except Exception:
        return False
    return first == second and digest(generator_states(device)) == generators
