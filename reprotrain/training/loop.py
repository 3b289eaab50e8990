"""The loop over one epoch. It computes; what is stored or shown is up to its observer."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import ReprotrainError, suggestion
from ..log import log
from ..parts.meter import Meter
from ..parts.selection import Validation
from ..parts.team import Team
from ..storage import journal
from ..storage.snapshot import Snapshot
from .consolidation import consolidate, score_tasks
from .context import overrides
from .data import Data
from .evaluation import evaluate, with_derived
from .loader import Loader
from .progress import EpochRecord
from .state import State
from .step import Outcome, Step


class Observer:
    """Hears of each event of the loop. Training records them, and a replay waits for one."""

    def epoch_began(self, steps: int) -> None: ...

    def step_begins(self, batches: Sequence[Sequence[int]], index: int) -> None: ...

    def stepped(self, outcome: Outcome, line: bytes) -> None: ...

    def validated(self, validation: Validation) -> None: ...

    def rests(self) -> None:
        """The state is between two steps of an epoch, with nothing left to do for the first."""

    def consolidating(self) -> None: ...

    def epoch_closed(self, snapshot: Snapshot) -> None: ...


class Loop:
    def __init__(
        self,
        state: State,
        data: Data,
        team: Team,
        observer: Observer,
        plan: Mapping[str, int | None],
        state_at: Callable[[int], State],
    ) -> None:
        self.state, self.data, self.team, self.observer = state, data, team, observer
        self.plan, self.state_at = plan, state_at
        self.trainer, self.config = state.trainer, state.config
        self._pass: tuple[tuple[int, int], Sequence[Sequence[int]]] | None = None

    def run_epoch(self) -> EpochRecord:
        """Take the state to the end of an epoch, from wherever a checkpoint left it."""
        progress = self.state.progress
        self.state.reopen()
        if progress.phase == "closed":
            self._begin_epoch()
        if progress.phase == "open":
            self._train()
            self._end_epoch()
        if progress.task_over(self.config):
            self._end_task()
        progress.phase = "closed"
        snapshot = self.state.capture()
        record = EpochRecord(
            index=progress.epoch,
            step=progress.step,
            task=self.trainer.task,
            metrics=self._epoch_metrics(),
            fingerprint=snapshot.fingerprint(),
        )
        progress.epochs.append(record)
        self.observer.epoch_closed(snapshot)
        return record

    def best_state(self) -> State:
        step = self.state.progress.best_step(self.config)
        return self.state if step == self.state.progress.step else self.state_at(step)

    def _begin_epoch(self) -> None:
        progress = self.state.progress
        if progress.task_over(self.config):
            self.state.begin_next_task(self.data, self.plan, self.best_state())
        if not progress.task_epochs or self.config.trainer.steps_per_epoch is None:
            progress.data_pass, progress.cursor = progress.data_pass + 1, 0
        progress.epoch += 1
        progress.task_epochs += 1
        progress.epoch_steps, progress.meter, progress.phase = 0, Meter(), "open"
        self._hook("on_epoch_start", progress.epoch)

    def _train(self) -> None:
        progress, limits = self.state.progress, self.config.trainer
        length = limits.steps_per_epoch or len(self._batches(progress.data_pass))
        left = min(length - progress.epoch_steps, (limits.max_steps or math.inf) - progress.step)
        self.observer.epoch_began(progress.epoch_steps + int(left))
        self._validate_if_due()  # a signal may have come between a step and its validation
        upcoming = list(self._stretches(int(left)))
        loader = Loader(
            self.trainer, self.data.get(progress.task, "train"), self.team.share(limits.shards)
        )
        stream = loader.stream(progress.step, (b[i] for _, b, span in upcoming for i in span))
        step, hooked = Step(self.state, self.team), overrides(self.trainer, "on_step_end")
        stopped = progress.stopped_early(self.config)
        with contextlib.closing(stream):
            for data_pass, batches, index in ((p, b, i) for p, b, span in upcoming for i in span):
                if stopped:
                    break
                self.observer.rests()
                self.observer.step_begins(batches, index)
                outcome = step(next(stream))
                line = journal.line_of(outcome.record)
                progress.journal_digest = journal.chained(progress.journal_digest, line)
                progress.step += 1
                progress.epoch_steps += 1
                progress.data_pass, progress.cursor = data_pass, index + 1
                progress.meter.absorb(outcome.meter)
                if hooked:
                    self._hook("on_step_end", progress.step, outcome.meter.means())
                self.observer.stepped(outcome, line)
                stopped = self._validate_if_due() and progress.stopped_early(self.config)
        progress.cut = progress.epoch_steps < length and not stopped

    def _stretches(self, steps: int) -> Iterator[tuple[int, Sequence[Sequence[int]], range]]:
        """The next `steps` batches as stretches of passes. Those before are never touched."""
        data_pass, cursor = self.state.progress.data_pass, self.state.progress.cursor
        while steps > 0:
            batches = self._batches(data_pass)
            span = range(cursor, min(len(batches), cursor + steps))
            yield data_pass, batches, span
            data_pass, cursor, steps = data_pass + 1, 0, steps - len(span)

    def _batches(self, data_pass: int) -> Sequence[Sequence[int]]:
        key = self.state.progress.task, data_pass
        if self._pass is None or self._pass[0] != key:
            self._pass = key, self.data.batches(self.trainer, *key)
        return self._pass[1]

    def _end_epoch(self) -> None:
        progress, rule = self.state.progress, self.config.validation
        if not progress.cut and rule.every_epochs and progress.task_epochs % rule.every_epochs == 0:
            self._validate(extra=False)
        if (rule.every_epochs or rule.every_steps) and progress.task_over(self.config):
            self._validate(extra=True)
        if not progress.cut:  # else the epoch is not over, and an extended run will finish it
            self._hook("on_epoch_end", progress.epoch, self._epoch_metrics())
            if self.state.interval == "epoch":
                self._move_schedule(self._epoch_metrics())
        progress.phase = "ended"

    def _end_task(self) -> None:
        config, progress = self.config.trainer, self.state.progress
        if not config.ewc_lambda and len(config.tasks) == 1:
            return
        self.observer.consolidating()
        best = self.best_state()
        row = score_tasks(best, self.data, self.team) if len(config.tasks) > 1 else {}
        if config.ewc_lambda:
            term = consolidate(best, self.data.get(progress.task, "train"), self.team)
            self.state.terms[self.trainer.task] = term
        if row:
            progress.matrix[self.trainer.task] = row

    def _validate_if_due(self) -> bool:
        progress, every = self.state.progress, self.config.validation.every_steps
        due = bool(every and progress.epoch_steps and progress.step % every == 0)
        if due:
            self._validate(extra=False)
        return due

    def _validate(self, extra: bool) -> None:
        progress, rule = self.state.progress, self.config.validation
        data = self.data.get(progress.task, "valid")
        if data is None or (
            progress.validations and progress.validations[-1]["step"] == progress.step
        ):
            return
        metrics = evaluate(self.state, data, self.team)
        if rule.metric not in metrics:
            reads = rule.metric != "loss" or rule.patience or self.state.interval == "validation"
            if reads:
                raise ReprotrainError(
                    f"validation.metric is '{rule.metric}', which validation does not report. "
                    + suggestion(rule.metric, metrics)
                )
        elif math.isnan(metrics[rule.metric]):
            log.warning(f"The validation {rule.metric} at step {progress.step} is NaN.")
        validation = Validation(
            step=progress.step,
            epoch=progress.epoch,
            task=self.trainer.task,
            metrics=metrics,
            warmup=progress.task_epochs <= rule.warmup_epochs,
            extra=extra,
        )
        progress.validations.append(validation)
        if self.state.interval == "validation" and not extra:
            self._move_schedule({f"valid/{name}": value for name, value in metrics.items()})
        self.observer.validated(validation)

    def _move_schedule(self, metrics: Mapping[str, float]) -> None:
        if isinstance(self.state.scheduler, ReduceLROnPlateau):
            watched = f"valid/{self.config.validation.metric}"
            self.state.scheduler.step(metrics[watched if watched in metrics else "loss"])
        else:
            self.state.scheduler.step()

    def _epoch_metrics(self) -> dict[str, float]:
        progress = self.state.progress
        metrics = with_derived(self.state, progress.meter.means())
        if progress.validations and progress.validations[-1]["epoch"] == progress.epoch:
            metrics |= {f"valid/{k}": v for k, v in progress.validations[-1]["metrics"].items()}
        return metrics

    def _hook(self, name: str, counter: int, *arguments: Any) -> None:
        if overrides(self.trainer, name):
            state = self.state
            state.randomness.key(name, counter)
            state.context.examples = 1
            getattr(self.trainer, name)(state.model, *arguments)
            state.model.train()
            state.progress.meter.add(state.context.take_readings())
