"""Proving a stored run: its files, and its steps computed again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...determinism.flags import deterministic_mode
from ...progress_bars import showing_progress
from ...rebuild.trainers import Factory
from ...run.changes import platform_changes, program_changes
from ...run.comparison import Diverged
from ...run.history import History
from ...run.identity import Description
from ...run.refusals import AnotherRun
from ...run.resume import whole_before
from ...state.state import State
from ...storage import journal
from ...storage.checkpoint import Checkpoint, Damaged, step_of
from ...storage.folder import RunFolder
from ...storage.journal import Divergence
from ...storage.manifest import digest_of_scores
from ..inspect import Overview
from ..replay import reopened
from .tracing import Operation, trace_step
from .verdict import Check

_SAMPLED = 3  # checkpoints that a sample starts from, besides the seed


class Span(NamedTuple):
    """From the state at one step to that at another."""

    start: int
    stop: int

    def __str__(self) -> str:
        origin = "a checkpoint" if self.start else "the seed"
        return f"steps {self.start + 1} to {self.stop}, from {origin}"


class Recomputed(NamedTuple):
    divergences: dict[Span, Divergence | None]
    changes: list[str]  # in the code and the platform, since the run was trained
    refusal: str | None = None  # if the settings or the data are not the run's


def check_files(run: Overview) -> Iterator[Check]:
    faults, whole = [], []
    for path in [*run.checkpoints, *filter(Path.exists, [run.folder.parent])]:
        try:
            whole.append(Checkpoint(path).check())
        except Damaged as error:
            faults.append(str(error))
    newest, best = run.result.get("checkpoint"), (run.result.get("best") or {}).get("checkpoint")
    for pointer in (newest, best):
        if pointer and not (run.folder.path / pointer).exists():
            faults.append(f"{pointer} is missing.")
    yield Check("checkpoint files", not faults, " ".join(faults) or f"{len(whole)} checkpoints")
    if run.newest is None:
        return
    yield _check_journal(run)
    stated = {c.fingerprint for c in whole if f"checkpoints/{c.path.name}" == newest}
    yield _check_result(run, stated)


def _check_result(run: Overview, fingerprints: set[str]) -> Check:
    if not run.result or not fingerprints <= {run.result.get("fingerprint")}:
        return Check("result.json", False, "unreadable, or its fingerprint is not the checkpoint's")
    scores = digest_of_scores(run.result.get("metrics", {}).get("test"))
    if run.result.get("status") == "finished" and run.manifest.test_digest not in (None, scores):
        return Check("result.json", False, "its test scores are not those that were written")
    return Check("result.json", True)


def _check_journal(run: Overview) -> Check:
    step = run.progress["step"]
    if journal.digest_up_to(run.folder.journal, step) == run.progress["journal_digest"]:
        return Check("journal.jsonl", True, f"{step} steps")
    return Check("journal.jsonl", False, "not what the checkpoint recorded")


def spans_to_check(run: Overview, steps: int | None) -> list[Span]:
    """The whole run or, given `steps`, that many from the seed and from some checkpoints."""
    first, last = run.manifest.forked_at, run.progress.get("step", 0)
    if steps is None:
        return [Span(first, last)]
    starts = {first}
    if saved := sorted({step for step in map(step_of, run.checkpoints) if first < step < last}):
        starts |= {saved[n * (len(saved) - 1) // (_SAMPLED - 1)] for n in range(_SAMPLED)}
    return [Span(start, min(last, start + steps)) for start in sorted(starts)]


def recompute(factory: Factory, folder: RunFolder, spans: list[Span]) -> Recomputed:
    """Find where each span parts from the record."""
    run = Overview(folder.path)
    divergences: dict[Span, Divergence | None] = {}
    try:
        with _reopened(factory, folder) as (history, description):
            for span in spans:
                with history.rehearsal():
                    state = history.own_state(whole_before(history, span.start + 1))
                    divergences[span] = _compare(history, state, span, run)
            changes = program_changes(folder, run.manifest, description)
    except AnotherRun as refusal:
        return Recomputed({}, [], refusal.finding)
    return Recomputed(divergences, changes + platform_changes(run.manifest, description))


def trace(factory: Factory, folder: RunFolder, step: int) -> list[Operation]:
    with _reopened(factory, folder) as (history, _):
        state = history.own_state(whole_before(history, step))
        return trace_step(history.steps(state, step), state, step)


def _compare(history: History, state: State, span: Span, run: Overview) -> Divergence | None:
    """Replay until the first step, or fingerprint, that is not the recorded one."""
    if not span.start and state.capture().fingerprint() != run.manifest.initial_fingerprint:
        return Divergence(0, "the initial state")
    try:
        for _ in history.replay(state, span.stop):
            pass
    except Diverged as error:
        return error.divergence
    return None


@contextlib.contextmanager
def _reopened(factory: Factory, folder: RunFolder) -> Iterator[tuple[History, Description]]:
    trainer = factory()
    with deterministic_mode(trainer.config.trainer, trainer.device), showing_progress():
        yield reopened(trainer, folder)
