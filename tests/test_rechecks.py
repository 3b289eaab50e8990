"""Opening a run again: a changed program is never served its result, and a harmless change is."""

import argparse
import collections
import datetime
import decimal
import json
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Child
from reprotrain.determinism.contents import Contents, content_digest
from torch import nn
from torch.optim import lr_scheduler
from toys import Toy, contents, fit_until, journal_of, outcome, result_of

from reprotrain import Config, ReprotrainError
from reprotrain.config import RunConfig
from reprotrain.determinism.sums import added
from reprotrain.run import data_digests, recheck, resuming


def manifest():
    return json.loads(Path("run/manifest.json").read_text())


def edit_manifest(change):
    stored = manifest()
    change(stored)
    Path("run/manifest.json").write_text(json.dumps(stored))


@pytest.fixture
def as_if_long(monkeypatch):
    monkeypatch.setattr(resuming, "QUICK", 0)
    monkeypatch.setattr(recheck, "_WARM_UP", 0)


class Held(Toy):
    def __init__(self, run_dir="run", scale=1.0, acts="first", **settings):
        super().__init__(run_dir, **settings)
        self.args = argparse.Namespace(**{"first": 1, "late": 1, "end": 1, "valid": 1, acts: scale})

    def loss(self, model, batch):
        late = self.args.late if 4 <= self.step < 6 else 1
        return super().loss(model, batch) * self.args.first * late

    def on_epoch_end(self, model, metrics):
        model[2].p *= self.args.end

    def score(self, outputs):
        return {"loss": super().score(outputs)["loss"] * self.args.valid}


@pytest.mark.parametrize("acts", ["first", "late", "end", "valid"])
def test_a_setting_within_an_object_is_refused_by_name_wherever_it_acts(acts):
    Held().fit()
    before = contents("run")
    with pytest.raises(ReprotrainError, match=rf"self\.args\.{acts}: 1(.0)? -> 0.5"):
        Held(scale=0.5, acts=acts).fit()
    assert contents("run") == before


@pytest.mark.parametrize("acts", ["first", "late", "valid"])
def test_a_long_runs_samples_find_it_too(acts, as_if_long):
    Held().fit()
    with pytest.raises(ReprotrainError, match="cannot go on to the same bits"):
        Held(scale=0.5, acts=acts).fit()


def test_what_a_long_runs_samples_miss_is_warned_of(as_if_long, capsys):
    Held().fit()
    Held(scale=0.5, acts="end").fit()
    assert "may act at others:\n  self.args.end: 1 -> 0.5" in capsys.readouterr().err
    with pytest.raises(ReprotrainError, match="step 5, computed again, differs"):
        Held(scale=0.5, acts="end", recheck="all").fit()


def test_an_idle_setting_is_accepted_and_recorded():
    Held(epochs=1, acts="idle").fit()
    Held(scale=2.0, acts="idle").fit()
    assert manifest()["accepted"][0]["changes"] == ["self.args.idle: 1.0 -> 2.0"]
    Held("reference").fit()
    assert outcome("run") == outcome("reference")


def test_in_default_folders_each_value_has_its_own_run(capsys):
    first, second = (Held(None, scale).fit() for scale in (1.0, 0.5))
    assert second == Held("reference", 0.5).fit() != first
    capsys.readouterr()
    assert [Held(None, scale).fit() for scale in (1.0, 0.5)] == [first, second]
    assert capsys.readouterr().err.count("nothing was trained") == 2


def test_two_paths_to_other_weights_are_two_runs():
    @dataclass(frozen=True)
    class WithBase(Config):
        base: str = ""

    class Tuned(Toy):
        config: WithBase

        def build_model(self):
            model = super().build_model()
            nn.init.constant_(model[0].bias, float(Path(self.config.base).read_text()))
            return model

    results = []
    for name in "12":
        Path(name).write_text(name)
        results.append(Tuned(None, base=os.path.abspath(name)).fit())
    assert results[1] == Tuned("reference", base=os.path.abspath("2")).fit() != results[0]


