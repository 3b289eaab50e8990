"""Rehearsal adds examples of finished tasks to each batch, each under its own task."""

import collections
import signal

import pytest
import torch
from processes import Child
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, default_collate
from toys import Toy, fit_until, journal_of, sliced_outcome

import reprotrain
from reprotrain import ReprotrainError

SIZES = {"a": 2, "b": 12, "c": 12}
SIGNS = {"a": 1, "b": -1, "c": 2}


class Tasks(Toy):
    """An example's first two inputs tell its task and its number."""

    def __init__(self, run_dir="run", **settings):
        usual = {"tasks": [*SIZES], "epochs": 2, "rehearsal": 7, "optimizer": {"name": "sgd"}}
        super().__init__(run_dir, **usual | settings)

    def build_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def train_data(self):
        task, numbers = [*SIZES].index(self.task), range(SIZES[self.task])
        return [(torch.tensor([task, n / 8, 1, -1]), self.target(n)) for n in numbers]

    def target(self, number):
        return SIGNS[self.task] * torch.tensor([number / 8])

    def eval_data(self, split):
        return None


class SignedInCollate(Tasks):
    def target(self, number):
        return torch.tensor([number / 8])

    def collate(self, examples):
        inputs, targets = default_collate(examples)
        return inputs, SIGNS[self.task] * targets


class SignedInLoss(Tasks):
    def target(self, number):
        return torch.tensor([number / 8])

    def loss(self, model, batch):
        return super().loss(model, (batch[0], SIGNS[self.task] * batch[1]))


class SignedByALoader(SignedInLoss):
    loss = Toy.loss

    def train_data(self):
        def signed(examples, sign=SIGNS[self.task]):
            inputs, targets = default_collate(examples)
            return inputs, sign * targets

        return DataLoader(super().train_data(), 6, collate_fn=signed)


class Streamed(Tasks):
    def train_data(self):
        return iter(super().train_data())


def examples_of(cls):
    """Each step's examples, as pairs of a task and a number."""
    seen = []

    class Telling(cls):
        def loss(self, model, batch):
            seen.append((self.step, [(int(x[0]), int(8 * x[1])) for x in batch[0]]))
            return super().loss(model, batch)

    trainer, steps = Telling("told"), collections.defaultdict(list)
    trainer.ignore("seen")
    trainer.fit()
    for step, pairs in seen:
        steps[step] += pairs
    return [*steps.values()]


@pytest.mark.parametrize("cls", [Tasks, SignedInCollate, Streamed])
def test_each_batch_gains_as_many_kept_examples_as_it_has(cls):
    steps = examples_of(cls)
    assert [len(pairs) for pairs in steps] == [2] * 2 + [12] * 8
    assert all(sum(task == 1 for task, _ in pairs) == 6 for pairs in steps[2:6])
    kept = {pair for pairs in steps[6:] for pair in pairs if pair[0] < 2}
    assert collections.Counter(task for task, _ in kept) == {0: 2, 1: 5}


@pytest.mark.parametrize("cls", [Tasks, SignedInCollate, SignedInLoss, SignedByALoader, Streamed])
@pytest.mark.parametrize("shards", [1, 4])
def test_it_computes_what_the_plain_loop_does_on_those_examples(cls, shards):
    trainer = cls(shards=shards)
    trainer.fit()
    model, losses = trainer.build_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for pairs in examples_of(cls):
        inputs = torch.tensor([[task, n / 8, 1, -1] for task, n in pairs])
        targets = torch.tensor([[[*SIGNS.values()][task] * n / 8] for task, n in pairs])
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    assert [line["loss"] for line in journal_of("run")] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(
    ("cls", "later"),
    [
        (Tasks, {"workers": 2}),
        (SignedInCollate, {"workers": 2}),
        (SignedInLoss, {"fsdp": True}),
        (Streamed, {}),
    ],
)
def test_processes_and_a_kill_change_no_bit(cls, later):
    usual = {"shards": 3, "ewc_lambda": 0.5}
    Child(lambda: cls("reference", **usual).fit()).ok()
    killed = Child(lambda: fit_until(cls(procs=3, checkpoint_every=1, **usual), 8))
    assert killed.wait().code == -signal.SIGKILL, killed.err
    said = Child(lambda: cls(procs=2, **usual | later).fit()).ok().err
    assert "Resuming from step 7" in said and "warning" not in said
    assert sliced_outcome("run") == sliced_outcome("reference")


@pytest.mark.parametrize("cls", [Tasks, SignedInCollate])
def test_a_replay_shows_the_old_examples_after_the_new(cls):
    cls(shards=2).fit()
    replayed = reprotrain.replay("run", 7, factory=lambda: cls(shards=2))
    pairs = [(int(x[0]), int(8 * x[1])) for x, _ in replayed.examples()]
    assert pairs[:6] == [(2, index) for index in replayed.indices]
    assert sorted(pairs) == sorted(examples_of(cls)[6])


def test_what_a_sampler_holds_out_is_not_kept():
    class Sampled(Tasks):
        def train_data(self):
            return DataLoader(super().train_data(), 2, sampler=SubsetRandomSampler([0, 1]))

    assert {number for pairs in examples_of(Sampled) for _, number in pairs} == {0, 1}


def test_batch_norm_is_refused_at_once_if_it_would_see_each_task_alone():
    def with_a_norm(cls):
        class Normed(cls):
            def build_model(self):
                return nn.Sequential(nn.BatchNorm1d(4), super().build_model())

        return Normed(cls.__name__)

    with pytest.raises(ReprotrainError, match="BatchNorm would see"):
        with_a_norm(SignedInLoss).fit()
    assert with_a_norm(Tasks).fit()["step"] == 10


def test_one_task_is_refused():
    with pytest.raises(ReprotrainError, match=r"two or more trainer\.tasks"):
        Tasks(tasks=["a"]).fit()
