"""The table of openings: a changed program is never served a run, and the same one always is."""

import argparse
import importlib.metadata
import json
import os
import re
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from processes import Child
from scripts import run_as_main
from torch import nn
from torch.optim import lr_scheduler
from toys import Toy, as_if_long, contents, fit_until, journal_of, manifest_of, outcome, result_of

from reprotrain import Config, ReprotrainError
from reprotrain.rebuild import provenance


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


def leave_after(trainer, epochs=1):
    for epoch in trainer:
        if epoch.index == epochs:
            break


# All is equal


class Loud(Toy):
    def loss(self, model, batch):
        print("loss", self.step)
        return super().loss(model, batch)

    def on_epoch_start(self, model):
        os.makedirs(f"samples/{self.epoch}")


def test_opening_an_unchanged_run_calls_none_of_its_steps_or_hooks(capsys):
    leave_after(Loud())
    capsys.readouterr()
    Loud().fit()
    assert capsys.readouterr().out.startswith("loss 4\n")
    Loud().fit()
    assert capsys.readouterr().out == ""


def test_a_logged_time_is_no_difference_and_a_scored_one_can_be_ignored():
    class Timed(Held):
        def prepare(self):
            self.args.began = time.time()
            self.ignore("valid/clock")

        def loss(self, model, batch):
            self.log("clock", time.perf_counter())
            return super().loss(model, batch)

    leave_after(Timed(acts="idle"))
    assert Timed(scale=2.0, acts="idle").fit()["exact"]


def test_a_model_that_keeps_the_config_is_the_same_on_other_workers(capsys):
    class Keeping(Toy):
        def build_model(self):
            model = super().build_model()
            model.config = self.config
            return model

    leave_after(Keeping())
    as_if_long()
    assert Keeping(workers=1, checkpoint_every=2).fit()["exact"]


# The program differs, and the run is short


@pytest.mark.parametrize(
    ("acts", "step"), [("first", 1), ("late", 4), ("end", 5), ("valid", 4)], ids=str
)
def test_a_named_folder_refuses_at_the_first_step_that_differs(acts, step):
    Held().fit()
    before = contents("run")
    with pytest.raises(ReprotrainError, match=rf"(?s)at step {step}\b.*self\.args\.{acts}"):
        Held(scale=0.5, acts=acts).fit()
    assert contents("run") == before


def test_a_change_that_no_step_shows_is_accepted_and_recorded():
    leave_after(Held(acts="idle"))
    Held(scale=2.0, acts="idle").fit()
    assert manifest_of("run")["accepted"][0]["changes"] == ["self.args.idle"]
    Held("reference").fit()
    assert outcome("run") == outcome("reference")


def test_in_default_folders_each_program_has_its_own_run(capsys):
    first, second = (Held(None, scale).fit() for scale in (1.0, 0.5))
    assert second == Held("reference", 0.5).fit() != first
    capsys.readouterr()
    assert [Held(None, scale).fit() for scale in (1.0, 0.5)] == [first, second]
    assert capsys.readouterr().err.count("nothing was trained") == 2


# The program differs, and the run is long


@pytest.mark.parametrize("run_dir", ["run", None])
def test_an_unfinished_run_stops_before_computing_and_shows_the_ways_on(run_dir, capsys):
    leave_after(Held(run_dir))
    as_if_long()
    before = contents(".")
    ways = r"(?s)self\.args\.end.*recheck=all.*self\.ignore.*allow_drift=true.*fork"
    with pytest.raises(ReprotrainError, match=ways):
        Held(run_dir, 0.5, "end").fit()
    assert contents(".") == before and "again" not in capsys.readouterr().err


def test_a_finished_run_in_its_default_folder_leaves_room_for_the_next_experiment():
    Held(None).fit()
    as_if_long()
    assert Held(None, 0.5, "late").fit() == Held("reference", 0.5, "late").fit()
    assert len(os.listdir("runs")) == 2


class Ignoring(Held):
    def __init__(self, **settings):
        super().__init__(**settings)
        if "IGNORE" in os.environ:
            self.ignore("args.idle")


