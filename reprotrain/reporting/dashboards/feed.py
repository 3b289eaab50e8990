"""A feed sends the journal to a dashboard.

A resume makes again the steps since its checkpoint, and a logger that is called in the loop would
send them again. But they have the same bits as before. So it is enough to keep a *mark* of how far
the dashboard has come, and to send what lies beyond it: after a kill, after a failure, or when a
logger is added to a finished run.

A server that does not answer would hold up training for minutes. So each call is made by a thread,
which training waits for only as long as it gets on. What is left to do waits its turn there.
"""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from ...credentials import without_secrets
from ...log import log
from ...settings import flatten
from ...storage import journal
from ...storage.files import replace_json
from ...storage.shapes import fits, read_json
from ...training.loop_events import BetweenSteps, EpochClosed, Event, Finished, Stepped, Validated
from ..open_run import OpenRun

SEND_SECONDS, RETRY_SECONDS = 5.0, 300.0
PATIENCE, LAST_PATIENCE = 2.0, 5.0  # seconds without progress: in training, and at its end
_MOST_STEPS = 1000  # in one call

Row = tuple[int, dict[str, float]]  # a step, and values by names such as "train/loss"
Groups = dict[tuple[str, int], dict[str, float]]  # by "train", "valid" or "test", and the step


class RunInfo(NamedTuple):
    """Describes the run to a dashboard."""

    name: str
    project: str
    settings: dict[str, Any]


@dataclass
class Mark:
    folder: Path
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # of the run in the dashboard
    steps: dict[str, int] = field(default_factory=dict)  # the last of "train", "valid" and "test"
    offset: int = 0  # in the journal, after that step
    weights: str | None = None  # their digest in that step's record
    note: dict[str, Any] = field(default_factory=dict)  # the dashboard's own

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            plain = read_json(folder / "mark.json")
            mark, home = cls(**plain | {"folder": folder}), Path(plain["folder"])
        except (OSError, ValueError, TypeError, KeyError):
            return cls(folder)
        is_a_copy = (home / "mark.json").exists() and not home.samefile(folder)
        return cls(folder) if is_a_copy or not fits(vars(mark), cls) else mark

    def write(self) -> None:
        self.folder.mkdir(exist_ok=True)
        replace_json(self.folder / "mark.json", vars(self) | {"folder": str(self.folder)})

    def rewind(self) -> None:
        self.steps, self.offset, self.weights, self.note = {}, 0, None, {}


class Dashboard(Protocol):
    """Receives rows. Once opened, it must hold what the mark says, or rewind the mark."""

    is_safe_at_once: bool  # else what was sent is safe from a kill only after `close`

    def send(self, rows: list[Row]) -> None: ...

    def close(self, finished: bool) -> None: ...


