"""The state at any past step: from its checkpoint, or computed again from an earlier one."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from ..errors import ReprotrainError
from ..log import log, log_level
from ..parts.determinism import strict
from ..parts.team import Team
from ..storage import journal
from ..storage.checkpoint import Checkpoint, Damaged, list_checkpoints, step_of
from ..storage.folder import RunFolder
from ..storage.snapshot import Snapshot
from .context import twin_of
from .data import Data
from .loop import Loop, Observer
from .progress import Progress
from .state import State
from .step import Outcome

if TYPE_CHECKING:
    from ..trainer import Trainer


class Reached(Exception):
    """Raised by a replay's observer, to leave the loop."""


class Replay(Observer):
    """Stops the loop at a step, and keeps that step's batch and the journal lines on the way."""

    def __init__(self, state: State, last: int) -> None:
        self.state, self.last = state, last
        self.lines: dict[int, bytes] = {}
        self.batch: list[int] = []

    def step_begins(self, batches: Sequence[Sequence[int]], index: int) -> None:
        self.batch = [int(example) for example in batches[index]]

    def stepped(self, outcome: Outcome, line: bytes) -> None:
        self.lines[self.state.progress.step] = line

    def rests(self) -> None:
        if self.state.progress.step >= self.last:
            raise Reached

    def epoch_closed(self, snapshot: Snapshot) -> None:
        self.rests()


class FirstSteps(Replay):
    """Stops as soon as the last step is made, sparing a validation that may follow it."""

    def stepped(self, outcome: Outcome, line: bytes) -> None:
        super().stepped(outcome, line)
        self.rests()


class History:
    """Reads a run. It works on twins of the trainer, so live training is never touched."""

    def __init__(
        self, trainer: "Trainer", data: Data, folder: RunFolder, plan: Mapping[str, int | None]
    ) -> None:
        self.trainer, self.data, self.folder, self.plan = trainer, data, folder, plan

    def parent(self) -> Checkpoint | None:
        return Checkpoint(self.folder.parent) if self.trainer.config.trainer.init_from else None

    def start(self, latest: int) -> State:
        """The newest stored state at or before a step or, without one, the untrained state."""
        for path in reversed(list_checkpoints(self.folder.checkpoints)):
            if 0 < step_of(path) <= latest:
                try:
                    state = State(twin_of(self.trainer))
                    state.restore(Checkpoint(path))
                    return state
                except Damaged as error:
                    log.warning(f"{error} Computing its state again.")
        state = State(twin_of(self.trainer))
        with log_level(logging.ERROR):
            state.begin(self.data, self.plan, self.parent())
        return state

    def advance(self, replay: Replay) -> None:
        """Train on, in this process alone and storing nothing, until the replay stops."""
        state, progress = replay.state, replay.state.progress
        if progress.step == replay.last and progress.phase == "closed":
            return
        loop = Loop(state, self.data, Team(), replay, self.plan, self.state_at)
        with contextlib.suppress(Reached):
            while not progress.finished(state.config):
                loop.run_epoch()

    def state_at(self, step: int) -> State:
        replay = Replay(self.start(step), step)
        self.advance(replay)
        self.check(replay.lines)
        return replay.state

    def check(self, lines: Mapping[int, bytes]) -> None:
        if (differs := self.first_difference(lines)) is not None:
            raise ReprotrainError(
                f"Computed again, step {differs} of {self.folder.path} is not what its journal "
                "records. "
                f"`python -m reprotrain verify {self.folder.path}` looks for the cause."
            )

    def first_difference(self, lines: Mapping[int, bytes]) -> int | None:
        """The first of these steps for which the journal has another line."""
        last = max(lines, default=0)
        for record, line in journal.read_lines(self.folder.journal) if lines else ():
            if record["step"] > last:
                break
            if lines.get(record["step"], line) != line:
                return int(record["step"])
        return None

    def model_at(self, step: int, replay: bool) -> nn.Module:
        with strict(self.trainer.config.trainer, self.trainer.device):
            checkpoint = self._checkpoint(step, replay)
            state = (
                self.state_at(step) if checkpoint is None else model_from(self.trainer, checkpoint)
            )
            return state.model.eval()

    def optimizer_at(self, step: int, model: nn.Module, replay: bool) -> Optimizer:
        with strict(self.trainer.config.trainer, self.trainer.device):
            self._checkpoint(step, replay)
            past = self.state_at(step)
            past.registry.unseal(building=True)
            optimizer = past.trainer.build_optimizer(model)
            optimizer.load_state_dict(past.optimizer.state_dict())
            return optimizer

    def _checkpoint(self, step: int, replay: bool) -> Checkpoint | None:
        path = self.folder.checkpoint_path(step)
        if path.exists():
            with contextlib.suppress(Damaged) if replay else contextlib.nullcontext():
                return Checkpoint(path).check()
        elif step and not replay:
            raise ReprotrainError(
                f"The checkpoint {path} was pruned (see checkpoint.keep). "
                "Pass replay=True to compute it again from an earlier one."
            )
        return None


def model_from(trainer: "Trainer", checkpoint: Checkpoint) -> State:
    """A state on a twin of the trainer with a checkpoint's model, and no optimizer."""
    state = State(twin_of(trainer))
    state.move_to(Progress.from_plain(checkpoint.progress()))
    state.build_model()
    state.load_model(checkpoint)
    return state
