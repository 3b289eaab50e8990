"""Opening a run: bringing a state to where the run's folder left it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from ..errors import ReprotrainError
from ..parts.team import Team
from ..settings import to_plain
from ..storage import identity
from ..storage.checkpoint import Checkpoint
from ..storage.files import replace_json
from ..storage.folder import RunFolder
from . import manifest
from .data import Data
from .history import History
from .parent import keep_parent
from .progress import Progress
from .state import State
from .survey import Survey, choose_folder


@dataclass
class Run:
    folder: RunFolder
    manifest: dict[str, Any]
    newest: Checkpoint | None


def open_run(
    state: State, data: Data, found: Survey, read_only: bool, resources: contextlib.ExitStack
) -> Run:
    """On process 0: take the lock, refuse what does not match, and only then write."""
    folder = choose_folder(state.trainer, found)
    if not read_only:
        resources.enter_context(folder.locked())
    stored = folder.read_manifest()
    newest, damaged = folder.newest() if stored else (None, [])
    if stored is None or newest is None:  # nothing is stored that a change could spoil
        state.begin(data, identity.limits_of(state.config.trainer), found.parent)
        state.parameters()
        earlier = {"starts": stored["starts"]} if stored else {}
        run = Run(folder, manifest.create(state, found) | earlier, None)
    else:
        run = Run(folder, stored, newest)
        state.move_to(Progress.from_plain(newest.progress()))
        manifest.check_identity(folder, stored, state.config, found, state.progress)
        state.build_model()
        manifest.check_drift(
            stored, state, found, History(state.trainer, data, folder, stored["plan"])
        )
        state.build_optimizer(state.progress.horizon)
        if not read_only:
            state.load(newest)
        state.reopen()
    if not read_only:
        if run.manifest != folder.read_manifest():
            replace_json(folder.manifest, run.manifest)
        folder.tidy(damaged)
        if found.parent is not None:
            keep_parent(found.parent, folder)
    return run


def follow_run(run: Run, state: State, data: Data, found: Survey) -> None:
    """On another process: build the state that process 0 has."""
    if run.newest is None:
        state.begin(data, run.manifest["plan"], found.parent)
    elif run.newest.path.exists():
        state.restore(run.newest)
        state.reopen()
    else:
        raise ReprotrainError(
            f"A process cannot see {run.newest.path}. All hosts must share run.dir."
        )


def check_same_run(team: Team, state: State, found: Survey) -> None:
    config = to_plain(state.config.trainer)
    limits = {f"trainer.{key}": config[key] for key in ("epochs", "max_steps")}
    where = {key: found.surroundings[key] for key in ("hardware", "packages")}
    check_agreement(
        team, {**found.identity, **limits, **({} if state.config.run.allow_drift else where)}
    )


def check_agreement(team: Team, mine: dict[str, Any]) -> None:
    first, *others = team.gather(mine)
    for rank, theirs in enumerate(others, 1):
        if changes := identity.differences(first, theirs):
            raise ReprotrainError(
                f"Process {rank} disagrees with process 0 (theirs on the right):\n  "
                + "\n  ".join(changes)
                + "\nAll processes need the same config, data and code, and the same hooks."
            )
