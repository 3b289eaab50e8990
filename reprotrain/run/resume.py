"""A resume brings back a stored run's state, for a program that is known to be the run's own.

The same program, inputs and state give the same future. So the newest checkpoint is loaded, and the
inventory is compared with the one that it was saved with. If they are equal, nothing is computed.
If the checkpoint has lost something, the steps since the nearest point that gives it back are
replayed, however many they are.
"""

from typing import Any

from ..errors import ReprotrainError
from ..log import log
from ..program.user_calls import scope_of
from ..state.attributes import Attributes
from ..state.cached_calls import CachedCalls
from ..state.progress import Progress
from ..state.state import State
from ..storage.checkpoint import Checkpoint, Damaged
from ..storage.folder import RunFolder
from ..storage.journal import Divergence
from ..storage.manifest import Manifest
from ..storage.rows import is_ignored
from ..training import building
from .comparison import Diverged
from .history import History, lost_in
from .identity import Description

_SAMPLE = 3  # steps that must repeat after a change of platform


def resume(history: History, newest: Checkpoint, description: Description) -> State:
    """Return the state that a checkpoint was saved from, or raise `Diverged`."""
    if newest.state["step"] <= history.manifest.drifted_at:
        return as_stored(newest, description, drifts=True)  # another program's: nothing to compare
    _back_up(newest, description)
    lacking = lost_in(newest, history.trainer)
    if not lacking:
        try:
            state = as_stored(newest, description)
            lacking = state.part(CachedCalls).refill(state, newest)
            lacking += state.part(Attributes).differences(state, newest)
            if not lacking:
                return state
        except Damaged:
            raise
        except ReprotrainError as error:
            lacking = [f"all that the program needs ({error})"]
    *nearer, last = history.starts_for(newest)
    for start in nearer:
        try:
            return _replayed(history, start, newest, description, lacking)
        except Exception:  # a step may fail for want of what this start has lost too
            continue
    return _replayed(history, last, newest, description, lacking)


def as_stored(checkpoint: Checkpoint, description: Description, drifts: bool = False) -> State:
    """Load a checkpoint, and compare nothing."""
    untrained = description.untrained_state(will_train=False)
    _back_up(checkpoint, description)
    return building.reloaded_state(untrained, checkpoint, description.data, drifts)


def check_last_steps(
    description: Description, folder: RunFolder, manifest: Manifest, newest: Checkpoint
) -> Divergence | None:
    """Repeat a few steps from the checkpoint before the newest. Return where they differ."""
    history = History(description.trainer, description.data, folder, manifest)
    step = newest.state["step"]
    if step > history.first_step:
        start = history.whole_before(step)
        state = as_stored(start, description) if start else description.untrained_state()
        try:
            for _ in history.replay(state, min(step, state.progress.step + _SAMPLE)):
                pass
        except Diverged as error:
            return error.divergence
    return None


def _replayed(
    history: History,
    start: Checkpoint | None,
    newest: Checkpoint,
    description: Description,
    lacking: list[str],
) -> State:
    state = as_stored(start, description) if start else description.untrained_state()
    description.check_unspent()
    forgotten = state.part(CachedCalls).refill(state, start) if start else []
    if forgotten and state.progress.step > history.first_step:
        raise Diverged(Divergence(state.progress.step, f"the state ({', '.join(forgotten)})"))
    goal, first = Progress.from_plain(newest.progress()), state.progress.step
    is_extended = goal.reopen(state.config)
    log.info(
        f"{newest.path.name} lacks {', '.join(lacking)}. "
        f"Steps {first + 1} to {goal.step} are replayed to bring that back."
    )
    for _ in history.replay(state, goal.step):
        if _place(state.progress) == _place(goal):
            break
    # An extended run has taken back what its extensions made at its former end.
    taken_back = {part.name for part in state.extensions if is_extended}
    digests = state.capture().digests().items()
    other = [k for k, each in digests if k not in taken_back and each != newest.state["digests"][k]]
    # A start that was known to lack nothing needs no check. Other rows may hold what was timed.
    trainer = history.trainer
    is_trusted = start is None or (lost_in(newest, trainer) and not lost_in(start, trainer))
    rows = state.part(Attributes).differences(state, newest)  # which notes what is not new
    if not is_trusted and first > history.first_step:
        other += [path for path in rows if is_ignored(path, lacking)]
    if other:
        raise Diverged(Divergence(goal.step, f"the state ({', '.join(other)})"))
    vars(state.progress).update(vars(goal))  # with its metrics as they were first measured
    return state


def _back_up(checkpoint: Checkpoint, description: Description) -> None:
    """Copy the untrained values that a checkpoint will overwrite, in case a replay needs them."""
    paths = [entry["path"] for entry in checkpoint.tree(Attributes.name)["changed"]]
    scope_of(description.trainer).backup.copy(paths)


def _place(progress: Progress) -> tuple[Any, ...]:
    validated = progress.validations[-1]["step"] if progress.validations else None
    return progress.step, progress.epoch, progress.phase, validated == progress.step
