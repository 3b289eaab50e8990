"""Each rule of docs/plain-loop.md, against torch's own loop or the real package."""

import argparse
import copy
import functools
import json
import os

import datasets
import numpy as np
import pytest
import schedulefree
import torch
import torch.distributed as dist
from processes import Child
from safetensors.torch import load_file
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MeanAbsoluteError, MetricCollection, SpearmanCorrCoef
from torchmetrics.classification import MulticlassF1Score, MulticlassPrecision
from torchmetrics.functional import mean_absolute_error, spearman_corrcoef
from toys import Toy, fit_until, outcome, result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.model import weights

POINTS = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(POINTS, POINTS.sum(1, keepdim=True))
SEEDED = functools.partial(torch.Generator().manual_seed, 0)


class Fixed(Toy):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def train_data(self):
        return TensorDataset(*ROWS[:24])

    def eval_data(self, split):
        return TensorDataset(*ROWS[80:])


def fixed_with(**methods):
    return type("Mine", (Fixed,), methods)


def resumes(cls, step=5, **settings):
    Child(lambda: cls("reference", **settings).fit()).ok()
    Child(lambda: fit_until(cls(checkpoint_every=1, **settings), step)).wait()
    assert "replay" not in Child(lambda: cls(**settings).fit()).ok().err
    assert outcome("run") == outcome("reference")


# Modes


def look_and_forget(self, model, metrics):
    model.eval()


def look_and_train(self, model, metrics):
    model.eval().train()


@pytest.mark.parametrize("hook", [look_and_forget, look_and_train])
def test_a_frozen_layer_stays_in_eval_mode_and_the_others_train(hook):
    def build_model(self):
        frozen = nn.BatchNorm1d(4).requires_grad_(False).eval()
        return nn.Sequential(frozen, nn.BatchNorm1d(4), nn.Linear(4, 1))

    model = [*fixed_with(build_model=build_model, on_step_end=hook)()][-1].model()
    assert [layer.num_batches_tracked for layer in model[:2]] == [0, 12]


def with_a_new_head(model):
    model.classifier = nn.Linear(model.config.hidden_size, 1)
    return model


def with_adapters(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules=["query"]))


def partly_frozen(model):
    model.bert.embeddings.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("change", "in_eval_mode"),
    [(with_a_new_head, 0), (with_adapters, 0), (lambda m: m.bert.encoder, 0), (partly_frozen, 1)],
)
def test_a_pretrained_model_trains_in_train_mode_but_for_its_frozen_parts(change, in_eval_mode):
    from tiny_models import save_model
    from transformers import AutoModelForSequenceClassification

    class Tuning(Fixed):
        def build_model(self):
            loaded = AutoModelForSequenceClassification.from_pretrained("base")
            return nn.ModuleList([super().build_model(), change(loaded)])

        def on_epoch_start(self, model):
            if self.epoch == 2:
                model.requires_grad_(True)

        def loss(self, model, batch):
            dropouts = [each for each in model[1].modules() if isinstance(each, nn.Dropout)]
            self.log("off", sum(not each.training for each in dropouts))
            return super().loss(model[0], batch)

    save_model("base", "bert")
    assert [epoch.metrics["off"] for epoch in Tuning(epochs=2)] == [in_eval_mode, 0]


def test_a_frozen_layer_that_a_hook_puts_in_train_mode_learns_its_statistics():
    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 1))

    def on_epoch_start(self, model):
        model[0].train(self.epoch > 1)

    cls = fixed_with(build_model=build_model, on_epoch_start=on_epoch_start)
    assert [epoch.model()[0].num_batches_tracked for epoch in cls()] == [0, 4, 8]


def test_a_models_own_train_is_asked_again_after_a_hook():
    class Thawed(nn.Sequential):
        is_held = True

        def train(self, mode=True):
            super().train(mode)[0].train(mode and not self.is_held)
            return self

    def on_epoch_start(self, model):
        model.is_held = self.epoch < 3

    cls = fixed_with(
        build_model=lambda self: Thawed(nn.BatchNorm1d(4), nn.Linear(4, 1)),
        on_epoch_start=on_epoch_start,
    )
    assert [epoch.model()[0].num_batches_tracked for epoch in cls()] == [0, 0, 4]


