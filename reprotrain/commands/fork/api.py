"""`fork` finds the fork's folder, writes it if it is not there, and trains."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ... import events
from ...config import Config
from ...determinism.digests import digest
from ...errors import ReprotrainError
from ...log import log
from ...program.user_calls import TrainerProtocol
from ...progress_bars import showing_progress
from ...rebuild.importing import stop_if_only_importing
from ...rebuild.trainers import Factory
from ...settings import flatten, with_changes, with_keywords
from ...storage import journal
from ...storage.differences import listed
from ...storage.folder import PathLike, RunFolder
from ...storage.limits import limits_of
from ...storage.manifest import Fork
from ...storage.rows import without_clocks
from ...trainer import Trainer
from ..stored import changed_trainer, later_attributes
from .parent_state import ParentProgram
from .write_fork import fork_writer

_NOT_OF_WEIGHTS = ("trainer.epochs", "trainer.max_steps", "trainer.ema_decay", "validation.")


def fork(
    run: PathLike,
    step: int | None = None,
    *,
    factory: Factory | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train a new run on from the state after a step, by default the newest checkpoint's.

    Keywords change settings, and the code is the present one. The same call resumes the fork.
    Return what its `result.json` holds, and its `run_dir`.
    """
    stop_if_only_importing()
    parent = RunFolder(run)
    theirs, last = parent.existing_manifest(), parent.existing_checkpoint().state["step"]
    step = last if step is None else step
    if not theirs.forked_at <= step <= last:
        raise ReprotrainError(
            f"{parent.path} can be forked at steps {theirs.forked_at} to {last}, and not at {step}."
        )

    def trainer(path: Path) -> TrainerProtocol:
        def change(config: Config) -> Config:
            own = {"dir": None, "allow_drift": False, "workers": theirs.config["run"]["workers"]}
            config = with_keywords(with_changes(config, {"run": own}), settings)
            return with_changes(config, {"run.dir": path})

        return changed_trainer(theirs, factory, attributes, change)

    with contextlib.closing(ParentProgram(parent, factory, trust_code)) as program:
        attributes = {} if factory else program.call(later_attributes, theirs)
        given = settings.get("run_dir") or flatten(settings).get("run.dir")
        path = _folder_of_the_fork(trainer(parent.path), program, step, given)
    child = cast(Trainer, trainer(path))
    Trainer.listen(child, _warning_of_no_effect(parent, RunFolder(path)))
    return child.fit() | {"run_dir": path}


def _folder_of_the_fork(
    trainer: TrainerProtocol, program: ParentProgram, step: int, given: PathLike | None
) -> Path:
    parent, theirs = program.folder, program.manifest
    quiet = trainer.config.run.quiet
    past = digest([theirs.initial_fingerprint, journal.digest_up_to(parent.journal, step)])
    with showing_progress(not quiet), fork_writer(trainer, parent, program.edited) as writer:
        description = writer.description
        entry = Fork(run=str(parent.path), step=step, past=past, changes=writer.changes.every)
        # The code counts too, or two edits would ask for one folder.
        rows = {path: without_clocks(each) for path, each in description.inventory.items()}
        own = vars(description.identity), limits_of(trainer.config.trainer), rows, program.edited
        name = f"{parent.path.name}-fork-{digest([past, *own])[:8]}"
        folder = RunFolder(Path(given).expanduser() if given else parent.path.with_name(name))
        if (stored := folder.read_manifest()) is None:
            if folder.path.is_file() or any(folder.path.glob("*")):
                raise ReprotrainError(f"{folder.path} is not empty. Choose another run.dir.")
            with tempfile.TemporaryDirectory() as scratch:
                start = program.state_at(step, Path(scratch), trainer.config) if step else None
                writer.write(start, entry, folder.path)
        elif not stored.lineage or stored.lineage[-1]["past"] != past:
            raise ReprotrainError(
                f"{folder.path} holds a run that is no fork of {parent.path} at step {step}. "
                "Nothing was changed. Choose another run.dir."
            )
    return folder.path


def _warning_of_no_effect(parent: RunFolder, fork: RunFolder) -> Callable[[events.Event], None]:
    """Return a listener that warns if the first epoch ends with the parent's weights.

    A program need not read a setting: it may have a learning rate of its own.
    """
    entry = fork.existing_manifest().lineage[-1]
    changes = [each for each in entry["changes"] if not each.startswith(_NOT_OF_WEIGHTS)]

    def weights(run: RunFolder, step: int) -> list[str]:
        return [each["weights"] for each in journal.read(run.journal) if each["step"] == step]

    def listen(event: events.Event) -> None:
        if isinstance(event, events.EpochEnded) and changes:
            if weights(parent, event.step) == weights(fork, event.step):
                log.warning(
                    f"At step {event.step} the fork still has its parent's weights. Does the "
                    f"program heed this change?\n{listed(changes)}"
                )
            changes.clear()

    return listen
