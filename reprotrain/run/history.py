"""A run's history gives the state at any step, from its checkpoint or by a replay.

A run would need a checkpoint of every step, to answer for every step. Since a step is a pure
function, the nearest earlier one is enough. The steps from there are replayed by the loop that
trained them, and each is compared with the journal, so that a replay cannot go astray in silence.
"""

import contextlib
import logging
from collections.abc import Generator, Iterable, Iterator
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
from ..program.code import EVALUATING
from ..program.rows import Row
from ..program.user_calls import TrainerProtocol, scope_of
from ..progress_bars import counting
from ..rebuild.origin import origin_of
from ..state.attributes import Attributes, changed_paths, with_aliases
from ..state.core_parts import group_names, trainable
from ..state.loan import Loan
from ..state.roots import inventory_of, restored_afterwards
from ..state.state import State
from ..storage.checkpoint import Checkpoint, Damaged, list_checkpoints, name_of, step_of
from ..storage.folder import RunFolder
from ..storage.manifest import Manifest
from ..storage.records import read_records
from ..storage.rows import is_ignored
from ..training import building
from ..training.loop import run_epoch
from ..training.loop_events import BetweenSteps, EpochClosed, Event, StepBegins
from ..training.stages import Stages
from .comparison import Comparison


class History:
    """Reads a run. Beside live training it borrows the trainer, and gives it back as it was."""

    def __init__(
        self, trainer: TrainerProtocol, data: Data, folder: RunFolder, manifest: Manifest
    ) -> None:
        self.trainer, self.data, self.folder = trainer, data, folder
        self.manifest, self.forked_at = manifest, manifest.forked_at
        self.first_step = max(self.forked_at, manifest.drifted_at)  # of the present program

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

    def whole_before(self, step: int) -> Checkpoint | None:
        """Find the newest checkpoint before a step that has lost nothing. None is the seed."""
        while checkpoint := self.checkpoint_before(step - 1):
            step = checkpoint.state["step"]
            if not lost_in(checkpoint, self.trainer) or step <= self.first_step:
                break
        return checkpoint

    def starts_for(self, goal: Checkpoint) -> list[Checkpoint | None]:
        """List the points from which a replay may give what a checkpoint lacks, nearest first."""
        whole, progress = self.whole_before(goal.state["step"]), goal.progress()
        epochs = read_records(self.folder, progress).epochs
        began = max((e["step"] for e in epochs if e["index"] < progress["epoch"]), default=0)
        starts = [whole, self.checkpoint_before(self.first_step) if self.first_step else None]
        # An epoch's hooks may make anew what no checkpoint can hold, such as a copy of the model.
        if goal.tree(Attributes.name)["is_remade"] and began > (
            whole.state["step"] if whole else 0
        ):
            starts.insert(0, self.checkpoint_before(began))
        return [*{start and start.path: start for start in starts}.values()]

    def own_state(self, checkpoint: Checkpoint | None) -> State:
        """Load a checkpoint, or the untrained state, into a trainer that has no other state."""
        if checkpoint is None and self.forked_at:  # a fork starts from its first checkpoint
            checkpoint = Checkpoint(self.folder.checkpoint_path(self.forked_at))
        if checkpoint is not None:
            return building.restored_state(self.trainer, checkpoint, self.data)
        parent = Checkpoint(self.folder.parent) if self.trainer.config.trainer.init_from else None
        with log_level(logging.ERROR):  # its warnings were given when the run began
            return building.initial_state(self.trainer, self.data, parent)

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

        No process shares a shard with another, and nothing is stored.
        """
        comparison = Comparison.of(self.folder, self.folder.newest(checks=False)[0])
        with contextlib.closing(self.steps(state, last)) as steps:
            yield from comparison.checked(steps)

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

    @contextlib.contextmanager
    def state_at(
        self, step: int, changed: Iterable[str] = (), replays: bool = False, trains: bool = True
    ) -> Iterator[State]:
        """Lend the trainer to the state after a step. `changed` adds to the rows known to be so.

        It is loaded, unless it has no checkpoint or `replays` asks for what that has lost.
        """
        start = self.checkpoint_before(step)
        is_there = start is not None and start.path.name == name_of(step)
        is_ours = start is not None and start.state["step"] > self.first_step
        if start and is_ours and (replays or not is_there) and lost_in(start, self.trainer):
            start, is_there = self.starts_for(start)[0], False
        rows = {*changed, *self._changing_rows(), *changed_paths(start)}
        rows = {*with_aliases(rows, origin_of(self.trainer).program)}
        data = None if is_there and not rows else self.data
        with Loan(self.trainer, data, rows, lost_in(start, self.trainer) if start else ()) as loan:
            with loan.loading():
                if start is not None and is_there:
                    blank = building.blank_state(self.trainer, start, trains)
                    state = building.past_state(blank, start, data)
                    _warn_of(loan.not_undone if trains else [], start, state)
                else:
                    state = self._replayed_beside(start, step)
            yield state
            loan.detach(state.model)

    def _replayed_beside(self, start: Checkpoint | None, step: int) -> State:
        state = self.own_state(start)
        if step and (stuck := state.part(Attributes).stuck(state)):
            raise ReprotrainError(
                f"Step {step} cannot be replayed beside this trainer, whose {', '.join(stuck)} "
                "could not be put back. reprotrain.replay builds another."
            )
        for _ in self.replay(state, step):
            pass
        return state

    def _changing_rows(self) -> list[str]:
        return changed_paths(self.folder.newest(checks=False)[0])

    def model_at(self, step: int, replay: bool) -> nn.Module:
        with self._for_an_epoch(step, replay, trains=False) as past:
            past.put_in_for_scoring()  # if it was replayed
            return past.model.eval()

    def optimizer_at(self, step: int, model: nn.Module, replay: bool) -> Any:
        with self._for_an_epoch(step, replay, trains=True) as past:
            past.registry.unseal(building=True)
            with past.calling("optimizer", past.progress.task):
                optimizers = building.optimizers_for(past.trainer, model)
            for name, optimizer in optimizers.items():
                stored = past.optimizations[name].optimizer
                regroup(optimizer, group_names(past, stored), trainable(past, model))
                optimizer.load_state_dict(stored.state_dict())
            return one_or_all(optimizers)

    @contextlib.contextmanager
    def _for_an_epoch(self, step: int, replay: bool, trains: bool) -> Iterator[State]:
        """Yield the state after a step, under our flags. Only `replay` may compute it again."""
        if step and not replay:
            if not (path := self.folder.checkpoint_path(step)).exists():
                raise ReprotrainError(
                    f"The checkpoint {path} was pruned, or not saved (see checkpoint.keep and "
                    "every_epochs). Pass replay=True to compute it again from an earlier one."
                )
            Checkpoint(path).check()
        flags = deterministic_mode(self.trainer.config.trainer, self.trainer.device)
        with flags, self.state_at(step, trains=trains) as past:
            yield past


def _warn_of(rows: list[Row], checkpoint: Checkpoint, state: State) -> None:
    """Name the rows that an evaluation may read, and that are not as they were at a checkpoint."""
    saved = {entry["path"] for entry in checkpoint.tree(Attributes.name)["changed"]}
    read = state.functions.names(EVALUATING, only_reads=True)
    left = [
        r.path for r in rows if r.path not in saved and r.names & read and r.current() is r.value
    ]
    if left:
        log.warning(
            f"Step {state.progress.step} is scored with {', '.join(left[:4])} as training has left "
            "it, since its value of that time is gone. Declare it with self.register."
        )


def lost_in(checkpoint: Checkpoint, trainer: TrainerProtocol) -> list[str]:
    """List the rows that a checkpoint is known not to give back."""
    tree, ignored = checkpoint.tree(Attributes.name), scope_of(trainer).ignored
    return [path for path in (*tree["lost"], *tree["unread"]) if not is_ignored(path, ignored)]
