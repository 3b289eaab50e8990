"""The default command trains one job, or a sweep of them."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode
from omegaconf import OmegaConf

from ..errors import ReprotrainError
from ..log import log
from ..settings import to_plain
from . import hydra_runner
from .compose import Composed, Job, compose, hydras_errors
from .overrides import of_one_job
from .sweep import Sweep
from .sweep_job import is_a_job, serve_the_sweep

_OF_SWEEPS = ("launcher.", "sweeper.", "sweep.")


def train(options: argparse.Namespace) -> int:
    folders = tuple(Path(folder).absolute() for folder in options.config_dir)
    if is_a_job():
        serve_the_sweep(lambda: compose(options.overrides, folders, options.config_name))
        return 0
    sweep = Sweep(options.overrides, folders, options.config_name)
    first = sweep.first
    is_sweep = options.multirun or first.tree.hydra.mode == RunMode.MULTIRUN
    if not is_sweep:
        of_one_job(options.overrides)
    if options.cfg == "hydra":
        settings = OmegaConf.to_container(first.tree.hydra, enum_to_str=True)
        _show([{"hydra": settings}], options.package)
    elif options.cfg:
        jobs: list[Job] = sweep.jobs() if is_sweep else [first.job()]
        _show([{"_target_": job.target, **to_plain(job.config)} for job in jobs], options.package)
    elif options.package:
        raise ReprotrainError("--package goes with --cfg.")
    elif is_sweep:
        return sweep.run()
    else:
        _train_alone(sweep.command, first)
    return 0


def _show(configs: list[Any], package: str | None) -> None:
    for key in package.split(".") if package else ():
        if not all(isinstance(config, dict) and key in config for config in configs):
            raise ReprotrainError(f"The config has no '{package}'.")
        configs = [config[key] for config in configs]
    print(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True), end="")


def _train_alone(command: hydra_runner.Command, composed: Composed) -> None:
    """Train one job. Hydra makes a folder, so use it only if the user has changed its settings."""
    job, tree = composed.job(), composed.tree
    changed = hydra_runner.changed_by_the_user(tree)
    if idle := sorted({key.partition(".")[0] for key in changed if key.startswith(_OF_SWEEPS)}):
        log.warning(f"Without --multirun, Hydra does not use its {' or its '.join(idle)}.")
    if all(key.startswith(_OF_SWEEPS) for key in changed):
        job.fit()
        return
    hydra_runner.forbid_changing_directory(tree)
    with hydras_errors():
        if "run.dir" in changed and job.config.run.dir != Path(tree.hydra.run.dir).absolute():
            log.warning(
                "hydra.run.dir gets Hydra's own files, and the run goes to run.dir. To have it "
                "there too, add run.dir='${hydra:runtime.output_dir}'."
            )
    hydra_runner.run(command, tree, lambda whole: replace(composed, tree=whole).job().fit())
