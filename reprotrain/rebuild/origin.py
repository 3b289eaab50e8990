"""An `Origin` records a trainer's constructor arguments, and the attributes set on it.

Training may change an attribute, as a hook that counts does. If that were taken for a setting, the
same object would be another run the second time that it is used. So we note the attributes as each
session leaves them, and count only what the user has changed since.
"""

import collections
import copy
import enum
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ..config import Config
from ..program.user_calls import TrainerProtocol, scope_of
from ..program.values import content_digest
from ..storage.manifest import Program

_PLAIN = str | int | float | bytes | range | PurePath | enum.Enum | np.generic | torch.dtype | None
_SEQUENCES = (list, tuple, set, frozenset)
_DEEPEST = 100  # levels, since `deepcopy` and JSON recurse
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
# Each checkpoint has the plain attributes, so that `load` can set them again. What is long and
# comes from the constructor is data, which the constructor makes again.
_FEW_ITEMS, _MOST_ITEMS = 1_000, 1_000_000


@dataclass
class Origin:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes: dict[str, Any] | None = None  # as the user set them. None until a run is opened
    assigned_later: set[str] = field(default_factory=set)  # and not by the constructor
    after_training: dict[str, str] = field(default_factory=dict)  # the attributes' digests
    trained_rows: dict[str, str | None] = field(default_factory=dict)  # that training has changed
    program: Program | None = None  # once a run has been opened
    imposed: Config | None = None  # on a trainer that is built again, in place of its arguments'

    def note_assignment(self, name: str) -> None:
        if self.attributes is None:
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
            if "__init__" not in callers:
                self.assigned_later.add(name)


def origin_of(trainer: TrainerProtocol) -> Origin:
    origin: Origin = vars(trainer)["_reprotrain_origin"]
    return origin


def note_attributes(trainer: TrainerProtocol) -> None:
    """Record the attributes that the user has set, leaving out what training did to them."""
    origin, now = origin_of(trainer), plain_attributes(trainer)
    new = {k: v for k, v in now.items() if origin.after_training.get(k) != content_digest(v)}
    origin.attributes = (origin.attributes or {}) | {k: copy.deepcopy(v) for k, v in new.items()}


def note_end_of_training(trainer: TrainerProtocol) -> None:
    now = plain_attributes(trainer)
    origin_of(trainer).after_training = {name: content_digest(each) for name, each in now.items()}


def changed_since(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    digests = {name: content_digest(value) for name, value in before.items()}
    return {name: v for name, v in now.items() if digests.get(name) != content_digest(v)}


def plain_attributes(trainer: TrainerProtocol) -> dict[str, Any]:
    """Return the attributes of the trainer and of the user's classes that hold plain values."""
    found: dict[str, Any] = {}
    for cls in reversed(type(trainer).__mro__):
        if cls.__module__.partition(".")[0] not in ("reprotrain", "builtins"):
            found.update(vars(cls))
    found.update(vars(trainer))
    registered, later = scope_of(trainer).registry.target_ids(), origin_of(trainer).assigned_later
    return {
        name: value
        for name, value in found.items()
        if not name.startswith("__") and id(value) not in registered
        if _is_plain(value, _MOST_ITEMS if name in later else _FEW_ITEMS)
    }


def _is_plain(value: Any, most: int) -> bool:
    """Tell whether a value is a tree of numbers and text, with at most so many nodes."""
    level, count = [value], 0
    for _ in range(_DEEPEST):
        nested = [each for each in level if not isinstance(each, _PLAIN)]
        if not all(isinstance(each, _SEQUENCES) or type(each) in _DICTS for each in nested):
            return False
        if (count := count + sum(map(len, nested))) >= most or not nested:
            return count < most
        level = [
            item for each in nested for item in (each.items() if type(each) in _DICTS else each)
        ]
    return False