class ScheduleFree(Fixed):
    def batches(self, data, epoch):
        return torch.arange(24).split(6)

    def build_optimizer(self, model):
        return schedulefree.AdamWScheduleFree(model.parameters(), 0.02)


def test_the_weights_of_a_schedule_free_optimizers_eval_are_scored_and_shipped():
    first, *_ = trainer = ScheduleFree(epochs=1).iter_train(initial=True)
    model = first.model()
    optimizer = ScheduleFree().build_optimizer(model)
    optimizer.train()
    for x, y in DataLoader(ScheduleFree().train_data(), 6):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    optimizer.eval()
    trainer.close()
    test = ScheduleFree(epochs=1).fit()["metrics"]["test"]["loss"]
    assert test == pytest.approx(nn.functional.mse_loss(model(POINTS[80:]), ROWS[80:][1]).item())
    for place in ("run", reprotrain.export("run", "export")):
        shipped = reprotrain.load(place).model.state_dict()
        torch.testing.assert_close(shipped, model.state_dict(), rtol=0, atol=0)


def test_a_schedule_free_run_resumes_and_owes_nothing_to_validation():
    resumes(ScheduleFree, shards=2, procs=2)
    never = ScheduleFree("never", shards=2, validation={"every_epochs": 0}).fit()
    assert never["fingerprint"] == result_of("run")["fingerprint"]


def test_hooks_may_switch_a_schedule_free_optimizer_themselves():
    class Switching(ScheduleFree):
        def build_optimizer(self, model):
            self.optimizer = super().build_optimizer(model)
            return self.optimizer

        def on_epoch_start(self, model):
            self.optimizer.train()

        def on_epoch_end(self, model, metrics):
            self.optimizer.eval()

    resumes(Switching, 9)
    ours, usual = [*Switching()][-1].model(), [*ScheduleFree("usual")][-1].model()
    torch.testing.assert_close(ours.state_dict(), usual.state_dict())


# Types


def test_a_default_of_float64_is_a_setting_that_others_can_load():
    Child(lambda: (torch.set_default_dtype(torch.float64), Fixed(shards=2, procs=2).fit())[0]).ok()
    assert Fixed("by setting", shards=2, precision="fp64").fit() == result_of("run")
    loaded = reprotrain.load("run")
    assert loaded.model[0].weight.dtype == torch.float64
    assert loaded.evaluate() == result_of("run")["metrics"]["test"]


def test_a_run_in_float64_resumes():
    resumes(Tempered, precision="fp64")


def test_a_default_of_half_is_refused():
    done = Child(lambda: (torch.set_default_dtype(torch.bfloat16), Fixed().fit())).wait()
    assert "let trainer.precision alone choose" in done.err


class Halved(Fixed):
    def build_model(self):
        return super().build_model().bfloat16()


def test_half_weights_are_trained_as_their_values_in_float32_are():
    widened = fixed_with(build_model=lambda self: Fixed.build_model(self).bfloat16().float())
    assert Halved().fit()["fingerprint"] == widened("widened").fit()["fingerprint"]


def test_inputs_that_are_cast_to_half_get_the_cure():
    cls = type("Mine", (Halved,), {"loss": lambda self, m, batch: m(batch[0].bfloat16()).mean()})
    with pytest.raises(RuntimeError, match=r"trainer\.precision=bf16"):
        cls().fit()
    assert cls("cured", precision="bf16").fit()["step"] == 12


def test_half_weights_that_a_hook_thaws_are_widened_then():
    class Thawing(Fixed):
        def build_model(self):
            model = super().build_model()
            model[0].bfloat16().requires_grad_(False)
            return model

        def on_epoch_start(self, model):
            if self.epoch == 2:
                model.requires_grad_(True)

        def loss(self, model, batch):
            return model[1:](model[0](batch[0].to(model[0].weight.dtype)).float()).square().mean()

    resumes(Thawing, lr=1e-5)
    first, second, _ = (epoch.model()[0].weight for epoch in Thawing(lr=1e-5))
    assert (first.dtype, second.dtype) == (torch.bfloat16, torch.float32)
    assert (first != second).all()


