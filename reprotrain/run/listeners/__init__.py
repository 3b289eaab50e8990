"""Listeners: all that a run writes or shows as it trains.

A listener hears each event of the loop (`training/events.py`), on process 0, and never in a replay.
It may read the state but changes nothing in it, so adding one cannot change a bit. A new one is a
module in this folder, and a line in `chosen_listeners`.
"""

from collections.abc import Iterator
from typing import Protocol

from ...training.events import Event
from ...training.protocol import scope_of
from ..opening import Run
from .console import Console
from .loggers import DASHBOARDS, chosen_loggers
from .loggers.feed import Feed
from .users import UsersListeners


class Listener(Protocol):
    def hear(self, event: Event) -> None: ...

    def close(self) -> None: ...


def chosen_listeners(run: Run) -> Iterator[Listener]:
    """Those that the user asks for. The checkpointer is always there, and comes before them."""
    config, audience = run.state.config, scope_of(run.state.trainer).audience
    if not config.run.quiet:
        yield Console(run.state)
    if not audience.is_absent and run.recheck is None:  # which may yet turn out to be no run
        for name in chosen_loggers(config):
            yield Feed(run, name, DASHBOARDS[name])
        yield UsersListeners(run, audience.functions)
