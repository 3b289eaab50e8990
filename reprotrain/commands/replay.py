"""`replay`: the exact state at any step of a stored run."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from ..data.datasets import Data
from ..data.loader import Loader
from ..data.stream import Stream
from ..determinism import portable
from ..determinism.flags import deterministic_mode
from ..errors import ReprotrainError
from ..log import log_level
from ..program.user_calls import TrainerProtocol, scope_of
from ..progress_bars import showing_progress
from ..rebuild.trainers import Factory, header_of
from ..run.changes import changed_rows, check_settings, other_arithmetic
from ..run.comparison import Diverged
from ..run.history import History
from ..run.identity import Description, describe_run
from ..run.refusals import AnotherRun
from ..run.resume import whole_before
from ..storage import journal
from ..storage.differences import listed
from ..storage.folder import PathLike, RunFolder
from ..storage.saver import write_checkpoint
from ..training.loop_events import StepBegins, Stepped
from .load import stored_trainer


def run_trainer(
    folder: RunFolder, factory: Factory | None, settings: dict[str, Any]
) -> TrainerProtocol:
    """The trainer that can compute a run's steps again: on the kind of device that made them."""
    manifest, settings = folder.existing_manifest(), settings | {"run.dir": folder.path}
    return stored_trainer(
        manifest.trainer, manifest.config, factory, settings, manifest.device_kind
    )


def reopened(trainer: TrainerProtocol, folder: RunFolder) -> tuple[History, Description]:
    """Load a run's data again, and refuse if that or the settings are not the run's."""
    manifest, data = folder.existing_manifest(), Data(trainer)
    portable.check_kernels(trainer.config.trainer, trainer.device)
    with log_level(logging.ERROR):
        description = describe_run(trainer, data)
    check_settings(folder, manifest, description)
    rows = [] if other_arithmetic(manifest, trainer) else changed_rows(manifest, description)
    if rows := sorted(description.identifying.intersection(rows)):
        raise AnotherRun(
            f"{folder.path} holds a run with other data or attributes:\n{listed(rows)}"
        )
    scope_of(trainer).registry.reset()
    return History(trainer, data, folder, manifest), description


class Replayed:
    """The state after a step or, if the step ends in a `fault` such as a NaN, before it."""

    def __init__(self, history: History, step: int) -> None:
        self._history = history
        self._state = state = history.own_state(whole_before(history, step))
        self.step = step
        self.fault: str | None = None
        self.indices: list[int] = []
        self._streamed: list[Any] | None = None
        lines: dict[int, bytes] = {}
        try:
            for event in history.replay(state, step):
                if isinstance(event, StepBegins):
                    self.indices = [int(index) for index in event.indices]
                    if state.progress.step == step - 1:  # before `collate` can change them
                        self._streamed = copy.deepcopy(event.streamed)
                elif isinstance(event, Stepped):
                    lines[state.progress.step] = event.line
        except Diverged as error:
            cause = other_arithmetic(history.manifest, history.trainer)
            advice = f"`python -m reprotrain verify {history.folder.path}` looks for the cause"
            raise Diverged(
                error.divergence, f" {f'It needs {cause}' if cause else advice}."
            ) from None
        except ReprotrainError as error:
            if state.progress.step != step - 1:
                raise
            self.fault = str(error)
        if state.progress.step < step and not self.fault:
            raise ReprotrainError(f"{history.folder.path} ends at step {state.progress.step}.")
        self.record: dict[str, Any] = json.loads(lines.get(step, "{}"))
        self.fingerprint = state.capture().fingerprint()
        self.model, self.optimizer = state.model.eval(), state.optimizers()

    def examples(self) -> list[Any]:
        """The step's examples, with the random draws that they had in training."""
        if self._streamed is not None:
            return self._streamed
        state = self._state
        every_shard = range(state.config.trainer.shards)
        loader = Loader(state.trainer, state.progress.counters(), self._data, every_shard)
        with deterministic_mode(state.config.trainer, state.device):
            return loader.examples(self.step - 1, self.indices)

    def texts(self) -> list[str]:
        """The examples for a person to read, through the data set's `show` if it has one."""
        data = self._data.first if isinstance(self._data, Stream) else self._data
        return [str(getattr(data, "show", str)(example)) for example in self.examples()]

    def save(self, path: PathLike) -> Path:
        """Write the state as a checkpoint, which `load` and `init_from` take."""
        if Path(path).exists():
            raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
        state = self._state
        with deterministic_mode(state.config.trainer, state.device):
            snapshot = state.complete(state.capture())
        snapshot.notes |= header_of(state.trainer)
        write_checkpoint(Path(path).absolute(), snapshot)
        return Path(path)

    @property
    def _data(self) -> Any:
        return self._history.data.get(self._state.progress.task, "train")


def replay(
    run: PathLike, step: int, *, factory: Factory | None = None, **settings: Any
) -> Replayed:
    """Compute a step again, from the nearest checkpoint before it or from the seed."""
    folder = RunFolder(run)
    folder.existing_manifest()
    last = max((record["step"] for record in journal.read(folder.journal)), default=0)
    if not 0 <= step <= last + 1:  # the step after the last may be one that failed
        raise ReprotrainError(f"{folder.path} has steps 0 to {last}, and no step {step}.")
    trainer = run_trainer(folder, factory, settings)
    with deterministic_mode(trainer.config.trainer, trainer.device), showing_progress():
        history, _ = reopened(trainer, folder)
        return Replayed(history, step)
