"""One use of a run: open it, train, finish, and leave the folder in order whatever happens."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..epoch import Epoch, Metrics
from ..errors import Interrupted, ReprotrainError
from ..log import log, log_level
from ..parts import portable
from ..parts.determinism import strict
from ..parts.team import Team, join_launched, launched_size
from ..storage.files import replace_json
from ..storage.saver import write_checkpoint
from . import blueprint, display, manifest, opening, result
from .context import note_attributes, overrides, plain_attributes
from .data import Data
from .evaluation import evaluate, untouched
from .helpers import Helpers, process_count
from .history import History
from .loop import Loop
from .progress import EpochRecord, Progress
from .recorder import Recorder
from .state import State
from .survey import survey

if TYPE_CHECKING:
    from ..trainer import Trainer


class Session:
    """Every process of a run makes the same calls. Process 0 alone writes."""

    def __init__(
        self, trainer: "Trainer", read_only: bool = False, team: Team | None = None
    ) -> None:
        if blueprint.importing:
            raise blueprint.ScriptWouldTrain
        if "config" not in vars(trainer):
            raise ReprotrainError(
                f"{type(trainer).__name__}.__init__ must call super().__init__(**settings)."
            )
        self.trainer, self.config, self.read_only = trainer, trainer.config, read_only
        self.team, self.helpers = team or Team(), Helpers()
        self.state, self.data = State(trainer), Data(trainer)
        self.resources = contextlib.ExitStack()
        self.recorder: Recorder | None = None
        self.votes = False  # whether each process runs the user's loop, and must say if it leaves

    @property
    def has_work(self) -> bool:
        return not self.read_only and not self.state.progress.finished(self.config)

    def run(self) -> dict[str, Any]:
        with self.working():
            self.open(initial=False)
            return self._train_to_the_end()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Work under our own settings and signal handlers, and give the caller's back."""
        with strict(self.config.trainer, self.state.device), contextlib.ExitStack() as self._scope:
            self._hush()
            if self.recorder is not None:
                self._scope.enter_context(self.team.request.listening())
            try:
                yield
            except BaseException as error:
                self._wind_up(error)
                raise

    def open(self, initial: bool) -> list[Epoch]:
        """Find the run and its state. Return the epochs that are already finished."""
        team, state, context = self.team, self.state, self.trainer._context
        portable.settle(self.config.trainer, state.device)
        if launched_size() > 1 and team.size == 1:
            process_count(self.config, state.device, launched_size())
            join_launched(team, state.device)
            self.votes = True
            self._hush()
        procs = process_count(self.config, state.device, team.size)
        context.registry.reset()
        self.resources.callback(context.registry.unseal)
        state.move_to(Progress())
        note_attributes(self.trainer)
        self.resources.callback(lambda: setattr(context, "left_as", plain_attributes(self.trainer)))
        self.found = survey(self.trainer, self.data)
        if team.size > 1:
            opening.check_same_run(team, state, self.found)

        if team.is_main:
            self.opened = opening.open_run(
                state, self.data, self.found, self.read_only, self.resources
            )
        if not self.read_only:
            self._scope.enter_context(team.request.listening())
        if team.is_main and self.has_work:
            self._check_rules()
            manifest.note_start(self.opened.folder, self.opened.manifest, state, procs)
            display.introduce(state, self.opened.folder, self.found, procs)
            if procs > team.size:
                self.helpers.start(self.trainer, team, procs, self._serve_forked)
                opening.check_same_run(team, state, self.found)
        self._join_in(built=team.is_main)
        epochs = [self._epoch(record, cached=True) for record in state.progress.epochs]
        return [self._epoch_zero(), *epochs] if initial else epochs

    def train_epoch(self) -> Epoch:
        record = self.loop.run_epoch()
        self.team.check_signal()
        return self._epoch(record, cached=False)

    def finish(self) -> dict[str, Any]:
        """Test the best epoch, unless that is done already, and return the result."""
        assert self.recorder is not None
        team, folder, progress = self.team, self.opened.folder, self.state.progress
        stored = team.gather(folder.read_result() if team.is_main else {})[0]
        final = self.recorder.result("finished")
        final["metrics"]["test"] = stored.get("metrics", {}).get("test")
        tested = team.gather(stored == final)[0]
        test = None if tested else self.data.get(progress.task, "test")
        hooked = overrides(self.trainer, "on_finish") and team.is_main
        best = self.loop.best_state() if hooked or test is not None else self.state
        if not tested:
            metrics = {} if test is None else evaluate(best, test, team)
            final = self.recorder.result("finished", metrics={**final["metrics"], "test": metrics})
            if team.is_main:
                replace_json(folder.result, final)
        final = team.gather(final)[0]
        self.recorder, self.votes = None, False
        display.conclude(self.state, folder, final, tested)
        if hooked:
            with untouched(best), torch.no_grad():
                best.randomness.key("on_finish")
                best.trainer.on_finish(best.model, {**final, "run_dir": folder.path})
        return final

    def all_go_on(self) -> bool:
        """After the loop's body: whether every process is still in the loop."""
        if not self.votes:
            return True
        self.votes = False  # and so it stays, if this raises
        self.votes = all(self.team.gather(True))
        return self.votes

    def close(self) -> None:
        with self.resources:
            if self.votes:
                with contextlib.suppress(ReprotrainError):
                    self.team.gather(False)
            self.helpers.stop()
            self.team.close()

    def _join_in(self, built: bool) -> None:
        """Bring every process to process 0's state, and set up the loop."""
        team, state = self.team, self.state
        self.opened = run = team.gather(self.opened if team.is_main else None)[0] or self.opened
        if not built:
            opening.follow_run(run, state, self.data, self.found)
        if team.size > 1 and self.has_work:
            opening.check_agreement(team, {"state": state.capture().digests()})
        self.history = History(self.trainer, self.data, run.folder, run.manifest["plan"])
        if not self.read_only:
            facts = {
                "exact": not run.manifest["drift"],
                "data": result.data_summary(self.found.data),
                "parent": run.manifest["parent"],
            }
            self.recorder = Recorder(
                state, team, run.folder, run.newest, self.found.constants, facts
            )
            self.resources.callback(self.recorder.close)
            self.loop = Loop(
                state, self.data, team, self.recorder, self.history.plan, self.history.state_at
            )
            if self.has_work:
                self.recorder.write_result("interrupted")

    def _check_rules(self) -> None:
        rule, tasks = self.config.validation, range(len(self.config.trainer.tasks))
        has_data = any(self.data.get(task, "valid") is not None for task in tasks)
        needed = rule.patience or self.state.interval == "validation"
        if needed and not (has_data and (rule.every_epochs or rule.every_steps)):
            raise ReprotrainError(
                "Early stopping and the plateau schedule need validation. "
                "Define eval_data('valid'), and leave validation.every_epochs above 0."
            )
        config = self.config.trainer
        wanted = config.ewc_lambda and config.ewc_fisher == "model"
        if wanted and not overrides(self.trainer, "distribution"):
            raise ReprotrainError(
                "trainer.ewc_fisher=model needs a trainer with distribution(model, batch)."
            )

    def _train_to_the_end(self) -> dict[str, Any]:
        while self.has_work:
            self.train_epoch()
        return self.finish()

    def _serve_forked(self) -> None:
        self._hush()
        try:
            opening.check_same_run(self.team, self.state, self.found)
            self._join_in(built=True)
            self._train_to_the_end()
        except BaseException as error:
            self._wind_up(error)

    def _wind_up(self, error: BaseException) -> None:
        recorder, self.votes = self.recorder, False
        if recorder is None:
            self.team.fail(error)
        elif isinstance(error, Interrupted):  # raised at a safe point, on every process
            recorder.display.close()
            recorder.save_now(background=False)
            recorder.settle()
            step = recorder.committed["step"]
            log.info(f"{error.signal.name}: saved at step {step}. The same command resumes.")
        else:
            self.team.fail(error)
            with contextlib.suppress(ReprotrainError):
                recorder.saver.wait()
            if isinstance(error, Exception):
                with contextlib.suppress(ReprotrainError):
                    recorder.write_result("failed", error=f"{type(error).__name__}: {error}")

    def _hush(self) -> None:
        if self.config.run.quiet or not self.team.is_main:
            self._scope.enter_context(
                log_level(logging.WARNING if self.team.is_main else logging.ERROR)
            )

    def _epoch(self, record: EpochRecord, cached: bool) -> Epoch:
        return Epoch(
            **{**record, "metrics": Metrics(record["metrics"])},  # type: ignore[arg-type]
            checkpoint=self.opened.folder.checkpoint_path(record["step"]),
            cached=cached,
            is_main=self.team.is_main,
            _history=self.history,
        )

    def _epoch_zero(self) -> Epoch:
        path = self.opened.folder.checkpoint_path(0)
        if self.team.is_main and not self.read_only and not path.exists():
            untrained = self.history.start(0)
            snapshot = untrained.capture()
            untrained.complete(snapshot, self.found.constants)
            write_checkpoint(path, snapshot)
        if self.votes:
            self.team.gather(None)
        task, fingerprint = (
            self.config.trainer.tasks[0],
            self.opened.manifest["initial_fingerprint"],
        )
        record = EpochRecord(index=0, step=0, task=task, metrics={}, fingerprint=fingerprint)
        return self._epoch(record, cached=self.opened.newest is not None)
