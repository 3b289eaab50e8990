"""A fork has its parent's past, and from there on only the changes that were asked for."""

import itertools
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from processes import Child, cli
from scripts import edit, run_script, write_script
from tiny_recipes import tiny
from torch import nn
from toys import Toy, contents, fit_until, journal_of, outcome, result_of

from reprotrain import Config, ReprotrainError, diff, fork, load, replay, report, reproduce, verify
from reprotrain.commands.inspect import Overview

COSINE = {"schedule": {"name": "cosine", "warmup_steps": 2}}
SETUPS = {
    "plain": {},
    "cosine": COSINE | {"validation.every_steps": 3, "ema_decay": 0.9, "keep_checkpoints": 1},
    "plateau": {"schedule": {"name": "plateau", "patience": 0}, "lr": 0.5},
    "tasks": {"tasks": ["a", "b"], "epochs": 2, "ewc_lambda": 5.0, "shards": 2},
}


def rates(run):
    return [record["lr"] for record in journal_of(run)]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_fork_with_no_change_has_its_parents_bits_from_any_step(setup):
    last = Toy(**SETUPS[setup]).fit()["step"]
    before = contents("run")
    for step in (0, 1, 4, 6, 8, 9, last):
        assert outcome(fork("run", step)["run_dir"]) == outcome("run"), step
    assert contents("run") == before


@pytest.mark.parametrize("settings", [{}, COSINE])
@pytest.mark.parametrize("step", [4, 6])
def test_half_the_rate_holds_from_the_next_step(settings, step):
    Toy(**settings).fit()
    fork("run", step, lr=0.01, run_dir="half")
    assert journal_of("half")[:step] == journal_of("run")[:step]
    assert rates("half")[step:] == pytest.approx([rate / 2 for rate in rates("run")[step:]])
    assert diff("run", "half").step == step + 1 and verify("half", steps="all").ok


class Halving(Toy):
    def build_optimizer(self, model):
        self.optimizer = torch.optim.SGD(model.parameters(), self.config.optimizer.lr, 0.9)
        return self.optimizer

    def on_step_end(self, model, metrics):
        if self.step == 6:
            self.optimizer.param_groups[0]["lr"] /= 2


class Plain(Halving):
    def on_step_end(self, model, metrics):
        pass


def test_a_fork_equals_a_program_that_makes_the_change_itself():
    Plain().fit()
    Halving("by_a_hook").fit()
    fork("run", 6, lr=0.01, run_dir="half")
    assert journal_of("half") == journal_of("by_a_hook")
    fork("by_a_hook", 8, lr=0.08, run_dir="higher")
    assert rates("higher")[8:] == [0.04] * 4


def test_another_schedule_or_length_has_the_rates_of_a_run_with_it():
    Toy(**COSINE).fit()
    for name, change in {"longer": {"epochs": 5}, "linear": {"schedule.name": "linear"}}.items():
        Toy(f"whole-{name}", **COSINE | change).fit()
        fork("run", 6, run_dir=name, **change)
        assert rates(name)[6:] == pytest.approx(rates(f"whole-{name}")[6:])


def test_the_batch_size_changes_between_epochs():
    Toy().fit()
    assert fork("run", 4, batch_size=11)["step"] == 4 + 2 + 2


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [
        (6, {"optimizer.name": "sgd"}, "optimizer.name"),
        (6, {"batch_size": 11}, "trainer.batch_size"),
        (6, {"seed": 1}, "began after step 4"),
        (6, {"precision": "fp16"}, "trainer.precision"),
        (6, {"max_steps": 5}, "would have ended"),
        (12, {"lr": 0.5}, "no step would have"),
        (13, {}, "steps 0 to 12"),
        (6, {"run_dir": "run"}, "no fork of"),
    ],
)
def test_a_change_that_the_state_cannot_take_is_refused_by_name(step, change, message):
    Toy().fit()
    before = contents(".")
    with pytest.raises(ReprotrainError, match=message):
        fork("run", step, **change)
    assert contents(".") == before and os.listdir() == ["run"]


