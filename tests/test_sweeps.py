"""Sweeps under Hydra's real launchers and sweepers.

Under joblib and submitit each job starts Python, as it does for a user. Elsewhere it is a fork,
which has imported torch already.
"""

import logging
import multiprocessing
import os
import signal
import sys
import types
from pathlib import Path

import pytest
import yaml
from processes import Child, cli, wait_for
from toys import outcome, result_of

from reprotrain import list_runs
from reprotrain.cli import sweep_job
from reprotrain.cli.main import main
from reprotrain.cli.overrides import grid, parse
from reprotrain.cli.sweep import Sweep
from reprotrain.cli.sweep_job import Folders

TRAINER = """
import os
import time

import torch

from reprotrain import Trainer


class Mine(Trainer):
    def prepare(self):
        self.ignore("hold")

    def build_model(self):
        return torch.nn.Linear(2, 1)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.config.optimizer.lr)

    def train_data(self):
        return torch.randn(8, 2)

    def eval_data(self, split):
        return torch.ones(2, 2)

    def loss(self, model, batch):
        if self.config.seed == 13:
            raise ValueError("an unlucky seed")
        while self.step == 3 and self.config.seed == 2 and os.path.exists("hold"):
            open("holding", "w").close()
            time.sleep(0.05)
        loss = (model(batch) - 1).square().mean()
        self.log("accuracy", 1 / (1 + loss))
        return loss
"""
MINE = "--config-dir=conf", "+recipe=mine"


@pytest.fixture(autouse=True)
def a_users_trainer():
    Path("conf/recipe").mkdir(parents=True)
    Path("mine.py").write_text(TRAINER)
    recipe = "# @package _global_\n_target_: mine.Mine\ntrainer: {epochs: 2, batch_size: 4}"
    Path("conf/recipe/mine.yaml").write_text(recipe)


class ForkedJob(multiprocessing.get_context("fork").Process):
    """Stands in for the `Popen` of `python -m reprotrain`."""

    def __init__(self, command, env):
        super().__init__()
        self.arguments, self.environment = command[3:], env
        self.start()

    def run(self):
        os.environ.update(self.environment)
        logging.root.handlers.clear()  # which Hydra has set up for the sweep
        sys.exit(main(self.arguments))

    def wait(self):
        self.join()
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def start_with_forked_jobs(*arguments):
    def sweep():
        sweep_job.subprocess = types.SimpleNamespace(Popen=ForkedJob)
        return main(arguments)

    return Child(sweep)


def start_in_a_new_python(*arguments):
    """Start the command as a user would. Joblib stops its workers only as Python exits."""
    return Child(os.execv, sys.executable, [sys.executable, "-m", "reprotrain", *arguments])


@pytest.mark.parametrize(
    ("start", "launcher", "number"),
    [
        (start_with_forked_jobs, [], signal.SIGTERM),
        (
            start_in_a_new_python,
            ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
            signal.SIGKILL,
        ),
    ],
    ids=["basic", "joblib"],
)
def test_a_stopped_sweep_goes_on_and_a_failed_job_ends_no_other(start, launcher, number):
    command = [*MINE, "-m", "seed=2,13,1", *launcher]
    Path("hold").touch()
    sweep = start(*command)
    wait_for(Path("holding").exists)
    os.kill(sweep.pid, number)
    if number == signal.SIGTERM:
        Path("hold").unlink()
        assert sweep.wait().code == 128 + number and len(os.listdir("runs")) == 1
    else:
        sweep.wait()
        jobs = lambda: [p for p in sweep.group() if b"+recipe" in command_of(p)]  # noqa: E731
        wait_for(lambda: not jobs())
        Path("hold").unlink()
    done = start(*command).wait()
    assert done.code == 1 and "Resuming from step" in done.err, done.err
    rows = {row.settings["seed"]: row for row in list_runs()}
    assert rows[13].status == "failed" and "an unlucky seed" in done.out
    for seed in (1, 2):
        cli(*MINE, f"seed={seed}", f"run.dir=alone-{seed}").ok()
        assert outcome(rows[seed].folder) == outcome(f"alone-{seed}")
        assert f"{rows[seed].folder} " in done.out and f"seed={seed}" in done.out


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_submitit_runs_the_jobs_and_they_know_their_numbers():
    lines = "optimizer.lr=0.1,0.2", "seed=${hydra:job.num}", "run.dir=it's here"
    done = cli(*MINE, "-m", *lines, "hydra/launcher=submitit_local").ok()
    cli(*MINE, "optimizer.lr=0.2", "seed=1", "run.dir=alone").ok()
    assert outcome("it's here/optimizer.lr-0.2") == outcome("alone")
    assert "optimizer.lr=0.2 seed=1" in done.out and [*Path("multirun").rglob(".submitit")]


def test_optuna_gets_the_metric_and_tries_the_same_jobs_again():
    search = "optimizer.lr=interval(-0.1,0.2)", "validation.metric=accuracy", "run.dir=search"
    command = [*MINE, "-m", *search, "hydra/sweeper=optuna", "hydra.sweep.dir=study"]
    start_with_forked_jobs(*command, "hydra.sweeper.n_trials=1").ok()
    (first,) = os.listdir("search")
    start_with_forked_jobs(*command, "hydra.sweeper.n_trials=2").ok()
    assert first in os.listdir("search") and len(os.listdir("search")) == 2
    scores = [result_of(run)["metrics"]["valid"]["accuracy"] for run in Path("search").iterdir()]
    best = yaml.safe_load(Path("study/optimization_results.yaml").read_text())["best_value"]
    assert best == max(scores) > min(scores)


def test_a_sweep_of_no_jobs_is_refused():
    done = cli("+recipe=tagger", "-m", "seed=range(0)")
    assert done.code == 2 and "'seed=range(0)' has no values" in done.err, done.err


def test_optuna_goes_on_after_a_job_that_cannot_run():
    search = "optimizer.lr=interval(-2,-1)", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3"
    done = cli("+recipe=tagger", "-m", *search)
    assert done.code == 2 and done.out.count("exit code 2") == 3, done.err
    assert "No job has given" in done.err and "Traceback" not in done.err


@pytest.mark.parametrize(
    ("lines", "folders"),
    [
        ("seed=1,2", [None, None]),
        ("seed=1,2 optimizer.lr=1e-3 run.dir=a", ["a/seed-1", "a/seed-2"]),
        ("seed=1,2 run.dir=a/${seed}", [None, None]),
        ("seed=1,2 trainer.epochs=range(1,2) run.dir=a", ["a/seed-1", "a/seed-2"]),
        ("trainer.epochs=1,2", [f"runs/sweep-3eaf169a/trainer.epochs-{n}" for n in (1, 2)]),
    ],
)
def test_a_sweep_names_its_folders_after_the_swept_values(lines, folders):
    sweep = Sweep(["+recipe=tagger", *lines.split()], (), None)
    jobs = sweep.jobs()
    plan = Folders.plan(sweep.overrides(), jobs, True)
    pairs = zip(grid(sweep.overrides()), jobs, strict=True)
    chosen = [plan.choose(lines, job.config.run.dir) for lines, job in pairs]
    assert [path and os.path.relpath(path) for path in chosen] == folders


def test_values_that_are_spelled_alike_get_folders_of_their_own():
    overrides = [parse("seed=-1,1")]
    plan = Folders.plan(overrides, [], True)
    assert len(set(plan.names.values())) == 2
