import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Child, cli
from tiny_recipes import tiny
from torch import nn
from toys import Noisy, Toy, contents, fit_until, journal_of, outcome, result_of

from reprotrain import ReprotrainError


def undisturbed(cls=Toy, **settings):
    cls("reference", **settings).fit()
    return outcome("reference")


def killed_at(steps, cls=Toy, **settings):
    for step in steps:
        child = Child(lambda n: fit_until(cls(checkpoint_every=1, **settings), n), step).wait()
        assert child.code == -signal.SIGKILL, child.err
    Child(lambda: cls(**settings).fit()).ok()
    return outcome("run")


def test_a_kill_after_every_step_in_turn_changes_nothing():
    assert killed_at(range(1, 13), shards=2) == undisturbed(shards=2)


def test_a_counter_that_is_not_declared_resumes_too():
    class Forgetful(Toy):
        def build_model(self):
            self._calls = 0
            return super().build_model()

        def loss(self, model, batch):
            self._calls += 1
            return super().loss(model, batch) * self._calls

    assert killed_at([6], Forgetful) == undisturbed(Forgetful)


def test_a_resume_loads_no_batch_that_it_skips():
    class Counting(Toy):
        def collate(self, examples):
            if len(examples) != 5:  # which is the validation's batch
                print(self.step)
            return super().collate(examples)

    Child(lambda: fit_until(Counting(checkpoint_every=1), 7)).wait()
    assert Child(lambda: Counting().fit()).ok().out.split() == [str(n) for n in range(6, 12)]


class MultiStep(Toy):
    def build_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]), "epoch"


class Overflowing(Toy):
    def loss(self, model, batch):
        return 30 * super().loss(model, batch)


@pytest.mark.parametrize(
    ("cls", "settings", "key"),
    [
        (Toy, {"schedule": {"name": "cosine", "warmup_steps": 5}}, "lr"),
        (
            Toy,
            {
                "schedule": {"name": "plateau", "patience": 0},
                "lr": 0.5,
                "validation": {"every_steps": 1},
            },
            "lr",
        ),
        (MultiStep, {}, "lr"),
        (Overflowing, {"precision": "fp16"}, "loss_scale"),
    ],
)
def test_schedules_and_the_loss_scale_resume(cls, settings, key):
    assert killed_at([6], cls, **settings) == undisturbed(cls, **settings)
    assert len({record[key] for record in journal_of("run")}) > 1


def test_early_stopping_remembers_its_bad_validations():
    class Worsening(Toy):
        def score(self, outputs):
            return {"loss": self.step}

    settings = {"epochs": 9, "validation": {"patience": 3}}
    assert killed_at([14], Worsening, **settings) == undisturbed(Worsening, **settings)
    assert (result_of("run")["epoch"], result_of("run")["best"]["epoch"]) == (4, 1)
    said = Child(lambda: Worsening(**settings).fit()).ok().err
    assert "nothing was trained" in said and "did not improve in 3" in said


def test_another_rate_is_refused_by_name_and_costs_nothing():
    Toy(epochs=1).fit()
    before = contents("run")
    with pytest.raises(ReprotrainError, match=r"optimizer.lr: 0.02 -> 0.5"):
        Toy(lr=0.5).fit()
    assert contents("run") == before


def test_other_data_is_refused_in_a_named_folder():
    class Sized(Toy):
        size = 22

        def train_data(self):
            return Noisy(self.size)

    Sized(epochs=1).fit()
    changed = Sized()
    changed.size = 23
    with pytest.raises(ReprotrainError, match=r"(?s)train_data\(\).*self\.size: 22 -> 23"):
        changed.fit()


@pytest.mark.parametrize("first", [{"epochs": 1}, {"max_steps": 6}])
def test_an_extended_run_equals_one_that_was_long_from_the_start(first):
    Toy(**first).fit()
    Toy().fit()
    assert outcome("run") == undisturbed()


def test_the_run_and_its_data_can_move(monkeypatch):
    command = tiny("textcat")
    cli(*command, "run.dir=reference").ok()
    cli(*command, "run.dir=run", "trainer.max_steps=6").ok()
    Path("elsewhere").mkdir()
    for name in ("run", "topics.csv"):
        shutil.move(name, "elsewhere")
    monkeypatch.chdir("elsewhere")
    cli(*command, "data.train=topics.csv", "run.dir=run").ok()
    assert outcome("run") == outcome("../reference")


def test_what_ran_before_and_the_callers_settings_do_not_matter():
    expected = undisturbed()
    nn.Linear(3, 3)
    try:
        with torch.no_grad():
            for epoch in Toy():
                assert torch.get_default_dtype() == (torch.float32, torch.float64)[epoch.index > 1]
                assert not torch.is_grad_enabled()
                torch.set_default_dtype(torch.float64)
                assert not torch.are_deterministic_algorithms_enabled()
                torch.manual_seed(1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert outcome("run") == expected


def test_the_callers_generators_are_given_back():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seeded(work):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        return [draws() for _ in work]

    assert seeded(Toy()) == seeded(range(3))


def test_the_seed_matters():
    assert Toy("a").fit()["fingerprint"] != Toy("b", seed=1).fit()["fingerprint"]


def test_validation_and_hooks_do_not_change_the_weights():
    class Meddling(Toy):
        def on_step_end(self, model, metrics):
            torch.manual_seed(0)
            random.seed(0)
            model.eval()(torch.randn(2, 4))

    never = Toy("never", validation={"every_epochs": 0}).fit()
    assert Meddling(validation={"every_steps": 1}).fit()["fingerprint"] == never["fingerprint"]


def test_loader_workers_do_not_matter():
    expected = undisturbed(shards=2)
    for workers in (1, 3):
        Child(lambda n: Toy(f"run{n}", shards=2, workers=n).fit(), workers).ok()
        assert outcome(f"run{workers}") == expected


def test_draws_differ_by_example_epoch_and_generator():
    seen = []

    class Draws(Noisy):
        def __getitem__(self, index):
            seen.extend(
                [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
            )
            return self.x[index], self.x[index, :1]

    class Drawing(Toy):
        def train_data(self):
            return Draws(22)

    Drawing(shards=3).fit()
    assert len(set(seen)) == len(seen) >= 3 * 3 * 22


def test_tied_words_at_the_cut_off_do_not_follow_the_hash_seed():
    code = (
        "from reprotrain.recipes.text import config, labels, vocabulary as v\n"
        "c = config.VocabularyConfig(size=3)\n"
        "print(v.extended(v.empty_vocabulary(c), lambda: {'e d', 'c b', 'a z z'}, c)['tokens'])\n"
        "print(labels.grown_labels({}, {'main': set('cab')})['labels'])"
    )
    for seed in "12":
        done = subprocess.run(
            [sys.executable, "-c", code],
            env={"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
        )
        assert done.stdout == "['z', 'a', 'b']\n['a', 'b', 'c']\n", done.stderr