@pytest.mark.parametrize("method", ["LOSS", "EVAL_STEP"])
def test_a_change_that_nothing_records_is_found(method, monkeypatch):
    class Reading(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * float(os.environ.get("LOSS", 1))

        def eval_step(self, model, batch):
            return self.loss(model, batch) * float(os.environ.get("EVAL_STEP", 1))

    Reading().fit()
    monkeypatch.setenv(method, "2")
    with pytest.raises(ReprotrainError, match="cannot go on to the same bits"):
        Reading().fit()


FACTORS = {}


class WithDecay(nn.Linear):
    def __init__(self, decay):
        super().__init__(4, 1)
        self.decay = decay


class AtTheEnd(Toy):
    """Neither the first step nor a witness sees what this hook reads."""

    def build_model(self):
        return WithDecay(float(os.environ.get("DECAY", 1)))

    def on_epoch_end(self, model, metrics):
        model.weight.data *= model.decay * FACTORS.get("weight", 1)


@pytest.mark.parametrize("place", ["a new key", "the model", "a number near the clock's"])
def test_a_value_that_only_a_late_hook_reads_is_found(place, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 100.0)
    if place == "a number near the clock's":
        monkeypatch.setitem(FACTORS, "weight", 2**0.5)
    AtTheEnd().fit()
    if place == "the model":
        monkeypatch.setenv("DECAY", "0.5")
    else:
        monkeypatch.setitem(FACTORS, "weight", 3**0.5)
    with pytest.raises(ReprotrainError, match=r"(?s)cannot go on.*(FACTORS|model\.decay)"):
        AtTheEnd().fit()


def test_a_model_that_keeps_the_config_is_no_alarm_on_other_workers(capsys):
    class Keeping(AtTheEnd):
        def build_model(self):
            model = super().build_model()
            model.config = self.config
            return model

    Keeping(epochs=1).fit()
    Keeping(epochs=2, workers=1, checkpoint_every=2).fit()
    assert "Changed" not in capsys.readouterr().err


def test_opening_a_run_does_not_let_a_hook_write_its_files_again():
    class Writing(Toy):
        def on_epoch_start(self, model):
            os.makedirs(f"samples/{self.epoch}")

    Writing(epochs=1).fit()
    Writing().fit()
    assert sorted(os.listdir("samples")) == ["1", "2", "3"]


def test_times_among_the_metrics_are_no_alarm(capsys):
    class Timed(Held):
        def prepare(self):
            self.args.began = time.time()

        def loss(self, model, batch):
            self.log("clock", time.perf_counter())
            return super().loss(model, batch)

        def score(self, outputs):
            return super().score(outputs) | {"seconds": time.time() - self.args.began}

    Timed(epochs=1, acts="idle").fit()
    Timed(epochs=2, acts="idle").fit()
    assert "Changed" not in capsys.readouterr().err
    assert Timed(scale=2.0, acts="idle").fit()["exact"]


def test_a_program_that_reads_its_length_is_extended_in_a_named_folder():
    class Annealing(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * (1 + self.epoch / self.config.trainer.epochs)

    for epochs in 1, 2, 2, 3:
        assert Annealing(epochs=epochs).fit()["exact"]
    assert [start["limits"]["epochs"] for start in manifest()["starts"]] == [1, 2, 3]


def test_a_run_that_has_drifted_is_checked_from_there_on():
    Held(epochs=1).fit()
    Held(scale=0.5, epochs=2, allow_drift=True).fit()
    assert not Held(scale=0.5).fit()["exact"] and len(manifest()["drift"]) == 1
    with pytest.raises(ReprotrainError, match="the next loss is not what it was"):
        Held(scale=0.25).fit()


SOURCE = """
import torch
from toys import Toy

class Mine(Toy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        {line}
        return loss

    def predict(self, model, inputs):
        return {prediction}
"""


def start_source(line="", prediction="inputs", killed_at=None, **settings):
    def train():
        sys.dont_write_bytecode = True
        sys.path.insert(0, ".")
        trainer = __import__("mine").Mine(checkpoint_every=1, **settings)
        fit_until(trainer, killed_at) if killed_at else trainer.fit()

    Path("mine.py").write_text(SOURCE.format(line=line, prediction=prediction))
    return Child(train).wait()


@pytest.mark.parametrize("edit", [{"line": "print(self.step, loss.item())"}, {"prediction": "[]"}])
def test_a_killed_run_goes_on_after_a_harmless_edit(edit):
    assert start_source(killed_at=7).code == -signal.SIGKILL
    resumed = start_source(**edit).ok()
    Toy("reference").fit()
    assert outcome("run") == outcome("reference") and "warning" not in resumed.err
    assert "the source of Mine." in manifest()["accepted"][0]["changes"][0]
    assert resumed.out[:1] == ("6" if "line" in edit else "")


@pytest.mark.parametrize(
    "how", ["from helpers import factor", "factor = __import__('helpers').factor"]
)
def test_an_edit_to_a_module_that_is_imported_within_a_method_is_found(how):
    line = f"{how}; loss = loss * factor(self.step)"
    for value in 1, 2:
        Path("helpers.py").write_text(f"def factor(step): return {value} if step == 2 else 1")
        child = start_source(line)
    assert "step 3, computed again, differs" in child.err and "the module helpers" in child.err


def test_a_print_that_draws_is_not_harmless():
    start_source(line="loss = loss * torch.rand(())", epochs=1).ok()
    refused = start_source(line="print(torch.rand(())); loss = loss * torch.rand(())")
    assert "step 1, computed again, differs" in refused.err


def test_another_edit_is_refused_with_its_diff_until_every_step_agrees():
    start_source(epochs=2).ok()
    later, earlier = (f"loss = loss * (1 + (self.step > {n}))" for n in (9, 5))
    refused = start_source(later).err
    assert f"+    {later}" in refused and "run.recheck=all" in refused
    assert "step 7, computed again, differs" in start_source(earlier, recheck="all").err
    start_source(later, recheck="all").ok()
    start_source(later, run_dir="reference").ok()
    assert outcome("run") == outcome("reference")


def test_another_pythons_digest_of_a_class_is_no_edit():
    def as_if_older(stored):
        stored["classes"]["trainer"]["Toy"] = "other"
        stored["surroundings"]["packages"]["python"] = "3.10.0"

    Toy(epochs=1).fit()
    edit_manifest(as_if_older)
    assert Toy(epochs=2).fit()["exact"]
    edit_manifest(lambda stored: (as_if_older(stored), stored.pop("program")))
    assert Toy().fit()["exact"]


def test_floats_are_added_alike_on_every_python():
    assert added([1e16, 1.0, -1e16]) == 0.0


def test_a_library_is_recorded_however_late_it_is_imported_and_its_class_is_no_source():
    Path("site-packages/layers-1.0.dist-info").mkdir(parents=True)
    Path("site-packages/layers-1.0.dist-info/top_level.txt").write_text("layers")

    def install_and_train(version, line, epochs):
        def train():
            from reprotrain.rebuild import provenance

            class Uses(Toy):
                def build_model(self):
                    return __import__("layers").Layer(4, 1)

            sys.dont_write_bytecode = True
            sys.path.insert(0, os.path.abspath("site-packages"))
            provenance._distributions.cache_clear()
            Uses(epochs=epochs).fit()

        Path("site-packages/layers-1.0.dist-info/METADATA").write_text(
            f"Name: layers\nVersion: {version}\n"
        )
        source = f"import torch\nclass Layer(torch.nn.Linear):\n  def forward(self, x):\n    {line}"
        Path("site-packages/layers.py").write_text(source)
        return Child(train).wait()

    install_and_train("1.0", "return super().forward(x)", 1).ok()
    said = install_and_train("2.0", "return super().forward(x.clone())", 2).ok().err
    assert "packages.layers: 1.0 -> 2.0" in said and "warning" not in said
    assert "differs" in install_and_train("3.0", "return super().forward(2 * x)", 3).err


def test_a_subclass_keeps_its_own_setting_called_recheck():
    @dataclass(frozen=True)
    class Own(RunConfig):
        recheck: int = 0

    @dataclass(frozen=True)
    class WithOwn(Config):
        run: Own = Own()

    class Mine(Toy):
        config: WithOwn

    assert Mine(recheck=3).fit() == Mine(recheck=3).fit()


# Data


class Files:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((4,), float(Path("rows").read_text().split()[index])), torch.ones(1)


class FromFiles(Toy):
    def train_data(self):
        return Files()


def test_each_example_counts():
    Path("rows").write_text("0.5 " * 200)
    assert "sampled" not in FromFiles(epochs=1, batch_size=1, max_steps=2).fit()["data"]["train"]
    for index in (0, 101, 199):
        Path("rows").write_text("0.5 " * index + "9 " + "0.5 " * (199 - index))
        with pytest.raises(ReprotrainError, match=r"examples of the train data|data\.train"):
            FromFiles(epochs=1, batch_size=1, max_steps=2).fit()


@pytest.mark.parametrize("limit", ["_MOST_EXAMPLES", "_MOST_BYTES"])
def test_the_log_and_the_result_say_that_data_was_sampled(limit, monkeypatch, capsys):
    monkeypatch.setattr(data_digests, limit, 100)
    monkeypatch.setattr(data_digests, "_SPREAD", 10)
    Path("rows").write_text("0.5 " * 200)
    for _ in range(2):
        assert FromFiles(max_steps=2).fit()["data"]["train"]["sampled"] is True
        assert "The train data was sampled" in capsys.readouterr().err


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        bytearray,
        datetime.date.fromordinal,
        decimal.Decimal,
        lambda n: collections.deque([n]),
    ],
)
def test_an_object_is_digested_by_its_content(make):
    assert content_digest([make(1)]) == content_digest([make(1)]) != content_digest([make(2)])