def test_a_recipes_width_is_refused_and_its_dropout_is_taken():
    cli(*tiny("textcat"), "run.dir=run").ok()
    refused = cli("fork", "run", "--step", 2, "model.width=16")
    assert refused.code == 2 and "model.width" in refused.err
    cli("fork", "run", "--step", 2, "model.dropout=0.6", "run.dir=other").ok()
    assert diff("run", "other").step == 3


def test_a_fork_resumes_outlives_its_parent_and_can_be_forked():
    Toy().fit()
    fork("run", 6, lr=0.01, run_dir="whole")
    fork("run", 6, lr=0.01, max_steps=7, run_dir="half")
    shutil.rmtree("run")
    assert Child(lambda: fit_until(Toy("half", lr=0.01), 10)).wait().code == -signal.SIGKILL
    Toy("half", lr=0.01).fit()
    assert outcome("half") == outcome("whole")
    assert replay("half", 7).record == journal_of("half")[6]
    with pytest.raises(ReprotrainError, match="parent's"):
        replay("half", 3)
    fork("half", 9, lr=0.005, run_dir="quarter")
    assert rates("quarter") == [0.02] * 6 + [0.01] * 3 + [0.005] * 3
    assert [each["step"] for each in Overview("quarter").manifest.lineage] == [6, 9]
    for shown in cli("inspect", "quarter").out, str(diff("half", "quarter")):
        assert "at step 9" in shown and "0.005" in shown
    assert "at step 9" in report("quarter").read_text()


def test_the_same_call_finds_its_fork_and_another_gets_its_own():
    Toy().fit()
    folders = [
        fork("run", step, lr=lr)["run_dir"] for step, lr in [(6, 0.1), (6, 0.1), (6, 0.2), (5, 0.1)]
    ]
    assert folders[0] == folders[1] and len(set(folders)) == 3


def test_edited_code_acts_from_the_fork_on():
    write_script()
    run_script().ok()
    edit("mine.py", ".square()", ".abs()")
    assert "fork" in run_script().err
    done = cli("fork", "run", "--step", 6, "run.dir=edited").ok()
    assert "source" in done.err and diff("run", "edited").step == 7
    edit("helpers/sizes.py", "8", "16")
    refused = cli("fork", "run", "--step", 6)
    assert refused.code == 2 and "Traceback" not in refused.err


def test_a_released_run_can_be_forked():
    shutil.copytree(Path(__file__).parent / "released/stored/format-1-63c0f65/toy/killed", "old")
    step = result_of("old")["step"]
    # An earlier step needs its maker's CPU.
    cli("fork", "old", "--step", step, "run.dir=new", "--trust-code").ok()
    past, journal = journal_of("old"), journal_of("new")
    assert journal[: len(past)] == past and len(journal) > len(past)


class Counting(Toy):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def on_epoch_end(self, model, metrics):
        self.scale = getattr(self, "scale", 1.0) / 2

    def loss(self, model, batch):
        return getattr(self, "scale", 1.0) * super().loss(model, batch)


def test_buffers_and_attributes_go_into_the_fork():
    Counting().fit()
    assert outcome(fork("run", 6)["run_dir"]) == outcome("run")


@dataclass(frozen=True)
class Smooth(Config):
    beta: float = 1.0
    scale: float = 1.0


class Constructing(Toy):
    config: Smooth
    more = 1.0

    def __init__(self, run_dir="run", scale=1.0, **settings):
        super().__init__(run_dir, scale=scale, **settings)
        self.criterion, self.scale = nn.SmoothL1Loss(beta=self.config.beta), scale
        self.out = Path(self.config.run.dir, "note")

    def loss(self, model, batch):
        return self.criterion(model(batch[0]), batch[1]) * self.scale * self.more

    def on_finish(self, model, result):
        self.out.write_text(result["fingerprint"])


