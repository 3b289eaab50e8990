"""Opening a run decides whether the program at hand may go on with what a folder holds.

    all is equal                   it goes on, or is served. None of the user's steps is run
    the state is not               `resume.py` replays what the checkpoint has lost
    only the platform differs      it goes on if the last steps repeat
    the program differs            `recheck.py` trains it again if that is cheap, and else we ask

A command that is refused must cost nothing. So the order is fixed: take the lock, make every check,
load the state, and only then write.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from .. import slices
from ..errors import ReprotrainError
from ..program.user_calls import scope_of
from ..rebuild import provenance
from ..state.attributes import Attributes
from ..state.progress import Progress
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.differences import changes_between, listed
from ..storage.folder import InUse, RunFolder
from ..storage.manifest import Manifest
from ..storage.rows import is_ignored, is_opaque
from . import changes
from .comparison import Diverged
from .history import History, lost_in
from .identity import Description, arithmetic_of, new_manifest
from .init_from import keep_parent
from .naming import choose_folder, new_folder
from .open_run import Run, Stored
from .recheck import Recheck
from .refusals import IGNORE, RECHECK, UNSEEN, AnotherRun, ProgramDiffers, changes_at, note_drift
from .resume import as_stored, check_last_steps, resume

T = TypeVar("T")
SHORT = 60.0  # seconds. A run that has taken less is rechecked without being asked


def open_run(description: Description, read_only: bool) -> Run:
    """Open the run on process 0. Unless it is `read_only`, the caller must close `Run.lock`."""
    folder = choose_folder(description)
    try:
        return _open(folder, description, read_only)
    except InUse:  # the next experiment need not wait for the last
        is_default, manifest = not description.trainer.config.run.dir, folder.read_manifest()
        if not (is_default and manifest and changes.program_changes(folder, manifest, description)):
            raise
    return _open(new_folder(description), description, read_only)


def follow_run(description: Description, stored: Stored) -> Run:
    """Build, on another process, the state that process 0 has."""
    folder, manifest, newest, recheck = stored
    if description.opened is not None:
        state, description.opened = description.opened, None
    elif newest is None:
        state = description.untrained_state()
    elif newest.path.exists():
        state = _resumed(description, folder, manifest, newest, read_only=False)
    else:
        raise ReprotrainError(f"A process cannot see {newest.path}. All hosts must share run.dir.")
    return Run(folder, manifest, newest, state, description.data, recheck)


def take_part(description: Description, asked: dict[int, Any]) -> Any:
    """Do what process 0 asks for in `_by_all`. It alone decides what follows if steps differ."""
    (work, arguments), description.opened = asked[0], None
    try:
        description.opened = work(description, *arguments)
    except Diverged as error:
        return error
    return None


def _by_all(work: Callable[..., T], description: Description, *arguments: Any) -> T:
    """Call a function that makes a state. A sliced one takes all processes."""
    if not (mesh := slices.current()):
        return work(description, *arguments)
    if error := mesh.group.ask("open", (work, arguments)):
        raise error
    made, description.opened = description.opened, None
    return cast(T, made)


def _open(folder: RunFolder, description: Description, read_only: bool) -> Run:
    with contextlib.ExitStack() as lock:
        if not read_only:
            lock.enter_context(folder.locked())
        stored = folder.read_manifest()
        newest, damaged = folder.newest() if stored else (None, [])
        if stored is None or newest is None:  # nothing is stored that a change could spoil
            run = _begin(folder, description, stored)
        else:
            changes.check_settings(folder, stored, description)
            run = _reopen(folder, stored, newest, description, read_only)
        if not read_only:
            folder.tidy(damaged)
            run.prune()
            if run.newest is None:
                run.folder.inputs.unlink(missing_ok=True)
            if run.manifest != run.folder.read_manifest():
                run.folder.write_manifest(run.manifest)
            if description.parent is not None:
                keep_parent(description.parent, run.folder)
        run.lock = lock.pop_all()
        return run


def _begin(folder: RunFolder, description: Description, stored: Manifest | None) -> Run:
    manifest = new_manifest(description)
    if stored is not None:
        is_fork = stored.identity == description.identity  # at step 0
        manifest.starts, manifest.lineage = stored.starts, stored.lineage if is_fork else []
    scope_of(description.trainer).inputs.hold(description.held_paths)
    return Run(folder, manifest, None, _by_all(_state_of, description, None), description.data)


def _reopen(
    folder: RunFolder,
    manifest: Manifest,
    newest: Checkpoint,
    description: Description,
    read_only: bool,
) -> Run:
    """Apply the table at the top of this file."""
    trainer, rule = description.trainer, description.trainer.config.run
    rows, platform = changes.program_changes(folder, manifest, description), []
    is_finished = Progress.from_plain(newest.progress()).finished(trainer.config)
    is_short = newest.state["seconds"] is not None and newest.state["seconds"] < SHORT
    must_recheck = rule.recheck == "all"
    if not (rows or read_only or must_recheck):
        platform = changes.platform_changes(manifest, description)
        if unknown := _only_training_shows(manifest, newest, description):
            rows, must_recheck = (unknown, False) if rule.allow_drift else ([], True)
        elif platform and is_short and not (manifest.drift or rule.allow_drift):
            rows = platform
        elif platform and not lost_in(newest, trainer):  # or those steps are replayed anyway
            divergence = _by_all(check_last_steps, description, folder, manifest, newest)
            rows = [*platform, f"and so does {divergence}"] if divergence else []

    is_cheap = is_short or (is_finished and rule.dir is None)
    if not read_only and (must_recheck or (rows and is_cheap and not rule.allow_drift)):
        return _rechecked(Recheck(folder, manifest, newest, rows), description)
    if rows and rule.allow_drift:
        _drift(folder, manifest, newest, description, rows)
    elif rows and read_only and rule.dir is None:
        return _begin(new_folder(description), description, None)
    elif rows:
        finding = f"has {newest.state['step']:,} steps, which this program may not compute"
        raise ProgramDiffers(folder, finding, rows, RECHECK, IGNORE)
    elif platform:
        manifest.accepted.append(changes_at(newest.state["step"], platform))
    manifest.inventory = description.inventory | manifest.inventory  # with any added metric
    return _go_on(folder, manifest, newest, description, read_only, not (rows or rule.allow_drift))


def _go_on(
    folder: RunFolder,
    manifest: Manifest,
    newest: Checkpoint,
    description: Description,
    read_only: bool,
    is_unchanged: bool,
) -> Run:
    inputs = scope_of(description.trainer).inputs
    for old, new in changes.inputs_then_and_now(folder, manifest, description):
        inputs.known[new.name] = new
        inputs.unsaved += [new] if new != old else []
    try:
        state = _by_all(_resumed, description, folder, manifest, newest, read_only)
    except Diverged as error:
        if not description.trainer.config.run.allow_drift:
            raise ProgramDiffers(folder, UNSEEN.format(error.divergence), [], RECHECK) from None
        _drift(folder, manifest, newest, description, [str(error.divergence)])
        state, is_unchanged = _by_all(_state_of, description, newest, True), False
    packages = provenance.versions_of(manifest.environment.packages)
    manifest.environment = replace(description.environment, packages=packages)
    return Run(folder, manifest, newest, state, description.data, is_unchanged=is_unchanged)


def _state_of(description: Description, start: Checkpoint | None, drifts: bool = False) -> State:
    state = as_stored(start, description, drifts) if start else description.untrained_state()
    state.reopen()
    return state


def _resumed(
    description: Description,
    folder: RunFolder,
    manifest: Manifest,
    newest: Checkpoint,
    read_only: bool,
) -> State:
    """Bring back the state. A run that will compute nothing more needs nothing that was lost."""
    history = History(description.trainer, description.data, folder, manifest)
    config, state = description.trainer.config, None
    is_finished = Progress.from_plain(newest.progress()).finished(config)
    if read_only or (is_finished and history.manifest.test_digest):
        with contextlib.suppress(ReprotrainError) if not read_only else contextlib.nullcontext():
            state = as_stored(newest, description)
    state = state or resume(history, newest, description)
    state.reopen()
    return state


def _only_training_shows(
    manifest: Manifest, newest: Checkpoint, description: Description
) -> list[str]:
    """List the rows that neither a comparison nor a replay without the user's loop answers for."""
    if manifest.drift and newest.state["step"] <= manifest.drifted_at:
        return []
    tree, ignored = newest.tree(Attributes.name), scope_of(description.trainer).ignored
    steered = lost_in(newest, description.trainer) if tree["by_loop"] else []
    opaque = [path for path, each in description.inventory.items() if is_opaque(each)]
    return [path for path in (*opaque, *steered, *tree["by_both"]) if not is_ignored(path, ignored)]


def _rechecked(recheck: Recheck, description: Description) -> Run:
    """Open the run that trains the stored one again: from the seed, or from where it was forked."""
    hidden, manifest, origin = recheck.begin(description)
    state = _by_all(_state_of, description, origin)
    scope_of(description.trainer).inputs.hold(description.held_paths)
    data = description.data
    return Run(hidden, manifest, origin, state, data, recheck, agreed_until=recheck.step)


def _drift(
    folder: RunFolder,
    manifest: Manifest,
    newest: Checkpoint,
    description: Description,
    rows: list[str],
) -> None:
    """Make the program at hand the run's own from here on, as `run.allow_drift` asks."""
    if assets := changes_between(manifest.identity.assets, description.identity.assets, "assets."):
        raise AnotherRun(f"{folder.path} has a model for other assets:\n{listed(assets)}")
    note_drift(manifest, newest.state["step"], rows)
    manifest.identity, manifest.data = description.identity, description.splits
    manifest.inventory = description.inventory
    manifest.arithmetic = arithmetic_of(description.trainer)
