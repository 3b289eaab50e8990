"""Training data that the model makes, anew for each epoch.

`training/playing.py` makes it, and `rounds.py` keeps it and hands out its batches.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ..errors import ReprotrainError
from ..program.replay_buffer import ReplayBuffer


class Rollouts:
    """Return this from `train_data`. As each epoch begins, `play(model, item)` gives examples.

    The epoch makes `passes` passes over all items' examples. With `into` they are added to that
    buffer, and the epoch's data is the whole of it.
    """

    def __init__(
        self,
        play: Callable[[Any, Any], Iterable[Any]],
        items: Iterable[Any],
        *,
        passes: int = 1,
        into: ReplayBuffer | None = None,
    ) -> None:
        if not (callable(play) and isinstance(items, Iterable)):
            raise ReprotrainError("Give a function and a list: Rollouts(self.play, range(8)).")
        self.play, self.passes, self.into = play, passes, into
        self.items = items if type(items) is list else list(items)  # a hook may change the list
        if not (self.items and type(passes) is int and passes > 0):
            raise ReprotrainError("Rollouts needs one item or more, and one pass or more.")
        if not isinstance(into, ReplayBuffer | None):
            raise ReprotrainError(f"`into` must be a ReplayBuffer, not a {type(into).__name__}.")

    def __len__(self) -> int:
        return len(self.items)
