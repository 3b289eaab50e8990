"""`manifest.json`, and the checks that keep a run from going on as something else."""

import datetime
import itertools
import sys
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import ReprotrainError
from ..log import log
from ..settings import to_plain
from ..storage import identity, journal, provenance
from ..storage.checkpoint import FORMAT
from ..storage.files import replace_json
from ..storage.folder import RunFolder
from .history import FirstSteps, History
from .parent import has_other_terms
from .progress import Progress
from .state import State
from .survey import Survey

_RECHECKED = 3  # steps that are computed again after the surroundings have changed
_WAYS = "To go on, undo the change. For a new run, choose another run.dir or delete this one."


def classes_of(state: State) -> dict[str, dict[str, str]]:
    return {
        "trainer": provenance.class_digests([type(state.trainer)]),
        "model": provenance.class_digests(map(type, state.model.modules())),
    }


def create(state: State, found: Survey) -> dict[str, Any]:
    limits = identity.limits_of(state.config.trainer)
    parent = found.parent and {
        "run": str(state.config.trainer.init_from),
        "step": found.parent.state["step"],
        "fingerprint": found.parent.fingerprint,
    }
    untrained = state.capture()
    source = getattr(sys.modules.get(type(state.trainer).__module__), "__file__", None)
    return {
        "format": FORMAT,
        **found.constants.notes,
        "identity": found.identity,
        "plan": limits,  # as created: the schedule keeps this length
        "limits": limits,
        "data": found.data,
        "parent": parent,
        "initial_fingerprint": untrained.fingerprint(),
        "initial_digests": untrained.digests(),
        "classes": classes_of(state),
        "surroundings": found.surroundings,
        "git_commit": provenance.git_commit(source),
        "starts": [],
        "drift": [],
    }


def check_identity(
    folder: RunFolder, manifest: dict[str, Any], config: Config, found: Survey, progress: Progress
) -> None:
    stored, now = manifest["identity"], found.identity
    # A setting that a later release added changes nothing at its default.
    settings = {
        k: v for k, v in identity.settings_of(type(config)()).items() if k in now["settings"]
    }
    changes = identity.differences(settings | stored["settings"], now["settings"])
    changes += identity.differences(stored["attributes"], now["attributes"], "self.")
    rest = ("data", "assets", "parent")
    changes += identity.differences({k: stored[k] for k in rest}, {k: now[k] for k in rest})
    if has_other_terms(folder, found.parent):
        changes.append("parent: the same weights, with other EWC terms")
    limits = identity.limits_of(config.trainer)
    rewrites_tasks = progress.task > 0 and limits["epochs"] != manifest["limits"]["epochs"]
    if identity.lowered(manifest["limits"], limits) or rewrites_tasks:
        rule = (
            " (fixed once the second task has begun)"
            if rewrites_tasks
            else " (limits may only be raised)"
        )
        changes += [c + rule for c in identity.differences(manifest["limits"], limits, "trainer.")]
    if changes:
        raise ReprotrainError(
            f"{folder.path} holds a run with other settings or data:\n{_listed(changes)}\n{_WAYS} "
            "trainer.init_from starts a new run from this one's weights."
        )


def check_drift(manifest: dict[str, Any], state: State, found: Survey, history: History) -> None:
    """Refuse stale results, unless the first steps still give the same bits or drift is allowed."""
    folder, classes = history.folder, classes_of(state)
    edited = [
        f"the source of {change.partition(':')[0]}"
        for kind, digests in classes.items()
        for change in identity.differences(
            manifest["classes"][kind], digests, shared_only=kind == "model"
        )
    ]
    before, now = manifest["surroundings"], found.surroundings
    changes = [
        f"the module {change.partition(':')[0]}"
        for change in identity.differences(before["code"], now["code"], shared_only=True)
    ]
    for key in ("attributes", "paths", "packages", "hardware"):
        changes += identity.differences(before[key], now[key], f"{key}.")
    # The initial state shows what no source does: globals, files, the clock.
    comparable = not edited and not manifest["drift"]
    if comparable and history.start(0).capture().fingerprint() != manifest["initial_fingerprint"]:
        changes.append("the initial state")
    fault = None
    if edited:
        fault = f"The code has changed since {folder.path} was trained:\n{_listed(edited)}"
    elif changes:
        log.info(f"Changed since this run was last opened:\n{_listed(changes)}")
        if reason := _recheck(history, state.progress.step):
            fault = (
                f"{folder.path} cannot go on to the same bits: {reason}. "
                f"Changed:\n{_listed(changes)}"
            )
        else:
            log.info("The first recorded steps give the same bits here, so the run goes on.")
    if fault and not state.config.run.allow_drift:
        raise ReprotrainError(
            f"{fault}\n{_WAYS} run.allow_drift=true goes on anyway, as an inexact run."
        )
    if fault:
        log.warning(
            f"{fault}\nGoing on, as run.allow_drift is set. The run is now labelled inexact."
        )
        manifest["drift"].append(
            {"step": state.progress.step, "time": _now(), "changes": edited + changes}
        )
    manifest["classes"] = {**classes, "model": manifest["classes"]["model"] | classes["model"]}
    manifest["surroundings"] = {**now, "code": before["code"] | now["code"]}


def _recheck(history: History, step: int) -> str | None:
    last = min(step, _RECHECKED)
    if len(list(itertools.islice(journal.read(history.folder.journal), last))) < last:
        return "its journal lacks the steps to check against"
    replay = FirstSteps(history.start(0), last)
    history.advance(replay)
    differs = history.first_difference(replay.lines)
    return None if differs is None else f"step {differs}, computed again, differs from the journal"


def note_start(folder: RunFolder, manifest: dict[str, Any], state: State, procs: int) -> None:
    config, limits = state.config, identity.limits_of(state.config.trainer)
    if limits != manifest["plan"]:
        log.info(
            f"This run is extended ({'; '.join(identity.differences(manifest['plan'], limits))}). "
            "Its schedule keeps the length that it was created with, "
            f"{state.progress.horizon} steps."
        )
    manifest["limits"], manifest["config"] = limits, to_plain(config)
    start = {
        "time": _now(),
        "step": state.progress.step,
        "procs": procs,
        "device": str(state.device),
    }
    manifest["starts"].append({**start, "command": sys.orig_argv, "directory": str(Path.cwd())})
    replace_json(folder.manifest, manifest)


def _listed(changes: list[str]) -> str:
    return "\n".join(f"  {change}" for change in changes)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
