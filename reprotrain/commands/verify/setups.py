"""This module tests a setup: it trains a few steps under each condition that must not matter."""

import contextlib
import functools
import itertools
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...config import RunConfig
from ...data.loader import Loader
from ...data.rollouts import Rollouts
from ...data.rounds import training_examples
from ...data.stream import Stream
from ...data.stream_batches import head_of
from ...data.summary import PLAYED
from ...determinism.digests import digest
from ...errors import ProcessLost
from ...log import log
from ...processes.group import Group
from ...processes.local import capacity
from ...program.rows import Row
from ...program.user_calls import Counters, overrides, scope_of
from ...rebuild.trainers import Factory, reconfigure
from ...run.driver import Driver
from ...run.session import driving
from ...settings import with_changes
from ...state.attributes import Attributes
from ...storage.differences import changes_between, listed
from ...storage.encoding import GENERATORS
from ...storage.journal import Divergence
from ...training.loop_events import StepBegins
from ...training.shared_work import CURE
from ..diff import first_divergence
from ..inspect import Overview
from .fresh import Interpreter, JobFailed
from .suspects import Suspects
from .tracing import Operation, first_difference, trace_step
from .verdict import Verdict

_REPEATED, _REHASHED = "the same again", "another hash seed"
_EVAL_BATCHES = 2  # of each validation; enough to show what one does to the state
_EXAMPLES = 32  # for the Fisher information, and of a round
_KEPT = ("device", "allow_drift")  # of the settings under `run`

ShortRun = Callable[[], contextlib.AbstractContextManager[Driver]]


class Trial(NamedTuple):
    name: str
    settings: dict[str, Any]  # by dotted key
    interpreter: int = 0  # each has its own hash seed
    killed_at: int | None = None
    skipped: str | None = None  # why it does not apply


def check_setup(
    factory: Factory, steps: int, scratch: Path, interpreters: list[Interpreter]
) -> Verdict:
    """Compare each trial with a plain run, and look for the cause of the first that differs."""

    def short_run(trial: Trial) -> tuple[Path, ShortRun]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        return folder, functools.partial(_shortened, factory, folder, steps, trial.settings)

    def train(trial: Trial, traced: int | None = None) -> tuple[Overview, list[Operation]]:
        (folder, run), interpreter = short_run(trial), interpreters[trial.interpreter]
        if trial.killed_at:
            with contextlib.suppress(ProcessLost):
                interpreter.call(_train_and_die, run, trial.killed_at)
        operations = interpreter.call(_train, run, traced)
        return Overview(folder), operations

    log.info(f"Training {steps} steps under each condition.")
    verdict, plain, diverged = Verdict(), Trial("the reference", {}), []
    reference, _ = train(plain)
    plays = any(split.get(PLAYED) for split in reference.manifest.data.values())
    for trial in interpreters[0].call(_trials, factory, steps, plays):
        try:
            if trial.skipped:
                verdict.add(trial.name, None, trial.skipped)
            elif divergence := _compare(trial.name, reference, train(trial)[0], verdict):
                diverged.append((trial, divergence))
        except JobFailed as error:
            headline = str(error).partition("\n")[0].replace(f"{scratch}{os.sep}", "")
            verdict.add(trial.name, False, headline)
            verdict.notes.append(f"With {trial.name}: {error}")

    verdict = interpreters[0].call(_probe, short_run(plain)[1], verdict)
    for trial, (step, _, _, field) in diverged[:1]:
        if step and field != "batch":  # else no operation is at fault
            with contextlib.suppress(JobFailed):
                ours, theirs = (train(each, step)[1] for each in (plain, trial))
                verdict.culprits[:0] = first_difference(ours, theirs, step)
    return verdict


def _compare(name: str, reference: Overview, run: Overview, verdict: Verdict) -> Divergence | None:
    """Add a trial's check to the verdict."""
    changes = changes_between(vars(reference.manifest.identity), vars(run.manifest.identity))
    built = [change.key for change in changes if not change.key.startswith("settings.")]
    if built:
        finding = "What the trainer builds differs between processes:"
        verdict.culprits.append(f"{finding}\n{listed(built)}")
    if divergence := first_divergence(reference, run):
        verdict.add(name, False, f"parts at step {divergence.step}, in {divergence.what}")
    else:
        verdict.add(name, not built, "other data" if built else "")
    return divergence


# The functions below run the user's code, so each is called in a process of its own.


