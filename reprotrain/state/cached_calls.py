"""This part saves the calls that the user's cached functions have answered in training.

A cache cannot be written to, and its answers may be large or no data at all. So a checkpoint has
the calls, and a digest of the answers. A resume makes the calls again, which fills the caches. If
it gets other answers, it must replay the steps that got the first ones.
"""

import contextlib
from typing import Any

import torch

from ..determinism.digests import digest
from ..determinism.keys import generator_states
from ..errors import ReprotrainError
from ..log import log
from ..program.caches import Cache, Call
from ..storage.checkpoint import Checkpoint
from ..storage.encoding import decode, encode
from ..storage.rows import are_equal, is_opaque
from ..storage.snapshot import Encoded, Layout
from .attributes import Attributes
from .changed_rows import CACHE
from .roots import restored_afterwards
from .state import Part, State

CURE = "Make such a value once, in build_model, and keep it in an attribute."


class CachedCalls(Part):
    name = "caches"
    layout = Layout(fingerprinted=False)

    def __init__(self) -> None:
        self._told_of: set[str] = set()
        self._is_plain: dict[str, bool] = {}

    def read(self, state: State) -> Encoded:
        tree = {}
        for path, cache in state.part(Attributes).caches.items():
            later, calls = cache.later(), None
            answers = cache.digest(later.values())
            if cache.is_as_built() and not is_opaque(answers):
                with contextlib.suppress(LookupError):
                    calls = [_encoded(call, cache) for call in later]
            if calls is None and path not in self._told_of:
                self._told_of.add(path)
                log.warning(
                    f"No checkpoint can give back {CACHE}{path}, so a resume will have to "
                    f"replay steps. {CURE}"
                )
            tree[path] = {"calls": calls, "answers": answers, "is_inherited": cache.is_inherited}
        return Encoded(tree, {})

    def refill(
        self, state: State, checkpoint: Checkpoint, only_inherited: bool = False
    ) -> list[str]:
        """Make a checkpoint's calls again. List the caches that do not hold what they did."""
        stored = checkpoint.tree(self.name) if checkpoint.has(self.name) else {}
        with state.calling("restore", state.progress.step), torch.no_grad():
            return [
                CACHE + path
                for path, cache in state.part(Attributes).caches.items()
                if path in stored and (stored[path]["is_inherited"] or not only_inherited)
                if not _answers_alike(cache, stored[path], state.device)
            ]

    def unshareable(self, state: State, path: str) -> bool:
        """Tell whether it matters which process fills a cache. One call is made again to see."""
        attributes = state.part(Attributes)
        cache = attributes.caches[path]
        if path not in self._is_plain and (later := cache.later()):
            with (
                restored_afterwards(state.trainer, attributes.data),
                state.calling("digest", state.progress.step),
                torch.no_grad(),
            ):
                self._is_plain[path] = _is_plain(cache, *later.popitem(), state.device)
        return not (self._is_plain.get(path, True) and cache.is_as_built())


def _answers_alike(cache: Cache, stored: dict[str, Any], device: torch.device) -> bool:
    if stored["calls"] is None:
        return False
    try:
        answers = [_decoded(call, cache, device).on(cache.function) for call in stored["calls"]]
    except Exception:  # it may need what only training gives it
        return False
    return are_equal(stored["answers"], cache.digest(answers))


def _is_plain(cache: Cache, call: Call, answer: Any, device: torch.device) -> bool:
    """Tell whether a call gives its answer again, and draws nothing from the global generators."""
    before = digest(generator_states(device))
    try:
        again = call.on(cache.function.__wrapped__)
    except Exception:
        return False
    has_drawn = digest(generator_states(device)) != before
    return not has_drawn and cache.digest([again]) == cache.digest([answer])


def _encoded(call: Call, cache: Cache) -> list[Any]:
    """Encode a call. Raise `LookupError` for an argument that is neither data nor in a row."""

    def argument(value: Any) -> dict[str, Any]:
        if isinstance(value, torch.device):  # whose number follows the process
            return {"device": value.type}
        tensors: dict[str, torch.Tensor] = {}
        with contextlib.suppress(ReprotrainError):
            tree = encode(value, "", tensors)
            if not tensors:  # a copy of one would be another key
                return {"value": tree}
        return {"row": cache.built.path_of(value)}

    return [[*map(argument, call.arguments)], {k: argument(each) for k, each in call.keywords}]


def _decoded(stored: list[Any], cache: Cache, device: torch.device) -> Call:
    def argument(entry: dict[str, Any]) -> Any:
        if "device" in entry:
            return device if entry["device"] == device.type else torch.device(entry["device"])
        if "row" in entry:
            return cache.built.rows[entry["row"]].value
        return decode(entry["value"], {})

    arguments, keywords = stored
    return Call((*map(argument, arguments),), (*((k, argument(v)) for k, v in keywords.items()),))
