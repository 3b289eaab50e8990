"""The parent's side of a fork: its state after a step, as its own program computes it."""

from pathlib import Path
from typing import Any, NamedTuple

from ...determinism.flags import deterministic_mode
from ...errors import ReprotrainError
from ...run.changes import Changes, Present
from ...run.history import History
from ...run.rebuild import Factory, header_of
from ...run.recheck import Mismatch, Recheck
from ...storage.changes import listed
from ...storage.checkpoint import Checkpoint, name_of
from ...storage.folder import RunFolder
from ...storage.manifest import Manifest
from ...storage.saver import write_checkpoint
from ...training import building, selection
from ...training.attributes import stored_list
from ...training.events import Stepped
from ...training.progress import Progress
from ...training.witness import witness_of
from ..replay import reopened, run_trainer
from .built import Built, as_built, planned_length


class Point(NamedTuple):
    state: Path  # a checkpoint
    best: list[Path]  # those of earlier steps, which the fork may yet go back to
    built: Built
    length: int  # of the task, as the parent's program plans it
    warning: str | None


def point_of(
    folder: RunFolder, step: int, scratch: Path, factory: Factory | None, settings: dict[str, Any]
) -> Point:
    """A state that has no checkpoint is replayed, and written to `scratch`."""
    trainer = run_trainer(folder, factory, settings)
    with deterministic_mode(trainer.config.trainer, trainer.device):
        history, description = reopened(trainer, folder)
        start = history.checkpoint_before(step)
        with history.rehearsal():
            blank = building.blank_state(trainer, start) if start else history.own_state(None)
            manifest = _as_imported(folder.existing_manifest(), type(trainer).__module__)
            changes = Present(blank, description).changes_since(manifest)
        if changes.edits or changes.data:
            _refuse(
                folder,
                "the program at hand is not the one that made it",
                changes.edits + changes.data,
            )
        state = _checkpoint_at(history, step, scratch)
        _check_whole(history, state)
        warning = _check_witness(history, state, changes)
        validations = Progress.from_plain(state.progress()).task_validations(trainer.config)
        candidates = validations, [each for each in validations if not each["extra"]]
        steps = {best["step"] for c in candidates if (best := selection.best(trainer.config, c))}
        earlier = [_checkpoint_at(history, each, scratch).path for each in sorted(steps - {step})]
        with history.rehearsal():
            blank = building.blank_state(trainer, state)
            length = planned_length(blank, history.data, history.plan)
            return Point(state.path, earlier, as_built(blank), length, warning)


def _check_witness(history: History, checkpoint: Checkpoint, changes: Changes) -> str | None:
    """The script's own block may have set a global, say, which importing it does not."""
    try:
        Recheck(history, history.folder.existing_manifest(), checkpoint).from_checkpoint(
            checkpoint, 0
        )
    except Mismatch as mismatch:
        if changes.doubtful or not changes.others:
            _refuse(history.folder, str(mismatch), changes.doubtful)
        others = listed(changes.others)
        return f"The parent itself would go on with other bits here. These differ:\n{others}"
    doubtful = listed(changes.doubtful)
    return f"These are not as the parent had them:\n{doubtful}" if doubtful else None


def _as_imported(manifest: Manifest, module: str) -> Manifest:
    """A script's globals were recorded as those of `__main__`."""
    if manifest.program is not None and manifest.trainer["class"]["module"] == "__main__":
        values = manifest.program.values.items()
        manifest.program.values = {k.replace("__main__.", f"{module}."): v for k, v in values}
    return manifest


def _refuse(folder: RunFolder, finding: str, changes: list[str]) -> None:
    raise ReprotrainError(
        f"{folder.path} cannot be forked: {finding}.\n{listed(changes)}\n"
        "Call reprotrain.fork from the program that trained it, as it was then."
    )


def _checkpoint_at(history: History, step: int, scratch: Path) -> Checkpoint:
    start = history.checkpoint_before(step)
    if start is not None and start.path.name == name_of(step):
        return start
    with history.rehearsal():
        state = history.own_state(start)
        events = history.replay(state, step)
        history.check({e.result.record["step"]: e.line for e in events if isinstance(e, Stepped)})
        snapshot = state.complete(state.capture())
        witness = witness_of(state, history.data).witness
        snapshot.notes |= header_of(state.trainer) | {"witness": witness}
        write_checkpoint(scratch / name_of(step), snapshot)
    return Checkpoint(scratch / name_of(step))


def _check_whole(history: History, checkpoint: Checkpoint) -> None:
    """A resume brings back by a replay what was not saved. A fork has no such steps of its own."""
    lost = [*stored_list(checkpoint, "unsaved"), *stored_list(checkpoint, "missing")]
    if not lost and (shared := stored_list(checkpoint, "shared")):
        with history.rehearsal():
            now = witness_of(history.own_state(checkpoint), history.data).witness
        lost = shared if now != checkpoint.state["witness"] else []
    if lost:
        raise ReprotrainError(
            f"{history.folder.path} cannot be forked: training changes {', '.join(lost)}, which no "
            "checkpoint holds. Declare that with self.register."
        )
