"""A run's history gives the state at any step, from its checkpoint or by a replay.

A run would need a checkpoint of every step, to answer for every step. Since a step is a pure
function, the nearest earlier one is enough. The steps from there are replayed by the loop that
trained them, and each is compared with the journal, so that a replay cannot go astray in silence.
"""

import contextlib
import logging
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn

from ..data.datasets import Data
from ..determinism.flags import deterministic_mode
from ..errors import ReprotrainError
from ..log import log, log_level
from ..optim.optimization import one_or_all
from ..optim.optimizers import regroup
from ..processes.group import Group
from ..program.caches import Additions
from ..program.user_calls import TrainerProtocol, scope_of
from ..progress_bars import counting
from ..rebuild.trainers import untrained_copy
from ..state.attributes import Attributes
from ..state.core_parts import group_names, trainable
from ..state.roots import inventory_of, restored_afterwards
from ..state.state import State
from ..storage import journal
from ..storage.checkpoint import Checkpoint, Damaged, list_checkpoints, step_of
from ..storage.folder import RunFolder
from ..storage.manifest import Manifest
from ..training import building
from ..training.loop import run_epoch
from ..training.loop_events import BetweenSteps, EpochClosed, Event, StepBegins
from ..training.stages import Stages
from .comparison import Comparison


