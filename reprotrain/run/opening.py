"""Opening a run: bringing a state to where the run's folder left it.

A command that is refused must cost nothing. So the order is fixed: take the lock, make every check,
load the state, and only then write.
"""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..determinism import editions
from ..errors import ReprotrainError
from ..log import log
from ..settings import to_plain
from ..storage.changes import changes_between
from ..storage.checkpoint import FORMAT, Checkpoint
from ..storage.folder import RunFolder
from ..storage.limits import limits_of
from ..storage.manifest import Manifest, Parent, Start, time_stamp
from ..storage.records import Records, read_records
from ..training import building
from ..training.data import Data
from ..training.protocol import TrainerProtocol
from ..training.selection import maximizes
from ..training.state import State
from ..training.surroundings import iterators_in_use
from . import provenance
from .changes import Present
from .history import History
from .identity import Description, check_identity
from .naming import choose_folder, variant_of
from .parent import keep_parent
from .rebuild import blueprint_of, reconfigure
from .resuming import NotThisRun, follow, resume
from .source_copy import keep_source


class Stored(NamedTuple):
    """What process 0 has found in the folder, and tells the others."""

    folder: RunFolder
    manifest: Manifest
    newest: Checkpoint | None
    replayed_from: int | None


@dataclass
class Run:
    """An open run, on one process."""

    folder: RunFolder
    manifest: Manifest
    newest: Checkpoint | None  # that the state was loaded from
    state: State
    data: Data
    replayed_from: int | None = None  # the step, if the checkpoint alone was not enough

    @property
    def stored(self) -> Stored:
        return Stored(self.folder, self.manifest, self.newest, self.replayed_from)

    @property
    def history(self) -> History:
        return History(self.state.trainer, self.data, self.folder, self.manifest)

    def records(self) -> Records:
        return read_records(self.folder, vars(self.state.progress))

    @property
    def finished(self) -> bool:
        return self.state.progress.finished(self.state.config)


def open_run(
    trainer: TrainerProtocol,
    data: Data,
    description: Description,
    lock: contextlib.ExitStack | None,
) -> Run:
    """On process 0. The folder's lock is put on the stack `lock`; with None, nothing is written."""
    config, folder = trainer.config, choose_folder(trainer, description)
    try:
        return _open(folder, trainer, data, description, lock)
    except NotThisRun as refusal:
        # A setting within an object is not in the folder's name. If one matters, this is a new run.
        is_variant = folder.existing_manifest().variant not in (None, variant_of(description))
        if config.run.dir is not None or refusal.is_edited or not is_variant:
            raise
        if used := iterators_in_use(description.memory):  # the new run would begin with them spent
            raise NotThisRun(
                refusal.finding,
                f"So this is another run. To find that out, {', '.join(used)} was used, and an "
                "iterator cannot be put back. Choose a run.dir, or make it in build_model.",
            ) from None
        log.info(f"{refusal.finding}\nSo this is another run, in a folder of its own.")
    reconfigure(trainer, config)
    return _open(choose_folder(trainer, description, True), trainer, data, description, lock)


def _open(
    folder: RunFolder,
    trainer: TrainerProtocol,
    data: Data,
    description: Description,
    lock: contextlib.ExitStack | None,
) -> Run:
    with contextlib.ExitStack() as held:
        if lock is not None:
            held.enter_context(folder.locked())
        stored = folder.read_manifest()
        newest, damaged = folder.newest() if stored else (None, [])
        if stored is None or newest is None:  # nothing is stored that a change could spoil
            run = _begin(trainer, data, description, folder, stored)
        else:
            check_identity(folder, stored, trainer.config, description, newest.progress()["task"])
            reconfigure(trainer, editions.pinned(trainer.config, stored.edition))
            history = History(trainer, data, folder, stored)
            state, replayed_from = resume(history, stored, newest, description)
            state.reopen()
            run = Run(folder, stored, newest, state, data, replayed_from)
        run.manifest.variant = variant_of(description)
        if lock is not None:
            if run.manifest != folder.read_manifest():
                folder.write_manifest(run.manifest)
            folder.tidy(damaged)
            if description.parent is not None:
                keep_parent(description.parent, folder)
            lock.push(held.pop_all())
        return run