@pytest.mark.parametrize("way", ["recheck", "allow_drift", "ignore"])
def test_each_way_on_goes_on(way, monkeypatch):
    leave_after(Ignoring(acts="idle"))
    as_if_long()
    if way == "ignore":
        monkeypatch.setenv("IGNORE", "")
    settings = {"recheck": {"recheck": "all"}, "allow_drift": {"allow_drift": True}}.get(way, {})
    result = Ignoring(scale=2.0, acts="idle", **settings).fit()
    assert result["fingerprint"] == Held("reference").fit()["fingerprint"]
    assert result["exact"] == (way != "allow_drift")


def test_a_run_that_has_drifted_is_compared_with_the_program_that_it_drifted_to():
    leave_after(Held())
    leave_after(Held(scale=0.5, allow_drift=True), 2)
    assert not Held(scale=0.5).fit()["exact"] and len(manifest_of("run")["drift"]) == 1
    with pytest.raises(ReprotrainError, match=r"self\.args\.first"):
        Held(scale=0.25).fit()


# Inputs


class Reading(Toy):
    def on_epoch_end(self, model, metrics):
        model[2].p = float(Path("rate").read_text()) * float(os.environ.get("FACTOR", 1))


@pytest.mark.parametrize("name", ["the file rate", r"the variable \$FACTOR"])
def test_what_a_hook_reads_is_part_of_the_program(name, monkeypatch):
    Path("rate").write_text("0.1")
    leave_after(Reading(), 2)
    as_if_long()
    Path("rate").write_text("0.3" if "file" in name else "0.1")
    if "variable" in name:
        monkeypatch.setenv("FACTOR", "2")
    with pytest.raises(ReprotrainError, match=name):
        Reading().fit()
    Path("rate").write_text("0.1")  # the content counts, and not the time
    monkeypatch.delenv("FACTOR", raising=False)
    assert Reading().fit() == Reading("reference").fit()


class Files:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((4,), float(Path(f"rows/{index}").read_text())), torch.ones(1)


def test_each_example_that_is_read_from_a_file_counts():
    class FromFiles(Toy):
        def train_data(self):
            return Files()

    os.mkdir("rows")
    for index in range(200):
        Path(f"rows/{index}").write_text("0.5")
    FromFiles(epochs=1, batch_size=50, workers=1).fit()
    for index in (0, 101, 199):
        Path(f"rows/{index}").write_text("9")
        with pytest.raises(ReprotrainError, match=f"the file rows/{index}"):
            FromFiles(epochs=1, batch_size=50).fit()
        Path(f"rows/{index}").write_text("0.5")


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


def test_what_the_body_of_the_users_loop_sets_is_part_of_the_program():
    def loop(factor):
        trainer = Held()
        for _ in trainer:
            trainer.args.first *= factor

    loop(0.5)
    loop(0.5)
    with pytest.raises(ReprotrainError, match="as your loop's body sets it after epoch 1"):
        loop(0.25)


# Edits to the source

SOURCE = """
import torch
from toys import Toy

class Mine(Toy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        {line}
        return loss
"""


def start_source(line="", killed_at=None, **settings):
    def train():
        sys.dont_write_bytecode = True
        sys.path.insert(0, ".")
        trainer = __import__("mine").Mine(checkpoint_every=1, **settings)
        fit_until(trainer, killed_at) if killed_at else trainer.fit()

    Path("mine.py").write_text(SOURCE.format(line=line))
    return Child(train).wait()


def test_a_long_run_goes_on_after_a_print_is_added():
    assert start_source(killed_at=7).code == -signal.SIGKILL
    as_if_long()
    resumed = start_source("print(self.step, loss.item())").ok()
    Toy("reference").fit()
    assert outcome("run") == outcome("reference") and resumed.out.startswith("6 ")


def test_a_run_goes_on_once_the_typo_that_crashed_it_is_fixed():
    assert "NameError" in start_source("if self.step > 8: loss = los * 2").err
    start_source("if self.step > 8: loss = loss * 2").ok()
    start_source("if self.step > 8: loss = loss * 2", run_dir="reference").ok()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize(
    "how", ["from helpers import factor", "factor = __import__('helpers').factor"]
)
def test_an_edit_to_a_module_that_is_imported_within_a_method_is_found(how):
    for value in 1, 2:
        Path("helpers.py").write_text(f"def factor(step): return {value} if step == 2 else 1")
        child = start_source(f"{how}; loss = loss * factor(self.step)")
    assert "at step 3" in child.err and "helpers" in child.err


