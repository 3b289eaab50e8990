"""The jobs that test a setup. Each runs in a process of its own."""

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..parts.digests import digest
from ..settings import with_keywords
from ..training.blueprint import Factory
from ..training.loader import Loader
from ..training.loop import Observer
from ..training.session import Session
from ..training.state import State
from . import undeclared
from .suspects import Suspects
from .tracing import Operation, Tracer

if TYPE_CHECKING:
    from ..trainer import Trainer

_EVAL_BATCHES = 2  # of each validation; enough to show what one does to the state


class Intruder:
    """Stands between the loop and its observer, to trace one step or to die after one."""

    def __init__(
        self,
        observer: Observer,
        state: State,
        traced: int | None,
        kill: Callable[[], None] | None = None,
    ) -> None:
        self.observer, self.state, self.traced, self.kill = observer, state, traced, kill
        self.tracing = contextlib.ExitStack()
        self.operations: list[Operation] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.observer, name)

    def step_begins(self, batches: Sequence[Sequence[int]], index: int) -> None:
        self.observer.step_begins(batches, index)
        if self.state.progress.step + 1 == self.traced:
            self.operations = self.tracing.enter_context(Tracer(self.state.model)).operations

    def stepped(self, outcome: Any, line: bytes) -> None:
        self.tracing.close()
        if self.kill:
            self.kill()
        self.observer.stepped(outcome, line)


def shortened(factory: Factory, folder: Path, steps: int, settings: dict[str, Any]) -> "Trainer":
    trainer = factory()
    rule = trainer.config.trainer
    usual = {"run_dir": folder, "procs": 1, "workers": 0, "quiet": True, "tensorboard": False}
    short: dict[str, Any] = {"max_steps": steps, "ewc_examples": min(rule.ewc_examples or 32, 32)}
    short |= {"epochs": max(rule.epochs or 1, steps if len(rule.tasks) == 1 else 1)}
    vars(trainer)["config"] = with_keywords(trainer.config, usual | short | settings)
    every_batch = trainer.eval_batches
    vars(trainer)["eval_batches"] = lambda data: list(
        itertools.islice(every_batch(data), _EVAL_BATCHES)
    )
    return trainer


@contextlib.contextmanager
def _opened(trainer: "Trainer") -> Iterator[Session]:
    with contextlib.closing(Session(trainer)) as session, session.working():
        session.open(initial=False)
        yield session


def train(
    factory: Factory,
    folder: Path,
    steps: int,
    settings: dict[str, Any],
    killed: int | None,
    traced: int | None,
) -> list[Operation]:
    """Train a few steps. With `killed`, die once that step is saved and the next one made."""
    with _opened(shortened(factory, folder, steps, settings)) as session:

        def kill() -> None:
            if session.recorder and killed and session.state.progress.step > killed:
                session.recorder.saver.wait()
                os.kill(os.getpid(), signal.SIGKILL)

        intruder = Intruder(session.loop.observer, session.state, traced, kill)
        session.loop.observer = intruder  # type: ignore[assignment]
        while session.has_work:
            session.train_epoch()
        return intruder.operations


@dataclass
class Findings:
    data_fault: str | None = None
    state: dict[str, undeclared.Attribute] = field(default_factory=dict)
    calls: dict[str, str] = field(default_factory=dict)
    sets: dict[str, str] = field(default_factory=dict)


def probe(factory: Factory, folder: Path, steps: int, watch: bool) -> Findings:
    """Look for faults that a few steps need not show. `watch` also notes suspect lines, slowly."""
    suspects = Suspects()
    with contextlib.ExitStack() as stack:
        if watch:
            stack.enter_context(suspects.watching())
        trainer = shortened(factory, folder, steps, {})
        session = stack.enter_context(_opened(trainer))
        data = session.data.get(0, "train")
        batch = [int(index) for index in session.data.batches(trainer, 0, 1)[0]]
        loader = Loader(trainer, data, range(trainer.config.trainer.shards))

        def loaded() -> str:
            with trainer._context.on_task(0):
                return digest([shard.digest for shard in loader.load(0, batch)])

        stored, before = (
            undeclared.attributes_of(data, "the data set", set()),
            undeclared.attributes(session.state),
        )
        first, second = loaded(), loaded()
        session.train_epoch()
        fault = None
        if len({first, second, loaded()}) > 1:
            fault = _data_fault(
                data,
                undeclared.changed(stored, undeclared.attributes_of(data, "the data set", set())),
                first == second,
            )
        state = undeclared.changed(before, undeclared.attributes(session.state))
    return Findings(fault, state, suspects.calls, suspects.sets())


def _data_fault(data: Any, moved: dict[str, undeclared.Attribute], by_training: bool) -> str:
    start = (
        f"The data set ({type(data).__name__}) gives another batch when one is loaded again under "
        "the same key."
    )
    names = ", ".join(name.removeprefix("the data set.") for name in moved)
    if any("Generator" in a.kind or "Random" in a.kind for a in moved.values()):
        cure = (
            f"It keeps a generator of its own ({names}), such as an np.random.default_rng(). "
            "Draw from np.random.<function>, random or torch, which are keyed."
        )
    elif moved or by_training:
        cure = (
            f"Its examples are changed in place{f' ({names})' * bool(names)}. "
            "Copy an example before changing it."
        )
    else:
        cure = "It draws from a source that is not keyed, or changes its examples in place."
    return f"{start}\n  {cure}"