def test_weights_that_were_stored_in_half_still_load(monkeypatch):
    with monkeypatch.context() as as_before:
        as_before.setattr(weights, "widen", lambda model, dtype: None)
        best = Halved(precision="bf16").fit()["best"]["checkpoint"]
    stored = load_file(f"run/{best}/model.safetensors")["0.weight"]
    assert stored.dtype == torch.bfloat16
    torch.testing.assert_close(reprotrain.load("run").model[0].weight.data, stored, rtol=0, atol=0)


def test_autocast_sees_a_weight_that_the_loss_has_changed():
    def loss(self, model, batch):
        model(batch[0])
        model[2].weight.data.zero_(), model[2].bias.data.zero_()
        return model(batch[0]).abs().mean()

    assert (
        fixed_with(loss=loss)(precision="bf16", max_steps=1).fit()["metrics"]["train"]["loss"] == 0
    )


# Parameters


class Tempered(Fixed):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.head, self.unused = nn.Linear(1, 1), nn.Linear(1, 1)
        nn.init.ones_(self.head.weight), nn.init.zeros_(self.head.bias)
        self.unused.load_state_dict(self.head.state_dict())

    def loss(self, model, batch):
        return nn.functional.mse_loss(self.head(model(batch[0])), batch[1])

    def score(self, outputs):
        return super().score(outputs) | {"error": self.epoch}


def test_a_held_module_is_trained_saved_and_tested_as_of_the_best_epoch():
    resumes(Tempered, shards=2, procs=2, validation={"metric": "error"})
    result = result_of("run")
    assert result["best"]["epoch"] == 1
    assert result["metrics"]["test"] == result["metrics"]["valid"]
    loaded = reprotrain.load("run")
    assert loaded.trainer.head.weight != 1 and loaded.evaluate() == result["metrics"]["test"]
    with open(f"run/{result['checkpoint']}/state.json") as file:
        assert list(json.load(file)["parts"]["registered"]) == ["self.head"]


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (fixed_with(build_optimizer=lambda self, m: torch.optim.SGD(m[2].parameters())), "model.0"),
        (
            type("Mine", (Tempered,), {"prepare": lambda self: self.head.eval() and None}),
            "self.head",
        ),
    ],
)
def test_a_gradient_that_no_optimizer_takes_is_refused(cls, name):
    with pytest.raises(ReprotrainError, match=rf"{name}\.weight.*requires_grad_"):
        (trainer := cls()).fit()
    assert trainer.step == 0


def test_a_teacher_that_a_hook_puts_in_eval_mode_is_not_trained():
    cls = type("Mine", (Tempered,), {"on_epoch_start": lambda self, model: self.head.eval()})
    with pytest.raises(ReprotrainError, match=r"self\.head\.weight"):
        cls().fit()


def test_a_module_with_its_own_optimizer_is_left_to_that():
    trainer = Tempered()
    trainer.own = torch.optim.SGD(trainer.head.parameters(), 0.0)
    trainer.fit()
    assert trainer.head.weight == 1


COPIES = {
    "module": lambda model: copy.deepcopy(model).requires_grad_(False),
    "part": lambda model: copy.deepcopy(model[2]).eval(),
    "dict": lambda model: {name: t.clone() for name, t in model.state_dict().items()},
    "cast": lambda model: copy.deepcopy(model).double().eval(),
    "wrapped": lambda model: torch.optim.swa_utils.AveragedModel(model).eval(),
    "some": lambda model: {k: t.clone() for k, t in [*model.state_dict().items()][1:]},
    "list": lambda model: [p.detach().clone() for p in model.parameters()],
}


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("settings", [{"init_from": "parent"}, {"tasks": ["a", "b"], "epochs": 1}])
def test_a_copy_has_the_weights_that_training_starts_from(kind, settings):
    class Anchored(Fixed):
        def build_model(self):
            self.anchor = COPIES[kind](model := super().build_model())
            return model

        def loss(self, model, batch):
            anchor = self.anchor.state_dict() if isinstance(self.anchor, nn.Module) else self.anchor
            bias = [*(anchor if kind == "list" else anchor.values())][-1]
            assert self.step not in starts or not model.training or bias == model[2].bias
            return super().loss(model, batch) + (bias - model[2].bias).square().sum()

    starts = (0, 4) if "tasks" in settings else (0,)
    Child(lambda: Fixed("parent").fit()).ok()
    resumes(Anchored, 6, **settings)


