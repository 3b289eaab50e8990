"""Driving the loop over an open run: each event goes to the listeners, and then to the peers.

A logger that runs on every process logs each step several times, and one that runs in a replay logs
it again. Listeners exist on process 0 alone, and only here. What all processes must do alike is no
listener's job, and is done by the driver: stopping at a signal, and waiting for a checkpoint.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import Interrupted, ReprotrainError
from ..log import log
from ..parallel.group import Group
from ..storage.files import wait_until_seen
from ..training.evaluation import eval_mode_then_restore, evaluate
from ..training.events import BetweenSteps, EpochClosed, Event, Finished, TaskEnding
from ..training.loop import run_epoch
from ..training.progress import EpochRecord
from ..training.protocol import overrides, scope_of
from ..training.stages import Stages
from ..training.state import State
from .agreement import check_same_state
from .listeners import Listener, chosen_listeners
from .listeners.checkpointer import Checkpointer
from .listeners.console import conclude
from .opening import Run
from .spread import Spread


class Driver:
    """Every process has one."""

    def __init__(self, run: Run, stages: Stages, resources: contextlib.ExitStack) -> None:
        self.run, self.stages, self.state = run, stages, run.state
        self.group: Group = stages.group
        self.checkpointer: Checkpointer | None = None
        self.listeners: list[Listener] = []
        if self.group.is_main:
            # The checkpointer comes first: it cuts the journal back, which the others may read.
            self.checkpointer = Checkpointer(run, Spread(self.group.size, stages.workers))
            self._add(self.checkpointer, resources)
            for listener in chosen_listeners(run):
                self._add(listener, resources)

    def events(self) -> Iterator[Event]:
        """Train to the end of an epoch. Each event is yielded once it has been dealt with."""
        with contextlib.closing(run_epoch(self.stages)) as events:
            for event in events:
                kind = type(event)
                if isinstance(event, EpochClosed):
                    check_same_state(self.group, event.snapshot)
                for listener in self.listeners:
                    listener.hear(event)
                if kind is TaskEnding or kind is EpochClosed:
                    self._wait_for_the_best()
                if kind is BetweenSteps or kind is EpochClosed:
                    self.group.check_signal()
                yield event

    def all_events(self) -> Iterator[Event]:
        while not self.run.finished:
            yield from self.events()

    def train_epoch(self) -> EpochRecord:
        for _ in self.events():
            pass
        return self.state.progress.epochs[-1]

    def finish(self) -> dict[str, Any]:
        """Test the best epoch, unless that is done already, and return the result."""
        group, results = self.group, self.checkpointer.results if self.checkpointer else None
        result: dict[str, Any] | None = group.from_main(
            results.read_if_finished() if results else None
        )
        was_finished = result is not None
        tests = not was_finished and self.run.data.get(self.state.progress.task, "test") is not None
        is_real = not scope_of(self.state.trainer).audience.is_absent
        calls_hook = group.is_main and is_real and overrides(self.state.trainer, "on_finish")

        def on(best: State) -> dict[str, Any]:
            final = result
            if final is None:
                metrics = evaluate(best, self.run.data, "test", group) if tests else {}
                final = group.from_main(results.write_finished(metrics) if results else None)
            assert final is not None
            group.is_done = True
            conclude(self.run, final, was_finished)
            for listener in self.listeners:
                listener.hear(Finished(final))
            if calls_hook:
                self._call_on_finish(best, final)
            return final

        return self.stages.with_best(on) if tests or calls_hook else on(self.state)

    def _call_on_finish(self, best: State, result: dict[str, Any]) -> None:
        with (
            best.evaluating(),
            eval_mode_then_restore(best),
            torch.no_grad(),
            best.calling("on_finish"),
        ):
            best.trainer.on_finish(best.model, {**result, "run_dir": self.run.folder.path})

    def on_error(self, error: BaseException) -> None:
        """Leave the folder in order, and the other processes informed."""
        if isinstance(error, Interrupted):  # raised at a safe point, on every process
            if self.checkpointer is not None:
                step = self.checkpointer.save_and_wait()
                log.info(f"{error.signal.name}: saved at step {step}. The same command resumes.")
            self.group.wait_for_all()
            return
        self.group.fail(error)
        if self.checkpointer is not None:
            with contextlib.suppress(ReprotrainError):  # the first error is the one to report
                self.checkpointer.note_failure(error)

    def _wait_for_the_best(self) -> None:
        """The others may read its checkpoint from now on, and would replay for one they miss."""
        best = self.run.folder.checkpoint_path(self.state.progress.best_step(self.state.config))
        if self.group.size > 1 and self.group.from_main(self.group.is_main and best.exists()):
            wait_until_seen(best)

    def _add(self, listener: Listener, resources: contextlib.ExitStack) -> None:
        self.listeners.append(listener)
        resources.callback(listener.close)
