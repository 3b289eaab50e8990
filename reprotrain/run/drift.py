"""Whether a run may go on after its code or its environment has changed.

A new version of a package, or another CPU, changes the bits in some runs and not in others. To
refuse them all would lock users out, and to accept them all would let a run drift in silence. So
some steps are computed again (`recheck.py`), and the journal decides: one always, and more after a
change.
"""

from ..errors import ReprotrainError
from ..log import log
from ..storage import journal
from ..storage.changes import changes_between, listed
from ..storage.limits import limits_of
from ..storage.manifest import Drift, Environment, Manifest, time_stamp
from ..training.progress import Progress
from ..training.state import State
from . import provenance, recheck
from .history import History
from .identity import WAYS_ON

_FIRST_STEPS = 3  # that are computed again after the environment has changed
_UNRECORDED = (
    "something that is not recorded, such as an object that an attribute holds, a global or a "
    "file. If nothing was changed, the program does not repeat, and `verify RUN` says why"
)


def classes_of(state: State) -> dict[str, dict[str, str]]:
    return {
        "trainer": provenance.class_digests([type(state.trainer)]),
        "model": provenance.class_digests(map(type, state.model.modules())),
    }


def check_drift(manifest: Manifest, state: State, now: Environment, history: History) -> None:
    """Refuse to go on to other bits, unless drift is allowed. Bring the manifest up to date."""
    classes = classes_of(state)
    edited, changes = _edited_classes(manifest, classes), _changes(manifest.environment, now)
    fault: str | None
    if edited:
        fault = f"The code has changed since {history.folder.path} was trained:\n{listed(edited)}"
    else:
        fault, changes = _recheck(manifest, state.progress, history, changes)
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


def _recheck(
    manifest: Manifest, progress: Progress, history: History, changes: list[str]
) -> tuple[str | None, list[str]]:
    """Return why the run cannot go on, if it cannot, and all that is found to have changed."""
    is_exact = not manifest.drift  # otherwise its beginning is known to come out differently
    if not changes and not is_exact:
        return None, []
    untrained = history.stored_state(0)
    # The initial state shows what no source does: globals, files, the clock.
    if is_exact and untrained.capture().fingerprint() != manifest.initial_fingerprint:
        changes = [*changes, "the initial state"]
    if changes:
        log.info(f"Changed since this run was last opened:\n{listed(changes)}")
        reason = recheck.first_steps(history, untrained, min(progress.step, _FIRST_STEPS))
        if _is_fully_rechecked(manifest, history):
            reason = reason or recheck.later_steps(history, progress)
            reason = reason or recheck.last_validation(history, progress)
        if not reason:
            log.info(
                "The steps that were computed again give the same bits here, so the run goes on."
            )
    else:
        has_a_step = progress.step and any(journal.read(history.folder.journal))
        rechecks = has_a_step and _is_fully_rechecked(manifest, history)
        reason = recheck.first_steps(history, untrained, 1) if rechecks else None
        changes = [_UNRECORDED] if reason else []
    if not reason:
        return None, changes
    fault = f"{history.folder.path} cannot go on to the same bits: {reason}."
    return f"{fault} Changed:\n{listed(changes)}", changes


def _is_fully_rechecked(manifest: Manifest, history: History) -> bool:
    """Not if the run was extended and its code reads the limits: its past had other ones."""
    extended = limits_of(history.trainer.config.trainer) != manifest.plan
    reads_limits = extended and provenance.reads_limits(type(history.trainer))
    return manifest.always_rechecked and not reads_limits


def _edited_classes(manifest: Manifest, classes: dict[str, dict[str, str]]) -> list[str]:
    changes = changes_between(manifest.classes["trainer"], classes["trainer"])
    changes += changes_between(manifest.classes["model"], classes["model"], shared_only=True)
    return [f"the source of {change.key}" for change in changes]


def _changes(before: Environment, now: Environment) -> list[str]:
    modules = changes_between(before.code, now.code, shared_only=True)
    others = changes_between(vars(before) | {"code": {}}, vars(now) | {"code": {}})
    return [*(f"the module {change.key}" for change in modules), *map(str, others)]
