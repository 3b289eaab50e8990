"""`replay` computes the exact state at any step of a stored run."""

import copy
import json
from pathlib import Path
from typing import Any

from ..data.rounds import training_examples
from ..data.stream import Stream
from ..determinism.flags import deterministic_mode
from ..errors import ReprotrainError
from ..processes.group import Group
from ..progress_bars import showing_progress
from ..rebuild.trainers import Factory
from ..rebuild.trust import check_trusted
from ..run.changes import other_arithmetic
from ..run.comparison import Diverged
from ..run.history import History
from ..storage import journal
from ..storage.folder import PathLike, RunFolder
from ..training.loop_events import StepBegins, Stepped
from ..training.stages import Stages
from .stored import check_is_the_run, opened, run_trainer, save_state


class Replayed:
    """Holds the state after a step or, if the step ends in a `fault` such as a NaN, before it."""

    def __init__(self, history: History, step: int) -> None:
        self._history = history
        self._state = state = history.own_state(history.whole_before(step))
        self.step = step
        self.fault: str | None = None
        self.indices: list[int] = []
        self._streamed: list[Any] | None = None
        self.record: dict[str, Any] = {}  # the step's line of the journal
        try:
            for event in history.replay(state, step):
                if isinstance(event, StepBegins):
                    self.indices = [int(index) for index in event.indices]
                    if state.progress.step == step - 1:  # before `collate` can change them
                        self._streamed = copy.deepcopy(event.streamed)
                elif isinstance(event, Stepped) and state.progress.step == step:
                    self.record = json.loads(event.line)
        except Diverged as error:
            cause = other_arithmetic(history.manifest, history.trainer)
            advice = f"`{history.folder.command('verify')}` looks for the cause"
            advice = f"It needs {cause}" if cause else advice
            raise Diverged(error.divergence, f" {advice}.") from None
        except ReprotrainError as error:
            if state.progress.step != step - 1:
                raise
            self.fault = str(error)
        if state.progress.step < step and not self.fault:
            raise ReprotrainError(f"{history.folder.path} ends at step {state.progress.step}.")
        self.fingerprint = state.capture().fingerprint()
        self.model, self.optimizer = state.model.eval(), state.optimizers()

    def examples(self) -> list[Any]:
        """Return the step's examples, with the random draws that they had in training."""
        if self._streamed is not None:
            return self._streamed
        state, history, alone = self._state, self._history, Group()
        with deterministic_mode(state.config.trainer, state.device):
            loaders = Stages(state, history.data, alone, history.state_at).loaders
            loader = loaders(state.trainer, state.progress.counters(), self._data, alone)
            return loader.examples(self.step - 1, self.indices)

    def texts(self) -> list[str]:
        """Return the examples as text, through the data set's `show` if it has one."""
        data = self._data.first if isinstance(self._data, Stream) else self._data
        return [str(getattr(data, "show", str)(example)) for example in self.examples()]

    def save(self, path: PathLike) -> Path:
        """Write the state as a checkpoint, which `load` and `init_from` take."""
        if Path(path).exists():
            raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
        with deterministic_mode(self._state.config.trainer, self._state.device):
            save_state(self._state, Path(path).absolute())
        return Path(path)

    @property
    def _data(self) -> Any:
        return training_examples(self._state, self._history.data)


def replay(
    run: PathLike,
    step: int,
    *,
    factory: Factory | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Replayed:
    """Compute a step again, from the nearest checkpoint before it or from the seed."""
    folder = RunFolder(run)
    check_trusted(folder, factory, trust_code)
    last = max((record["step"] for record in journal.read(folder.journal)), default=0)
    if not 0 <= step <= last + 1:  # the step after the last may be one that failed
        raise ReprotrainError(f"{folder.path} has steps 0 to {last}, and no step {step}.")
    trainer = run_trainer(folder, factory, settings)
    with showing_progress(), opened(trainer, folder) as (history, description):
        check_is_the_run(history, description)
        return Replayed(history, step)
