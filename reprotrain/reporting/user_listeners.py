"""The functions given to `Trainer.listen`. They get copies, in the terms of `reprotrain.events`."""

import copy
import traceback
from collections.abc import Callable, Iterable

from .. import events
from ..log import log
from ..storage.journal import scalars_of
from ..training.loop_events import EpochClosed, Event, Finished, Stepped, Validated
from .open_run import OpenRun


class UsersListeners:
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
