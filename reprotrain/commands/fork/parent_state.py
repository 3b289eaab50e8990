"""The parent's side of a fork: its state after a step, as its own program computes it."""

from pathlib import Path
from typing import Any, NamedTuple

from ...determinism.flags import deterministic_mode
from ...errors import ReprotrainError
from ...rebuild.trainers import Factory, header_of
from ...run.changes import changed_rows, other_arithmetic
from ...run.history import History
from ...run.resume import whole_before
from ...state.attributes import Attributes
from ...state.best import best_of
from ...state.progress import Progress
from ...storage.checkpoint import Checkpoint, name_of
from ...storage.differences import listed
from ...storage.folder import RunFolder
from ...storage.rows import is_opaque
from ...storage.saver import write_checkpoint
from ...training import building
from ..replay import reopened, run_trainer
from .optimizer_changes import Built, as_built, planned_length


class Point(NamedTuple):
    state: Path  # a checkpoint
    best: list[Path]  # those of earlier steps, which the fork may yet go back to
    built: Built
    length: int  # of the task, as the parent's program plans it


def point_of(
    folder: RunFolder, step: int, scratch: Path, factory: Factory | None, settings: dict[str, Any]
) -> Point:
    """A state that has no checkpoint is replayed, and written to `scratch`."""
    trainer = run_trainer(folder, factory, settings)
    with deterministic_mode(trainer.config.trainer, trainer.device):
        history, description = reopened(trainer, folder)
        is_comparable = not other_arithmetic(history.manifest, trainer)
        rows = changed_rows(history.manifest, description) if is_comparable else []
        # The initial weights follow the machine, and an opaque row is refused below.
        if rows := [
            r
            for r in rows
            if not (r.startswith("the initial ") or is_opaque(description.inventory.get(r)))
        ]:
            raise ReprotrainError(
                f"{folder.path} cannot be forked: the program at hand is not the one that made it. "
                f"These differ:\n{listed(rows)}\n"
                "Call reprotrain.fork from the program that trained it, as it was then."
            )
        state = _checkpoint_at(history, step, scratch)
        # A resume brings back by a replay what was not saved. A fork has no such steps of its own.
        if lost := state.tree(Attributes.name)["lost"]:
            raise ReprotrainError(
                f"{folder.path} cannot be forked: training changes {', '.join(lost)}, which no "
                "checkpoint holds. Declare that with self.register."
            )
        validations = Progress.from_plain(state.progress()).task_validations(trainer.config)
        candidates = validations, [each for each in validations if not each["extra"]]
        steps = {best["step"] for c in candidates if (best := best_of(trainer.config, c))}
        earlier = [_checkpoint_at(history, each, scratch).path for each in sorted(steps - {step})]
        with history.rehearsal():
            blank = building.blank_state(trainer, state)
            length = planned_length(blank, history.data)
            return Point(state.path, earlier, as_built(blank), length)


def _checkpoint_at(history: History, step: int, scratch: Path) -> Checkpoint:
    start = history.checkpoint_before(step)
    if start and start.path.name == name_of(step) and not start.tree(Attributes.name)["unread"]:
        return start
    with history.rehearsal():
        state = history.own_state(whole_before(history, step))
        for _ in history.replay(state, step):
            pass
        snapshot = state.complete(state.capture())
        snapshot.notes |= header_of(state.trainer)
        write_checkpoint(scratch / name_of(step), snapshot)
    return Checkpoint(scratch / name_of(step))
