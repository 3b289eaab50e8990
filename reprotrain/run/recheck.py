"""Computing some of a stored run again, to see whether this program is still the one that made it.

No list of what may have changed is ever whole: an attribute that holds a loss module, a global, a
file. So we do not only ask what has changed, but whether the recorded bits still come out. Each
function returns what speaks against that, or None.
"""

import contextlib
import itertools

from ..parallel.group import Group
from ..storage import journal
from ..storage.checkpoint import list_checkpoints, spread_over, step_of
from ..storage.files import finite
from ..training.evaluation import evaluate
from ..training.events import Stepped
from ..training.progress import Progress
from ..training.protocol import overrides
from ..training.state import State
from .history import History

_CHECKPOINTS = 3  # that a step is computed from, spread over the run


def first_steps(history: History, untrained: State, count: int) -> str | None:
    if len(list(itertools.islice(journal.read(history.folder.journal), count))) < count:
        return "its journal lacks the steps to check against"
    return _steps_after(history, untrained, count)


def later_steps(history: History, progress: Progress) -> str | None:
    """A step from each of several checkpoints, for a change that acts only later in the run."""
    for step in spread_over(_saved_steps(history, progress.step - 1), _CHECKPOINTS):
        if reason := _steps_after(history, history.stored_state(step), 1):
            return reason
    return None


def last_validation(history: History, progress: Progress) -> str | None:
    """For a change that only validation sees. It needs a checkpoint of the scored state."""
    saved = _saved_steps(history, progress.step)
    scored = [validation for validation in progress.validations if validation["step"] in saved]
    # That hook comes between an epoch's validation and its checkpoint, and may change the state.
    if not scored or overrides(history.trainer, "on_epoch_end"):
        return None
    step, recorded = scored[-1]["step"], finite(scored[-1]["metrics"])
    state = history.state_at(step)
    if history.data.get(state.progress.task, "valid") is None:
        return None
    if finite(evaluate(state, history.data, "valid", Group())) != recorded:
        return f"the validation at step {step}, computed again, gives other scores"
    return None


def _saved_steps(history: History, last: int) -> list[int]:
    steps = map(step_of, list_checkpoints(history.folder.checkpoints))
    return sorted({step for step in steps if 0 < step <= last})


def _steps_after(history: History, state: State, count: int) -> str | None:
    with contextlib.closing(history.replay(state, state.progress.step + count)) as events:
        # Stop at the last step itself, which spares the validation that may follow it.
        steps = itertools.islice((event for event in events if isinstance(event, Stepped)), count)
        lines = {stepped.result.record["step"]: stepped.line for stepped in steps}
    step = journal.first_difference(history.folder.journal, lines)
    return None if step is None else f"step {step}, computed again, differs from the journal"
