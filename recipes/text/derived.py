"""What a trainer builds from its assets, such as a vocabulary's index."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from reprotrain import Trainer

T = TypeVar("T")


@dataclass
class _Built(Generic[T]):
    assets: Mapping[str, Any]
    value: T


class from_assets(Generic[T]):
    """A cached property that is built again when `self.assets` has been replaced."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self.build, self.key = build, f"{build.__name__}_built"

    def __get__(self, trainer: Trainer | None, owner: type) -> T:
        if trainer is None:
            return self  # type: ignore[return-value]
        built: _Built[T] | None = vars(trainer).get(self.key)
        if built is None or built.assets is not trainer.assets:
            built = vars(trainer)[self.key] = _Built(trainer.assets, self.build(trainer))
        return built.value
