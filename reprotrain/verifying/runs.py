"""Proving a stored run: its files, and its steps computed again."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..parts.determinism import strict
from ..storage import journal
from ..storage.checkpoint import Checkpoint, Damaged, step_of
from ..storage.folder import RunFolder
from ..storage.identity import differences
from ..storage.snapshot import Snapshot
from ..tools.compare import Parting, record_parting
from ..tools.overview import Overview
from ..tools.replaying import reopened
from ..training import manifest
from ..training.blueprint import Factory
from ..training.history import History, Reached, Replay
from ..training.state import State
from ..training.step import Outcome
from .tracing import Operation
from .trials import Intruder
from .verdict import Check

Stretch = tuple[int, int]  # from the state at one step to that at another
_SAMPLED = 3  # checkpoints that a sample starts from, besides the seed


def check_files(run: Overview) -> Iterator[Check]:
    faults, whole = [], []
    for path in [*run.checkpoints, *filter(Path.exists, [run.folder.parent])]:
        try:
            whole.append(Checkpoint(path).check())
        except Damaged as error:
            faults.append(str(error))
    for pointer in (run.result.get("checkpoint"), (run.result.get("best") or {}).get("checkpoint")):
        if pointer and not (run.folder.path / pointer).exists():
            faults.append(f"{pointer} is missing.")
    yield Check("checkpoint files", not faults, " ".join(faults) or f"{len(whole)} checkpoints")
    if run.newest is None:
        return
    chain, step = "", run.progress["step"]
    for record, line in journal.read_lines(run.folder.journal):
        chain = journal.chained(chain, line) if record["step"] <= step else chain
    intact = chain == run.progress["journal_digest"]
    yield Check(
        "journal.jsonl", intact, f"{step} steps" if intact else "not what the checkpoint recorded"
    )
    stated = {
        c.fingerprint for c in whole if f"checkpoints/{c.path.name}" == run.result.get("checkpoint")
    }
    agrees = bool(run.result) and stated <= {run.result.get("fingerprint")}
    yield Check(
        "result.json",
        agrees,
        "" if agrees else "unreadable, or its fingerprint is not the checkpoint's",
    )


def stretches(run: Overview, steps: int | None) -> list[Stretch]:
    """The whole run or, given `steps`, that many from the seed and from some checkpoints."""
    last = run.progress.get("step", 0)
    if steps is None:
        return [(0, last)]
    saved = sorted({step for step in map(step_of, run.checkpoints) if 0 < step < last})
    picked = (
        {saved[n * (len(saved) - 1) // (_SAMPLED - 1)] for n in range(_SAMPLED)} if saved else set()
    )
    return [(start, min(last, start + steps)) for start in sorted({0, *picked})]


class _Comparison(Replay):
    """Stops at the first step, or fingerprint, that is not the recorded one."""

    def __init__(self, state: State, last: int, run: Overview) -> None:
        super().__init__(state, last)
        first = state.progress.step
        self.recorded = (r for r in journal.read(run.folder.journal) if r["step"] > first)
        self.parting: Parting | None = None
        self.fingerprints = {epoch["step"]: epoch["fingerprint"] for epoch in run.epochs}

    def stepped(self, outcome: Outcome, line: bytes) -> None:
        mine, recorded = json.loads(line), next(self.recorded, None)
        if recorded and recorded["step"] == mine["step"]:  # a gap is check_files' to report
            self._note(record_parting(recorded, mine))

    def epoch_closed(self, snapshot: Snapshot) -> None:
        step = self.state.progress.step
        if self.fingerprints.get(step, snapshot.fingerprint()) != snapshot.fingerprint():
            self._note(Parting(step, "the fingerprint"))
        self.rests()

    def _note(self, parting: Parting | None) -> None:
        if parting:
            self.parting = parting
            raise Reached


@contextlib.contextmanager
def _history(factory: Factory, folder: RunFolder) -> Iterator[tuple[History, Any]]:
    trainer = factory()
    with strict(trainer.config.trainer, trainer.device):
        yield reopened(trainer, folder)


def recompute(
    factory: Factory, folder: RunFolder, wanted: list[Stretch]
) -> tuple[list[Parting | None], list[str]]:
    """Return where each stretch parts from the record, and what has changed since."""
    run, partings = Overview(folder.path), list[Parting | None]()
    with _history(factory, folder) as (history, found):
        for start, stop in wanted:
            state = history.start(start)
            if not start and state.capture().fingerprint() != run.manifest["initial_fingerprint"]:
                partings.append(Parting(0, "the initial state"))
                continue
            history.advance(comparison := _Comparison(state, stop, run))
            partings.append(comparison.parting)
        kinds = ("code", "packages", "hardware")
        before, now = (
            {k: facts[k] for k in kinds}
            for facts in (run.manifest["surroundings"], found.surroundings)
        )
        before["source"], now["source"] = run.manifest["classes"], manifest.classes_of(state)
        return partings, differences(before, now, shared_only=True)


def trace(factory: Factory, folder: RunFolder, step: int) -> list[Operation]:
    with _history(factory, folder) as (history, _):
        state = history.start(step - 1)
        intruder: Any = Intruder(Replay(state, step), state, step)
        history.advance(intruder)
        return list(intruder.operations)