class Feed:
    def __init__(
        self, run: OpenRun, name: str, connect: Callable[[RunInfo, Mark], Dashboard]
    ) -> None:
        self.run, self.name, self.connect, self.progress = run, name, connect, run.state.progress
        self.scores = {("valid", v["step"]): v["metrics"] for v in run.records().validations}
        self.whole_step = 0  # the last for which no validation is due
        self.dashboard: Dashboard | None = None
        self.due, self.finished = 0.0, False
        self.mark = Mark.read(run.folder.path / name)
        self.thread: threading.Thread | None = None  # which has the latest call
        self.is_given_up = False
        self._call(self._open)

    def hear(self, event: Event) -> None:
        step = self.progress.step
        match event:
            case Stepped() if step == self.mark.steps.get("train"):
                size = self.run.folder.journal.stat().st_size
                self._call(lambda: self._reach_the_mark(event.result.record, size))
            case Validated():
                self.scores["valid", event.validation["step"]] = event.validation["metrics"]
            case BetweenSteps() | EpochClosed():
                self.whole_step = step
                if time.monotonic() >= self.due and not self._is_busy():
                    self._call(lambda: self._send(step))
            case Finished():
                self.scores["test", step] = event.result["metrics"]["test"]
                self.finished, self.whole_step = True, step
                if step < self.mark.steps.get("train", 0):
                    self._call(self._begin_anew)
                self._call(lambda: self._send(step))

    def close(self) -> None:
        if self.dashboard is not None or self._is_busy():
            self._call(self._close)
            if not self._wait(LAST_PATIENCE):
                self.is_given_up = True
                log.warning(
                    f"The logger {self.name} does not answer. The same command will send it the "
                    "rest, even once the run has finished."
                )

    def _call(self, work: Callable[[], object]) -> None:
        """Have some work done, after any that is under way. If there is none, wait for it."""
        earlier = self.thread if self._is_busy() else None
        self.thread = threading.Thread(target=self._guarded, args=(earlier, work), daemon=True)
        self.thread.start()
        if earlier is None:
            self._wait(PATIENCE)

    def _is_busy(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def _wait(self, seconds: float) -> bool:
        """Wait while the thread sends or computes, as on an import. Tell whether it is done."""
        while self.thread is not None and self.thread.is_alive():
            offset, computed = self.mark.offset, time.process_time()
            self.thread.join(seconds)
            if self.mark.offset == offset and time.process_time() - computed < seconds / 20:
                break
        return not self._is_busy()

    def _guarded(self, earlier: threading.Thread | None, work: Callable[[], object]) -> None:
        if earlier is not None:
            earlier.join()
        try:
            if not self.is_given_up:
                work()
        except Exception as error:
            self.dashboard, self.due = None, time.monotonic() + RETRY_SECONDS
            reason = without_secrets(f"{type(error).__name__}: {error}")
            log.warning(
                f"The logger {self.name} has failed: {reason}\n"
                "Training goes on. It is tried again later, and then gets what it has missed."
            )

    def _open(self) -> Dashboard:
        manifest, trainer = self.run.manifest, self.run.state.trainer
        config = flatten(manifest.config)
        settings = {key: v for key, v in config.items() if key in manifest.identity.settings}
        info = RunInfo(self.run.folder.path.name, trainer.name or type(trainer).__name__, settings)
        self.mark = Mark.read(self.mark.folder)
        self.mark.write()  # its id, before anything bears it
        self.dashboard = self.connect(info, self.mark)
        return self.dashboard

    def _close(self) -> None:
        self._send(self.whole_step)
        assert self.dashboard is not None
        self.dashboard.close(self.finished)
        self.mark.write()

    def _send(self, last: int) -> None:
        dashboard = self.dashboard or self._open()
        while not self.is_given_up:
            groups, offset, weights = self._unsent(last)
            if not groups:
                break
            rows: dict[int, dict[str, float]] = {}
            for (group, step), values in groups.items():
                named = {f"{group}/{k}": v for k, v in values.items() if v is not None}
                rows.setdefault(step, {}).update(named)
            dashboard.send(sorted(rows.items()))
            self.mark.steps |= dict(sorted(groups))
            self.mark.offset, self.mark.weights = offset, weights
            if dashboard.is_safe_at_once:
                self.mark.write()
        self.due = time.monotonic() + SEND_SECONDS

    def _unsent(self, last: int) -> tuple[Groups, int, str | None]:
        """Return the next values beyond the mark, and its offset and weights after them."""
        mark, groups = self.mark, Groups()
        offset, weights = mark.offset, mark.weights
        # Until the steps up to the mark have been made again, the journal is shorter than that.
        if last > mark.steps.get("train", 0):
            for record, line in journal.read_lines(self.run.folder.journal, offset):
                if record["step"] > last or len(groups) == _MOST_STEPS:
                    last = min(last, record["step"] - 1)
                    break
                groups["train", record["step"]] = journal.scalars_of(record)
                offset, weights = offset + len(line), record["weights"]
        scores = self.scores.copy()  # since training may add to them meanwhile
        groups |= {key: values for key, values in scores.items() if key[1] <= last}
        new = {key: values for key, values in groups.items() if key[1] > mark.steps.get(key[0], 0)}
        return new, offset, weights

    def _reach_the_mark(self, record: journal.Record, size: int) -> None:
        if record["step"] != self.mark.steps.get("train"):  # a late opening has rewound it
            return
        if record["weights"] != self.mark.weights:
            self._begin_anew()
        elif size != self.mark.offset:  # what is logged may be a time
            self.mark.offset = size
            self.mark.write()

    def _begin_anew(self) -> None:
        """Start a new run in the dashboard, as steps that it has were recomputed differently."""
        log.warning(
            f"An earlier start sent {self.name} steps up to {self.mark.steps['train']} that are no "
            "longer this run's. It gets the whole run anew."
        )
        dashboard, self.dashboard, self.mark = self.dashboard, None, Mark(self.mark.folder)
        self.mark.write()
        if dashboard is not None:
            dashboard.close(False)
