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
from ..determinism.flags import HALVES, autocast
from ..determinism.keys import generator_states
from ..program.caches import Answer, Cache, Call
from ..storage.checkpoint import Checkpoint
from ..storage.rows import is_opaque
from ..storage.snapshot import Encoded, Layout
from .attributes import Attributes
from .changed_rows import PATIENCE, SLOW
from .roots import restored_afterwards
from .state import Part, State
from .stored_arguments import StoredArguments

CURE = (
    "make the cached value in build_model, and keep it in an attribute. "
    'Or if it changes no result: self.ignore("the cache of ...")'
)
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
                or not _answers_alike(cache, stored[cache.name], tensors, state)
            ]

    def is_shareable(self, state: State, cache: Cache) -> bool:
        """Tell whether each process would get the same answers. The first calls are made twice."""
        if cache.name not in self._is_plain and (later := cache.later()[1]):
            with (
                restored_afterwards(state.trainer, state.part(Attributes).data),
                state.calling("digest", state.progress.step),
            ):
                sample = itertools.islice(later.items(), _SAMPLE)
                are_plain = (_is_plain(cache, *each, state) for each in sample)
                self._is_plain[cache.name] = all(are_plain)
        return self._is_plain.get(cache.name, True) and cache.is_as_built()


def _record_of(cache: Cache, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Describe a cache for a checkpoint. Raise `LookupError` if no calls could bring it back."""
    was_emptied, later = cache.later()
    answers = [*map(cache.describe, later.values())]
    if not cache.is_as_built() or any(is_opaque(each.digest) for each in answers):
        raise LookupError(cache.name)

    arguments, calls = StoredArguments(cache.built, tensors, CachedCalls.name), []
    for call, answer in zip(later, answers, strict=True):
        calls.append(
            {
                "arguments": arguments.encode(call.arguments),
                "keywords": {name: arguments.encode(value) for name, value in call.keywords},
                "answer": [*answer],
            }
        )
    return {"was_emptied": was_emptied, "calls": calls}


def _answers_alike(
    cache: Cache, stored: dict[str, Any], tensors: dict[str, Tensor], state: State
) -> bool:
    """Make the stored calls, which fills the cache, and compare the answers."""
    arguments = StoredArguments(cache.built, tensors, CachedCalls.name)

    def is_alike(entry: dict[str, Any]) -> bool:
        keywords = ((k, arguments.decode(v, state.device)) for k, v in entry["keywords"].items())
        call = Call(arguments.decode(entry["arguments"], state.device), (*keywords,))
        return _gives(cache.function, cache, call, Answer(*entry["answer"]), state)

    if stored["was_emptied"]:
        cache.function.cache_clear()
    try:
        return all(map(is_alike, stored["calls"]))
    except Exception:  # it may need what only training gives it
        return False


def _is_plain(cache: Cache, call: Call, answer: Any, state: State) -> bool:
    """Tell whether a call gives its answer again, and draws nothing from the global generators."""
    first, generators = cache.describe(answer), digest(generator_states(state.device))
    if first.has_sink:  # a second call would open a log again
        return True
    try:
        is_alike = _gives(cache.function.__wrapped__, cache, call, first, state)
    except Exception:
        return False
    return is_alike and digest(generator_states(state.device)) == generators


def _gives(function: Any, cache: Cache, call: Call, answer: Answer, state: State) -> bool:
    """Call the cached function or the bare one, and compare. The first call may have been cast."""
    config, context = state.config.trainer, contextlib.nullcontext[Any]()
    with torch.set_grad_enabled(answer.has_graph):
        bare = cache.function.__wrapped__
        if config.precision in HALVES and cache.describe(call.on(bare)) != answer:
            context = autocast(config, state.device)()
        with context:
            return cache.describe(call.on(function)) == answer
