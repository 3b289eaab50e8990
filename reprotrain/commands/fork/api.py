"""The command: find the fork's folder, write it if it is not there, and train."""

import contextlib
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from ... import events
from ...config import Config
from ...data.datasets import Data
from ...determinism import portable
from ...determinism.digests import digest
from ...determinism.flags import deterministic_mode
from ...errors import ReprotrainError
from ...log import log, log_level
from ...program.user_calls import TrainerProtocol
from ...progress_bars import showing_progress
from ...rebuild.importing import stop_if_only_importing
from ...rebuild.trainers import Factory, reconfigure
from ...run.identity import describe_run
from ...settings import flatten, with_changes, with_keywords
from ...storage import journal
from ...storage.differences import listed
from ...storage.folder import PathLike, RunFolder
from ...storage.limits import limits_of
from ...storage.lookup import newest_checkpoint
from ...storage.manifest import Fork
from ...trainer import Trainer
from .parent import Parent
from .trainers import changed_trainer
from .write_fork import Graft

_NOT_OF_WEIGHTS = ("trainer.epochs", "trainer.max_steps", "trainer.ema_decay", "validation.")


def fork(
    run: PathLike, step: int | None = None, *, factory: Factory | None = None, **settings: Any
) -> dict[str, Any]:
    """Train a new run on from the state after a step, by default the newest checkpoint's.

    Keywords change settings, and the code is the present one. The same call resumes the fork.
    Return what its `result.json` holds, and its `run_dir`.
    """
    stop_if_only_importing()
    parent = RunFolder(run)
    theirs, last = parent.existing_manifest(), newest_checkpoint(parent).state["step"]
    step = last if step is None else step
    if not theirs.forked_at <= step <= last:
        raise ReprotrainError(
            f"{parent.path} can be forked at steps {theirs.forked_at} to {last}, and not at {step}."
        )

    with contextlib.closing(Parent(parent, factory)) as program:
        attributes = program.later_attributes()

        def trainer(path: Path) -> TrainerProtocol:
            def change(config: Config) -> Config:
                own = {
                    "dir": None,
                    "allow_drift": False,
                    "workers": theirs.config["run"]["workers"],
                }
                config = with_keywords(with_changes(config, {"run": own}), settings)
                return with_changes(config, {"run.dir": path})

            return changed_trainer(theirs, factory, attributes, change)

        given = settings.get("run_dir") or flatten(settings).get("run.dir")
        path = _folder_of_the_fork(trainer(parent.path), program, step, given)
    child = cast(Trainer, trainer(path))
    Trainer.listen(child, _NoEffect(parent, RunFolder(path)))
    return child.fit() | {"run_dir": path}


@contextlib.contextmanager
def grafting(
    trainer: TrainerProtocol,
    parent: RunFolder,
    edited: Iterable[str] = (),
) -> Iterator[Graft]:
    # The parent's folder has the copy of what `trainer.init_from` named.
    reconfigure(trainer, with_changes(trainer.config, {"run.dir": parent.path}))
    with deterministic_mode(trainer.config.trainer, trainer.device), log_level(logging.ERROR):
        portable.check_kernels(trainer.config.trainer, trainer.device)
        data = Data(trainer)
        yield Graft(describe_run(trainer, data), parent, edited)


def _folder_of_the_fork(
    trainer: TrainerProtocol, program: Parent, step: int, given: PathLike | None
) -> Path:
    parent, theirs = program.folder, program.manifest
    quiet = trainer.config.run.quiet
    past = digest([theirs.initial_fingerprint, journal.digest_up_to(parent.journal, step)])
    with showing_progress(not quiet), grafting(trainer, parent, program.edited) as graft:
        description = graft.description
        entry = Fork(run=str(parent.path), step=step, past=past, changes=graft.changed.every)
        # The code counts too, or two edits would ask for one folder.
        rows = {path: each.rpartition("~")[2] for path, each in description.inventory.items()}
        own = vars(description.identity), limits_of(trainer.config.trainer), rows, program.edited
        name = f"{parent.path.name}-fork-{digest([past, *own])[:8]}"
        folder = RunFolder(Path(given).expanduser() if given else parent.path.with_name(name))
        if (stored := folder.read_manifest()) is None:
            if folder.path.is_file() or any(folder.path.glob("*")):
                raise ReprotrainError(f"{folder.path} is not empty. Choose another run.dir.")
            with tempfile.TemporaryDirectory() as scratch:
                point = program.point(step, Path(scratch), trainer.config) if step else None
                graft.write(point, entry, folder.path)
        elif not stored.lineage or stored.lineage[-1]["past"] != past:
            raise ReprotrainError(
                f"{folder.path} holds a run that is no fork of {parent.path} at step {step}. "
                "Nothing was changed. Choose another run.dir."
            )
    return folder.path


class _NoEffect:
    """A program need not read a setting: it may have a rate of its own. That must not go unsaid."""

    def __init__(self, parent: RunFolder, fork: RunFolder) -> None:
        self.folders, entry = (parent, fork), fork.existing_manifest().lineage[-1]
        self.changes = [each for each in entry["changes"] if not each.startswith(_NOT_OF_WEIGHTS)]

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.EpochEnded) and self.changes:
            theirs, ours = (
                [
                    record["weights"]
                    for record in journal.read(each.journal)
                    if record["step"] == event.step
                ]
                for each in self.folders
            )
            if theirs == ours:
                log.warning(
                    f"At step {event.step} the fork still has its parent's weights. Does the "
                    f"program heed this change?\n{listed(self.changes)}"
                )
            self.changes = []