def _trials(factory: Factory, steps: int, plays: bool) -> list[Trial]:
    trainer, half, one_process, no_validation = factory(), steps // 2, None, None
    if trainer.config.trainer.shards < 2 and not plays:
        one_process = "needs trainer.shards of 2 or more"
    elif trainer.device.type == "cuda" and capacity(trainer.config, trainer.device) < 2:
        one_process = "needs two GPUs"
    if trainer.config.schedule.name == "plateau":
        no_validation = "the schedule reads it"
    elif not overrides(trainer, "eval_data"):
        no_validation = "there is no validation data"
    between = {"validation.every_steps": 2, "validation.patience": None}
    return [
        Trial(_REPEATED, {}),
        Trial("a kill and resume", {"checkpoint.every_steps": half}, killed_at=half),
        Trial(_REHASHED, {}, interpreter=1),
        Trial("loader workers", {"run.workers": 2}),
        Trial("another process count", {"run.procs": 2}, skipped=one_process),
        Trial("validation in between", between, skipped=no_validation),
    ]


def _shortened(
    factory: Factory, folder: Path, steps: int, settings: dict[str, Any]
) -> contextlib.AbstractContextManager[Driver]:
    """Open a run of a few steps, in a scratch folder."""
    trainer = factory()
    rule = trainer.config.trainer
    # One process, no workers and no logger, whatever settings for those there may be.
    plain = {name: value for name, value in vars(RunConfig()).items() if name not in _KEPT}
    scope_of(trainer).listeners.is_absent = True
    shortened = {
        "run": plain | {"dir": folder, "quiet": True},
        "trainer.max_steps": steps,
        # Enough of them for the steps, unless that would keep a later task from beginning.
        "trainer.epochs": max(rule.epochs or 1, steps if len(rule.tasks) == 1 else 1),
        "trainer.ewc_examples": min(rule.ewc_examples or _EXAMPLES, _EXAMPLES),
    }
    reconfigure(trainer, with_changes(trainer.config, shortened | settings))
    return driving(trainer, _EVAL_BATCHES)


def _train(run: ShortRun, traced: int | None) -> list[Operation]:
    """Train to the end. Return the operations of the step `traced`."""
    with run() as driver:
        events = driver.all_events()
        operations = [] if traced is None else trace_step(events, driver.state, traced)
        for _ in events:
            pass
        return operations


def _train_and_die(run: ShortRun, step: int) -> None:
    """Train until a step is saved, and kill this process."""
    with run() as driver:
        assert driver.checkpointer is not None
        for event in driver.all_events():
            if isinstance(event, StepBegins) and driver.state.progress.step == step:
                driver.checkpointer.saver.wait()
                os.kill(os.getpid(), signal.SIGKILL)


def _probe(run: ShortRun, verdict: Verdict) -> Verdict:
    """Add the faults that a few steps need not show, and the lines that may cause one."""
    suspects, watches = Suspects(), not verdict.ok  # watching is slow
    with suspects.watching() if watches else contextlib.nullcontext(), run() as driver:
        state = driver.state
        data, attributes = driver.run.data.get(0, "train"), state.part(Attributes)
        if isinstance(data, Stream):
            data = head_of(data, driver.run.data)
        elif isinstance(data, Rollouts):
            next(driver.events())  # which plays the first round
            data = [*itertools.islice(training_examples(state, driver.run.data), _EXAMPLES)]
        indices = range(min(len(data), state.config.trainer.batch_size))
        loader = Loader(state.trainer, Counters(), data, Group())

        def load_the_batch() -> str:
            return digest([shard.digest for shard in loader.load(0, indices)])

        first, second = load_the_batch(), load_the_batch()
        state.sharing = driver.shared_work.working
        driver.train_epoch()
        is_same = first == second == load_the_batch()
        if not (is_same or watches):
            with suspects.watching():
                load_the_batch()
        lost = attributes.read(state).tree["lost"]
        rows = [row for row in attributes.changed_rows() if not row.covered_by]
        faults = dict.fromkeys(lost, "changes in training, and no checkpoint can hold it.")
        for row in driver.shared_work.feedback():
            faults[row.path] = "is changed and read within a step, so processes cannot share it."

    held = {check.name: check.held for check in verdict.checks}
    verdict.add("loading a batch twice", is_same)
    verdict.add("all state is declared", not faults, ", ".join(faults))
    if not is_same:
        moved = [row for row in rows if row.root == "data"]
        verdict.culprits.append(_data_fault(data, moved, by_training=first == second))
    verdict.culprits += [f"{path} {fault}\n  {CURE}" for path, fault in faults.items()]
    for row in rows:
        if row.root != "data" and row.parent not in lost and row.path not in faults:
            verdict.notes.append(f"Note: {row.path} changes in training. Each checkpoint saves it.")
    sets = suspects.sets() if held[_REHASHED] is False and held[_REPEATED] else {}
    for line, what in (suspects.calls | sets).items():
        verdict.culprits.append(f"{line}\n  This line {what}.")
    return verdict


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
