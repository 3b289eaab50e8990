"""How a trainer came to be: the arguments that it was created with, and the attributes set on it.

Training may change an attribute, as a hook that counts does. If that were taken for a setting, the
same object would be another run the second time that it is used. So we note the attributes as each
session leaves them, and count only what the user has changed since.
"""

import copy
import enum
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ..config import Config
from ..training.protocol import TrainerProtocol, scope_of

_PLAIN = str | int | float | bytes | range | PurePath | enum.Enum | np.generic | torch.dtype


@dataclass
class Origin:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)  # as the user set them
    after_training: dict[str, Any] | None = None  # as the last session left them
    imposed: Config | None = None  # on a trainer that is built again, in place of its arguments'


def origin_of(trainer: TrainerProtocol) -> Origin:
    origin: Origin = vars(trainer)["_reprotrain_origin"]
    return origin


def note_attributes(trainer: TrainerProtocol) -> None:
    """Record the attributes that the user has set, leaving out what training did to them."""
    origin, now = origin_of(trainer), plain_attributes(trainer)
    if origin.after_training is None:
        origin.attributes = now
    else:
        origin.attributes |= changed_since(origin.after_training, now)


def note_end_of_training(trainer: TrainerProtocol) -> None:
    origin_of(trainer).after_training = plain_attributes(trainer)
    scope_of(trainer).untrained.note_end_of_training()


def changed_since(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in now.items() if k not in before or repr(before[k]) != repr(v)}


def plain_attributes(trainer: TrainerProtocol) -> dict[str, Any]:
    """The attributes of the trainer and of the user's classes that hold plain values."""
    found: dict[str, Any] = {}
    for cls in reversed(type(trainer).__mro__):
        if cls.__module__.partition(".")[0] not in ("reprotrain", "builtins"):
            found.update(vars(cls))
    found.update(vars(trainer))
    registered = scope_of(trainer).registry.target_ids()
    return {
        name: copy.deepcopy(value)
        for name, value in found.items()
        if not name.startswith("__") and id(value) not in registered and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    return value is None or isinstance(value, _PLAIN)
