"""The jobs that test a setup. Each runs in a process of its own."""

import contextlib
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...config import RunConfig
from ...data.loader import Loader
from ...data.stream import Stream
from ...data.stream_batches import head_of
from ...determinism.digests import digest
from ...program.rows import Row
from ...program.user_calls import Counters, scope_of
from ...rebuild.trainers import Factory, reconfigure
from ...run.driver import Driver
from ...run.session import driving
from ...settings import with_changes
from ...state.attributes import Attributes
from ...storage.encoding import GENERATORS
from ...training.loop_events import StepBegins
from .suspects import Suspects
from .tracing import Operation, trace_step

_EVAL_BATCHES = 2  # of each validation; enough to show what one does to the state
_FISHER_EXAMPLES = 32
_KEPT = ("device", "allow_drift")  # of the settings under `run`


@dataclass(frozen=True)
class ShortRun:
    """A few steps of a setup, in a scratch folder."""

    factory: Factory
    folder: Path
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key

    @contextlib.contextmanager
    def opened(self) -> Iterator[Driver]:
        trainer = self.factory()
        rule = trainer.config.trainer
        # One process, no workers and no logger, whatever settings for those there may be.
        plain = {name: value for name, value in vars(RunConfig()).items() if name not in _KEPT}
        scope_of(trainer).listeners.is_absent = True
        shortened = {
            "run": plain | {"dir": self.folder, "quiet": True},
            "trainer.max_steps": self.steps,
            # Enough of them for the steps, unless that would keep a later task from beginning.
            "trainer.epochs": max(rule.epochs or 1, self.steps if len(rule.tasks) == 1 else 1),
            "trainer.ewc_examples": min(rule.ewc_examples or _FISHER_EXAMPLES, _FISHER_EXAMPLES),
        }
        reconfigure(trainer, with_changes(trainer.config, shortened | self.settings))
        with driving(trainer, _EVAL_BATCHES) as driver:
            yield driver


def train(run: ShortRun, traced: int | None = None) -> list[Operation]:
    """Train to the end. Return the operations of the step `traced`."""
    with run.opened() as driver:
        events = driver.all_events()
        operations = [] if traced is None else trace_step(events, driver.state, traced)
        for _ in events:
            pass
        return operations


def train_and_die(run: ShortRun, step: int) -> None:
    """Be killed once the save of a step is done."""
    with run.opened() as driver:
        assert driver.checkpointer is not None
        for event in driver.all_events():
            if isinstance(event, StepBegins) and driver.state.progress.step == step:
                driver.checkpointer.saver.wait()
                os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Findings:
    data_fault: str | None = None
    state: dict[str, str] = field(default_factory=dict)  # undeclared rows, each with its fault
    calls: dict[str, str] = field(default_factory=dict)
    sets: dict[str, str] = field(default_factory=dict)


def probe(run: ShortRun, watch: bool) -> Findings:
    """Look for faults that a few steps need not show. `watch` also notes suspect lines, slowly."""
    suspects = Suspects()
    with suspects.watching() if watch else contextlib.nullcontext(), run.opened() as driver:
        state = driver.state
        data, attributes = driver.run.data.get(0, "train"), state.part(Attributes)
        if isinstance(data, Stream):
            data = head_of(data, driver.run.data)
        indices = range(min(len(data), state.config.trainer.batch_size))
        loader = Loader(state.trainer, Counters(), data, range(state.config.trainer.shards))

        def load_the_batch() -> str:
            return digest([shard.digest for shard in loader.load(0, indices)])

        first, second = load_the_batch(), load_the_batch()
        state.sharing = driver.shared_work.working
        driver.train_epoch()
        is_same = len({first, second, load_the_batch()}) == 1
        lost = attributes.read(state).tree["lost"]
        rows = [row for row in attributes.changed_rows() if not row.covered_by]
        moved = [row for row in rows if row.root == "data"]
        fault = None if is_same else _data_fault(data, moved, by_training=first == second)
        changed = {row.path: "" for row in rows if row.root != "data" and row.parent not in lost}
        changed |= dict.fromkeys(lost, "changes in training, and no checkpoint can hold it.")
        for row in driver.shared_work.feedback():
            changed[row.path] = "is changed and read within a step, so processes cannot share it."
    return Findings(fault, changed, suspects.calls, suspects.sets())


def _data_fault(data: Any, moved: list[Row], by_training: bool) -> str:
    start = (
        f"The data set ({type(data).__name__}) gives another batch when one is loaded again under "
        "the same key."
    )
    names = ", ".join(str(row.key) for row in moved if row.key)
    if any(isinstance(row.value, GENERATORS) for row in moved):
        cure = (
            f"It keeps a generator of its own ({names}), such as an np.random.default_rng(). "
            "Draw from np.random.<function>, random or torch, which are keyed."
        )
    elif moved or by_training:
        which = f" ({names})" if names else ""
        cure = f"Its examples are changed in place{which}. Copy an example before changing it."
    else:
        cure = "It draws from a source that is not keyed, or changes its examples in place."
    return f"{start}\n  {cure}"
