"""Opening a run: deciding whether the program at hand may go on with what a folder holds.

    all is equal                   it goes on, or is served. None of the user's steps is run
    the state is not               `resume.py` replays what the checkpoint has lost
    only the platform differs      it goes on if the last steps repeat
    the program differs            `recheck.py` trains it again if that is cheap, and else we ask

A command that is refused must cost nothing. So the order is fixed: take the lock, make every check,
load the state, and only then write.
"""

import contextlib
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..data.datasets import Data
from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..log import log
from ..program.user_calls import scope_of
from ..rebuild import provenance
from ..rebuild.source_copy import keep_source
from ..rebuild.trainers import blueprint_of
from ..settings import to_plain
from ..state.attributes import Attributes
from ..state.best import maximizes
from ..state.progress import Progress
from ..state.state import State
from ..storage.checkpoint import FORMAT, Checkpoint
from ..storage.differences import changes_between, listed
from ..storage.folder import InUse, RunFolder
from ..storage.limits import limits_of
from ..storage.manifest import Drift, Manifest, Parent, Start, time_stamp
from ..storage.records import Records, read_records
from ..storage.rows import is_opaque
from . import changes
from .comparison import Diverged
from .history import History
from .identity import Description, arithmetic_of
from .init_from import keep_parent
from .naming import choose_folder, new_folder
from .recheck import Recheck
from .resume import as_stored, check_last_steps, lost_in, resume

QUICK = 60.0  # seconds. A run that has taken less is rechecked without being asked
RECHECK = "run.recheck=all trains all steps again, and goes on if they agree"
UNSEEN = (
    "cannot go on to the same bits. Its program seems the same, but parts from the record at {}. "
    "`python -m reprotrain verify` looks for the cause"
)
_MOST_SHOWN = 12


class ProgramDiffers(ReprotrainError):
    """A folder holds the run of another program."""

    def __init__(self, folder: RunFolder, finding: str, rows: list[str], *ways: str) -> None:
        more = [f"and {len(rows) - _MOST_SHOWN:,} more"] if len(rows) > _MOST_SHOWN else []
        shown = f" These differ:\n{listed(rows[:_MOST_SHOWN] + more)}" if rows else ""
        ways += (
            "run.allow_drift=true goes on from here, and marks the run as not exact",
            "`python -m reprotrain fork` goes on with the change, as a new run",
            "another run.dir starts a new run",
        )
        super().__init__(f"{folder.path} {finding}.{shown}\nThe ways on:\n{listed([*ways])}")


class Stored(NamedTuple):
    """What process 0 has found in the folder, and tells the others."""

    folder: RunFolder
    manifest: Manifest
    newest: Checkpoint | None
    recheck: Recheck | None


@dataclass
class Run:
    """An open run, on one process."""

    folder: RunFolder  # that it writes to
    manifest: Manifest
    newest: Checkpoint | None  # that the state was loaded from
    state: State
    data: Data
    recheck: Recheck | None = None  # while one is under way
    is_unchanged: bool = False  # so steps that a kill has left in the journal must come again
    agreed_until: int = 0  # the step up to which a recheck has found the stored run's bits
    lock: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def stored(self) -> Stored:
        return Stored(self.folder, self.manifest, self.newest, self.recheck)

    @property
    def home(self) -> RunFolder:
        """The folder that the user knows the run by."""
        return self.recheck.folder if self.recheck else self.folder

    def history(self, folder: RunFolder | None = None) -> History:
        return History(self.state.trainer, self.data, folder or self.folder, self.manifest)

    def records(self) -> Records:
        return read_records(self.folder, vars(self.state.progress))

    @property
    def finished(self) -> bool:
        return self.state.progress.finished(self.state.config)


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
    if newest is None:
        state = description.untrained_state()
    elif newest.path.exists():
        history = History(description.trainer, description.data, folder, manifest)
        state = _resumed(history, newest, description, read_only=False)
    else:
        raise ReprotrainError(f"A process cannot see {newest.path}. All hosts must share run.dir.")
    return Run(folder, manifest, newest, state, description.data, recheck)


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
    return Run(folder, manifest, None, description.untrained_state(), description.data)


