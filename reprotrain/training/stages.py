"""What happens around the steps: the ends of epochs and tasks, validations and hooks.

A run may be killed between any two of these, and must then do each exactly once. So each stage
leaves its mark in the progress, and the loop decides from that alone which one comes next.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from .. import slices
from ..continual.rehearsal import Rehearsal, RehearsingLoader, check_rehearsal
from ..data.batches import BatchSource, SavedOrders, Source, WatchLoading
from ..data.datasets import Data
from ..data.leaks import check_splits
from ..data.loader import Loader, Loaders
from ..data.rollouts import Rollouts
from ..data.rounds import Round, RoundSource
from ..data.stream import Stream
from ..data.stream_batches import StreamSource
from ..determinism.flags import dtype_of
from ..errors import ReprotrainError, suggestion
from ..log import log
from ..model import weights
from ..model.modes import after_thawing, lent_to_a_hook
from ..optim.optimization import Interval, Optimization
from ..processes.group import Group
from ..program.code import HOOKS
from ..program.rows import NotSaved
from ..program.user_calls import overrides
from ..state.attributes import Attributes
from ..state.best import Validation, usual_mode
from ..state.offload import offloaded
from ..state.progress import EpochRecord, Scores
from ..state.state import State
from ..state.traces import Traces
from .building import PreviousTask, begin_next_task
from .evaluation import evaluate, with_derived
from .loop_events import EpochClosed, Event, TaskEnding, Validated
from .playing import Player

T = TypeVar("T")
StateAt = Callable[[int, list[str], bool], AbstractContextManager[State]]  # `History.state_at`
_THAWING = {"requires_grad", "requires_grad_"}


class Stages:
    """Does the work around the steps. `state_at` gives the state of an earlier step."""

    def __init__(self, state: State, data: Data, group: Group, state_at: StateAt) -> None:
        self.state, self.data, self.group = state, data, group
        self.state_at = state_at
        self.workers = 0
        self.watch_loading: WatchLoading | None = None  # if a step may change what they read
        self.progress, self.config = state.progress, state.config
        hooks = (name for name in HOOKS if overrides(state.trainer, name))
        self.hooks = {name: state.functions.names([name]) for name in hooks}  # with what they name
        # Kept, since reading it off the validations at each step would slow a long run.
        self.stopped_early = state.progress.stopped_early(state.config)
        self.player = Player(state)
        self._rehearsal: Rehearsal | None = None

    @property
    def rehearsal(self) -> Rehearsal | None:
        task, known = self.progress.task, self._rehearsal
        if self.config.trainer.rehearsal and task and not (known and known.task == task):
            self._rehearsal = Rehearsal(self.state, self.data)
        return self._rehearsal

    @property
    def shards(self) -> int:
        return self.rehearsal.shards if self.rehearsal else self.config.trainer.shards

    @property
    def group_of_a_step(self) -> Group:
        """Processes that share only rollouts each make the whole step, which has one shard."""
        return self.group if self.shards > 1 else Group()

    @property
    def loaders(self) -> Loaders:
        return functools.partial(RehearsingLoader, self.rehearsal) if self.rehearsal else Loader

    def source(self) -> Source:
        """Return the task's source of batches."""
        state, data, orders = self.state, self.data, self.state.part(SavedOrders).orders
        found = data.get(self.progress.task, "train")
        if isinstance(found, Stream):
            return StreamSource(state, found, self.loaders)
        if isinstance(found, Rollouts):
            return RoundSource(state, data, orders)
        return BatchSource(state.trainer, self.progress, found, orders, self.loaders)

    def check(self) -> None:
        """Refuse, before the first step, what would fail later."""
        rule, tasks = self.config.validation, range(len(self.config.trainer.tasks))
        has_data = any(self.data.get(task, "valid") is not None for task in tasks)
        validates, progress = has_data and (rule.every_epochs or rule.every_steps), self.progress
        is_scored = validates or self._is_scored_by_logs
        if self._needs_scores and not is_scored:
            raise ReprotrainError(
                "Early stopping and the plateau schedule need validation. "
                "Define eval_data('valid'), and leave validation.every_epochs above 0."
            )
        if self.config.trainer.rehearsal:
            check_rehearsal(self.state, self.data)
        for extension in self.state.extensions:
            extension.check(self.state)
        is_a_guess = rule.mode == "auto" and not (usual_mode(rule.metric) or progress.validations)
        if is_a_guess and is_scored:
            raise ReprotrainError(
                f"Is a higher '{rule.metric}' better, or a lower one? Its name does not tell. "
                "Set validation.mode=max or validation.mode=min."
            )
        if not progress.step and self.data.drawn:
            traces = Traces(self.state)  # reading examples may change something
            for task in tasks:
                check_splits(self.data, task)
            traces.put_back()

    def with_best(self, work: Callable[[State], T]) -> T:
        """Call a function on the state at the best step, once a task's steps are over."""
        with self.room_for_the_best():
            return self.on_the_best(work)

    def room_for_the_best(self) -> AbstractContextManager[None]:
        is_live = self.progress.best_step(self.config) == self.progress.step
        return contextlib.nullcontext() if is_live else offloaded(self.state)

    def on_the_best(self, work: Callable[[State], T]) -> T:
        """Do the same within `room_for_the_best`. The trainer is the best state's meanwhile."""
        step, attributes = self.progress.best_step(self.config), self.state.part(Attributes)
        if step == self.progress.step:
            return work(self.state)
        changed = attributes.changed(attributes.glance(self.state))
        with contextlib.suppress(NotSaved), self.state_at(step, changed, False) as best:
            return work(best)
        with self.state_at(step, changed, True) as best:
            return work(best)

    def begin_epoch(self) -> None:
        """Open the next epoch, and first the next task if the last is over."""
        if self.progress.task_over(self.config):
            begin_next_task(self.state, self.with_best(PreviousTask.of), self.data)
            self.stopped_early = False
        self.progress.begin_epoch(self.config)
        self.call_hook("on_epoch_start", self.progress.epoch)
        self.state.part(Round).clear()
        if isinstance(found := self.data.get(self.progress.task, "train"), Rollouts):
            self.player.play_round(found, self.group)

    def validation_is_due(self) -> bool:
        every = self.config.validation.every_steps
        return bool(every and self.progress.epoch_steps and self.progress.step % every == 0)

    def validate(self, extra: bool = False) -> Iterator[Event]:
        """Validate, unless this step has been. An `extra` one is made only as the task ends."""
        progress, rule = self.progress, self.config.validation
        done = progress.validations and progress.validations[-1]["step"] == progress.step
        if done or self.data.get(progress.task, "valid") is None:
            return
        metrics = evaluate(self.state, self.data, "valid", self.group)
        if rule.metric not in metrics and (rule.metric != "loss" or self._needs_scores):
            raise ReprotrainError(
                f"validation.metric is '{rule.metric}', which validation does not report. "
                f"Return it from score(), or log it there. {suggestion(rule.metric, metrics)}"
            )
        if rule.metric not in metrics and not progress.validations:
            log.warning(
                "Validation reports no 'loss', so the last epoch counts as the best. "
                f"validation.metric can name another: {', '.join(metrics) or 'there is none'}."
            )
        yield self._note_scores(metrics, extra)

    def _note_scores(self, metrics: dict[str, float], extra: bool) -> Validated:
        progress, rule = self.progress, self.config.validation
        if math.isnan(metrics.get(rule.metric, 0.0)):
            log.warning(f"The validation {rule.metric} at step {progress.step} is NaN.")
        validation = Validation(
            step=progress.step,
            epoch=progress.epoch,
            task=self.state.task_name,
            metrics=metrics,
            warmup=progress.task_epochs <= rule.warmup_epochs,
            extra=extra,
        )
        progress.add_validation(validation, self.config)
        self.stopped_early = progress.stopped_early(self.config)
        for optimization in () if extra else self._moving_by("validation"):
            self._move_schedule(optimization, {f"valid/{k}": v for k, v in metrics.items()})
        return Validated(validation)

    def end_epoch(self) -> Iterator[Event]:
        progress, rule = self.progress, self.config.validation
        if not progress.cut and rule.every_epochs and progress.task_epochs % rule.every_epochs == 0:
            yield from self.validate()
        if (rule.every_epochs or rule.every_steps) and progress.task_over(self.config):
            yield from self.validate(extra=True)
        if not progress.cut:  # else the epoch is not over, and an extended run will finish it
            self.call_hook("on_epoch_end", progress.epoch, self._epoch_metrics)
            for optimization in self._moving_by("epoch"):
                self._move_schedule(optimization, self._epoch_metrics())
        progress.phase, logged = "ended", progress.meter.means()
        if self._is_scored_by_logs and rule.metric in logged and not progress.cut:
            yield self._note_scores({rule.metric: logged[rule.metric]}, extra=False)

    def end_task(self) -> Iterator[Event]:
        """Score all tasks so far at this one's best step, and hand that state to the extensions."""
        work = {
            extension: title
            for extension in self.state.extensions
            if (title := extension.work_at_task_end(self.config))
        }
        several = len(self.config.trainer.tasks) > 1
        if not work and not several:
            return
        yield TaskEnding(list(work.values()))

        def conclude(best: State) -> Scores:
            scores = self._score_tasks(best) if several else {}
            for extension in work:
                extension.end_task(best, self.data, self.group)
            return scores

        # The scores come last: a checkpoint that has them is taken to have all the rest.
        if scores := self.with_best(conclude):
            self.progress.matrix[self.state.task_name] = scores

    def close_epoch(self) -> EpochClosed:
        """Take the state's fingerprint, and record the epoch."""
        progress = self.progress
        progress.phase = "closed"
        snapshot = self.state.capture()
        record = EpochRecord(
            index=progress.epoch,
            step=progress.step,
            task=self.state.task_name,
            metrics=self._epoch_metrics(),
            fingerprint=snapshot.fingerprint(),
        )
        progress.add_epoch(record, self.config)
        return EpochClosed(record, snapshot)

    @property
    def _needs_scores(self) -> bool:
        by_schedule = bool(self._moving_by("validation"))
        return by_schedule or self.config.validation.patience is not None

    @property
    def _is_scored_by_logs(self) -> bool:
        """Tell whether a metric that the user logs, such as a return, stands in for validation."""
        code, metric = self.state.part(Attributes).built.code, self.config.validation.metric
        is_logged = metric != "loss" and (metric in code.logs or "log" in code.names)
        return is_logged and self.data.get(self.progress.task, "valid") is None

    def _score_tasks(self, best: State) -> Scores:
        scores: Scores = {}
        for split in ("valid", "test"):
            for task, name in enumerate(self.config.trainer.tasks[: self.progress.task + 1]):
                if self.data.get(task, split) is not None:
                    metrics = evaluate(best, self.data, split, self.group, task)
                    scores.setdefault(split, {})[name] = metrics
        return scores

    def _moving_by(self, interval: Interval) -> list[Optimization]:
        return [each for each in self.state.optimizations.values() if each.interval == interval]

    def _move_schedule(self, optimization: Optimization, metrics: Mapping[str, float]) -> None:
        watched = f"valid/{self.config.validation.metric}"
        with self.state.calling("schedule", keys="none"):  # it follows a step, a hook or `score`
            if optimization.reads_scores:
                optimization.scheduler.step(metrics[watched if watched in metrics else "loss"])
            else:
                optimization.scheduler.step()

    def _epoch_metrics(self) -> dict[str, float]:
        progress = self.progress
        metrics = with_derived(self.state, progress.meter.means())
        if progress.validations and progress.validations[-1]["epoch"] == progress.epoch:
            metrics |= {f"valid/{k}": v for k, v in progress.validations[-1]["metrics"].items()}
        return metrics

    def call_hook(self, name: str, counter: int, metrics: Callable[[], Any] | None = None) -> None:
        """Call a hook under its own name's key, if the user has defined it."""
        state = self.state
        if name in self.hooks:
            arguments = [] if metrics is None else [metrics()]
            before, names = dict(vars(state.trainer)), self.hooks[name]
            watched = state.model.parameters() if names & _THAWING else ()
            frozen = [parameter for parameter in watched if not parameter.requires_grad]
            with (
                state.calling(name, counter) as logged,
                lent_to_a_hook(state.model, names),
                slices.whole_results(),
            ):
                getattr(state.trainer, name)(state.model, *arguments)
            self.progress.meter.add(logged)
            if thawed := {parameter for parameter in frozen if parameter.requires_grad}:
                after_thawing(state.model, thawed)
                weights.widen(state.model, dtype_of(self.config.trainer))
            for key, old in before.items():
                if vars(state.trainer).get(key) is not old and self.data.holds(old):
                    raise ReprotrainError(
                        f"{name} replaces self.{key}, but the data set still has the old one, "
                        f"since it is built only once. Change it in place: self.{key}[:] = new."
                    )
