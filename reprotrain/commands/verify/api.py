"""`verify` and `assert_reproducible`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ...errors import ReprotrainError
from ...log import log
from ...program.user_calls import TrainerProtocol
from ...rebuild.importing import stop_if_only_importing
from ...rebuild.origin import note_attributes
from ...rebuild.trainers import Factory, blueprint_of, factory_of, rebuild, reconfigure
from ...settings import to_plain, with_keywords
from ...storage.differences import listed
from ...storage.folder import PathLike
from ...storage.manifest import Blueprint
from ...trainer import Trainer
from ..inspect import Overview
from ..replay import run_trainer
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
    stop_if_only_importing()
    if isinstance(what, str | os.PathLike):
        count = None if steps == "all" else _checked_steps(steps, least=1)
        return _verify_run(Overview(what), count, factory, settings)
    if steps == "all":
        raise ReprotrainError(
            "Only a stored run has all its steps to verify. Give a number of steps."
        )
    count = _checked_steps(steps, least=2)  # one before the kill, and one after
    build = _factory(what) if isinstance(what, Trainer) else what
    with _interpreters() as (folder, interpreters):
        make = functools.partial(_with_settings, build, settings)
        return SetupTest(make, count, folder, interpreters).run()


def assert_reproducible(what: PathLike | Trainer | Factory, **options: Any) -> None:
    """`verify` for a test suite: raise AssertionError, with the verdict, unless all held."""
    __tracebackhide__ = True
    if not (verdict := verify(what, **options)).ok:
        raise AssertionError(f"\n{verdict}")


def _checked_steps(steps: object, least: int) -> int:
    if steps is None:
        return _STEPS
    if not isinstance(steps, int) or steps < least:
        raise ReprotrainError(
            f"steps must be a whole number from {least}, or 'all', not {steps!r}."
        )
    return steps


def _verify_run(
    run: Overview, steps: int | None, factory: Factory | None, settings: dict[str, Any]
) -> Verdict:
    verdict = Verdict(list(runs.check_files(run)))
    if run.newest is None and verdict.ok:
        raise ReprotrainError(f"{run.folder.path} has no checkpoint yet. Train for an epoch first.")
    make = functools.partial(run_trainer, run.folder, factory, settings)
    spans = runs.spans_to_check(run, steps)
    with _interpreters() as (folder, interpreters):
        total = sum(span.stop - span.start for span in spans)
        log.info(f"Computing {total} steps again in a fresh process.")
        found = interpreters[0].call(runs.recompute, make, run.folder, spans)
        if found.refusal:
            verdict.checks.append(Check("settings and data", False, "not those of the run"))
            verdict.culprits.append(found.refusal)
        for span, divergence in found.divergences.items():
            detail = f"parts at {divergence}" if divergence else ""
            verdict.checks.append(Check(str(span), not divergence, detail))
        first = next(filter(None, found.divergences.values()), None)
        if first is None and not found.refusal:
            return verdict
        # Something is wrong, so look for its cause.
        if found.changes:
            verdict.notes.append(f"Changed since the run was trained:\n{listed(found.changes)}")
        with contextlib.suppress(JobFailed):
            if first and first.step:
                ours, theirs = (
                    i.call(runs.trace, make, run.folder, first.step) for i in interpreters
                )
                if culprit := tracing.first_difference(ours, theirs, first.step):
                    verdict.culprits.append(culprit)
            verdict.culprits += SetupTest(make, _STEPS, folder, interpreters).run().culprits
    return verdict


@contextlib.contextmanager
def _interpreters() -> Iterator[tuple[Path, list[Interpreter]]]:
    """A scratch folder, and two interpreters with different hash seeds."""
    with (
        tempfile.TemporaryDirectory(
            prefix="reprotrain-verify-", ignore_cleanup_errors=True
        ) as path,
        contextlib.closing(Interpreter(hash_seed=1)) as first,
        contextlib.closing(Interpreter(hash_seed=2)) as second,
    ):
        yield Path(path), [first, second]


def _with_settings(factory: Factory, settings: dict[str, Any]) -> Trainer:
    trainer = factory()
    if not isinstance(trainer, Trainer):
        raise ReprotrainError(
            f"verify needs a function that returns a Trainer, not a {type(trainer).__name__}."
        )
    reconfigure(trainer, with_keywords(trainer.config, settings))
    return trainer


def _factory(trainer: Trainer) -> Factory:
    """A script's class is pickled with its globals' values. An import computes them anew."""
    by_value = factory_of(trainer)
    if type(trainer).__module__ != "__main__":
        return by_value
    note_attributes(trainer)
    blueprint = blueprint_of(trainer)
    if blueprint["class"]["file"] is None:
        return by_value
    return functools.partial(_imported, blueprint, to_plain(trainer.config), by_value)


def _imported(blueprint: Blueprint, config: dict[str, Any], fallback: Factory) -> TrainerProtocol:
    try:
        return rebuild(blueprint, config, None)
    except (ReprotrainError, SystemExit):  # the script may parse arguments that are not there
        return fallback()