ROWS = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize(
    ("example", "stored", "size"),
    [
        ((ROWS[1], torch.tensor(3)), "ea2fe9dd3dbe2f3a", 26),
        ((ROWS[:, 1], ROWS.bfloat16(), ROWS[:0]), "11571bb23ea1e34d", 38),
        ((ROWS.to_sparse(),), "238af01eff1f476a", 50),
        ((), "471bf6385b47c4b4", 2),
        ((ROWS[0], np.float64(0.5), "a"), "c2bcec8825801da4", 38),
        ({"x": ROWS.numpy(), "y": [1, 2]}, "a3cf9171cb5f1b7a", 68),
    ],
)
def test_an_example_has_the_digest_that_stored_runs_hold(example, stored, size):
    found = Contents()
    found.add(example)
    assert (found.hexdigest(), found.size) == (stored, size)


class Tagged(Toy):
    def collate(self, examples):
        return super().collate([example[:2] for example in examples])

    def train_data(self):
        return [(torch.ones(4), torch.ones(1), self.tag()) for _ in range(6)]


def test_an_example_that_is_a_path_stands_for_its_file():
    class WithFile(Tagged):
        def tag(self):
            return Path("picture")

    Path("picture").write_text("a cat")
    WithFile().fit()
    Path("picture").write_text("a dog")
    with pytest.raises(ReprotrainError, match="the examples of the train data"):
        WithFile().fit()