# Where a value may hide

HIDING = """
import dataclasses, enum, functools, glob, logging, os, sys, time
from pathlib import Path
import numpy as np, torch
from toys import Toy

{top}

class Mine(Toy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        {line}
        return loss
{methods}

Mine(epochs=1).fit()
"""
SCALED = "loss = loss * {}".format
# What stands at the script's top, in its loss, and in further methods. N is 1, and then 2.
HIDDEN = {
    "a dataclass's default": ("@dataclasses.dataclass\nclass C:\n  k: int = N", SCALED("C().k")),
    "an enum's value": ("class E(enum.Enum):\n  K = N", SCALED("E.K.value")),
    "a function's attribute": ("def f(): pass\nf.k = N", SCALED("f.k")),
    "the command line": ("sys.argv.append('N')", SCALED("int(sys.argv[-1])")),
    "a slice of a memory map": (
        "if not os.path.exists('k.npy'): np.save('k.npy', [0, 1, 2])\n"
        "K = np.load('k.npy', mmap_mode='r')[N : N + 1]",
        SCALED("int(K[0])"),
    ),
    "a file that appears": (
        "if N > 1: Path('k.txt').touch()",
        SCALED("(1 + os.path.exists('k.txt'))"),
    ),
    "a listing": ("Path('N.shard').touch()", SCALED("len(glob.glob('*.shard'))")),
    "a score's formula": ("", "self.log('large', (loss > N).float())"),
    "a score's global": ("K = N", "self.log('large', (loss > K).float())"),
    "a schedule's closure": (
        "K = N",
        "",
        "    def build_scheduler(self, optimizer, steps, k=K):\n"
        "        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: k)",
    ),
    "a hook on a gradient": (
        "def scaled(k): return lambda gradient: gradient * k\nHOOKS = [scaled(N)]",
        "",
        "    def __init__(self, **settings):\n"
        "        super().__init__(**settings)\n"
        "        self.hooks = iter(HOOKS[:]); self.ignore('hooks')\n"
        "    def build_model(self):\n"
        "        model = super().build_model()\n"
        "        for hook in self.hooks: model[0].bias.register_hook(hook)\n"
        "        return model",
    ),
}
IDLE = {
    "a comment, in a script that names its own file": ("# N", "Path(__file__).parent"),
    "the text for a logger that the trainer holds": (
        "",
        "self.logger.info('version N')",
        "    def prepare(self):\n        self.logger = logging.getLogger('mine')",
    ),
    "the text for a log that is open to read too": ("LOG = open('log', 'a+')", "LOG.write('N')"),
    "a logged local's name": ("", "sizeN = loss.abs(); self.log('size', sizeN)"),
    "which metric is logged": ("", "self.log('hitsN', (loss.argmax() == batch[1]).float().mean())"),
    "a printed time": ("", "print(time.time() - N)"),
    "a file that only on_finish writes": (
        "",
        "",
        "    table = 'results.csv'\n"
        "    def on_finish(self, model, result):\n        print(N, file=open(self.table, 'a'))",
    ),
}


def second_start(top, line, methods=""):
    for value in "12":
        as_if_long()
        parts = {"top": top, "line": line, "methods": methods}
        parts = {name: re.sub(r"(?<![A-Z])N\b", value, text) for name, text in parts.items()}
        Path("mine.py").write_text(HIDING.format(**parts))
        child = Child(run_as_main, "mine.py").wait()
        assert value == "2" or child.code == 0, child.err
    return child.err


@pytest.mark.parametrize("place", HIDDEN)
def test_a_long_run_is_not_served_after_a_change_in(place):
    assert "which this program may not compute" in second_start(*HIDDEN[place])


@pytest.mark.parametrize("place", IDLE)
def test_a_long_run_is_served_after_a_change_in(place):
    assert "nothing was trained" in second_start(*IDLE[place])


def test_a_recheck_that_agrees_keeps_every_stored_checkpoint():
    Held(acts="idle").fit()
    before = os.listdir("run/checkpoints")
    Held(scale=2.0, acts="idle", keep_checkpoints=1).fit()
    assert sorted(os.listdir("run/checkpoints")) == sorted(before)


# Only packages differ


