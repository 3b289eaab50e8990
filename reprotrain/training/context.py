"""What a trainer object holds for us, and what it holds for the user."""

import contextlib
import copy
import enum
import os
import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import ReprotrainError
from ..parts.determinism import choose_device
from ..parts.meter import Reading
from ..parts.registry import Registry
from ..parts.team import launched_size
from .progress import Progress

if TYPE_CHECKING:
    from ..trainer import Trainer


@dataclass
class Context:
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # those that the trainer was created with
    registry: Registry = field(default_factory=Registry)
    assets: Mapping[str, Any] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    task: int = 0  # differs from progress.task while an earlier task is evaluated
    device: torch.device | None = None
    examples: int = 1  # in the shard at hand
    readings: list[Reading] = field(default_factory=list)  # from `log`, not yet collected
    muted: bool = False  # `log` does nothing, so that `vmap` can run the loss
    eval_counts: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)  # as the user set them
    left_as: dict[str, Any] | None = None  # as the last session left them
    iterator: "weakref.ref[Generator[Any, None, None]] | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "iterator": None}

    def find_device(self, name: str) -> torch.device:
        if self.device is None:
            local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched_size() > 1 else 0
            self.device = choose_device(name, local_rank)
        return self.device

    def log(self, name: str, value: Any, count: Any) -> None:
        if name in ("loss", "ewc"):
            raise ReprotrainError(f"The metric '{name}' is logged already. Choose another name.")
        if self.muted:
            return
        weight = self.examples if count is None else as_number(count, name)
        self.readings.append((name, as_number(value, name), weight))

    def take_readings(self) -> list[Reading]:
        readings, self.readings = self.readings, []
        return readings

    @contextlib.contextmanager
    def on_task(self, task: int) -> Iterator[None]:
        before, self.task = self.task, task
        try:
            yield
        finally:
            self.task = before

    def close_iterator(self) -> None:
        """End an earlier loop over this trainer that is still suspended, freeing its lock."""
        if self.iterator and (earlier := self.iterator()):
            earlier.close()


def as_number(value: Any, name: str) -> float:
    try:
        return float(value.item() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        found = list(value.shape) if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ReprotrainError(
            f"'{name}' must be one number, such as a mean, not {found}."
        ) from None


def overrides(trainer: "Trainer", method: str) -> bool:
    """Whether the user has replaced one of Trainer's methods."""
    function = getattr(getattr(trainer, method), "__func__", None)
    return getattr(function, "__module__", None) != "reprotrain.trainer"


def twin_of(trainer: "Trainer") -> "Trainer":
    """Return a trainer like this one, untrained, that shares no declared state with it."""
    twin, context = object.__new__(type(trainer)), trainer._context
    copies: dict[int, Any] = {id(trainer): twin}
    registry = context.registry.untrained_copy(copies)
    for name, value in vars(trainer).items():
        vars(twin)[name] = copies.get(id(value), value)
    # Lists that hooks append to are the twin's own, so that a replay adds nothing to the user's.
    registered = {id(entry.target) for entry in registry.values()}
    for name, value in vars(twin).items():
        if type(value) in (list, dict, set) and id(value) not in registered:
            vars(twin)[name] = copy.copy(value)
    vars(twin)["_context"] = Context(
        context.arguments,
        registry,
        context.assets,
        device=context.device,
        attributes=context.attributes,
    )
    return twin


def plain_attributes(trainer: "Trainer") -> dict[str, Any]:
    """The attributes of the trainer and its classes that hold plain values."""
    found: dict[str, Any] = {}
    for owner in (*reversed(type(trainer).__mro__), trainer):
        if not isinstance(owner, type) or not owner.__module__.startswith(
            ("reprotrain.", "builtins")
        ):
            found.update(vars(owner))
    registered = {id(entry.target) for entry in trainer._context.registry.values()}
    return {
        name: copy.deepcopy(value)
        for name, value in found.items()
        if not name.startswith("__") and id(value) not in registered and _is_plain(value)
    }


def note_attributes(trainer: "Trainer") -> None:
    """Record the attributes that the user has set, leaving out what training did to them."""
    context, now = trainer._context, plain_attributes(trainer)
    if context.left_as is None:
        context.attributes = now
    else:
        left = context.left_as
        context.attributes |= {
            k: v for k, v in now.items() if k not in left or repr(left[k]) != repr(v)
        }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    scalars = str | int | float | bytes | range | PurePath | enum.Enum | np.generic | torch.dtype
    return value is None or isinstance(value, scalars)
