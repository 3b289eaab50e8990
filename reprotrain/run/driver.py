"""The driver runs the loop over an open run, and hands each event to the listeners.

A logger that runs on every process logs each step several times, and one that runs in a replay logs
it again. Listeners exist on process 0 alone, and only here. What all processes must do alike is no
listener's job, and is done by the driver: stopping at a signal, and waiting for a checkpoint.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import slices
from ..errors import Interrupted, ReprotrainError
from ..log import log
from ..processes.group import Group
from ..program.user_calls import overrides, scope_of
from ..reporting.console import conclude
from ..reporting.listeners import Listener, chosen_listeners
from ..state.attributes import Attributes
from ..state.loan import assigned
from ..state.progress import EpochRecord
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.files import wait_until_seen
from ..storage.journal import Divergence
from ..storage.rows import is_ignored
from ..training.evaluation import evaluate
from ..training.loop import run_epoch
from ..training.loop_events import BetweenSteps, EpochClosed, Event, Finished, Stepped, TaskEnding
from ..training.shared_work import SharedWork
from ..training.stages import Stages
from .agreement import check_same_state
from .checkpointer import Checkpointer
from .identity import Description
from .open_run import Run
from .sliced_saves import SlicedSaves


class _Tested(NamedTuple):
    best: State
    metrics: dict[str, float]
    kept: dict[str, Any]  # attributes


class Driver:
    """Drives the loop on one process."""

    def __init__(self, run: Run, description: Description, group: Group) -> None:
        self.run, self.description, self.state, self.group = run, description, run.state, group
        self.stages = Stages(run.state, run.data, group, lambda *at: run.history().state_at(*at))
        self.shared_work = SharedWork(run.state, any(s.has_lanes for s in run.data.streams()))
        # Starts the other processes or the workers. It waits for one step, which shows if it may.
        self.spread_out: Callable[[], None] | None = None
        self.checkpointer: Checkpointer | None = None
        self.sliced = SlicedSaves(run.state, group) if slices.current() else None
        self.listeners: list[Listener] = []
        self._listening = contextlib.ExitStack()
        self._has_stepped = False

    def listen(self) -> None:
        """Open the listeners, the checkpointer first: it cuts back the journal that they read."""
        self.listeners = []
        if self.group.is_main:
            self.checkpointer = Checkpointer(self.run, self.shared_work.check, self.sliced)
            for listener in itertools.chain(
                [self.checkpointer], chosen_listeners(self.run, self.run.recheck is not None)
            ):
                self.listeners.append(listener)
                self._listening.callback(listener.close)

    def close(self) -> None:
        self._listening.close()

    def events(self) -> Iterator[Event]:
        """Train to the end of an epoch. Each event is yielded once it has been dealt with.

        Between two steps, the loop can be left and entered again as if after a resume. That is how
        processes join in, and how a recheck moves to its final folder.
        """
        while True:
            if self.spread_out is not None and self._has_stepped:
                spread_out, self.spread_out = self.spread_out, None
                spread_out()
            with contextlib.closing(run_epoch(self.stages)) as events:
                for event in events:
                    self._handle(event)
                    is_safe = isinstance(event, BetweenSteps | EpochClosed)
                    is_decided = is_safe and self._recheck_is_decided()
                    if is_decided:
                        self._conclude_recheck()
                    if type(event) is BetweenSteps and (
                        is_decided or (self.spread_out and self._has_stepped)
                    ):
                        break
                    yield event
                else:
                    return

    def _handle(self, event: Event) -> None:
        kind = type(event)
        if kind is Stepped and not self._has_stepped:
            self._has_stepped = True
            self._check_shared_work()
        if isinstance(event, EpochClosed):
            if not self.group.is_main:  # which checks as it saves
                self._check_shared_work()
            check_same_state(self.group, event.snapshot)
            if self.sliced:
                self.sliced.of_the_epoch = event.snapshot
        if self.run.recheck is not None:
            self.run.recheck.compare(event)
        for listener in self.listeners:
            listener.hear(event)
        # Process 0 may have asked for a save; and steps that exchange nothing tell of no signal.
        if kind is BetweenSteps and (self.sliced or self.state.config.trainer.shards == 1):
            self.group.wait_for_all()
        if kind is TaskEnding or kind is EpochClosed:
            self._wait_for_the_best()
        if kind is EpochClosed and self.sliced:  # it may not have been saved
            self.sliced.of_the_epoch = None
        if kind is EpochClosed or (kind is BetweenSteps and self._may_stop_before_the_step()):
            self.group.check_signal()

    def _may_stop_before_the_step(self) -> bool:
        """An epoch's first step follows the last one's end, which may no longer be saved."""
        return self.state.progress.epoch_steps > 0 or self.state.config.checkpoint.every_epochs == 1

    def _check_shared_work(self) -> None:
        is_shared = self.spread_out or self.group.size > 1 or self.state.calls_loss_twice
        if is_shared and self.description.has_code:
            self.state.part(Attributes).look(self.state, hurries=self.spread_out is None)
            self.shared_work.check()

    def _recheck_is_decided(self) -> bool:
        if (recheck := self.run.recheck) is None:
            return False
        if self.run.finished and self.state.progress.step < recheck.step:
            recheck.divergence = recheck.divergence or Divergence(
                self.state.progress.step, "its end"
            )
        is_decided = recheck.divergence is not None or self.state.progress.step >= recheck.step
        return bool(self.group.from_main(is_decided))

    def _conclude_recheck(self) -> None:
        run = self.run
        if self.checkpointer is not None:
            self.checkpointer.save_and_wait()
            newest, self.checkpointer = self.checkpointer.newest, None
            self.close()
            assert run.recheck is not None
            run.folder = run.recheck.conclude(run.manifest, self.description, run.lock)
            run.agreed_until = 0 if run.recheck.divergence else run.agreed_until
            run.newest = Checkpoint(run.folder.checkpoints / newest.name) if newest else None
        run.folder, run.agreed_until = self.group.from_main((run.folder, run.agreed_until))
        run.recheck, scope_of(self.state.trainer).run_dir = None, run.folder.path
        self.listen()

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
        is_real = not scope_of(self.state.trainer).listeners.is_absent
        calls_hook = group.is_main and is_real and overrides(self.state.trainer, "on_finish")
        if self.sliced:  # the others have the rest of the model
            calls_hook = group.from_main(calls_hook)

        def test(best: State) -> _Tested:
            loaded = dict(vars(best.trainer))
            metrics = evaluate(best, self.run.data, "test", group) if tests else {}
            kept = _for_on_finish(best, loaded, self.state) if calls_hook else {}
            return _Tested(best, metrics, kept)

        def end(tested: _Tested) -> dict[str, Any]:
            final = result
            if final is None:
                final = group.from_main(results.write_finished(tested.metrics) if results else None)
            assert final is not None
            group.is_done = not (calls_hook and self.sliced)
            conclude(self.run, final, was_finished)
            for listener in self.listeners:
                listener.hear(Finished(final))
            if calls_hook:
                own = vars(self.state.trainer)
                with assigned((own, k, v) for k, v in tested.kept.items() if own.get(k) is not v):
                    self._call_on_finish(tested.best, final)
            group.is_done = True
            return final

        if not (tests or calls_hook):
            return end(test(self.state))
        with self.stages.room_for_the_best():
            return end(self.stages.on_the_best(test))

    def _call_on_finish(self, best: State, result: dict[str, Any]) -> None:
        with (
            best.evaluating(),
            best.in_eval_mode(),
            torch.no_grad(),
            best.calling("on_finish"),
        ):
            if self.group.is_main:
                with slices.computing():
                    best.trainer.on_finish(best.model, {**result, "run_dir": self.run.folder.path})
            if self.sliced:
                self.group.wait_for_all()

    def on_error(self, error: BaseException) -> None:
        """Leave the folder in order, and the other processes informed."""
        if isinstance(error, Interrupted):  # raised at a safe point, on every process
            if self.checkpointer is not None:
                step = self.checkpointer.save_and_wait()
                saved = f"saved at step {step}. The same command resumes"
                dropped = "the recheck is given up, and the stored run is as it was"
                log.info(f"{error.signal.name}: {dropped if self.run.recheck else saved}.")
            self.group.wait_for_all()
            return
        self.group.fail(error)
        if self.checkpointer is not None:
            with contextlib.suppress(ReprotrainError):  # the first error is the one to report
                self.checkpointer.note_failure(error)

    def _wait_for_the_best(self) -> None:
        """Wait until this host sees the best checkpoint, or it would replay for want of it."""
        best = self.run.folder.checkpoint_path(self.state.progress.best_step(self.state.config))
        if self.group.size > 1 and self.group.from_main(self.group.is_main and best.exists()):
            wait_until_seen(best)


def _for_on_finish(best: State, loaded: dict[str, Any], live: State) -> dict[str, Any]:
    """Return the attributes that `on_finish` gets as the best state and its test have left them.

    Plain values that training has changed are not among them: that hook may plot a whole history.
    """
    attributes, registered = live.part(Attributes), best.registry.target_ids()
    changed = attributes.changed(attributes.latest)
    return {
        name: value
        for name, value in vars(best.trainer).items()
        if not name.startswith("_reprotrain_")
        if isinstance(value, torch.nn.Module)
        or id(value) in registered
        or value is not loaded.get(name)
        or not any(is_ignored(path, [name]) for path in changed)
    }
