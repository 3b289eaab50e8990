"""`load` opens a stored model with its trainer, to predict or to evaluate."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch

from ..data.datasets import Data
from ..determinism import portable
from ..determinism.flags import autocast, deterministic_mode
from ..errors import ReprotrainError, suggestion
from ..log import log
from ..pipes import is_open_pipe, settle_stdin, wait_for_stdin
from ..processes.group import Group
from ..program import user_calls
from ..program.user_calls import TrainerProtocol, scope_of
from ..progress_bars import showing_progress
from ..rebuild.trainers import Factory, untrained_copy
from ..storage.checkpoint import Checkpoint
from ..storage.folder import PathLike, RunFolder, best_checkpoint
from ..trainer import Trainer
from ..training.building import predicting_state
from ..training.evaluation import evaluate
from ..training.held import register_held
from .stored import stored_trainer


class Trained:
    """Holds a stored model and its trainer."""

    def __init__(
        self, trainer: TrainerProtocol, checkpoint: Checkpoint, task: int, recorded: dict[str, Any]
    ) -> None:
        if trainer.config.trainer.portable:
            with contextlib.suppress(ReprotrainError):  # the weights load all the same
                portable.check_kernels(trainer.config.trainer, trainer.device)
        scope = scope_of(trainer)
        scope.assets = checkpoint.part("assets")
        register_held(trainer, vars(trainer))
        with deterministic_mode(trainer.config.trainer, trainer.device):
            self._state = predicting_state(untrained_copy(trainer), checkpoint)
        self._task, self._recorded = task, recorded
        self.trainer = cast(Trainer, self._state.trainer)
        self.model = self._state.model.eval()
        user_calls.show(self.trainer, self._state.progress.counters(task))

    def predict_file(self, path: Path) -> list[Any]:
        """Predict for each input in a file, as the `predict` command does."""
        if is_open_pipe(path):
            wait_for_stdin()
        with self._reading():
            inputs = list(self.trainer.read_inputs(path))
        return self.predict(inputs)

    def predict_each(self, path: Path) -> Iterator[Any]:
        """Predict one input at a time. With batches, a pipe's timing would change the bits."""
        with self._reading():
            inputs = iter(self.trainer.read_inputs(path))
        for number in itertools.count(1):
            with self._reading():
                if not (one := [*itertools.islice(inputs, 1)]):
                    return
            try:
                yield from self.predict(one)
            except ReprotrainError as error:
                error.add_note(f"That was input {number:,} of the pipe.")
                raise

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        state = self._state
        with (
            deterministic_mode(state.config.trainer, state.device),
            state.calling("read_inputs", task=self._task),
        ):
            yield

    def predict(self, inputs: Iterable[Any]) -> list[Any]:
        state, inputs = self._state, list(inputs)
        with (
            deterministic_mode(state.config.trainer, state.device),
            state.in_eval_mode(),
            torch.no_grad(),
            state.calling("predict", task=self._task),
            autocast(state.config.trainer, state.device)(),
        ):
            return list(self.trainer.predict(self.model, inputs)) if inputs else []

    def evaluate(self, split: str | None = None) -> dict[str, float]:
        """Score "valid" or "test": by default the latter, if there is one."""
        state, data = self._state, Data(self.trainer)
        with (
            deterministic_mode(state.config.trainer, state.device),
            showing_progress(),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(user_calls.show, self.trainer, state.progress.counters(self._task))
            for name in [split] if split else ["test", "valid"]:
                try:
                    examples = data.get(self._task, name)
                except (ReprotrainError, OSError) as error:
                    if not self._recorded.get(name):
                        raise
                    log.warning(f"{error}\nSo these are the {name} scores that the run recorded.")
                    return dict(self._recorded[name])
                if examples is not None:
                    return evaluate(state, data, name, Group(), self._task)
        raise ReprotrainError(
            f"This run has no {split or 'test or valid'} data. Name a file to evaluate on."
        )


def answers(trained: Trained, path: Path, whole: bool) -> Iterable[Any]:
    """Return the `predict` command's outputs. An open pipe has each input answered at once."""
    reader = type(trained.trainer).read_inputs
    # A reader of the user's own that does not yield may expect the whole of what it builds on.
    can_follow = inspect.isgeneratorfunction(reader) or reader.__module__.startswith("reprotrain.")
    if is_open_pipe(path) and can_follow and not whole:
        settle_stdin()
        if is_open_pipe(path):
            log.info("Answering each input as it comes. --whole would wait for the end.")
            return trained.predict_each(path)
    return trained.predict_file(path)


def load(
    run: PathLike, *, factory: Factory | None = None, task: str | None = None, **settings: Any
) -> Trained:
    """Open a run's best checkpoint, one checkpoint, or an export. It needs no training data.

    `factory` returns the trainer, if its class cannot be imported. `task` is the one to
    predict or evaluate, by default the last. Further keywords change settings.
    """
    checkpoint, _ = best_checkpoint(run)
    recorded = {} if settings or task else RunFolder(run).read_result().get("metrics", {})
    blueprint, config = checkpoint.state["trainer"], checkpoint.state["config"]
    trainer = stored_trainer(blueprint, config, factory, settings)
    number = checkpoint.progress()["task"]
    if task is not None:
        learned = trainer.config.trainer.tasks[: number + 1]
        if task not in learned:
            raise ReprotrainError(
                f"This model has not learned a task '{task}'. {suggestion(task, learned)}"
            )
        number = learned.index(task)
    return Trained(trainer, checkpoint, number, recorded)