def test_a_frozen_copy_within_the_model_does_too(capsys):
    def build_model(self):
        model = Fixed.build_model(self)
        return model.append(copy.deepcopy(model[2]).requires_grad_(False))

    parent = [*Fixed("parent")][-1].model()
    cls = fixed_with(build_model=build_model, loss=lambda self, m, b: m[:3](b[0]).mean())
    assert torch.equal(next(iter(cls(init_from="parent"))).model()[3].weight, parent[2].weight)
    assert "newly initialised" not in capsys.readouterr().err


def test_a_traced_teacher_is_read_like_any_other():
    class Taught(Fixed):
        def build_model(self):
            self.teacher = torch.jit.trace(nn.Linear(4, 1).requires_grad_(False), POINTS)
            return super().build_model()

        def loss(self, model, batch):
            return nn.functional.mse_loss(model(batch[0]), self.teacher(batch[0]))

    resumes(Taught)


# What a forward pass changes


def with_a_buffer(change):
    def build_model(self):
        model = Fixed.build_model(self)
        model.register_buffer("kept", torch.zeros(24))
        model.register_buffer("running_count", torch.zeros(()))
        return model

    def loss(self, model, batch):
        change(model, batch[1].flatten(), batch[2])
        return Fixed.loss(self, model, batch)

    numbered = TensorDataset(*ROWS[:24], torch.arange(24))
    methods = {"train_data": lambda self: numbered, "eval_data": lambda self, split: None}
    return fixed_with(build_model=build_model, loss=loss, **methods)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, y, ids: model.kept.lerp_(y.mean(), 0.001),
        lambda model, y, ids: setattr(model, "kept", 0.9 * model.kept + 0.1 * y.square().mean()),
        lambda model, y, ids: model.kept.index_copy_(0, ids, y),
        lambda model, y, ids: model.kept.add_(1),
    ],
    ids=["slow average", "rebound average", "memory bank", "steps"],
)
def test_a_buffer_that_has_a_right_merge_is_as_with_one_shard(change):
    cls = with_a_buffer(change)
    whole = [*cls("whole")][-1].model().kept
    resumes(cls, shards=3, procs=2)
    torch.testing.assert_close([*cls(shards=3)][-1].model().kept, whole)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, y, ids: model.kept.add_(y.sum()),
        lambda model, y, ids: model.running_count.add_(len(y)),
        lambda model, y, ids: model.kept.clamp_(min=y.abs().max()),
        lambda model, y, ids: model.kept.fill_(y[-1]),
        lambda model, y, ids: model.kept[: len(y)].copy_(y),
        lambda model, y, ids: setattr(model, "kept", torch.cat([y, model.kept])[:24]),
        lambda model, y, ids: model[0].weight.detach().mul_(0.9),
    ],
    ids=["sum", "count", "maximum", "last", "ring", "rolled queue", "trained weight"],
)
def test_one_that_has_none_is_refused_at_once_with_the_line_to_add(change):
    with pytest.raises(ReprotrainError, match=r'self\.register\("name", model.*merge='):
        (trainer := with_a_buffer(change)(shards=2, batch_size=8)).fit()
    assert trainer.step == 0


def test_averages_by_class_have_one_result_wherever_the_run_resumes():
    def change(model, y, ids):
        for label in (ids % 5).unique():
            model.kept[label] = 0.9 * model.kept[label] + 0.1 * y[ids % 5 == label].mean()

    resumes(with_a_buffer(change), shards=2)


def test_an_average_that_the_first_shard_leaves_alone_is_known_too():
    def change(model, y, ids):
        if ids[0] % 3:
            model.kept.lerp_(y.mean(), 0.1)

    resumes(with_a_buffer(change), 3, shards=3)


def test_a_weight_that_the_loss_clamps_is_as_with_one_shard():
    cls = with_a_buffer(lambda model, y, ids: model[2].bias.data.clamp_(-0.05, 0.05))
    whole = [*cls("whole")][-1].model().state_dict()
    torch.testing.assert_close([*cls(shards=2)][-1].model().state_dict(), whole)


# Evaluation


class Measured(Fixed):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.error, self.rho = MeanAbsoluteError(), SpearmanCorrCoef()
        self.register("error", self.error)

    def eval_step(self, model, batch):
        for metric in (self.error, self.rho):
            metric.update(model(batch[0]), batch[1])

    def score(self, outputs):
        return {"loss": self.error.compute(), "rho": self.rho.compute()}


