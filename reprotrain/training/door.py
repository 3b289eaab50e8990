"""The one door into the user's code.

A call that nothing keys draws from whatever the call before it left in the generators, and that
differs with the process, the loader and the last resume. A call that reads a stale `self.step`
goes wrong in the same way. So each call of a trainer's method stands in a `with calling(...)`,
which keys the generators, sets the counters, and collects what is logged.
"""

from collections.abc import Sequence
from typing import Literal

from ..determinism.keys import key_generators
from .meter import Reading
from .protocol import TrainerProtocol, scope_of
from .scope import Call, Counters, Counts


class calling:
    """Open the door under the key (seed, purpose, counter). `with` gives the list that `log` fills.

    `keys="host"` leaves a GPU's generator alone, which a loader worker must not touch.
    `keys="none"` is for a call that goes on from the draws of the keyed call just before it.
    `variant` tells apart the calls of one purpose within a step, as its phases make them.
    """

    def __init__(
        self,
        trainer: TrainerProtocol,
        counters: Counters,
        purpose: str,
        counter: int = 0,
        *,
        examples: int = 1,
        batch_counts: Sequence[Counts] | None = None,
        keys: Literal["all", "host", "none"] = "all",
        logs: bool = True,
        variant: str = "",
    ) -> None:
        self.trainer, self.counters, self.keys = trainer, counters, keys
        self.variant = variant
        self.readings: list[Reading] = []
        self.call = Call(purpose, counter, examples, self.readings if logs else None)
        self.scope = scope_of(trainer)
        self.outer, self.originals_counters = self.scope.call, counters
        if batch_counts is not None:
            self.scope.batch_counts = batch_counts

    def __enter__(self) -> list[Reading]:
        trainer, call = self.trainer, self.call
        self.scope.counters, self.scope.call = self.counters, call
        if (original := self.scope.original) is not None:
            # A data set may hold the trainer that built it, and ask that one for the step.
            self.originals_counters, original.counters = original.counters, self.counters
        if self.keys != "none":
            device = trainer.device if self.keys == "all" else None
            key_generators(trainer.config.seed, call.purpose + self.variant, call.counter, device)
        return self.readings

    def __exit__(self, *error: object) -> None:
        self.scope.call = self.outer
        if (original := self.scope.original) is not None:
            original.counters = self.originals_counters


def show(trainer: TrainerProtocol, counters: Counters) -> None:
    """Set the counters for the user's code outside the door, such as the body of their loop."""
    scope_of(trainer).counters = counters
