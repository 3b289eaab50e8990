import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from toys import Toy, journal_of, result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.optim.optimizers import Adam


class Tokens(Toy):
    """One batch of rows with 3, 60 and no tokens, and one step of plain SGD."""

    def __init__(self, **settings):
        super().__init__(epochs=1, optimizer={"name": "sgd", "weight_decay": 0.0}, **settings)

    def build_model(self):
        return nn.ModuleDict({"used": nn.Linear(2, 1), "unused": nn.Linear(2, 1)})

    def train_data(self):
        return [torch.arange(2.0 * n).view(n, 2) / 60 for n in (3, 60, 0)]

    def eval_data(self, split):
        return self.train_data()

    def collate(self, examples):
        return torch.cat(examples)

    def counts(self, batch):
        return {"all": len(batch), "large": int((batch[:, 0] > 1).sum())}

    def loss(self, model, batch):
        output = model["used"](batch)
        return {"all": output.square().mean(), "large": output[batch[:, 0] > 1].mean()}

    def update(self, model, optimizer):
        assert model["unused"].weight.grad is None
        optimizer.step()


@pytest.mark.parametrize("shards", [1, 3, 5])
def test_shards_give_the_whole_batchs_gradient(shards):
    trainer = Tokens(shards=shards, loss_weights={"large": 0.5})
    start, end = trainer.iter_train(initial=True)
    model = start.model()
    terms = trainer.loss(model, torch.cat(trainer.train_data()))
    (total := terms["all"] + 0.5 * terms["large"]).backward()
    weight = model["used"].weight
    torch.testing.assert_close(end.model()["used"].weight, weight - 0.02 * weight.grad)
    assert end.metrics["loss"] == pytest.approx(total.item(), rel=1e-5)
    assert end.metrics["large"] == pytest.approx(terms["large"].item(), rel=1e-5)


def test_validation_weighs_each_batch_by_its_count():
    whole, single = (Tokens(run_dir=f"r{n}", eval_batch_size=n).fit() for n in (3, 1))
    assert single["metrics"]["valid"] == pytest.approx(whole["metrics"]["valid"], rel=1e-5)


def test_clipping_bounds_the_update():
    start, end = Tokens(clip_norm=0.01, shards=3).iter_train(initial=True)
    before, after = (nn.utils.parameters_to_vector(e.model().parameters()) for e in (start, end))
    assert (after - before).norm().item() == pytest.approx(0.02 * 0.01, rel=0.01)
    assert journal_of("run")[0]["grad_norm"] > 0.01


class Exploding(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (math.nan if self.step == 5 else 1)


def test_a_nan_loss_stops_the_run_and_its_examples_can_be_seen():
    with pytest.raises(ReprotrainError, match=r"nan at step 6 \(shard 0, examples \d+, ") as caught:
        Exploding().fit()
    assert result_of("run")["checkpoint"] == "checkpoints/step-00000004"
    replayed = reprotrain.replay("run", 6)
    assert ", ".join(map(str, replayed.indices)) in str(caught.value)
    assert "nan" in replayed.fault and len(replayed.examples()) == 6


def test_nan_is_never_the_best():
    class NanFirst(Toy):
        def score(self, outputs):
            return {"loss": math.nan if self.step == 4 else self.step}

    assert NanFirst().fit()["best"]["step"] == 8


def test_bf16_computes_in_bf16():
    class Half(Toy):
        def loss(self, model, batch):
            assert model(batch[0]).dtype == torch.bfloat16
            return super().loss(model, batch)

    first, _, last = Half(precision="bf16")
    assert last.metrics["loss"] < first.metrics["loss"]


@pytest.mark.parametrize(("sparse", "decay"), [(True, 0.0), (False, 0.0), (False, 0.1)])
def test_our_adam_is_torchs(sparse, decay):
    ours, plain = (
        nn.Embedding.from_pretrained(torch.ones(3, 2), False, sparse=s) for s in (sparse, False)
    )
    for table, kind in ((ours, Adam), (plain, torch.optim.Adam)):
        optimizer = kind(
            table.parameters(),
            0.1,
            weight_decay=decay,
            decoupled_weight_decay=bool(decay),
            fused=True,
        )
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([0, 2, 2])).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, plain.weight, rtol=0, atol=1e-6 * sparse)


def test_an_optimizers_hooks_run_once_a_step():
    calls = []

    class Hooked(Toy):
        def build_optimizer(self, model):
            optimizer = super().build_optimizer(model)
            optimizer.register_step_post_hook(lambda *_: calls.append(self.step))
            return optimizer

    torch.optim.Adam([torch.ones(1)])  # which wraps the base class's step too
    assert Hooked(epochs=1).fit()["fingerprint"] == Toy("plain", epochs=1).fit()["fingerprint"]
    assert calls == [0, 1, 2, 3]


def test_a_tensor_data_set_is_indexed_at_once_to_the_same_batches():
    def tensors(self):
        return TensorDataset(torch.arange(88.0).view(4, 22).T / 88, torch.ones(22, 1))

    type("Whole", (Toy,), {"train_data": tensors})().fit()
    type("Listed", (Toy,), {"train_data": lambda self: list(tensors(self))})("listed").fit()
    assert journal_of("run") == journal_of("listed")


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_so_is_a_subset_of_one(kind):
    def subset(self):
        whole = TensorDataset(torch.arange(88.0).view(22, 4) / 88, torch.arange(22.0)[:, None])
        return torch.utils.data.Subset(whole, kind([20, 3, -1, 3, 7, 0, 11, 12]))

    type("Part", (Toy,), {"train_data": subset})().fit()
    type("Listed", (Toy,), {"train_data": lambda self: list(subset(self))})("listed").fit()
    assert journal_of("run") == journal_of("listed")


def test_clip_value_bounds_each_entry_of_the_update():
    moves = []
    for limit in (None, 0.01):
        start, end = Tokens(run_dir=str(limit), clip_value=limit, shards=3).iter_train(initial=True)
        before, after = (
            nn.utils.parameters_to_vector(e.model().parameters()) for e in (start, end)
        )
        moves.append((before - after).detach() / 0.02)
    assert moves[0].abs().max() > 0.1
    torch.testing.assert_close(moves[1], moves[0].clamp(-0.01, 0.01), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"maximize": True},
        {"foreach": True},
        {},
        {"fused": True, "decoupled_weight_decay": True},
        {"fused": True, "amsgrad": True, "maximize": True},
    ],
)
def test_our_adam_takes_a_closure_and_torchs_options(options):
    results = []
    for kind in (Adam, torch.optim.Adam):
        weight = nn.Parameter(torch.tensor([1.0, -2.0]))
        optimizer = kind([weight], 0.5, weight_decay=0.1, **options)

        def closure(weight=weight):
            weight.grad = None
            (loss := weight.square().sum()).backward()
            return loss

        losses = [optimizer.step(closure).item() for _ in range(4)]
        results.append((losses, weight.detach(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "example",
    [
        (torch.ones(2), torch.tensor(1)),
        (torch.ones(2), 1),
        [torch.ones(1)],
        {"x": torch.ones(1)},
        (),
    ],
)
def test_the_default_batch_is_torchs(example):
    ours, torchs = Toy().collate([example] * 3), torch.utils.data.default_collate([example] * 3)
    assert type(ours) is type(torchs)
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)
