"""`verify` chooses between its two kinds of test, and starts the processes for them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from ...errors import ReprotrainError
from ...program.user_calls import TrainerProtocol
from ...rebuild.blueprint import blueprint_of
from ...rebuild.importing import stop_if_only_importing
from ...rebuild.origin import note_attributes
from ...rebuild.trainers import Factory, factory_of, rebuild, reconfigure
from ...rebuild.trust import check_trusted
from ...settings import to_plain, with_keywords
from ...storage.folder import PathLike
from ...storage.manifest import Blueprint
from ...trainer import Trainer
from ..inspect import Overview
from ..stored import run_trainer
from . import runs
from .fresh import Interpreter, JobFailed
from .setups import check_setup
from .verdict import Verdict

_STEPS = 6


def verify(
    what: PathLike | Trainer | Factory,
    *,
    steps: int | Literal["all"] | None = None,
    factory: Factory | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Verdict:
    """Prove a run folder, or test a setup: a trainer, its class, or a function that returns one.

    All computing is done in fresh processes, and no run is changed. `steps` is the length of
    each trial or sample. `factory` builds a stored run's trainer, if its class cannot be imported.
    """
    stop_if_only_importing()
    least = 1 if isinstance(what, str | os.PathLike) else 2  # one before the kill, and one after
    if steps not in (None, "all") and (not isinstance(steps, int) or steps < least):
        raise ReprotrainError(f"steps must be 'all' or a whole number from {least}, not {steps!r}.")
    if isinstance(what, str | os.PathLike):
        run = Overview(what)
        check_trusted(run.folder, factory, trust_code)
        verdict = runs.check_files(run)
        make = functools.partial(run_trainer, run.folder, factory, settings)
        spans = runs.spans_to_check(run, None if steps == "all" else steps or _STEPS)
        with _interpreters() as (scratch, interpreters):
            if runs.check_steps(make, run.folder, spans, interpreters, verdict):
                with contextlib.suppress(JobFailed):  # the trials may find the cause
                    verdict.culprits += check_setup(make, _STEPS, scratch, interpreters).culprits
        return verdict
    if steps == "all":
        raise ReprotrainError("Only a stored run has all its steps to verify. Give a number.")
    build = _factory(what) if isinstance(what, Trainer) else what
    make = functools.partial(_with_settings, build, settings)
    with _interpreters() as (scratch, interpreters):
        return check_setup(make, steps or _STEPS, scratch, interpreters)


def assert_reproducible(what: PathLike | Trainer | Factory, **options: Any) -> None:
    """Call `verify` in a test suite, and raise AssertionError unless everything held."""
    __tracebackhide__ = True
    if not (verdict := verify(what, **options)).ok:
        raise AssertionError(f"\n{verdict}")


@contextlib.contextmanager
def _interpreters() -> Iterator[tuple[Path, list[Interpreter]]]:
    """Yield a scratch folder, and two interpreters with different hash seeds."""
    with (
        TemporaryDirectory(prefix="reprotrain-verify-", ignore_cleanup_errors=True) as path,
        contextlib.closing(Interpreter(hash_seed=1)) as first,
        contextlib.closing(Interpreter(hash_seed=2)) as second,
    ):
        yield Path(path), [first, second]


def _with_settings(factory: Factory, settings: dict[str, Any]) -> TrainerProtocol:
    trainer = factory()
    if not isinstance(trainer, Trainer):
        raise ReprotrainError(
            f"verify needs a function that returns a Trainer, not a {type(trainer).__name__}."
        )
    reconfigure(trainer, with_keywords(trainer.config, settings))
    return trainer


def _factory(trainer: Trainer) -> Factory:
    """Return a function that creates the trainer again, by importing its script if it can.

    A script's class is pickled with its globals' values, where an import computes them anew.
    """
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