def follow_run(
    trainer: TrainerProtocol, data: Data, description: Description, stored: Stored
) -> Run:
    """On another process: build the state that process 0 has."""
    folder, manifest, newest, replayed_from = stored
    reconfigure(trainer, editions.pinned(trainer.config, manifest.edition))
    if newest is None:
        state = building.initial_state(trainer, data, manifest.plan, description.parent)
    elif newest.path.exists():
        history = History(trainer, data, folder, manifest)
        state = follow(history, manifest, newest, replayed_from)
        state.reopen()
    else:
        raise ReprotrainError(f"A process cannot see {newest.path}. All hosts must share run.dir.")
    return Run(folder, manifest, newest, state, data)


def note_start(run: Run, procs: int) -> None:
    """Record that the run is about to train, and under which limits."""
    state, manifest = run.state, run.manifest
    manifest.limits, manifest.config = limits_of(state.config.trainer), to_plain(state.config)
    manifest.format = FORMAT  # its new checkpoints will be
    if extensions := changes_between(manifest.plan, manifest.limits):
        log.info(
            f"This run is extended ({'; '.join(map(str, extensions))}). Its schedule keeps the "
            f"length that it was created with, {state.progress.horizon} steps."
        )
    start = Start(
        time=time_stamp(),
        step=state.progress.step,
        procs=procs,
        device=str(state.device),
        command=sys.orig_argv,
        directory=str(Path.cwd()),
        limits=manifest.limits,
    )
    manifest.starts.append(start)
    keep_source(run.folder, manifest, state.progress.step)
    run.folder.write_manifest(manifest)


def _begin(
    trainer: TrainerProtocol,
    data: Data,
    description: Description,
    folder: RunFolder,
    stored: Manifest | None,
) -> Run:
    edition = description.edition
    reconfigure(trainer, editions.pinned(trainer.config, edition))
    plan, lineage = limits_of(trainer.config.trainer), []
    if stored and stored.lineage and stored.identity == description.identity:  # a fork at step 0
        plan, lineage = stored.plan if stored.limits == plan else plan, stored.lineage
    state = building.initial_state(trainer, data, plan, description.parent)
    manifest = new_manifest(state, description, edition)
    manifest.plan, manifest.lineage, manifest.starts = (
        plan,
        lineage,
        stored.starts if stored else [],
    )
    return Run(folder, manifest, None, state, data)


def new_manifest(state: State, description: Description, edition: int) -> Manifest:
    """For a state that is as its program has built it."""
    trainer, config, parent = state.trainer, state.config, description.parent
    limits = limits_of(config.trainer)
    state.parameters()  # refuses what no checkpoint would hold, as does the next line
    untrained = state.complete(state.capture())
    source = getattr(sys.modules.get(type(trainer).__module__), "__file__", None)
    present = Present(state, description)
    commit, is_dirty = provenance.git_state(source)
    return Manifest(
        format=FORMAT,
        edition=edition,
        config=to_plain(config),
        trainer=blueprint_of(trainer),
        identity=description.identity,
        plan=limits,
        limits=limits,
        data=description.data,
        parent=None if parent is None else _parent_entry(config.trainer.init_from, parent),
        initial_fingerprint=untrained.fingerprint(),
        initial_digests=untrained.digests(),
        classes=present.classes,
        program=present.program,
        environment=description.environment,
        provenance=description.provenance,
        git_commit=commit,
        git_dirty=is_dirty,
        maximizes=maximizes(config),
    )


def _parent_entry(source: Path | None, parent: Checkpoint) -> Parent:
    return Parent(run=str(source), step=parent.state["step"], fingerprint=parent.fingerprint)
