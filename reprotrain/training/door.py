"""The one door into the user's code.

A call that nothing keys draws from whatever the call before it left in the generators, and that
differs with the process, the loader and the last resume. A call that reads a stale `self.step`
goes wrong in the same way. So each call of a trainer's method stands in a `with calling(...)`,
which keys the generators, sets the counters, and collects what is logged.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal

from ..determinism.keys import key_generators
from .meter import Reading
from .protocol import TrainerProtocol, scope_of
from .scope import Call, Counters, Counts


@contextlib.contextmanager
def calling(
    trainer: TrainerProtocol,
    counters: Counters,
    purpose: str,
    counter: int = 0,
    *,
    examples: int = 1,
    batch_counts: Sequence[Counts] = (),
    keys: Literal["all", "host", "none"] = "all",
    logs: bool = True,
) -> Iterator[list[Reading]]:
    """Open the door under the key (seed, purpose, counter). Yields the list that `log` fills.

    `keys="host"` leaves a GPU's generator alone, which a loader worker must not touch.
    `keys="none"` is for a call that goes on from the draws of the keyed call just before it.
    """
    scope = scope_of(trainer)
    readings: list[Reading] = []
    outer = scope.call
    scope.counters = counters
    scope.call = Call(purpose, counter, examples, batch_counts, readings if logs else None)
    if keys != "none":
        device = trainer.device if keys == "all" else None
        key_generators(trainer.config.seed, purpose, counter, device)
    try:
        yield readings
    finally:
        scope.call = outer


def show(trainer: TrainerProtocol, counters: Counters) -> None:
    """Set the counters for the user's code outside the door, such as the body of their loop."""
    scope_of(trainer).counters = counters
