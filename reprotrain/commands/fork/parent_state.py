"""This module takes a parent's state after a step, as the parent's own program computes it.

That program is the present one or, after an edit, the copy of the source in the parent's folder.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...config import Config
from ...errors import ReprotrainError
from ...log import log
from ...program.caches import CACHE
from ...rebuild import trust
from ...rebuild.importing import classes_of
from ...rebuild.source_copy import CopiedModules, copies_for, copies_of
from ...rebuild.trainers import Factory
from ...run.history import History
from ...settings import flatten, to_plain
from ...state.attributes import Attributes
from ...state.cached_calls import CURE, CachedCalls
from ...state.progress import Progress
from ...storage.checkpoint import Checkpoint, name_of
from ...storage.differences import listed
from ...storage.folder import RunFolder
from ...storage.rows import is_opaque
from ...training import building
from ..stored import check_is_the_run, opened, run_trainer, save_state
from ..verify.fresh import Interpreter
from .optimizer_changes import InitialSetup, initial_setup, planned_length

T = TypeVar("T")


class ParentState(NamedTuple):
    checkpoint: Path
    best: list[Path]  # the checkpoints of earlier steps, which the fork may yet go back to
    setup: InitialSetup
    length: int  # of the task, as the parent's program plans it


def parent_state(
    folder: RunFolder, step: int, scratch: Path, factory: Factory | None, settings: dict[str, Any]
) -> ParentState:
    """Return the state after a step. If it has no checkpoint, replay it and write to `scratch`."""
    trainer = run_trainer(folder, factory, settings)
    with opened(trainer, folder) as (history, description):
        rows = check_is_the_run(history, description)
        # The initial weights follow the machine, and an opaque row is refused below.
        rows = [row for row in rows if not row.startswith("the initial ")]
        if rows := [row for row in rows if not is_opaque(description.inventory.get(row))]:
            raise ReprotrainError(
                f"{folder.path} cannot be forked: the program at hand is not the one that made it. "
                f"These differ:\n{listed(rows)}\n"
                "Call reprotrain.fork from the program that trained it, as it was then."
            )
        checkpoint = _checkpoint_at(history, step, scratch)
        # A resume brings back by a replay what was not saved. A fork has no such steps of its own.
        if lost := checkpoint.tree(Attributes.name)["lost"] or _forgotten(history, checkpoint):
            cure = CURE if lost[0].startswith(CACHE) else "declare that with self.register"
            raise ReprotrainError(
                f"{folder.path} cannot be forked: training changes {', '.join(lost)}, which no "
                f"checkpoint holds. To fork it, {cure}."
            )
        progress = Progress.from_plain(checkpoint.progress())
        steps = set(progress.steps_to_keep(trainer.config)[progress.task :])  # the present task's
        earlier = [_checkpoint_at(history, each, scratch).path for each in sorted(steps - {step})]
        with history.rehearsal():
            blank = building.blank_state(trainer, checkpoint)
            length = planned_length(blank, history.data)
            return ParentState(checkpoint.path, earlier, initial_setup(blank), length)


def _forgotten(history: History, checkpoint: Checkpoint) -> list[str]:
    """List the caches that a fork could not fill as its parent had them."""
    if not (checkpoint.has(CachedCalls.name) and checkpoint.tree(CachedCalls.name)):
        return []
    with history.rehearsal():
        state = history.own_state(checkpoint)
        return state.part(CachedCalls).refill(state, checkpoint)


def _checkpoint_at(history: History, step: int, scratch: Path) -> Checkpoint:
    start = history.checkpoint_before(step)
    if start and start.path.name == name_of(step) and not start.tree(Attributes.name)["unread"]:
        return start
    with history.rehearsal():
        state = history.own_state(history.whole_before(step))
        for _ in history.replay(state, step):
            pass
        return save_state(state, scratch / name_of(step))


class ParentProgram:
    """Calls functions with the parent's code: here or, after an edit, in a new process."""

    def __init__(self, folder: RunFolder, factory: Factory | None, trust_code: bool) -> None:
        self.folder, self.manifest, self.factory = folder, folder.existing_manifest(), factory
        trust.check_trusted(folder, factory, trust_code)
        # The fork's factory may make another trainer, so it stands in only where it must.
        with contextlib.suppress(ReprotrainError):
            trust.check_trusted(folder, None, trust_code)
            classes_of(blueprint := self.manifest.trainer)
            is_whole = blueprint["arguments"] is not None and not blueprint.get("left_out")
            self.factory = None if is_whole else factory
        self.copies = copies_of(folder)
        self.edited = self.copies.edited()
        self.interpreter: Interpreter | None = None
        if self.edited and self.factory is None:
            newest = folder.existing_checkpoint()
            if not trust_code:  # so run only the files that its hashes vouch for
                if not trust.is_own(newest.state["trainer"], newest.state["config"]):
                    raise trust.Untrusted(self.copies.files())
                self.copies = copies_for(newest)
            log.info(f"The source has changed. The parent's is run from {folder.source}.")
            self.interpreter = Interpreter(hash_seed=0)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        def from_the_copy(copies: CopiedModules) -> T:
            with copies.in_use():
                return function(*arguments)

        if self.interpreter is None:
            return function(*arguments)
        return self.interpreter.call(from_the_copy, self.copies)

    def state_at(self, step: int, scratch: Path, config: Config) -> ParentState:
        """Return the state after a step. The fork's `config` says where data is that has moved."""
        now, paths = flatten(to_plain(config)), self.manifest.environment.paths.items()
        moved = {k: now[k] for k, old in paths if isinstance(old, str) and not os.path.exists(old)}
        return self.call(parent_state, self.folder, step, scratch, self.factory, moved)

    def close(self) -> None:
        if self.interpreter is not None:
            self.interpreter.close()
