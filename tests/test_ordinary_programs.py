"""Ordinary programs that could go wrong in silence. Each works, or is told what is wrong."""

import functools
import json
import os
import time
from pathlib import Path

import pytest
import torch
from processes import Child, cli
from tiny_recipes import tiny
from torch import nn
from toys import Noisy, Toy, fit_until, outcome, result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose
from reprotrain.config import TrainerConfig
from reprotrain.state.best import usual_mode


def toy_with(**methods):
    return type("Mine", (Toy,), methods)


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


def share_done(trainer):
    return trainer.step / (trainer.config.trainer.max_steps or 12)


class Annealing(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + share_done(self))


class Caching(Toy):
    @functools.cache  # noqa: B019
    def total(self):
        return self.config.trainer.epochs

    def loss(self, model, batch):
        return super().loss(model, batch) / self.total()


class NamingTheConfig(Toy):
    def loss(self, model, batch):
        assert isinstance(self.config.trainer, TrainerConfig)
        return super().loss(model, batch)


@pytest.mark.parametrize(
    ("cls", "settings", "trial", "folders"),
    [
        (Toy, {}, {"max_steps": 3}, 1),
        (Toy, {"schedule": {"name": "step", "every_steps": 2}}, {"epochs": 1}, 1),
        (Toy, {"schedule": {"name": "linear"}}, {"max_steps": 3}, 2),
        (Toy, {"schedule": {"name": "cosine"}}, {"epochs": 1}, 2),
        (Toy, {"tasks": ["a", "b"]}, {"epochs": 1}, 2),
        (Annealing, {}, {"max_steps": 3}, 2),
        (Caching, {}, {"epochs": 1}, 2),
        (NamingTheConfig, {}, {"epochs": 1}, 1),
    ],
)
def test_a_short_trial_does_not_change_the_run_after_it(cls, settings, trial, folders):
    alone = cls("alone", **settings).fit()
    cls(None, **settings | trial).fit()
    assert cls(None, **settings).fit() == alone == cls(None, **settings).fit()
    assert len(os.listdir("runs")) == folders


def test_nor_does_it_for_a_recipe():
    command = [*tiny("textcat"), "schedule.warmup_steps=1"]
    cli(*command, "run.dir=alone").ok()
    cli(*command, "trainer.max_steps=3").ok()
    assert f"fingerprint {result_of('alone')['fingerprint']}\n" in cli(*command).ok().err


def test_an_edited_test_score_is_found_and_not_served():
    true = Toy().fit()
    edited = true | {"metrics": true["metrics"] | {"test": {"loss": 0.0}}}
    Path("run/result.json").write_text(json.dumps(edited))
    failed = [check for check in reprotrain.verify("run", steps=1).checks if check.held is False]
    assert [check.name for check in failed] == ["result.json"]
    assert Toy().fit() == true == result_of("run")


class Thawing(Toy):
    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False)
        return model

    def build_optimizer(self, model):
        return torch.optim.Adam(model[3].named_parameters(), 0.01)

    def update(self, model, optimizer):
        optimizer.step()
        if self.step == 2:
            thawed = [("body", model[0].weight.requires_grad_())]
            optimizer.add_param_group({"params": thawed, "lr": 0.1})
        if self.step == 5:
            optimizer.param_groups[0]["params"].append(model[0].bias.requires_grad_())


def test_parameters_that_join_the_optimizer_in_training_resume():
    *_, last = Thawing("reference")
    for step in (4, 8):
        Child(lambda n: fit_until(Thawing(checkpoint_every=1), n), step).wait()
    Thawing().fit()
    assert outcome("run") == outcome("reference")
    groups = last.optimizer(last.model()).param_groups
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(3, 0.01), (1, 0.1)]


class Rows:
    """Opens its file on first use, and is slow between seeking and reading."""

    file = None

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.file = self.file or open("rows", "rb", buffering=0)  # noqa: SIM115
        self.file.seek(4 * index)
        time.sleep(0.001)
        return torch.tensor(list(self.file.read(4))) / 255, torch.ones(1)


@pytest.mark.parametrize("forks", [{"workers": 2}, {"procs": 2}])
def test_forks_do_not_share_their_position_in_a_data_sets_file(forks):
    Path("rows").write_bytes(bytes(range(240)))
    cls = toy_with(train_data=lambda self: Rows())
    settings = {"shards": 2, "epochs": 1, "batch_size": 10}
    Child(lambda: cls("reference", **settings).fit()).ok()
    Child(lambda: cls(**settings, **forks).fit()).ok()
    assert outcome("run") == outcome("reference")


class Renormed(Toy):
    def build_model(self):
        return nn.EmbeddingBag(200, 4, max_norm=0.5)

    def loss(self, model, batch):
        return (model((batch[0] * 50).long() % 200).sum(1, keepdim=True) - batch[1]).square().mean()


def test_validation_leaves_an_embedding_with_max_norm_as_it_was(capsys):
    never = Renormed("never", validation={"every_epochs": 0}).fit()
    assert Renormed(validation={"every_steps": 1}).fit()["fingerprint"] == never["fingerprint"]
    assert warnings_in(capsys) == []


class TwoLosses(Toy):
    def loss(self, model, batch):
        return {"fit": super().loss(model, batch), "size": model(batch[0]).square().mean()}