@pytest.mark.parametrize("change", [{"beta": 0.1}, {"scale": 3.0}])
def test_the_constructor_sees_the_forks_settings_and_folder(change):
    for run, settings in ("run", {}), ("whole", change):
        trainer = Constructing(run, **settings)
        trainer.more = 2.0
        trainer.fit()
    before = contents("run")
    fork("run", 0, run_dir="anew", **change)
    assert outcome("anew") == outcome("whole")
    result = fork("run", 6, run_dir="other", **change)
    assert (
        diff("run", "other").step == 7 and Path("other/note").read_text() == result["fingerprint"]
    )
    assert replay("other", 9).record == journal_of("other")[8]
    assert "scale" in change or reproduce("other").ok
    assert contents("run") == before


class OwnRate(Toy):
    rate = 0.02

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.rate)


class OtherRate(OwnRate):
    rate = 0.001


def test_a_setting_that_the_program_ignores_gives_a_warning_and_a_factory_may_change_it(caplog):
    OwnRate().fit()
    fork("run", 6, lr=0.5)
    assert "still has its parent's weights" in caplog.text
    assert rates(fork("run", 6, factory=OtherRate)["run_dir"]) == [0.02] * 6 + [0.001] * 6


def test_edited_attributes_and_helpers_act_also_in_a_copy_of_the_project(monkeypatch):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    write_script()
    edit("mine.py", "class Mine(Trainer):", "class Mine(Trainer):\n    power = 2\n")
    edit("mine.py", ".square()", ".abs().pow(self.power)")
    run_script().ok()
    shutil.copytree(".", "../second")
    monkeypatch.chdir("../second")
    monkeypatch.setenv("PYTHONPATH", f"{Path.cwd()}:{os.environ['PYTHONPATH']}")
    edit("mine.py", "power = 2", "power = 1")
    command = [sys.executable, "-m", "reprotrain", "fork", "run", "--step", "4", "run.dir=other"]
    Child(os.execv, sys.executable, command).ok()
    assert diff("run", "other").step == 5
    assert "an edit to mine" in Overview("other").manifest.lineage[0]["changes"]


def test_a_global_that_only_the_scripts_own_block_sets_is_named():
    write_script()
    edit("mine.py", "class Mine", "SCALE = 1.0\n\n\nclass Mine")
    edit("mine.py", ".mean()", ".mean() * SCALE")
    edit("mine.py", '"__main__":', '"__main__":\n    SCALE = 3.0')
    run_script().ok()
    refused = cli("fork", "run", "--step", 4)
    assert refused.code == 2 and "SCALE" in refused.err
    assert "no setting 'step'" in cli("fork", "run", "step=4").err


class Shifted(Toy):
    config: Smooth

    def eval_data(self, split):
        return [(x, y + self.config.beta) for x, y in itertools.islice(super().eval_data(split), 5)]


def test_a_tasks_other_validation_data_voids_its_scores_and_a_task_can_be_added():
    Shifted(tasks=["a", "b"], epochs=2).fit()
    assert fork("run", 12, beta=50.0)["metrics"]["valid"]["loss"] > 1000
    for run, tasks in ("one", ["main"]), ("two", ["main", "b"]):
        Toy(run, tasks=tasks, lr=0.5).fit()
    assert journal_of(fork("one", tasks=["main", "b"])["run_dir"]) == journal_of("two")


def test_the_best_step_before_a_fork_has_the_forks_settings():
    Constructing().fit()
    result = fork("run", 8, lr=50.0, beta=0.5)
    assert result["best"]["step"] <= 8 and load(result["run_dir"]).trainer.criterion.beta == 0.5


def test_an_extended_run_is_forked_from_before_its_first_end():
    for epochs in (1, 3):
        Toy(epochs=epochs).fit()
    for step in (0, 2):
        assert outcome(fork("run", step, run_dir=str(step))["run_dir"]) == outcome("run")


def test_a_finished_run_trains_on_under_a_longer_schedule_as_a_fork():
    schedule = {"name": "cosine", "min_ratio": 0.1}
    Toy(epochs=1, schedule=schedule).fit()
    Toy("whole", epochs=3, schedule=schedule).fit()
    fork("run", epochs=3, run_dir="longer")
    assert rates("longer") == pytest.approx(rates("run") + rates("whole")[4:])
