"""Under `--multirun`, Hydra's sweeper chooses the jobs, and its launcher says where they run.

Nothing here remembers how far a sweep has come. The same command asks for the same jobs again, each
finds its own folder, and a finished one only checks its result.
"""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from ..commands.listing import Listed, format_runs, rows_for
from ..errors import ReprotrainError
from ..log import log
from . import hydra_runner
from .compose import Job, hydras_errors
from .hydra_runner import Command
from .overrides import grid, parse, without_glob
from .sweep_job import Folders, Outcome, Task


class Sweep:
    """Stands for any training command. One that lists no values is a sweep of one job."""

    def __init__(
        self, arguments: Sequence[str], folders: tuple[Path, ...], name: str | None
    ) -> None:
        self.typed = [without_glob(parse(argument), folders) for argument in arguments]
        if swept := [o for o in self.typed if o.is_hydra_override() and o.is_sweep_override()]:
            raise ReprotrainError(f"Hydra's own settings cannot be swept: '{swept[0].input_line}'.")
        self.command = Command(tuple(str(each.input_line) for each in self.typed), folders, name)
        self.first = dataclasses.replace(self.command, lines=_first_job(self.typed)).composed()
        node = self.first.tree.hydra
        if OmegaConf.is_missing(node, "sweeper") or OmegaConf.is_missing(node, "launcher"):
            raise ReprotrainError(
                "Hydra needs a launcher and a sweeper. Its plain ones are 'basic'."
            )
        self.sweeper = node.sweeper

    @property
    def is_a_grid(self) -> bool:
        return str(self.sweeper["_target_"]).endswith(".BasicSweeper")

    def overrides(self) -> list[Override]:
        """Return the command's overrides, and those of `hydra.sweeper.params` that it leaves."""
        params = self.sweeper.get("params") or {}
        typed = {each.key_or_group for each in self.typed}
        with hydras_errors():
            listed = [parse(f"{key}={value}") for key, value in params.items()]
        return [
            *(without_glob(o, self.command.folders) for o in listed if o.key_or_group not in typed),
            *self.typed,
        ]

    def jobs(self) -> list[Job]:
        """Return each job of a grid. For another sweeper, one job stands for those to come."""
        overrides = self.overrides()
        if not self.is_a_grid:
            return [self._job(-1, _first_job(overrides))]
        for each in overrides:
            if each.is_sweep_override() and not each.is_discrete_sweep():
                raise ReprotrainError(
                    f"'{each.input_line}' is a range to search, which takes a sweeper such as "
                    "hydra/sweeper=optuna, from pip install hydra-optuna-sweeper."
                )
            if each.is_sweep_override() and not [*each.sweep_string_iterator()]:
                raise ReprotrainError(f"'{each.input_line}' has no values, so there is no job.")
        return [self._job(number, lines) for number, lines in enumerate(grid(overrides))]

    def run(self) -> int:
        tree, overrides = self.first.tree, self.overrides()
        hydra_runner.forbid_changing_directory(tree)
        with contextlib.ExitStack() as stack, hydras_errors():
            tree.hydra.sweep.dir = home = os.path.abspath(tree.hydra.sweep.dir)
            jobs = self.jobs()
            self._steer_the_search(jobs[0])
            Path(home).mkdir(parents=True, exist_ok=True)
            task = Task(
                self.command,
                Folders.plan(overrides, jobs, self.is_a_grid),
                Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".jobs-", dir=home))),
                raises="max_failure_rate" in self.sweeper,
            )
            params = {parse(f"{key}=0").key_or_group for key in self.sweeper.get("params") or {}}
            swept = [o for o in overrides if o.is_sweep_override() or o.key_or_group in params]
            if params:
                self.sweeper.params = {}
            try:
                hydra_runner.multirun(self.command, tree, [str(o.input_line) for o in swept], task)
            except ValueError:  # Optuna's, if there is no best trial
                if not task.outcomes() or any(each.score is not None for each in task.outcomes()):
                    raise
                _print_table(task.outcomes())
                raise ReprotrainError("No job has given the sweeper a validation score.") from None
            _print_table(outcomes := task.outcomes())
        return max((outcome.code for outcome in outcomes), default=0)

    def _job(self, number: int, lines: Sequence[str]) -> Job:
        composed = dataclasses.replace(self.command, lines=tuple(lines)).composed()
        node = composed.tree.hydra
        with hydras_errors():
            node.job.num, node.job.id = number, str(number)
            node.sweep.dir = self.first.tree.hydra.sweep.dir
            OmegaConf.copy_cache(self.first.tree, composed.tree)
            node.runtime.output_dir = os.path.abspath(Path(node.sweep.dir, node.sweep.subdir))
        return composed.job()

    def _steer_the_search(self, job: Job) -> None:
        """Replace the defaults of Optuna that do not suit a run.

        They would minimise an accuracy, stop at a failure, and never resume.
        """
        sweeper, typed = self.sweeper, {each.key_or_group for each in self.typed}
        if "direction" in sweeper and "hydra.sweeper.direction" not in typed:
            from ..state.best import maximizes

            if maximizes(job.config):
                sweeper.direction = "maximize"
        if sweeper.get("max_failure_rate") == 0 and "hydra.sweeper.max_failure_rate" not in typed:
            sweeper.max_failure_rate = 1.0
        sampler = sweeper.get("sampler")
        if sampler and "seed" in sampler and sampler.seed is None and not sweeper.get("storage"):
            sampler.seed = 0
            log.info("The sampler has the seed 0, so that the same command tries the same jobs.")


def _first_job(overrides: Sequence[Override]) -> tuple[str, ...]:
    """Take the first of each list of values. A range to search is left out."""
    return tuple(
        f"{each.get_key_element()}={next(iter(each.sweep_string_iterator()), 'null')}"
        if each.is_sweep_override()
        else str(each.input_line)
        for each in overrides
        if not each.is_sweep_override() or each.is_discrete_sweep()
    )


def _print_table(outcomes: list[Outcome]) -> None:
    failed = {each.folder: each for each in outcomes if each.code}
    rows = rows_for(Path(f) for f in dict.fromkeys(each.folder for each in outcomes) if f)
    for at, row in enumerate(rows):
        if job := failed.get(row.folder):
            rows[at] = dataclasses.replace(row, status="failed", note=row.note or job.note)
    rows += [Listed("", "failed", note=each.note) for each in outcomes if each.folder is None]
    print(format_runs(rows))