class Resetting(Measured):
    def score(self, outputs):
        scores = super().score(outputs)
        self.error.reset(), self.rho.reset()
        return scores


class InScore(Resetting):
    def eval_step(self, model, batch):
        return model(batch[0]), batch[1]

    def score(self, outputs):
        for metric in (self.error, self.rho):
            metric.update(*map(torch.cat, zip(*outputs, strict=True)))
        return super().score(outputs)


@pytest.mark.parametrize("cls", [Measured, Resetting, InScore])
def test_torchmetrics_gives_its_own_scores_on_one_process_and_on_two(cls):
    resumes(cls, shards=2, procs=2)
    assert cls("alone", shards=2).fit() == result_of("run")
    for epoch in cls("alone", shards=2):
        pair = epoch.model()(POINTS[80:]), ROWS[80:][1]
        assert epoch.metrics["valid/loss"] == pytest.approx(mean_absolute_error(*pair).item())
        assert epoch.metrics["valid/rho"] == pytest.approx(spearman_corrcoef(*pair).item())


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_collection_whose_metrics_share_their_state_does_too(in_a_hook):
    def collection():
        return MetricCollection({"f1": MulticlassF1Score(2), "precision": MulticlassPrecision(2)})

    def signs(model, batch):
        return (model(batch[0]) > 0).long().flatten(), (batch[1] > 1).long().flatten()

    class Collecting(Fixed):
        def build_model(self):
            return nn.ModuleDict({"net": super().build_model(), "metrics": collection()})

        def loss(self, model, batch):
            return super().loss(model.net, batch)

        def eval_step(self, model, batch):
            model.metrics.update(*signs(model.net, batch))
            return self.loss(model, batch)

        def report(self, metrics):
            self.log("precision", metrics.compute()["precision"])
            metrics.reset()

    class InAHook(Collecting):
        def on_epoch_end(self, model, metrics):
            self.report(model.metrics)

    class InScore(Collecting):
        def build_model(self):
            self.model = super().build_model()
            return self.model

        def score(self, outputs):
            self.report(self.model.metrics)
            return super().score(outputs)

    cls, name = (InAHook, "precision") if in_a_hook else (InScore, "valid/precision")
    Child(lambda: cls(shards=2, procs=2).fit()).ok()
    for epoch in cls(shards=2):
        expected = collection()(*signs(epoch.model().net, ROWS[80:]))["precision"].item()
        assert epoch.metrics[name] == pytest.approx(expected)


def test_a_metric_of_training_counts_no_validation_and_resumes():
    class Counting(Measured):
        eval_step, score = Fixed.eval_step, Fixed.score

        def loss(self, model, batch):
            self.error.update(model(batch[0]).detach(), batch[1])
            return super().loss(model, batch)

        def on_epoch_end(self, model, metrics):
            self.log("seen", self.error.total), self.log("error", self.error.compute())
            self.error.reset()

    resumes(Counting, shards=2, procs=2)
    assert result_of("run")["metrics"]["train"]["seen"] == 24


def test_a_scripts_own_process_group_shows_in_its_loop_and_in_no_method():
    def work(rank):
        dist.init_process_group("gloo", "file://" + store, rank=rank, world_size=2)
        cls = fixed_with(on_step_end=lambda self, model, metrics: 1 / (not dist.is_initialized()))
        for _ in cls(shards=2):
            dist.barrier()
        dist.barrier()

    store = os.path.abspath("store")
    for child in [Child(work, rank) for rank in (0, 1)]:
        child.ok()


@pytest.mark.parametrize("procs", [1, 2])
def test_an_evaluations_gradient_begins_at_none_and_adds_up_over_its_batches(procs):
    def eval_step(self, model, batch):
        with torch.enable_grad():
            model(batch[0]).sum().backward()
        return model[2].bias.grad

    def score(self, outputs):
        return {"loss": float(outputs[-1])}

    program = fixed_with(eval_step=eval_step, score=score)
    Child(program(eval_batch_size=5, shards=2, procs=procs).fit).ok()
    assert result_of("run")["metrics"]["valid"]["loss"] == 20  # one for each example