def _reopen(
    folder: RunFolder,
    manifest: Manifest,
    newest: Checkpoint,
    description: Description,
    read_only: bool,
) -> Run:
    """Apply the table at the top of this file."""
    trainer, rule = description.trainer, description.trainer.config.run
    history = History(trainer, description.data, folder, manifest)
    rows, platform = changes.program_changes(folder, manifest, description), []
    is_finished = Progress.from_plain(newest.progress()).finished(trainer.config)
    is_quick = newest.state["seconds"] is not None and newest.state["seconds"] < QUICK
    is_cheap = is_quick or (is_finished and rule.dir is None)
    if not (rows or read_only or rule.recheck == "all"):
        platform = changes.platform_changes(manifest, description)
        if newest.state["step"] > history.drifted_at and _needs_all_steps(newest, description):
            return _recheck(folder, manifest, newest, description, [])
    if platform and is_quick and not (manifest.drift or rule.allow_drift):
        rows = platform
    elif platform and not lost_in(newest):  # or those steps are replayed anyway
        try:
            check_last_steps(history, newest, description)
        except Diverged as error:
            rows = [*platform, f"and so does {error.divergence}"]

    if rule.recheck == "all" and not read_only:
        return _recheck(folder, manifest, newest, description, rows)
    if rows and rule.allow_drift:
        _drift(folder, manifest, newest, description, rows)
    elif rows and read_only and rule.dir is None:
        return _begin(new_folder(description), description, None)
    elif rows and is_cheap and not read_only:
        return _recheck(folder, manifest, newest, description, rows)
    elif rows:
        raise ProgramDiffers(
            folder,
            f"has {newest.state['step']:,} steps, which this program may not compute",
            rows,
            RECHECK,
            'self.ignore("name") in __init__ leaves out a value that changes no result',
        )
    elif platform:
        manifest.accepted.append(_entry(newest.state["step"], platform))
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
    history = History(description.trainer, description.data, folder, manifest)
    try:
        state = _resumed(history, newest, description, read_only)
    except Diverged as error:
        if not description.trainer.config.run.allow_drift:
            raise ProgramDiffers(folder, UNSEEN.format(error.divergence), [], RECHECK) from None
        _drift(folder, manifest, newest, description, [str(error.divergence)])
        state, is_unchanged = as_stored(newest, description, drifts=True), False
    packages = provenance.versions_of(manifest.environment.packages)
    manifest.environment = replace(description.environment, packages=packages)
    return Run(folder, manifest, newest, state, description.data, is_unchanged=is_unchanged)


def _resumed(
    history: History, newest: Checkpoint, description: Description, read_only: bool
) -> State:
    """A run that will compute nothing more has no need of what its checkpoint has lost."""
    config, state = description.trainer.config, None
    is_finished = Progress.from_plain(newest.progress()).finished(config)
    if read_only or (is_finished and history.manifest.test_digest):
        with contextlib.suppress(ReprotrainError) if not read_only else contextlib.nullcontext():
            state = as_stored(newest, description)
    state = state or resume(history, newest, description)
    state.reopen()
    return state


def _needs_all_steps(newest: Checkpoint, description: Description) -> bool:
    """Tell whether only training again, with the body of the user's loop, gives the state back."""
    is_steered = newest.tree(Attributes.name)["by_loop"] and lost_in(newest)
    is_opaque_as_built = any(map(is_opaque, description.inventory.values()))
    return bool(is_opaque_as_built or is_steered or newest.tree(Attributes.name)["by_both"])


def _recheck(
    folder: RunFolder,
    stored: Manifest,
    newest: Checkpoint,
    description: Description,
    rows: list[str],
) -> Run:
    recheck, manifest = Recheck(folder, stored, newest, rows), new_manifest(description)
    if first := stored.forked_at:
        manifest = replace(
            manifest,
            lineage=stored.lineage,
            parent=stored.parent,
            initial_fingerprint=stored.initial_fingerprint,
            initial_digests=stored.initial_digests,
            drift=[each for each in stored.drift if each["step"] < first],
        )
    causes = rows or [f"{path}, which cannot be read or saved" for path in lost_in(newest)]
    because = f" That is for:\n{listed(causes[:_MOST_SHOWN])}" if causes else ""
    log.info(f"Training the {recheck.step:,} steps of {folder.path} again, to compare.{because}")
    hidden = recheck.begin(manifest)
    origin = Checkpoint(hidden.checkpoint_path(first)) if first else None
    state = as_stored(origin, description) if origin else description.untrained_state()
    state.reopen()
    scope_of(description.trainer).inputs.hold(description.held_paths)
    return Run(
        hidden, manifest, origin, state, description.data, recheck, agreed_until=recheck.step
    )


