"""A stored result is served, or trained on, only by a program that still computes it."""

import argparse
import json
import sys
from pathlib import Path

import pytest
import torch
from processes import Child
from torch import nn
from toys import Toy, contents, fit_until, outcome, result_of

from reprotrain import ReprotrainError, order


class Holding(Toy):
    def __init__(self, delta=1.0, dropout=0.0, **settings):
        super().__init__(**settings)
        self.criterion, self.args = nn.HuberLoss(delta=delta), argparse.Namespace(dropout=dropout)

    def build_model(self):
        return nn.Sequential(nn.Dropout(self.args.dropout), nn.Linear(4, 1))

    def loss(self, model, batch):
        return self.criterion(model(batch[0]), batch[1])


@pytest.mark.parametrize("change", [{"delta": 0.1}, {"dropout": 0.5}])
def test_a_change_inside_an_attributes_object_is_refused(change):
    first = Holding().fit()
    before = contents("run")
    for use in (
        Holding(**change).fit,
        lambda: list(Holding(**change).iter_train(only_cached=True)),
    ):
        with pytest.raises(ReprotrainError, match=r"step 1, computed again(.|\n)*not recorded"):
            use()
    assert contents("run") == before and Holding().fit() == first
    assert not Holding(**change, allow_drift=True, epochs=4).fit()["exact"]
    assert Holding(**change, epochs=4).fit()["step"] == 16


SOURCE = """
from toys import Toy
LATE, VALID, TEST = {late}, {valid}, {test}
class Mine(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (LATE if self.step >= 6 else 1)
    def eval_data(self, split):
        return super().eval_data(split) if split == "valid" else [super().eval_data(split)[0]]
    def score(self, outputs):
        return {{"loss": super().score(outputs)["loss"] * (VALID if len(outputs) > 1 else TEST)}}
"""


def train_with(run="run", late=1, valid=1, test=1):
    def train():
        sys.dont_write_bytecode = True
        sys.path.insert(0, ".")
        __import__("mine").Mine(run, eval_batch_size=3).fit()

    Path("mine.py").write_text(SOURCE.format(late=late, valid=valid, test=test))
    return Child(train).wait()


def test_an_edit_that_acts_late_or_only_in_evaluation_is_not_served_the_old_result():
    train_with().ok()
    assert "step 9, computed again, differs" in train_with(late=2).err
    assert "the validation at step 12, computed again" in train_with(valid=2).err
    assert "warning" not in train_with(late="1 ").ok().err
    train_with(test=2).ok()
    train_with("fresh", test=2).ok()
    assert result_of("run") == result_of("fresh")


def test_a_run_of_the_first_release_is_opened_with_that_releases_checks():
    Holding(epochs=1).fit()
    manifest = json.loads(Path("run/manifest.json").read_text())
    del manifest["always_rechecked"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    assert Holding(delta=0.1).fit()["step"] == 12


class ByTheStep(Toy):
    def batches(self, data, epoch):
        return order.shuffled(len(data), 3 + self.step // 4, 0, epoch)


class HardestFirst(Toy):
    def build_model(self):
        self.hardness = self.register("hardness", torch.zeros(22))
        return super().build_model()

    def on_step_end(self, model, metrics):
        self.hardness += torch.rand(22) * metrics["loss"]

    def batches(self, data, epoch):
        return self.hardness.argsort(stable=True).split(4)


@pytest.mark.parametrize("cls", [ByTheStep, HardestFirst])
@pytest.mark.parametrize("settings", [{}, {"steps_per_epoch": 4}, {"steps_per_epoch": 9}])
def test_an_order_that_reads_the_state_resumes_as_it_was(cls, settings):
    cls("reference", **settings).fit()
    for step in (3, 5, 10):
        Child(lambda n: fit_until(cls(checkpoint_every=1, **settings), n), step).wait()
    cls(**settings).fit()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("cls", [ByTheStep, HardestFirst])
def test_and_so_it_does_when_a_run_is_extended_within_an_epoch(cls):
    cls("reference").fit()
    cls(max_steps=9).fit()
    cls().fit()
    assert outcome("run") == outcome("reference")


class Backbone(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 1))


class KeptInEval(Backbone):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


@pytest.mark.parametrize(("model", "updates"), [(Backbone, 4), (KeptInEval, 0)])
def test_an_eval_mode_that_training_undoes_is_warned_of(model, updates, capsys):
    class Frozen(Toy):
        def build_model(self):
            return model()

        def on_epoch_start(self, model):
            model[0].eval()

    (epoch,) = Frozen(epochs=1)
    said = capsys.readouterr().err
    warned = [
        f"{method} puts '0' in eval mode" in said for method in ("build_model", "on_epoch_start")
    ]
    assert epoch.model()[0].num_batches_tracked == updates and warned == [bool(updates)] * 2


def test_a_named_run_whose_code_reads_its_length_can_still_be_extended():
    class Scaled(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) / self.config.trainer.epochs

    Scaled(epochs=1).fit()
    assert Scaled().fit()["step"] == Scaled().fit()["step"] == 12