def test_a_weight_that_a_hook_has_narrowed_is_evaluated():
    def on_step_end(self, model, metrics):
        for weight in model[0].weight, model[0].bias:
            weight.data = weight.data[:3].clone()
        model[2].weight.data = model[2].weight.data[:, :3].clone()

    def on_epoch_end(self, model, metrics):
        self.log("gradients", sum(p.grad is not None for p in model.parameters()))

    program = fixed_with(
        on_step_end=on_step_end,
        on_epoch_end=on_epoch_end,
        eval_data=lambda self, split: ROWS if split == "valid" else None,
    )
    metrics = program(epochs=1, batch_size=24).fit()["metrics"]
    assert metrics["valid"]["loss"] > 0 and metrics["train"]["gradients"] == 1  # the last bias's


def test_results_of_an_evaluation_stay():
    class Keeping(Fixed):
        def on_epoch_start(self, model):
            self.sizes = []

        def eval_step(self, model, batch):
            self.sizes.append(len(batch[0]))
            return super().eval_step(model, batch)

        def on_epoch_end(self, model, metrics):
            self.log("evaluated", sum(self.sizes))

    Child(lambda: Keeping(shards=2, procs=2).fit()).ok()
    assert result_of("run")["metrics"]["train"]["evaluated"] == 20


def test_so_do_a_metric_in_the_model_and_what_is_collected():
    class Keeping(Fixed):
        def __init__(self):
            super().__init__(epochs=1)
            self.sizes, self.all_sizes = [], []

        def build_model(self):
            return nn.ModuleDict({"net": super().build_model(), "error": MeanAbsoluteError()})

        def loss(self, model, batch):
            if not model.training:
                model.error.update(model.net(batch[0]), batch[1])
            return super().loss(model.net, batch)

        def eval_step(self, model, batch):
            self.sizes.append(len(batch[0]))
            self.all_sizes.append(len(batch[0]))
            return super().eval_step(model, batch)

        def score(self, outputs):
            self.kept, self.sizes = self.sizes, []
            return super().score(outputs)

        def on_epoch_end(self, model, metrics):
            self.log("evaluated", model.error.total)

    (epoch,) = trainer = Keeping()
    assert epoch.metrics["evaluated"] == sum(trainer.kept) == 20
    assert sum(trainer.all_sizes) == 40  # with the test


class Stateful(Fixed):
    """Each kind of state that validation changes and a step reads, beside a result that stays."""

    def prepare(self):
        self.hidden, self.helper = None, argparse.Namespace(calls=0, losses=[])
        self.examples = Augmented(ROWS)
        self.examples.generator = np.random.default_rng(0)

    def train_data(self):
        return torch_data.Subset(self.examples, range(24))

    def eval_data(self, split):
        return torch_data.Subset(self.examples, range(80, 100))

    def loss(self, model, batch):
        self.helper.calls += 1
        shift = self.helper.calls / 100 + self.examples.generator.random() + (self.hidden or 0)
        self.hidden = batch[0].mean().item()
        return super().loss(model, (batch[0] + shift, batch[1]))

    def eval_step(self, model, batch):
        self.helper.losses.append(self.loss(model, batch).item())
        return self.helper.losses[-1]

    def on_step_end(self, model, metrics):
        if self.step % 2 == 0:
            self.hidden = None

    @torch.no_grad()
    def on_epoch_end(self, model, metrics):
        self.hidden = None
        self.log("collected", len(self.helper.losses))


def test_what_a_step_reads_is_put_back_even_beside_a_result():
    often = Stateful("often", validation={"every_steps": 2}).fit()
    assert often["fingerprint"] == Stateful(validation={"every_epochs": 0}).fit()["fingerprint"]
    assert often["metrics"]["train"]["collected"] == 6 * 4


def test_state_that_ends_with_each_document_gives_one_score_on_any_processes():
    class Documents(Fixed):
        hidden = 0.0

        def eval_batches(self, data):
            return [range(2), range(2, 4), [4], range(5, 7), range(7, 9), range(9, 11)]

        def eval_step(self, model, batch):
            loss = super().eval_step(model, batch) + self.hidden
            self.hidden = float(len(batch[0]) == 1)
            return loss

    Child(lambda: Documents(shards=2, procs=2).fit()).ok()
    assert Documents("alone", shards=2).fit() == result_of("run")


