"""`verify` and `assert_reproducible`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ..errors import ReprotrainError
from ..log import log
from ..settings import to_plain, with_keywords
from ..storage.folder import PathLike
from ..tools.overview import Overview
from ..tools.replaying import run_trainer
from ..trainer import Trainer
from ..training import blueprint
from ..training.blueprint import Factory
from ..training.context import note_attributes
from . import runs, tracing
from .fresh import Interpreter, JobFailed
from .setups import SetupTest
from .verdict import Check, Verdict

_STEPS = 6


def verify(
    what: PathLike | Trainer | Factory,
    *,
    steps: int | Literal["all"] | None = None,
    factory: Factory | None = None,
    **settings: Any,
) -> Verdict:
    """Prove a run folder, or test a setup: a trainer, its class, or a function that returns one.

    All computing is done in fresh processes, and no run is changed. `steps` is the length of
    each trial or sample. `factory` builds a stored run's trainer, if its class cannot be imported.
    """
    if blueprint.importing:
        raise blueprint.ScriptWouldTrain
    is_run = isinstance(what, str | os.PathLike)
    if steps not in (None, "all") and not (isinstance(steps, int) and steps >= 2 - is_run):
        raise ReprotrainError(
            f"steps must be a whole number from {2 - is_run}, or 'all', not {steps!r}."
        )
    if isinstance(what, str | os.PathLike):
        return _verify_run(
            Overview(what), None if steps == "all" else steps or _STEPS, factory, settings
        )
    if steps == "all":
        raise ReprotrainError(
            "Only a stored run has all its steps to verify. Give a number of steps."
        )
    make = functools.partial(
        _with_settings, _factory(what) if isinstance(what, Trainer) else what, settings
    )
    with _interpreters() as (folder, interpreters):
        return SetupTest(make, steps or _STEPS, folder, interpreters).run()


def assert_reproducible(what: PathLike | Trainer | Factory, **options: Any) -> None:
    """`verify` for a test suite: raise AssertionError, with the verdict, unless all held."""
    __tracebackhide__ = True
    if not (verdict := verify(what, **options)).ok:
        raise AssertionError(f"\n{verdict}")


def _verify_run(
    run: Overview, steps: int | None, factory: Factory | None, settings: dict[str, Any]
) -> Verdict:
    verdict = Verdict(list(runs.check_files(run)))
    if run.newest is None and verdict.ok:
        raise ReprotrainError(f"{run.folder.path} has no checkpoint yet. Train for an epoch first.")
    make, wanted = (
        functools.partial(run_trainer, run.folder, factory, settings),
        runs.stretches(run, steps),
    )
    with _interpreters() as (folder, interpreters):
        log.info(
            f"Computing {sum(stop - start for start, stop in wanted)} steps again in a fresh "
            "process."
        )
        try:
            partings, changes = interpreters[0].call(runs.recompute, make, run.folder, wanted)
        except JobFailed as error:
            if "other settings or data" not in str(error):
                raise
            verdict.checks.append(Check("settings and data", False, "not those of the run"))
            verdict.culprits.append(str(error).rpartition("\n")[0])
            partings, changes, wanted = [], [], []
        for (start, stop), parting in zip(wanted, partings, strict=True):
            name = f"steps {start + 1} to {stop}, from {'a checkpoint' if start else 'the seed'}"
            verdict.checks.append(
                Check(name, not parting, f"parts at {parting}" if parting else "")
            )
        if (first := next(filter(None, partings), None)) or not partings:
            if changes:
                verdict.notes.append(
                    "Changed since the run was trained:\n  " + "\n  ".join(changes)
                )
            with contextlib.suppress(JobFailed):
                if first and first.step:
                    ours, theirs = (
                        each.call(runs.trace, make, run.folder, first.step) for each in interpreters
                    )
                    verdict.culprits += filter(
                        None, [tracing.first_difference(ours, theirs, first.step)]
                    )
                verdict.culprits += SetupTest(make, _STEPS, folder, interpreters).run().culprits
    return verdict


@contextlib.contextmanager
def _interpreters() -> Iterator[tuple[Path, list[Interpreter]]]:
    with contextlib.ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(
            prefix="reprotrain-verify-", ignore_cleanup_errors=True
        )
        folder = Path(stack.enter_context(scratch))
        yield (
            folder,
            [stack.enter_context(contextlib.closing(Interpreter(folder, seed))) for seed in (1, 2)],
        )


def _with_settings(factory: Factory, settings: dict[str, Any]) -> Trainer:
    trainer = factory()
    if not isinstance(trainer, Trainer):
        raise ReprotrainError(
            f"verify needs a function that returns a Trainer, not a {type(trainer).__name__}."
        )
    vars(trainer)["config"] = with_keywords(trainer.config, settings)
    return trainer


def _factory(trainer: Trainer) -> Factory:
    """A script's class is pickled with its globals' values. An import computes them anew."""
    by_value = blueprint.factory_of(trainer)
    if type(trainer).__module__ != "__main__":
        return by_value
    note_attributes(trainer)
    described = blueprint.describe(trainer)
    if described["class"]["file"] is None:
        return by_value
    return functools.partial(_imported, described, to_plain(trainer.config), by_value)


def _imported(described: dict[str, Any], config: dict[str, Any], fallback: Factory) -> Trainer:
    try:
        return blueprint.rebuild(described, config, None)
    except (ReprotrainError, SystemExit):  # the script may parse arguments that are not there
        return fallback()
