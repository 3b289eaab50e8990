"""Phases, closures, whole-batch losses and averaged weights: each against plain PyTorch."""

import signal
from dataclasses import dataclass

import pytest
import torch
from processes import Child
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from toys import Toy, fit_until, journal_of, outcome

import reprotrain
from reprotrain import Config, ReprotrainError, WholeBatch, order
from reprotrain.config import TrainerConfig

X = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True).sin()


class Steady(Toy):
    """It draws nothing while it trains, so a plain loop can follow it."""

    def build_model(self):
        parts = {name: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for name in "ab"}
        return nn.ModuleDict(parts)

    def train_data(self):
        return TensorDataset(X, Y)

    def eval_data(self, split):
        return self.train_data()

    def loss(self, model, batch):
        return F.mse_loss((model.a(batch[0]) * model.b(batch[0])).sum(1, keepdim=True), batch[1])


def trained(cls, **settings):
    """The untrained model, the last epoch, and the batches."""
    first, *_, last = cls(epochs=2, **settings).iter_train(initial=True)
    batches = [(X[rows], Y[rows]) for epoch in (1, 2) for rows in order.shuffled(22, 6, 0, epoch)]
    return first.model().train(), last, batches


def assert_same_weights(model, epoch, tolerance=1e-5):
    stored = load_file(epoch.checkpoint / "model.safetensors")
    assert_close(stored, dict(model.state_dict()), atol=tolerance, rtol=tolerance)


def norm_of(parameters):
    return torch.cat([p.grad.flatten() for p in parameters]).norm().item()


class Adversaries(Steady):
    def build_optimizer(self, model):
        critic = torch.optim.SGD(model.b.parameters(), 0.1, 0.9)
        return {"critic": critic, "maker": torch.optim.Adam(model.a.parameters(), 0.01)}

    def build_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def phases(self):
        return ["critic", "critic", "maker"]

    def loss(self, model, batch, phase):
        made = model.b(model.a(batch[0])).mean()
        return -made if phase == "maker" else made - model.b(batch[0]).mean()


@pytest.mark.parametrize("shards", [1, 3])
def test_phases_are_a_plain_loops_steps_each_with_its_own_clipping_and_schedule(shards):
    model, last, batches = trained(Adversaries, shards=shards, clip_norm=0.4)
    plain = Adversaries()
    optimizers = plain.build_optimizer(model)
    schedules = [plain.build_scheduler(each, 8) for each in optimizers.values()]
    for batch, record in zip(batches, journal_of("run"), strict=True):
        losses, norms = {"critic": [], "maker": []}, {}
        for phase in plain.phases():
            model.zero_grad()
            (loss := plain.loss(model, batch, phase)).backward()
            own = optimizers[phase].param_groups[0]["params"]
            norms[phase] = nn.utils.clip_grad_norm_(own, 0.4).item()
            optimizers[phase].step()
            losses[phase].append(loss.item())
        for schedule in schedules:
            schedule.step()
        means = {phase: sum(each) / len(each) for phase, each in losses.items()}
        assert record["metrics"] == pytest.approx(means, abs=1e-5)
        assert record["grad_norm"] == pytest.approx(sum(n * n for n in norms.values()) ** 0.5, 1e-4)
    assert_same_weights(model, last)
    assert last.optimizer(last.model())["critic"].param_groups[0]["lr"] == 0.025
    assert {"valid/critic", "valid/maker", "valid/loss"} <= last.metrics.keys()


def test_each_phase_draws_its_own_numbers():
    draws = []

    class Drawing(Adversaries):
        def loss(self, model, batch, phase):
            draws.append(torch.rand(()).item())
            return super().loss(model, batch, phase)

    Drawing(max_steps=2).fit()
    assert len({*draws[:6]}) == 6


class QuasiNewton(Steady):
    def build_optimizer(self, model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.parametrize("shards", [1, 3])
def test_a_closure_is_the_plain_one(shards):
    model, last, batches = trained(QuasiNewton, shards=shards, max_steps=3)
    optimizer = QuasiNewton().build_optimizer(model)
    for batch, record in zip(batches, journal_of("run"), strict=False):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := QuasiNewton().loss(model, batch)).backward()
            return loss

        assert record["loss"] == pytest.approx(closure().item(), 1e-3)
        assert record["grad_norm"] == pytest.approx(norm_of(model.parameters()), 1e-3)
        optimizer.step(closure)
    assert_same_weights(model, last, 1e-3)


