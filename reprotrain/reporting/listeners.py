"""Listeners: all that a run writes or shows as it trains.

A listener hears each event of the loop (`training/events.py`), on process 0, and never in a replay.
It may read the state but changes nothing in it, so adding one cannot change a bit. A new one is a
module in this folder, and a line in `chosen_listeners`.
"""

from collections.abc import Iterator
from typing import Protocol

from ..program.user_calls import scope_of
from ..training.loop_events import Event
from .console import Console
from .dashboards import DASHBOARDS, chosen_loggers
from .dashboards.feed import Feed
from .open_run import OpenRun
from .user_listeners import UsersListeners


class Listener(Protocol):
    def hear(self, event: Event) -> None: ...

    def close(self) -> None: ...


def chosen_listeners(run: OpenRun, is_recheck: bool) -> Iterator[Listener]:
    """Those that the user asks for. The checkpointer is always there, and comes before them."""
    config, listeners = run.state.config, scope_of(run.state.trainer).listeners
    if not config.run.quiet:
        yield Console(run.state)
    if not listeners.is_absent and not is_recheck:  # which may yet turn out to be no run
        for name in chosen_loggers(config):
            yield Feed(run, name, DASHBOARDS[name])
        yield UsersListeners(run, listeners.functions)
