"""`replay`: the exact state at any step of a stored run."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ReprotrainError
from ..log import log_level
from ..parts import portable
from ..parts.determinism import strict
from ..storage import journal
from ..storage.folder import PathLike, RunFolder
from ..storage.saver import write_checkpoint
from ..training import manifest
from ..training.blueprint import Factory
from ..training.context import note_attributes
from ..training.data import Data
from ..training.history import History, Replay
from ..training.loader import cut
from ..training.progress import Progress
from ..training.survey import Survey, survey
from .stored import stored_trainer

if TYPE_CHECKING:
    from ..trainer import Trainer


def run_trainer(folder: RunFolder, factory: Factory | None, settings: dict[str, Any]) -> "Trainer":
    return stored_trainer(
        folder.read_manifest() or {}, factory, {**settings, "run_dir": folder.path}
    )


def reopened(trainer: "Trainer", folder: RunFolder) -> tuple[History, Survey]:
    """Load a run's data again, and refuse if that or the settings are not the run's."""
    stored, data = folder.read_manifest() or {}, Data(trainer)
    portable.settle(trainer.config.trainer, trainer.device)
    note_attributes(trainer)
    with log_level(logging.ERROR):
        found = survey(trainer, data)
    manifest.check_identity(folder, stored, trainer.config, found, Progress())
    return History(trainer, data, folder, stored["plan"]), found


class Replayed:
    """The state after a step or, if the step ends in a `fault` such as a NaN, before it."""

    def __init__(self, history: History, found: Survey, step: int) -> None:
        run = Replay(history.start(step - 1), step)
        self._state, self._history, self._found = run.state, history, found
        self.step, self.fault = step, None
        try:
            history.advance(run)
        except ReprotrainError as error:
            if run.state.progress.step != step - 1:
                raise
            self.fault = str(error)
        if run.state.progress.step < step and not self.fault:
            raise ReprotrainError(f"{history.folder.path} ends at step {run.state.progress.step}.")
        history.check(run.lines)
        self.indices = run.batch
        self.record: dict[str, Any] = json.loads(run.lines.get(step, "{}"))
        self.fingerprint = run.state.capture().fingerprint()
        self.model, self.optimizer = run.state.model.eval(), run.state.optimizer

    def examples(self) -> list[Any]:
        """The step's examples, with the random draws that they had in training."""
        state, examples = self._state, []
        shards = state.config.trainer.shards
        with strict(state.config.trainer, state.device):
            for number in range(shards):
                state.randomness.key("load", (self.step - 1) * shards + number, host_only=True)
                examples += [self._data[index] for index in cut(self.indices, shards, number)]
        return examples

    def texts(self) -> list[str]:
        """The examples for a person to read, through the data set's `show` if it has one."""
        return [str(getattr(self._data, "show", str)(example)) for example in self.examples()]

    def save(self, path: PathLike) -> Path:
        """Write the state as a checkpoint, which `load` and `init_from` take."""
        if Path(path).exists():
            raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
        with strict(self._state.config.trainer, self._state.device):
            snapshot = self._state.capture()
        self._state.complete(snapshot, self._found.constants)
        write_checkpoint(Path(path).absolute(), snapshot)
        return Path(path)

    @property
    def _data(self) -> Any:
        return self._history.data.get(self._state.progress.task, "train")


def replay(
    run: PathLike, step: int, *, factory: Factory | None = None, **settings: Any
) -> Replayed:
    """Compute a step again, from the nearest checkpoint before it or from the seed."""
    folder = RunFolder.existing(run)
    last = max((record["step"] for record in journal.read(folder.journal)), default=0)
    if not 0 <= step <= last + 1:  # the step after the last may be one that failed
        raise ReprotrainError(f"{folder.path} has steps 0 to {last}, and no step {step}.")
    trainer = run_trainer(folder, factory, settings)
    with strict(trainer.config.trainer, trainer.device):
        return Replayed(*reopened(trainer, folder), step)
