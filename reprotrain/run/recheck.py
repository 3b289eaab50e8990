"""Computing parts of a stored run again, to see whether this program still computes that run.

Each check either returns or raises `Mismatch`. Those that return no state are *rehearsals*: they
run on the trainer itself, before its real state is built, and all that they do is undone.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ..errors import ReprotrainError
from ..settings import with_changes
from ..storage import journal
from ..storage.checkpoint import Checkpoint, Damaged, list_checkpoints, step_of
from ..storage.limits import limits_of
from ..storage.manifest import Manifest
from ..storage.records import read_records
from ..training import building
from ..training.attributes import Attributes, stored_list
from ..training.events import Event, Stepped, Validated
from ..training.progress import Progress
from ..training.state import State
from ..training.stream_pass import OtherExamples
from ..training.surroundings import silenced, undone
from ..training.witness import OF_VALIDATION, witness_of
from .history import History
from .rebuild import reconfigure

T = TypeVar("T")
_SPREAD = 3  # checkpoints, besides the newest, that are checked after a change
_LOGGED = "the logged "
_WARM_UP = 1.0  # seconds, after which the length of a replay is estimated


class Mismatch(Exception):
    """`reported` names a metric, with the value that it had now. A metric may hold a time."""

    def __init__(self, finding: str, reported: tuple[str, Any] | None = None) -> None:
        super().__init__(finding)
        self.reported = reported


class TooSlow(Exception):
    """A replay would take longer than it was given."""


class Recheck:
    """Unless the program `has_changed`, what steps have logged is not compared.

    That may be the memory in use, say.
    """

    def __init__(
        self, history: History, manifest: Manifest, newest: Checkpoint, has_changed: bool = False
    ) -> None:
        self.history, self.manifest, self.newest = history, manifest, newest
        self.trainer, self.data, self.folder = history.trainer, history.data, history.folder
        self.has_changed = has_changed
        self.written = {entry["path"] for entry in stored_list(newest, "changed")}
        self.unsteady: set[str] = set()  # metrics that differ each time that they are computed

    def first_steps(self, count: int) -> None:
        def check() -> None:
            origin = self.history.origin()
            with self._rehearsal(_limits(origin) if origin else self.manifest.plan):
                self._from_untrained(self.history.own_state(None), count)

        self._settled(check)

    def in_one_model(self, untrained: State, steps: int) -> State:
        """`first_steps` and then `restored`, without building a model for either."""
        with undone(untrained.part(Attributes).built, self.written):
            self._from_untrained(untrained, steps)
        untrained.model.zero_grad()
        state = building.reloaded_state(untrained, self.newest, self.data)
        self._witness(state, self.newest)
        return state

    def kept_checkpoints(self, since: int, with_steps: bool) -> None:
        """The witnesses of some checkpoints after a step, and a step from each."""
        paths = list_checkpoints(self.folder.checkpoints)
        since = max(since, self.history.forked_at)
        paths = [path for path in paths if since < step_of(path) < self.newest.state["step"]]
        places = {n * (len(paths) - 1) // (_SPREAD - 1) for n in range(_SPREAD) if paths}
        for path in (paths[place] for place in sorted(places)):
            with contextlib.suppress(Damaged):
                checkpoint = Checkpoint(path)
                if checkpoint.state.get("witness") and not stored_list(checkpoint, "unsaved"):
                    self.from_checkpoint(checkpoint, 2 if with_steps else 0)

    def whole_run(self, seconds: float) -> None:
        def check() -> None:
            with self._rehearsal(None):
                self._replayed(None, seconds)

        self._settled(check)

    def restored(self) -> State:
        """The newest checkpoint's state, which has shown its witness."""
        is_extended = _limits(self.newest) != limits_of(self.trainer.config.trainer)
        if is_extended:
            self.from_checkpoint(self.newest, 0)

        def load() -> State:
            with self.history.attempt(self.written):
                state = self._load(self.newest)
                if not is_extended:
                    self._witness(state, self.newest)
                return state

        return self._settled(load)

    def recovered(self, start: Checkpoint | None, seconds: float) -> State:
        """The newest checkpoint's state by a replay, which also brings back what was not saved."""

        def replay() -> State:
            with self.history.attempt(self.written), silenced():
                return self._replayed(start, seconds)

        return self._settled(replay)

    def _settled(self, check: Callable[[], T]) -> T:
        """Run a check. A metric on which two attempts disagree with each other proves nothing."""
        last = None
        while True:
            try:
                return check()
            except Mismatch as mismatch:
                if mismatch.reported in (None, last):
                    raise
                assert mismatch.reported is not None
                if last is not None:
                    self.unsteady.add(last[0])
                last = None if last is not None else mismatch.reported

    @contextlib.contextmanager
    def _rehearsal(self, limits: Mapping[str, Any] | None) -> Iterator[None]:
        """Under the limits of that time, since the run may have been extended."""
        config = self.trainer.config
        if limits is not None and limits != limits_of(config.trainer):
            reconfigure(self.trainer, with_changes(config, {"trainer": limits}))
        try:
            with self.history.rehearsal(self.written), silenced():
                yield
        finally:
            reconfigure(self.trainer, config)

    def _from_untrained(self, state: State, steps: int) -> None:
        if state.capture().fingerprint() != self.manifest.initial_fingerprint:
            raise Mismatch("its initial state, built again, is another")
        self._steps(state, None, steps)

    def from_checkpoint(self, checkpoint: Checkpoint, steps: int) -> None:
        def check() -> None:
            with self._rehearsal(_limits(checkpoint)):
                state = self._load(checkpoint)
                self._witness(state, checkpoint)
                self._steps(state, checkpoint, steps)

        self._settled(check)

    def _load(self, checkpoint: Checkpoint) -> State:
        try:
            return building.restored_state(self.trainer, checkpoint, self.data)
        except Damaged:
            raise
        except OtherExamples as error:
            raise _as_mismatch(error) from None
        except ReprotrainError as error:
            raise Mismatch(
                f"{checkpoint.path.name} cannot be loaded: {error}".rstrip(".")
            ) from None

    def _witness(self, state: State, checkpoint: Checkpoint) -> None:
        if stored := checkpoint.state.get("witness"):
            now = witness_of(state, self.data).witness
            for name, value in stored.items():
                if now.get(name) != value and name not in self.unsteady:
                    where = f"from {checkpoint.path.name}, the {name} is not what it was"
                    is_reported = name.startswith(OF_VALIDATION)
                    raise Mismatch(where, (name, now.get(name)) if is_reported else None)

    def _steps(self, state: State, start: Checkpoint | None, count: int) -> None:
        last = min(state.progress.step + count, self.newest.state["step"])
        if last > state.progress.step:
            for event in self._compared(state, start, last, last_hook=False):
                if isinstance(event, Stepped) and state.progress.step == last:
                    break

    def _replayed(self, start: Checkpoint | None, seconds: float) -> State:
        try:
            state = self.history.own_state(start)
        except OtherExamples as error:
            raise _as_mismatch(error) from None
        goal = Progress.from_plain(self.newest.progress())
        is_extended = goal.reopen(state.config)
        first, began = state.progress.step, time.monotonic()
        for _ in self._compared(state, start, goal.step):
            if _place(state.progress) == _place(goal):
                break
            spent, made = time.monotonic() - began, state.progress.step - first
            if made and spent > _WARM_UP and spent / made * (goal.step - first) > seconds:
                raise TooSlow
        # An extended run has taken back what its extensions made at its former end.
        taken_back = {part.name for part in state.extensions if is_extended}
        for part, digest in state.capture().digests().items():
            if part not in taken_back and digest != self.newest.state["digests"][part]:
                raise Mismatch(f"at step {goal.step}, the state's part '{part}' is another")
        vars(state.progress).update(vars(goal))  # with its metrics as they were first measured
        if start is not None and _limits(self.newest) == limits_of(state.config.trainer):
            self._witness(state, self.newest)
        return state

    def _compared(
        self, state: State, start: Checkpoint | None, last: int, last_hook: bool = True
    ) -> Iterator[Event]:
        """Replay, and compare each step and each validation with its record."""
        start = start or self.history.origin()
        offset = start.state.get("journal_bytes", 0) if start else 0
        recorded = journal.read(self.folder.journal, offset)
        record: journal.Record | None = {"step": 0}
        validations = None
        with contextlib.closing(self.history.replay(state, last, last_hook)) as events:
            for event in events:
                step = state.progress.step
                if isinstance(event, Stepped):
                    while record is not None and record["step"] < step:
                        record = next(recorded, None)
                    if record is not None and record["step"] == step:
                        self._compare_step(record, json.loads(event.line))
                elif isinstance(event, Validated):
                    validations = self._validations() if validations is None else validations
                    stored = validations.get(step, {})
                    self._compare_metrics(stored, event.validation["metrics"], OF_VALIDATION, step)
                yield event

    def _validations(self) -> dict[int, dict[str, float]]:
        records = read_records(self.folder, self.newest.progress())
        return {validation["step"]: validation["metrics"] for validation in records.validations}

    def _compare_step(self, stored: journal.Record, now: journal.Record) -> None:
        fields, step = stored.keys() & now.keys() - {"metrics"}, stored["step"]
        is_other = not all(journal.agree(stored[field], now[field]) for field in fields)
        if is_other and (self.has_changed or not self._journal_is_damaged):
            raise Mismatch(f"step {step}, computed again, differs from the journal")
        if self.has_changed and isinstance(stored.get("metrics"), dict):
            self._compare_metrics(stored["metrics"], now.get("metrics", {}), _LOGGED, step)

    @functools.cached_property
    def _journal_is_damaged(self) -> bool:
        progress = self.newest.progress()
        return bool(
            journal.digest_up_to(self.folder.journal, progress["step"])
            != progress["journal_digest"]
        )

    def _compare_metrics(
        self, stored: Mapping[str, Any], now: Mapping[str, Any], kind: str, step: int
    ) -> None:
        for name, value in stored.items():
            if kind + name not in self.unsteady and not journal.agree(value, now.get(name)):
                finding = f"at step {step}, computed again, {kind}{name} is another"
                raise Mismatch(finding, (kind + name, repr(now.get(name))))


def _as_mismatch(error: OtherExamples) -> Mismatch:
    return Mismatch(f"t{str(error)[1:-1]}")


def _limits(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = checkpoint.state["config"]["trainer"]
    epochs = stored["epochs"] or (1 if stored["max_steps"] is None else None)
    return {"epochs": epochs, "max_steps": stored["max_steps"]}


def _place(progress: Progress) -> tuple[Any, ...]:
    validated = progress.validations[-1]["step"] if progress.validations else None
    return progress.step, progress.epoch, progress.phase, validated == progress.step
