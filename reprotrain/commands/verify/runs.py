"""This module proves a stored run: it checks the files, and computes steps again."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from ...errors import ReprotrainError
from ...log import log
from ...progress_bars import showing_progress
from ...rebuild.trainers import Factory
from ...run.changes import platform_changes, program_changes
from ...run.comparison import Diverged
from ...run.history import History
from ...run.refusals import AnotherRun
from ...storage.checkpoint import Checkpoint, Damaged, step_of
from ...storage.differences import listed
from ...storage.folder import RunFolder
from ...storage.journal import Divergence
from ...storage.manifest import digest_of_scores
from ..inspect import Overview
from ..stored import check_is_the_run, opened
from .fresh import Interpreter, JobFailed
from .tracing import Operation, first_difference, trace_step
from .verdict import Verdict

_SAMPLED = 3  # checkpoints that a sample starts from, besides the seed


class Span(NamedTuple):
    """Leads from the state at one step to that at another."""

    start: int
    stop: int

    def __str__(self) -> str:
        origin = "a checkpoint" if self.start else "the seed"
        return f"steps {self.start + 1} to {self.stop}, from {origin}"


def check_files(run: Overview) -> Verdict:
    """Check each checkpoint, and that the journal and the result are the newest one's."""
    verdict, result, faults, whole = Verdict(), run.result, [], {}
    for path in [*run.checkpoints, *filter(Path.exists, [run.folder.parent])]:
        try:
            whole[f"checkpoints/{path.name}"] = Checkpoint(path).check().fingerprint
        except Damaged as error:
            faults.append(str(error))
    newest, best = result.get("checkpoint", ""), (result.get("best") or {}).get("checkpoint")
    for pointer in (newest, best):
        if pointer and not (run.folder.path / pointer).exists():
            faults.append(f"{pointer} is missing.")
    if run.newest is None and not faults:
        raise ReprotrainError(f"{run.folder.path} has no checkpoint yet. Train for an epoch first.")
    verdict.add("checkpoint files", not faults, " ".join(faults) or f"{len(whole)} checkpoints")
    if run.newest is None:
        return verdict
    if run.has_whole_journal():
        verdict.add("journal.jsonl", True, f"{run.progress['step']} steps")
    else:
        verdict.add("journal.jsonl", False, "not what the checkpoint recorded")
    stated, scores = result.get("fingerprint"), result.get("metrics", {}).get("test")
    is_finished, recorded = result.get("status") == "finished", run.manifest.test_digest
    if not result or whole.get(newest, stated) != stated:
        verdict.add("result.json", False, "unreadable, or its fingerprint is not the checkpoint's")
    elif is_finished and recorded not in (None, digest_of_scores(scores)):
        verdict.add("result.json", False, "its test scores are not those that were written")
    else:
        verdict.add("result.json", True)
    return verdict


def spans_to_check(run: Overview, steps: int | None) -> list[Span]:
    """Return the whole run or, given `steps`, that many from the seed and some checkpoints."""
    first, last = run.manifest.forked_at, run.progress.get("step", 0)
    if steps is None:
        return [Span(first, last)]
    starts = {first}
    if saved := sorted({step for step in map(step_of, run.checkpoints) if first < step < last}):
        starts |= {saved[n * (len(saved) - 1) // (_SAMPLED - 1)] for n in range(_SAMPLED)}
    return [Span(start, min(last, start + steps)) for start in sorted(starts)]


def check_steps(
    factory: Factory,
    folder: RunFolder,
    spans: list[Span],
    interpreters: list[Interpreter],
    verdict: Verdict,
) -> bool:
    """Compute the spans again, and add to the verdict. Return whether there is a fault."""
    log.info(f"Computing {sum(s.stop - s.start for s in spans)} steps again in a fresh process.")
    refusal, divergences, changes = interpreters[0].call(_recompute, factory, folder, spans)
    if refusal:
        verdict.add("settings and data", False, "not those of the run")
        verdict.culprits.append(refusal)
    for span, divergence in zip(spans, divergences, strict=False):
        verdict.add(str(span), not divergence, f"parts at {divergence}" if divergence else "")
    first = next(filter(None, divergences), None)
    if first and changes:
        verdict.notes.append(f"Changed since the run was trained:\n{listed(changes)}")
    if first and first.step:
        with contextlib.suppress(JobFailed):
            ours, theirs = (each.call(_trace, factory, folder, first.step) for each in interpreters)
            verdict.culprits += first_difference(ours, theirs, first.step)
    return bool(first or refusal)


def _recompute(
    factory: Factory, folder: RunFolder, spans: list[Span]
) -> tuple[str | None, list[Divergence | None], list[str]]:
    """Return why this is another run; or where each span parts, and what has changed since."""
    with showing_progress(), opened(factory(), folder) as (history, description):
        try:
            check_is_the_run(history, description)
        except AnotherRun as refusal:
            return refusal.finding, [], []
        divergences = [_divergence(history, span) for span in spans]
        changes = program_changes(folder, history.manifest, description)
    return None, divergences, changes + platform_changes(history.manifest, description)


def _divergence(history: History, span: Span) -> Divergence | None:
    with history.rehearsal():
        state = history.own_state(history.whole_before(span.start + 1))
        if not span.start and state.capture().fingerprint() != history.manifest.initial_fingerprint:
            return Divergence(0, "the initial state")
        try:
            for _ in history.replay(state, span.stop):
                pass
        except Diverged as error:
            return error.divergence
    return None


def _trace(factory: Factory, folder: RunFolder, step: int) -> list[Operation]:
    with opened(factory(), folder) as (history, _):
        state = history.own_state(history.whole_before(step))
        return trace_step(history.steps(state, step), state, step)