# The best epoch


def scoring(*rows):
    return fixed_with(
        score=lambda self, outputs: dict(zip(["gap", "loss"], rows[self.epoch - 1], strict=False))
    )


def test_a_direction_that_is_not_known_is_refused():
    cls = scoring([3], [1], [2])
    with pytest.raises(ReprotrainError, match=r"validation\.mode=min"):
        cls(validation={"metric": "gap"}).fit()
    assert cls(validation={"metric": "gap", "mode": "min"}).fit()["best"]["epoch"] == 2


def test_so_it_is_in_a_fork():
    Tempered().fit()
    with pytest.raises(ReprotrainError, match=r"validation\.mode=min"):
        reprotrain.fork("run", 4, validation={"metric": "l1"})


@pytest.mark.parametrize(
    ("rows", "best"),
    [(([1, 3], [1, 2], [1, 4]), 2), (([1, 2], [1, 2], [0, 1]), 2), (([0], [0], [0]), 3)],
)
def test_a_tie_goes_to_the_lower_loss_and_then_to_the_later_step(rows, best):
    rule = {"metric": "gap", "mode": "max"}
    assert scoring(*rows)(validation=rule).fit()["best"]["epoch"] == best


def test_a_logged_metric_picks_the_best_and_stops_the_run():
    class Playing(Fixed):
        def eval_data(self, split):
            return None

        def on_step_end(self, model, metrics):
            self.log("reward", self.play())

        def play(self):
            return -abs(self.epoch - 2)

    resumes(Playing, 9, epochs=9, validation={"metric": "reward", "patience": 2})
    result = result_of("run")
    assert (result["best"]["epoch"], result["epoch"], result["stopped_early"]) == (2, 4, True)


@pytest.mark.parametrize(
    ("method", "at", "steps"),
    [("loss", 5, 6), ("on_step_end", 6, 6), ("on_epoch_start", 4, 5), ("score", 8, 8)],
)
def test_stop_ends_the_run_after_this_step(method, at, steps):
    def stopping(self, *arguments):
        if self.step == at:
            self.stop()
        return getattr(Fixed, method)(self, *arguments)

    cls = fixed_with(**{method: stopping})
    resumes(cls, steps - 1, shards=2, procs=2)
    assert (result_of("run")["step"], result_of("run")["stopped_early"]) == (steps, True)
    with pytest.raises(ReprotrainError, match="in loss"):
        cls().stop()


def test_validation_does_not_stop_a_run_through_the_loss():
    def loss(self, model, batch):
        if not model.training:
            self.stop()
        return Fixed.loss(self, model, batch)

    assert fixed_with(loss=loss)(ewc_lambda=1, ewc_examples=2).fit()["step"] == 12


def test_a_run_says_where_it_is():
    def on_epoch_end(self, model, metrics):
        (self.run_dir / "note").write_text("here")

    trainer = fixed_with(on_epoch_end=on_epoch_end)(None)
    assert trainer.fit()["run_dir"] == str(trainer.run_dir)
    assert trainer.run_dir.parent.name == "runs" and (trainer.run_dir / "note").exists()
    trainer.run_dir = "one's own"
    assert trainer.run_dir == "one's own"


# Data


class InTurn(torch_data.Sampler):
    """Counts the passes by itself."""

    passes = 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, self.passes + 20))


def doubled(examples):
    return [2 * column for column in torch_data.default_collate(examples)]


def test_a_loader_gives_the_batches_that_iterating_it_would():
    def loader():
        return DataLoader(ROWS, 6, sampler=InTurn(), drop_last=True, collate_fn=doubled)

    def loss(self, model, batch):
        self.log("x", batch[0].mean())
        return Fixed.loss(self, model, batch)

    cls = fixed_with(train_data=lambda self: loader(), loss=loss)
    resumes(cls, shards=2, procs=2)
    plain = loader()
    expected = [torch.cat([x for x, _ in plain]).mean().item() for _ in range(3)]
    assert [epoch.metrics["x"] for epoch in cls(shards=2)] == pytest.approx(expected, abs=1e-6)


def test_a_loader_with_workers_and_a_generator_of_its_own_resumes():
    def train_data(self):
        return DataLoader(ROWS, 30, shuffle=True, generator=SEEDED(), num_workers=2)

    resumes(fixed_with(train_data=train_data), workers=1)