def test_an_eval_step_that_builds_on_the_default_keeps_the_total_loss():
    class Adding(TwoLosses):
        def eval_step(self, model, batch):
            outputs = super().eval_step(model, batch)
            outputs["rows"] = len(batch[0])
            return outputs

    settings = {"loss_weights": {"size": 0.5}, "eval_batch_size": 5}
    usual, added = TwoLosses("usual", **settings).fit(), Adding(**settings).fit()
    assert added["metrics"]["valid"] == usual["metrics"]["valid"] | {"rows": 5}
    assert added["best"] == usual["best"] is not None


def test_a_total_that_would_lack_a_term_is_not_reported():
    class Renaming(TwoLosses):
        def eval_step(self, model, batch):
            outputs = super().eval_step(model, batch)
            outputs["mse"] = outputs.pop("fit")
            return outputs

    assert set(Renaming(epochs=1).fit()["metrics"]["valid"]) == {"mse", "size"}


def test_a_validation_that_cannot_pick_a_best_epoch_says_so_once(capsys):
    toy_with(score=lambda self, outputs: {"accuracy": 0.5})().fit()
    (warning,) = warnings_in(capsys)
    assert "the last epoch counts as the best" in warning and "accuracy" in warning


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        ("loss val-loss valLoss valid/nll MSE wer cer cross_entropy top5_error", "min"),
        ("accuracy top1_acc F1 macro_f1 ndcg@10 BLEU r2 map acc_kl", "max"),
        ("hit fitness err@10 l1 neg_loss", None),
    ],
)
def test_a_metrics_direction_is_read_from_its_name(names, mode):
    assert {usual_mode(name) for name in names.split()} == {mode}


class Words(Toy):
    tied = False

    def build_model(self):
        model = nn.ModuleDict({"table": nn.Embedding(4, 4), "head": nn.Linear(4, 4, bias=False)})
        if self.tied:
            model["head"].weight = model["table"].weight
        return model

    def loss(self, model, batch):
        return (batch[0] @ model["table"].weight).square().mean()


class TiedWords(Words):
    tied = True


def test_a_tied_model_refuses_a_parent_whose_two_tensors_differ():
    Words("untied", epochs=1).fit()
    with pytest.raises(ReprotrainError, match=r"'table\.weight' and 'head\.weight' are tied"):
        TiedWords(init_from="untied").fit()


def test_a_tied_name_that_the_parent_lacks_does_not_undo_what_is_inherited():
    class Headless(Words):
        def build_model(self):
            return nn.ModuleDict({"table": nn.Embedding(4, 4)})

    (parent,) = Headless("parent", epochs=1)
    start = next(TiedWords(init_from="parent").iter_train(initial=True)).model()
    assert torch.equal(start["head"].weight, parent.model()["table"].weight)


def test_ewc_refuses_complex_weights_before_the_first_step():
    cls = toy_with(build_model=lambda self: nn.Linear(4, 1, dtype=torch.complex64))
    with pytest.raises(ReprotrainError, match="'weight' is complex"):
        cls(ewc_lambda=1).fit()


def test_a_table_of_columns_is_refused_with_the_way_to_its_rows():
    columns = {"x": torch.ones(9, 4), "y": torch.ones(9, 1)}
    with pytest.raises(ReprotrainError, match=r"dict that eval_data\('valid'\) returned goes by"):
        toy_with(eval_data=lambda self, split: columns)().fit()


def test_an_error_on_a_shard_of_one_example_names_the_shards():
    cls = toy_with(build_model=lambda self: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    with pytest.raises(ValueError, match=r"trainer\.shards has left this shard with one example"):
        cls(shards=3).fit()


def test_a_model_that_cannot_fit_gets_a_short_message():
    done = cli(*tiny("textcat"), f"model.rows={10**14}")
    assert done.code == 2 and "not enough memory" in done.err and "Traceback" not in done.err


def test_a_users_setting_may_be_called_like_one_of_our_groups(monkeypatch):
    Path("with_mode.py").write_text(
        "import dataclasses, reprotrain\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Settings(reprotrain.Config):\n"
        "    mode: str = 'a'\n"
        "class Mine(reprotrain.Trainer):\n"
        "    config: Settings\n"
    )
    monkeypatch.syspath_prepend(".")
    assert compose(["_target_=with_mode.Mine", "mode=b"]).config.mode == "b"
    for mistyped in (["+recipe=textcat", "mode=b"], ["+recip=textcat"]):
        with pytest.raises(ReprotrainError, match=r"Did you mean '(model|recipe)'"):
            compose(mistyped)


class AsksTheTrainer(Noisy):
    def __init__(self, trainer):
        super().__init__(22)
        self.trainer = trainer

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x / max(1, self.trainer.epoch), y


class Referring(Toy):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.criterion = self.annealed

    def annealed(self, model, batch):
        return super().loss(model, batch) * (1 + self.step)

    def train_data(self):
        return AsksTheTrainer(self)

    def loss(self, model, batch):
        return self.criterion(model, batch)


def test_a_replay_is_seen_through_a_stored_reference_to_the_trainer():
    trainer = Referring(keep_checkpoints=1, validation={"every_epochs": 0})
    second = list(trainer)[1]
    replayed, wanted = second.model(replay=True), list(Referring("all"))[1].model()
    assert torch.equal(replayed[0].weight, wanted[0].weight)
    assert (trainer.step, trainer.epoch) == (12, 3)