def test_what_cannot_be_digested_is_said(capsys):
    class WithLock(Tagged):
        def tag(self):
            return threading.Lock()

    assert WithLock().fit()["data"]["train"]["sampled"]
    assert "all but its lock" in capsys.readouterr().err


# Extending


def test_a_hook_that_was_shown_a_trials_last_scores_does_not_spoil_the_real_run():
    class ByScores(Toy):
        def on_epoch_end(self, model, metrics):
            model[2].p = 0.5 if "valid/loss" in metrics else 0.1

    settings = {"validation": {"every_epochs": 3}}
    ByScores(None, epochs=1, **settings).fit()
    assert ByScores(None, **settings).fit() == ByScores("reference", **settings).fit()


class Cosine(Toy):
    def build_scheduler(self, optimizer, steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, steps)


class OneCycle(Toy):
    def build_scheduler(self, optimizer, steps):
        return lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)


class ByEpochs(Toy):
    def build_scheduler(self, optimizer, steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, self.config.trainer.epochs), "epoch"


@pytest.mark.parametrize("cls", [Cosine, OneCycle, ByEpochs])
def test_an_own_schedule_stays_at_its_last_rate(cls):
    for epochs in 2, 3, 4:
        cls(epochs=epochs).fit()
    rates = [record["lr"] for record in journal_of("run")]
    assert rates[8:] == [rates[7]] * 8 and 0 < rates[7] < max(rates)


def test_one_that_knows_no_length_goes_on():
    class Decaying(Toy):
        def build_scheduler(self, optimizer, steps):
            return lr_scheduler.ExponentialLR(optimizer, 0.9)

    Decaying(epochs=1).fit()
    assert Decaying().fit() == Decaying("reference").fit() == result_of("run")
