"""What the trainer's iterator yields."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from .training.history import History


class Metrics(dict[str, float]):
    """A dict that cannot be changed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An epoch's metrics are read-only. Copy them with dict(...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Metrics, (dict(self),)


@dataclass(frozen=True)
class Epoch:
    """An immutable record of one epoch. It stays true however far training moves on."""

    index: int  # from 1, through all tasks; 0 is the untrained state
    step: int
    task: str
    metrics: Metrics  # means over the epoch; validation's are named "valid/..."
    fingerprint: str
    checkpoint: Path  # gone if retention has pruned it
    cached: bool  # read from the run folder, not trained just now
    is_main: bool  # true on one process of a parallel run: guard side effects with it
    _history: "History" = field(repr=False, compare=False)

    def model(self, *, replay: bool = False) -> nn.Module:
        """Build a separate model with this epoch's weights, in eval mode.

        If the checkpoint was pruned this raises, unless `replay` lets it train again
        from the nearest earlier one.
        """
        return self._history.model_at(self.step, replay)

    def optimizer(self, model: nn.Module, *, replay: bool = False) -> Optimizer:
        """Build an optimizer with this epoch's state, for a model from `model()`."""
        return self._history.optimizer_at(self.step, model, replay)
