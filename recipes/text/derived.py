"""What a trainer builds from its assets, such as a vocabulary's index."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from reprotrain import Trainer

T = TypeVar("T")


class from_assets(Generic[T]):
    """A cached property that is built again when `self.assets` has been replaced.

    The value is kept beside the trainer, for as long as that lives. As an attribute it would
    appear at its first use, and so look like state that training has changed.
    """

    def __init__(self, build: Callable[[Any], T]) -> None:
        self.build = build
        # By `id`, since a subclass that is a dataclass cannot be hashed.
        self.built: dict[int, tuple[Mapping[str, Any], T]] = {}

    def __get__(self, trainer: Trainer | None, owner: type) -> T:
        if trainer is None:
            return self  # type: ignore[return-value]
        key = id(trainer)
        if key not in self.built:
            weakref.finalize(trainer, self.built.pop, key, None)
        if key not in self.built or self.built[key][0] is not trainer.assets:
            self.built[key] = trainer.assets, self.build(trainer)
        return self.built[key][1]
