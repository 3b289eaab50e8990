"""Listeners do all the writing and showing while a run trains.

A listener hears each event of the loop (`training/loop_events.py`), on process 0, and never in a
replay. It may read the state but changes nothing in it, so adding one cannot change a bit. A new
one is a module in this folder, and a line in `chosen_listeners`.
"""

import copy
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from .. import events
from ..log import log
from ..program.user_calls import scope_of
from ..storage.journal import scalars_of
from ..training.loop_events import EpochClosed, Event, Finished, Stepped, Validated
from .console import Console
from .dashboards import DASHBOARDS, chosen_loggers
from .dashboards.feed import Feed
from .open_run import OpenRun


class Listener(Protocol):
    def hear(self, event: Event) -> None: ...

    def close(self) -> None: ...


def chosen_listeners(run: OpenRun, is_recheck: bool) -> Iterator[Listener]:
    """Yield the listeners that the user asks for. The checkpointer always comes before them."""
    config, listeners = run.state.config, scope_of(run.state.trainer).listeners
    if not config.run.quiet:
        yield Console(run.state)
    if not listeners.is_absent and not is_recheck:  # which may yet turn out to be no run
        for name in chosen_loggers(config):
            yield Feed(run, name, DASHBOARDS[name])
        yield UsersListeners(run, listeners.functions)


class UsersListeners:
    """Calls the functions given to `Trainer.listen`, with copies as `reprotrain.events`."""

    def __init__(self, run: OpenRun, functions: Iterable[Callable[[events.Event], object]]) -> None:
        self.state, self.functions = run.state, functions
        self.have_failed: set[int] = set()
        self._tell(events.Started(run.folder.path, run.state.progress.step))

    def hear(self, event: Event) -> None:
        if not self.functions:
            return
        progress = self.state.progress
        match event:
            case Stepped():
                record, task = event.result.record, self.state.config.trainer.tasks[progress.task]
                self._tell(events.Stepped(progress.step, record["epoch"], task, scalars_of(record)))
            case Validated(validation=v):
                self._tell(events.Validated(v["step"], v["epoch"], v["task"], dict(v["metrics"])))
            case EpochClosed(record=r):
                where = r["step"], r["index"], r["task"]
                self._tell(events.EpochEnded(*where, dict(r["metrics"]), r["fingerprint"]))
            case Finished():
                self._tell(events.Finished(progress.step, copy.deepcopy(event.result)))

    def close(self) -> None:
        pass

    def _tell(self, event: events.Event) -> None:
        for function in self.functions:
            try:
                function(event)
            except Exception:
                if id(function) not in self.have_failed:
                    self.have_failed.add(id(function))
                    log.warning(
                        f"A listener has failed at step {event.step}. Training goes on, and its "
                        f"later errors are not shown.\n{traceback.format_exc().rstrip()}"
                    )