def test_a_loader_with_an_iter_of_ones_own_is_refused():
    class Doubling(DataLoader):
        def __iter__(self):
            return ([2 * x, y] for x, y in super().__iter__())

    with pytest.raises(ReprotrainError, match="__iter__ of yours"):
        fixed_with(train_data=lambda self: Doubling(ROWS, 8))().fit()


class Augmented(torch_data.Dataset):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        x, y = self.examples[index]
        return x + torch.randn(4), y


def thirds(generator):
    return torch.randperm(100, generator=generator).split([60, 20, 20])


SPLITS = {
    "subsets": lambda g: random_split(ROWS, [60, 20, 20], g),
    "of one's own": lambda g: random_split(Augmented(ROWS), [60, 20, 20], g),
    "lists as samplers": lambda g: [
        DataLoader(ROWS, 8, sampler=rows.tolist()) for rows in thirds(g)
    ],
    "tensors": lambda g: [TensorDataset(*ROWS[rows]) for rows in thirds(g)],
    "wrapped": lambda g: [Augmented([ROWS[row] for row in rows]) for rows in thirds(g)],
    "samplers": lambda g: [
        DataLoader(ROWS, 8, sampler=torch_data.SubsetRandomSampler(rows)) for rows in thirds(g)
    ],
}


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_that_our_keys_would_move_is_refused_and_a_seeded_one_is_not(split):
    def split_by(generator):
        def eval_data(self, name):
            torch.rand(())
            return SPLITS[split](generator())[["train", "valid", "test"].index(name)]

        return fixed_with(train_data=lambda self: self.eval_data("train"), eval_data=eval_data)

    with pytest.raises(ReprotrainError, match="are in the training data too"):
        split_by(lambda: torch.default_generator)().fit()
    assert split_by(SEEDED)(max_steps=1).fit()["step"] == 1


def test_twins_that_the_data_has_anyway_are_let_pass():
    def drawn(self, split=None):
        return TensorDataset(torch.randint(2, (40, 4)).float(), torch.ones(40, 1))

    assert fixed_with(train_data=drawn, eval_data=drawn)(max_steps=1).fit()["step"] == 1


@pytest.mark.parametrize("is_shuffled_last", [False, True])
def test_a_streams_split_stays_and_a_shuffle_after_it_goes_on(is_shuffled_last):
    def stream():
        table = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4)
        shuffled = table.shuffle(0, buffer_size=16).skip(8).map(dict)
        return table.skip(8).shuffle(0, buffer_size=16) if is_shuffled_last else shuffled

    def loss(self, model, batch):
        print(*batch["x"].tolist())
        return model(POINTS).mean()

    cls = fixed_with(
        train_data=lambda self: stream(), loss=loss, eval_data=lambda self, split: None
    )
    passes = Child(lambda: cls(batch_size=32).fit()).ok().out.splitlines()
    assert all({*map(int, each.split())} == {row["x"] for row in stream()} for each in passes)
    assert len(set(passes)) == (3 if is_shuffled_last else 1)


def test_data_may_be_changed_in_place_and_not_replaced():
    class Relabelling(Fixed):
        def train_data(self):
            self.labels = torch.zeros(24, 1)
            return Augmented(TensorDataset(POINTS[:24], self.labels))

        def on_epoch_start(self, model):
            self.labels[:] = self.epoch

        def loss(self, model, batch):
            self.log("label", batch[1].mean())
            return super().loss(model, batch)

    class Replacing(Relabelling):
        def on_epoch_start(self, model):
            self.labels = self.labels + 1

    assert [epoch.metrics["label"] for epoch in Relabelling()] == [1, 2, 3]
    with pytest.raises(ReprotrainError, match=r"self\.labels\[:\] = new"):
        Replacing("other").fit()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_generator_without_a_seed_is_refused(seed):
    def prepare(self):
        self.noise = {"bias": np.random.default_rng(seed)}

    def on_step_end(self, model, metrics):
        model[2].bias.data += self.noise["bias"].normal()

    cls = fixed_with(prepare=prepare, on_step_end=on_step_end)
    if seed is None:
        with pytest.raises(ReprotrainError, match=r"self\.noise.*no seed"):
            cls().fit()
    else:
        resumes(cls)