def test_each_module_has_the_distributions_that_importlib_gives_it(monkeypatch):
    Path("old.egg-info").mkdir()
    Path("old.egg-info/PKG-INFO").write_text("Name: old-egg\nVersion: 1\n\nName: in its text")
    Path("old.egg-info/SOURCES.txt").write_text("old.py")
    Path("old.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    theirs = importlib.metadata.packages_distributions()
    ours = provenance.distributions.__wrapped__()
    wanted = {"old", *(name.partition(".")[0] for name in sys.modules)} & theirs.keys()
    assert {"old", "torch", "numpy"} <= wanted  # numpy has no top_level.txt
    assert {name: ours.get(name) for name in wanted} == {name: theirs[name] for name in wanted}
    assert not {"bin", "__pycache__", "toys"} & ours.keys() - theirs.keys()


@pytest.mark.parametrize("is_long", [False, True])
def test_another_version_of_a_library_goes_on_only_if_steps_repeat(is_long):
    Path("site-packages/layers-1.0.dist-info").mkdir(parents=True)
    Path("site-packages/layers-1.0.dist-info/top_level.txt").write_text("layers")

    def install_and_train(version, line, epochs):
        def train():
            class Uses(Toy):
                def build_model(self):
                    return __import__("layers").Layer(4, 1)

            sys.dont_write_bytecode = True
            sys.path.insert(0, os.path.abspath("site-packages"))
            provenance.distributions.cache_clear()
            Uses(epochs=epochs).fit()

        metadata = f"Name: layers\nVersion: {version}\n"
        Path("site-packages/layers-1.0.dist-info/METADATA").write_text(metadata)
        source = f"import torch\nclass Layer(torch.nn.Linear):\n  def forward(self, x):\n    {line}"
        Path("site-packages/layers.py").write_text(source)
        if is_long:
            as_if_long()
        return Child(train).wait()

    install_and_train("1.0", "return super().forward(x)", 1).ok()
    install_and_train("2.0", "return super().forward(x.clone())", 2).ok()
    assert manifest_of("run")["accepted"][0]["changes"][0] == "layers: 1.0 -> 2.0"
    refused = install_and_train("3.0", "return super().forward(2 * x)", 3)
    assert refused.code and "layers: 2.0 -> 3.0" in refused.err


def test_a_run_of_another_arithmetic_is_another_program():
    leave_after(Toy(None))
    as_if_long()
    (path,) = Path("runs").glob("*/manifest.json")
    path.write_text(json.dumps(manifest_of(path.parent) | {"arithmetic": {"reprotrain": 2}}))
    with pytest.raises(ReprotrainError, match=rf"(?s){path.parent}.*number 2"):
        Toy(None).fit()


# Extending


class ByScores(Toy):
    def __init__(self, run_dir, **settings):
        super().__init__(run_dir, validation={"every_epochs": 3}, **settings)

    def on_epoch_end(self, model, metrics):
        model[2].p = 0.5 if "valid/loss" in metrics else 0.1


class Annealing(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + self.epoch / self.config.trainer.epochs)


class Cosine(Toy):
    def build_scheduler(self, optimizer, steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, steps)


class ByEpochs(Toy):
    def build_scheduler(self, optimizer, steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, self.config.trainer.epochs), "epoch"


def test_a_hook_that_saw_a_short_runs_last_scores_does_not_spoil_a_longer_one():
    for run_dir in None, "run":
        ByScores(run_dir, epochs=1).fit()
        assert ByScores(run_dir).fit() == ByScores("reference").fit()


@pytest.mark.parametrize("cls", [Annealing, Cosine, ByEpochs])
def test_a_program_that_sees_its_length_is_not_extended(cls):
    for run_dir in None, "run":
        cls(run_dir, epochs=2).fit()
    assert cls(None, epochs=4).fit() == cls("reference", epochs=4).fit()
    with pytest.raises(ReprotrainError, match=r"(?s)trainer\.epochs: 2 -> 4.*fork"):
        cls("run", epochs=4).fit()


def test_one_that_does_not_is_extended_to_a_fresh_runs_bits():
    class Decaying(Toy):
        def build_scheduler(self, optimizer, steps):
            return lr_scheduler.ExponentialLR(optimizer, 0.9)

    Decaying(epochs=1).fit()
    as_if_long()
    assert Decaying().fit() == Decaying("reference").fit() == result_of("run")
    assert journal_of("run") == journal_of("reference")
