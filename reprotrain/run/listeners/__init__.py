"""Listeners: all that a run writes or shows as it trains.

A listener hears each event of the loop (`training/events.py`), on process 0, and never in a replay.
It may read the state but changes nothing in it, so adding one cannot change a bit. A new logger is
a module in this folder, and a line in `chosen_listeners`.
"""

from collections.abc import Iterator
from typing import Protocol

from ...training.events import Event
from ..opening import Run
from .console import Console
from .tensorboard import TensorBoard


class Listener(Protocol):
    def hear(self, event: Event) -> None: ...

    def close(self) -> None: ...


def chosen_listeners(run: Run) -> Iterator[Listener]:
    """Those that the config asks for. The checkpointer is always there, and comes before them."""
    config = run.state.config.run
    if not config.quiet:
        yield Console(run.state)
    if config.tensorboard:
        yield TensorBoard(run.folder, run.records().validations)