class History:
    """Reads a run. Beside live training it works on copies of the trainer."""

    def __init__(
        self, trainer: TrainerProtocol, data: Data, folder: RunFolder, manifest: Manifest
    ) -> None:
        self.trainer, self.data, self.folder = trainer, data, folder
        self.manifest, self.forked_at = manifest, manifest.forked_at
        self.drifted_at = manifest.drifted_at
        self.first_step = max(self.forked_at, self.drifted_at)  # of the present program

    def origin(self) -> Checkpoint | None:
        """Return a fork's first checkpoint, which takes the place of the untrained state."""
        return Checkpoint(self.folder.checkpoint_path(self.forked_at)) if self.forked_at else None

    def checkpoint_before(self, latest: int) -> Checkpoint | None:
        """Return the newest undamaged checkpoint at or before a step, but not that of step 0."""
        for path in reversed(list_checkpoints(self.folder.checkpoints)):
            if max(1, min(self.forked_at, latest)) <= step_of(path) <= latest:
                try:
                    return Checkpoint(path).check()
                except Damaged as error:
                    log.warning(f"{error} Computing its state again.")
        if latest < self.forked_at:
            raise ReprotrainError(
                f"{self.folder.path} is a fork, and its steps up to {self.forked_at} are its "
                "parent's. Replay them there. `reproduce` computes them all."
            )
        return None

    def stored_state(self, checkpoint: Checkpoint | None) -> State:
        """Load a checkpoint, or the untrained state, into a copy of the trainer."""
        return self._state(untrained_copy(self.trainer), checkpoint, None)

    def own_state(self, checkpoint: Checkpoint | None) -> State:
        """Load it into the trainer itself, which must have no other state yet."""
        return self._state(self.trainer, checkpoint, self.data)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Surround the use of an `own_state`, so that the trainer can have another afterwards."""
        additions = Additions(inventory_of(self.trainer, self.data).caches.values())
        try:
            with restored_afterwards(self.trainer, self.data, self._changing_rows()):
                yield
        finally:
            additions.forget()
            scope_of(self.trainer).registry.reset()

    def replay(self, state: State, last: int) -> Generator[Event, None, None]:
        """Train a state on until the step `last` is all done, and raise `Diverged` if it strays.

        This process computes it alone, and nothing is stored.
        """
        newest, _ = self.folder.newest(checks=False)
        steps = self.steps(state, last)
        with contextlib.closing(steps):
            comparison = Comparison.of(self.folder, newest) if newest else None
            yield from (comparison or Comparison(journal.read(self.folder.journal))).checked(steps)

    def steps(self, state: State, last: int) -> Generator[Event, None, None]:
        """Do the same, and compare nothing."""
        progress = state.progress
        if progress.step == last and progress.phase == "closed":
            return
        stages, first = Stages(state, self.data, Group(), self.state_at), progress.step
        with counting("computing again", last - first, "steps") as count:
            while not progress.finished(state.config):
                with contextlib.closing(run_epoch(stages)) as events:
                    for event in events:
                        if isinstance(event, StepBegins):
                            count(progress.step - first)
                        yield event
                        if isinstance(event, BetweenSteps | EpochClosed) and progress.step >= last:
                            return

    def state_at(self, step: int) -> State:
        """Return the state after a step, from its checkpoint or else by a replay on a copy."""
        checkpoint = self.checkpoint_before(step)
        if (checkpoint.state["step"] if checkpoint else 0) == step:
            return self._replayed(self.stored_state(checkpoint), step)
        # A copy shares the user's undeclared objects, which must be as they were at that time.
        if lost := self._rows_of_the_newest("lost"):
            raise ReprotrainError(
                f"Step {step} has no checkpoint, and cannot be replayed beside this trainer, whose "
                f"{', '.join(lost)} could not be put back. reprotrain.replay builds another."
            )
        with restored_afterwards(self.trainer, self.data, self._changing_rows()):
            scope_of(self.trainer).backup.restore(inventory_of(self.trainer, self.data))
            return self._replayed(
                self._state(untrained_copy(self.trainer), checkpoint, self.data), step
            )

    def _replayed(self, state: State, step: int) -> State:
        for _ in self.replay(state, step):
            pass
        return state

    def _state(
        self, trainer: TrainerProtocol, stored: Checkpoint | None, data: Data | None
    ) -> State:
        if (stored := stored or self.origin()) is not None:
            return building.restored_state(trainer, stored, data)
        parent = Checkpoint(self.folder.parent) if trainer.config.trainer.init_from else None
        with log_level(logging.ERROR):  # its warnings were given when the run began
            return building.initial_state(trainer, self.data, parent)

    def _changing_rows(self) -> list[str]:
        return [entry["path"] for entry in self._rows_of_the_newest("changed")]

    def _rows_of_the_newest(self, key: str) -> list[Any]:
        newest, _ = self.folder.newest(checks=False)
        return list(newest.tree(Attributes.name)[key]) if newest else []

    def model_at(self, step: int, replay: bool) -> nn.Module:
        with deterministic_mode(self.trainer.config.trainer, self.trainer.device):
            checkpoint = self._checkpoint(step, replay)
            if checkpoint is None:
                past = self.state_at(step)
                past.put_in_for_scoring()
                return past.model.eval()
            return building.predicting_state(untrained_copy(self.trainer), checkpoint).model.eval()

    def optimizer_at(self, step: int, model: nn.Module, replay: bool) -> Any:
        with deterministic_mode(self.trainer.config.trainer, self.trainer.device):
            self._checkpoint(step, replay)
            past = self.state_at(step)
            past.registry.unseal(building=True)
            with past.calling("optimizer", past.progress.task):
                optimizers = building.optimizers_for(past.trainer, model)
            for name, optimizer in optimizers.items():
                stored = past.optimizations[name].optimizer
                regroup(optimizer, group_names(past, stored), trainable(past, model))
                optimizer.load_state_dict(stored.state_dict())
            return one_or_all(optimizers)

    def _checkpoint(self, step: int, replay: bool) -> Checkpoint | None:
        """Return a step's checkpoint; or None if there is no whole one, and it may be replayed."""
        path = self.folder.checkpoint_path(step)
        if not path.exists():
            if step and not replay:
                raise ReprotrainError(
                    f"The checkpoint {path} was pruned (see checkpoint.keep). "
                    "Pass replay=True to compute it again from an earlier one."
                )
            return None
        try:
            return Checkpoint(path).check()
        except Damaged:
            if not replay:
                raise
            return None
