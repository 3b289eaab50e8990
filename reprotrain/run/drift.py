"""Whether a run may go on after its code or its environment has changed.

A new version of a package, or another CPU, changes the bits in some runs and not in others. To
refuse them all would lock users out, and to accept them all would let a run drift in silence. So
the first steps are computed again, and the journal decides.
"""

import contextlib
import itertools

from ..errors import ReprotrainError
from ..log import log
from ..storage import journal
from ..storage.changes import changes_between, listed
from ..storage.manifest import Drift, Environment, Manifest, time_stamp
from ..training.events import Stepped
from ..training.state import State
from . import provenance
from .history import History
from .identity import WAYS_ON

_RECHECKED = 3  # steps that are computed again after the environment has changed


def classes_of(state: State) -> dict[str, dict[str, str]]:
    return {
        "trainer": provenance.class_digests([type(state.trainer)]),
        "model": provenance.class_digests(map(type, state.model.modules())),
    }


def check_drift(manifest: Manifest, state: State, now: Environment, history: History) -> None:
    """Refuse to go on to other bits, unless drift is allowed. Bring the manifest up to date."""
    classes, path = classes_of(state), history.folder.path
    edited, changes = _edited_classes(manifest, classes), _changes(manifest.environment, now)
    # The initial state shows what no source does: globals, files, the clock.
    comparable = not edited and not manifest.drift
    if (
        comparable
        and history.stored_state(0).capture().fingerprint() != manifest.initial_fingerprint
    ):
        changes.append("the initial state")
    fault = None
    if edited:
        fault = f"The code has changed since {path} was trained:\n{listed(edited)}"
    elif changes:
        log.info(f"Changed since this run was last opened:\n{listed(changes)}")
        if reason := _recheck(history, state.progress.step):
            fault = f"{path} cannot go on to the same bits: {reason}. Changed:\n{listed(changes)}"
        else:
            log.info("The first recorded steps give the same bits here, so the run goes on.")
    if changes:
        manifest.test_digest = None  # so that the final test is made again too
    if fault and not state.config.run.allow_drift:
        raise ReprotrainError(
            f"{fault}\n{WAYS_ON} run.allow_drift=true goes on anyway, as an inexact run."
        )
    if fault:
        log.warning(
            f"{fault}\nGoing on, as run.allow_drift is set. The run is now labelled inexact."
        )
        drift = Drift(step=state.progress.step, time=time_stamp(), changes=edited + changes)
        manifest.drift.append(drift)
    # Another task has other layers, and another start may import other modules: keep them all.
    manifest.classes = classes | {"model": manifest.classes["model"] | classes["model"]}
    manifest.environment = Environment(**vars(now) | {"code": manifest.environment.code | now.code})


def _edited_classes(manifest: Manifest, classes: dict[str, dict[str, str]]) -> list[str]:
    changes = changes_between(manifest.classes["trainer"], classes["trainer"])
    changes += changes_between(manifest.classes["model"], classes["model"], shared_only=True)
    return [f"the source of {change.key}" for change in changes]


def _changes(before: Environment, now: Environment) -> list[str]:
    modules = changes_between(before.code, now.code, shared_only=True)
    others = changes_between(vars(before) | {"code": {}}, vars(now) | {"code": {}})
    return [*(f"the module {change.key}" for change in modules), *map(str, others)]


def _recheck(history: History, steps_made: int) -> str | None:
    """Compute the first steps again. Return what speaks against going on, if anything."""
    count, path = min(steps_made, _RECHECKED), history.folder.journal
    if len(list(itertools.islice(journal.read(path), count))) < count:
        return "its journal lacks the steps to check against"
    with contextlib.closing(history.replay(history.stored_state(0), count)) as events:
        steps = (event for event in events if isinstance(event, Stepped))
        lines = {s.result.record["step"]: s.line for s in itertools.islice(steps, count)}
    step = journal.first_difference(path, lines)
    return None if step is None else f"step {step}, computed again, differs from the journal"