class Contrastive(Steady):
    def build_model(self):
        model = super().build_model()
        model.scale, model.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(4))
        return model

    def loss(self, model, batch):
        def contrast(a, b, scale):
            logits = (a + model.shift) @ b.T * scale
            return {
                "rows": F.cross_entropy(logits, torch.arange(len(a))),
                "size": a.square().mean(),
            }

        return WholeBatch(contrast, model.a(batch[0]), model.b(batch[0]), model.scale)


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_a_whole_batch_has_the_loss_and_gradient_of_one_pass(shards):
    settings = {"shards": shards, "optimizer": {"name": "sgd"}, "loss_weights": {"size": 0.5}}
    model, last, batches = trained(Contrastive, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for batch, record in zip(batches, journal_of("run"), strict=True):
        whole = Contrastive().loss(model, batch)
        terms = whole.function(*whole.tensors)
        optimizer.zero_grad()
        (loss := terms["rows"] + 0.5 * terms["size"]).backward()
        found = loss.item(), norm_of(model.parameters())
        assert (record["loss"], record["grad_norm"]) == pytest.approx(found, 1e-5)
        optimizer.step()
    assert_same_weights(model, last)


def test_averaged_weights_are_torchs_and_are_what_is_scored_and_shipped():
    settings = {"ema_decay": 0.8, "optimizer": {"name": "sgd"}}
    model, last, batches = trained(Steady, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    average.update_parameters(model)
    for batch in batches:
        optimizer.zero_grad()
        Steady().loss(model, batch).backward()
        optimizer.step()
        average.update_parameters(model)
    assert_same_weights(model, last)
    wanted, loss = dict(average.module.state_dict()), Steady().loss(average.module, (X, Y)).item()
    result = Steady(epochs=2, **settings).fit()
    assert result["best"]["step"] == 8
    assert [result["metrics"][s]["loss"] for s in ("valid", "test")] == pytest.approx([loss] * 2)
    small = reprotrain.export("run", "small")
    assert_close(load_file(small / "model.safetensors"), wanted)
    for each in last.model(), reprotrain.load("run").model, reprotrain.load(small).model:
        assert_close(dict(each.state_dict()), wanted)


def test_a_growing_average_gives_the_newest_weights_ten_over_the_steps_and_resumes():
    settings = {"ema_decay": "growing", "optimizer": {"name": "sgd"}, "epochs": 5}
    [first, *_, last] = Steady("whole", **settings).iter_train(initial=True)
    model, mean, steps = first.model(), 0.0, 0
    optimizer, trainer = torch.optim.SGD(model.parameters(), 0.02), Steady(**settings)
    for epoch in range(1, 6):
        for rows in trainer.batches(X, epoch):
            optimizer.zero_grad()
            trainer.loss(model, (X[list(rows)], Y[list(rows)])).backward()
            optimizer.step()
            steps += 1
            raw = nn.utils.parameters_to_vector(model.parameters()).detach()
            mean += (raw - mean) * min(1, 10 / steps)
    assert steps > 15 and not torch.allclose(mean, raw, atol=1e-4)
    assert_close(nn.utils.parameters_to_vector(last.model().parameters()), mean)
    Steady("parts", **settings | {"epochs": 3}).fit()
    assert Steady("parts", **settings).fit()["fingerprint"] == last.fingerprint


def noisy(cls):
    class Noisy(cls):
        def build_model(self):
            model = super().build_model()
            model.a.insert(1, nn.Dropout(0.3))
            model.b.insert(1, nn.BatchNorm1d(8))
            return model

    return Noisy


@pytest.mark.parametrize(
    ("cls", "more"),
    [
        (Adversaries, {"ema_decay": 0.9, "precision": "fp16"}),
        (QuasiNewton, {}),
        (Contrastive, {"tasks": ["a", "b"], "epochs": 1, "ema_decay": 0.9, "ewc_lambda": 1.0}),
    ],
)
def test_each_keeps_its_bits_over_a_kill_processes_and_workers(cls, more):
    def make(run="run", **settings):
        return noisy(cls)(run, shards=2, **more, **settings)

    make("reference").fit()
    killed = Child(lambda: fit_until(make(checkpoint_every=1, workers=1), 7)).wait()
    assert killed.code == -signal.SIGKILL, killed.err
    said = Child(lambda: make(procs=2).fit()).ok().err
    assert "Resuming from step 6" in said and "warning" not in said and "replayed" not in said
    assert outcome("run") == outcome("reference")
    assert reprotrain.replay("run", 6, factory=make).record == journal_of("run")[5]
    assert reprotrain.verify("run", factory=make).ok


def test_a_parameter_with_rows_reaches_a_whole_batchs_function_once():
    class Prototypes(Steady):
        def loss(self, model, batch):
            self.last_rows = len(batch[0])  # kept, but never read
            rows, labels = model.a(batch[0]), (batch[1][:, 0] > 0).long()
            return WholeBatch(self.classify, rows, labels, model.b[0].weight)

        def classify(self, rows, labels, prototypes):
            return F.cross_entropy(rows @ prototypes.T, labels)

    for shards in 1, 3:
        Prototypes(str(shards), shards=shards, epochs=1).fit()
    for one, three in zip(journal_of("1"), journal_of("3"), strict=True):
        for name in "loss", "grad_norm":
            assert one[name] == pytest.approx(three[name], 1e-4)


class Thawing(Adversaries):
    def build_optimizer(self, model):
        first = {"critic": model.b, "maker": model.a[2]}
        return {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in first.items()}

    def update(self, model, optimizer):
        optimizer.step()
        if self.step == 0 and optimizer.param_groups[0]["params"][0] is model.a[2].weight:
            optimizer.add_param_group({"params": model.a[0].parameters()})


def test_parameters_given_to_a_phases_optimizer_count_from_the_next_step():
    Thawing("reference").fit()
    Child(lambda: fit_until(Thawing(checkpoint_every=1), 3)).wait()
    Thawing().fit()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("cls", [Adversaries, QuasiNewton])
def test_each_call_of_a_step_gets_the_batch_as_it_was_loaded(cls):
    def halving(half):
        class Halving(cls):
            def loss(self, model, batch, *phase):
                return super().loss(model, (half(batch[0], 0.5), batch[1]), *phase)

        return Halving(half.__name__, epochs=1).fit()["fingerprint"]

    assert halving(torch.Tensor.mul_) == halving(torch.Tensor.mul)


def test_an_export_of_averaged_weights_is_another_parent_than_its_run():
    Steady("parent", ema_decay=0.9).fit()
    reprotrain.export("parent", "small")
    first, second = (Steady(None, init_from=each).fit() for each in ("parent", "small"))
    assert first["fingerprint"] != second["fingerprint"]
    assert second["fingerprint"] == Steady("fresh", init_from="small").fit()["fingerprint"]


def test_what_cannot_work_is_refused_by_name():
    class Misspelt(Adversaries):
        def phases(self):
            return ["critik"]

    class Changing(Contrastive):
        def loss(self, model, batch):
            return super().loss(model, (batch[0].mul_(2), batch[1]))

    class Unphased(Adversaries):
        loss = Steady.loss

    class Logging(Adversaries):
        def loss(self, model, batch, phase):
            self.log(phase, 1.0)

    class Stashing(Adversaries):
        def loss(self, model, batch, phase):
            if phase == "critic":
                self.noise = torch.randn(())
            return super().loss(model, batch, phase) * self.noise

    class Mixing(Steady):
        def loss(self, model, batch):
            self.mix = torch.rand(())
            return WholeBatch(lambda rows: rows.mean() * self.mix, model.a(batch[0]))

    def given(extra):
        class Given(Steady):
            def loss(self, model, batch):
                z = model.a(batch[0])
                return WholeBatch(lambda z, more: z.mean() + more.sum(), z, extra(model, z))

        return Given

    for trainer, said in [
        (Unphased("e"), "batch, phase"),
        (Logging("f"), "'critic' is logged already"),
        (Stashing("g", shards=2), r"leaves self\.noise for a later call"),
        (Mixing("h", shards=2), r"leaves self\.mix for a later call"),
        (given(lambda model, z: z.mean())("i", shards=2), "differs between shards"),
        (given(lambda model, z: model.b[0].weight * 2)("j", shards=2), "each shard gives the same"),
        (Misspelt("a"), "Did you mean 'critic'"),
        (Adversaries("b", ewc_lambda=1), "EWC needs one loss"),
        (QuasiNewton("c", precision="fp16"), "needs a closure"),
        (Changing("d", shards=2), "must not change its batch in place"),
    ]:
        with pytest.raises(ReprotrainError, match=said):
            trainer.fit()


def test_a_setting_of_ours_may_not_be_given_another_type():
    @dataclass(frozen=True)
    class OwnTrainerConfig(TrainerConfig):
        compile: str = "mine"

    @dataclass(frozen=True)
    class InASection(Config):
        trainer: OwnTrainerConfig = OwnTrainerConfig()

    class Clashing(Toy):
        config: InASection

    with pytest.raises(ReprotrainError, match=r"OwnTrainerConfig\.compile must be true or false"):
        Clashing()


def test_a_keyword_that_is_both_the_users_setting_and_ours_means_the_users():
    @dataclass(frozen=True)
    class AtTheTop(Config):
        compile: bool = False
        ema_decay: float = 0.0

    class Own(Toy):
        config: AtTheTop
        phases, phase = 3, "warm-up"  # with one optimizer, nothing asks for the phases

    own = Own("own", compile=True, ema_decay=0.9)
    assert own.config.compile and own.config.trainer == Toy().config.trainer
    assert own.fit()["fingerprint"] == Toy().fit()["fingerprint"]