def conclude_recheck(run: Run, description: Description) -> None:
    """Give the hidden folder, saved and closed, the stored run's place or one of its own."""
    assert run.recheck is not None
    recheck, manifest, rule = run.recheck, run.manifest, run.state.config.run
    if recheck.divergence is None:
        log.info("Every step has the same bits, so this is the same run.")
        old = recheck.manifest
        manifest.starts, manifest.implied = old.starts + manifest.starts, old.implied
        manifest.accepted = old.accepted + [_entry(recheck.step, recheck.changes)] * bool(
            recheck.changes
        )
        run.folder.write_manifest(manifest)
        recheck.folder.adopt_rechecked()
        run.folder = recheck.folder
    elif rule.dir is None:
        folder, run.agreed_until = new_folder(description), 0
        log.info(f"It parts at {recheck.divergence}. So this is another run, in {folder.path}.")
        run.lock.enter_context(folder.locked())
        folder.take_files_of(run.folder)
        run.folder = folder
    else:
        recheck.discard()
        finding = f"holds another program's run: this one parts from it at {recheck.divergence}"
        raise ProgramDiffers(recheck.folder, finding, recheck.changes)
    keep_source(run.folder, manifest, recheck.step if recheck.divergence is None else 0)
    run.folder.write_manifest(manifest)


def _drift(
    folder: RunFolder,
    manifest: Manifest,
    newest: Checkpoint,
    description: Description,
    rows: list[str],
) -> None:
    if assets := changes_between(manifest.identity.assets, description.identity.assets, "assets."):
        raise changes.AnotherRun(f"{folder.path} has a model for other assets:\n{listed(assets)}")
    note_drift(manifest, newest.state["step"], rows)
    manifest.identity, manifest.data = description.identity, description.splits
    manifest.inventory = description.inventory
    manifest.arithmetic = arithmetic_of(description.trainer)


def note_drift(manifest: Manifest, step: int, rows: list[str]) -> None:
    shown = rows[:_MOST_SHOWN]
    log.warning(
        f"As run.allow_drift asks, the run goes on, and is not exact. It has:\n{listed(shown)}"
    )
    manifest.drift.append(_entry(step, shown))
    manifest.test_digest = None


def note_start(run: Run, procs: int) -> None:
    """Record that the run is about to train, and under which limits."""
    state, manifest = run.state, run.manifest
    manifest.limits, manifest.config = limits_of(state.config.trainer), to_plain(state.config)
    start = Start(
        time=time_stamp(),
        step=run.recheck.step if run.recheck else state.progress.step,
        procs=procs,
        device=str(state.device),
        command=sys.orig_argv,
        directory=str(Path.cwd()),
    )
    manifest.starts.append(start)
    if run.recheck is None:
        keep_source(run.folder, manifest, state.progress.step)
    run.folder.write_manifest(manifest)


def new_manifest(description: Description) -> Manifest:
    trainer, config, parent = description.trainer, description.trainer.config, description.parent
    source = getattr(sys.modules.get(type(trainer).__module__), "__file__", None)
    commit, is_dirty = provenance.git_state(source)
    return Manifest(
        format=FORMAT,
        arithmetic=arithmetic_of(trainer),
        config=to_plain(config),
        trainer=blueprint_of(trainer),
        identity=description.identity,
        limits=limits_of(config.trainer),
        data=description.splits,
        parent=None if parent is None else _record_of(parent, config.trainer.init_from),
        initial_fingerprint=digest(description.initial_digests),
        initial_digests=description.initial_digests,
        inventory=description.inventory,
        environment=description.environment,
        provenance=changes.provenance_of(description),
        git_commit=commit,
        git_dirty=is_dirty,
        maximizes=maximizes(config),
    )


def _record_of(parent: Checkpoint, run: Path | None) -> Parent:
    return Parent(run=str(run), step=parent.state["step"], fingerprint=parent.fingerprint)


def _entry(step: int, rows: list[str]) -> Drift:
    return Drift(step=step, time=time_stamp(), changes=rows)
