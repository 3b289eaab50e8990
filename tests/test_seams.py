"""The seams of the core, each used as a later feature would use it."""

import itertools
import os
import random
import signal
from pathlib import Path

import pytest
import torch
from processes import Child, steps_made, wait_for
from test_checkpoints import Held
from toys import Noisy, Toy, fit_until, journal_of, outcome, result_of

import reprotrain
from reprotrain.state.state import Extension
from reprotrain.storage.snapshot import Encoded
from reprotrain.training import parts


def test_a_listener_hears_each_event_once_on_one_process_and_no_replay():
    def train():
        trainer = Toy(shards=2, procs=2, epochs=1, batch_size=11, ewc_lambda=1)
        trainer.listen(lambda event: print(type(event).__name__, flush=True))
        for epoch in trainer:
            epoch.model()
            reprotrain.replay("run", 2)

    heard = Child(train).ok().out.split()
    assert heard == ["Started", "Stepped", "Stepped", "Validated", "EpochEnded", "Finished"]


class Averaged(Extension):
    """A running mean of one bias, with a penalty. It is for runs with a seed of 5."""

    name = "averaged"

    @classmethod
    def is_used(cls, trainer):
        return trainer.config.seed == 5

    def begin_task(self, state):
        self.mean = state.model[0].bias.detach().clone()

    def after_update(self, state):
        self.mean.lerp_(state.model[0].bias.detach(), 0.5)

    def penalty(self, state):
        return lambda: self.mean.square().sum().item()

    def read(self, state):
        return Encoded.of({"mean": self.mean}, self.name)

    def load(self, state, checkpoint):
        self.mean = checkpoint.part(self.name)["mean"]


def with_the_part(train):
    parts.PARTS.append(Averaged)
    train()


def test_a_new_part_needs_only_its_row_in_the_table():
    Child(with_the_part, lambda: Toy("reference", seed=5).fit()).ok()
    killed = Child(with_the_part, lambda: fit_until(Toy(seed=5, checkpoint_every=1), 7)).wait()
    assert killed.code == -signal.SIGKILL
    Child(with_the_part, lambda: Toy(seed=5).fit()).ok()
    assert outcome("run") == outcome("reference")
    assert len({record["metrics"]["averaged"] for record in journal_of("run")}) == 12
    assert result_of("run")["fingerprint"] != Toy("plain", seed=5).fit()["fingerprint"]


def test_a_run_that_does_not_use_a_new_part_keeps_its_bits():
    Toy("reference").fit()
    Toy(epochs=1).fit()
    Child(with_the_part, lambda: Toy().fit()).ok()
    assert outcome("run") == outcome("reference")


class Jittery(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate * (1 + random.random()) for rate in self.base_lrs]


class DrawsEverywhere(Toy):
    """In a merge, an optimizer's hook, a schedule and the derived metrics."""

    interval = "step"

    def build_model(self):
        def merge(start, states):
            return {"level": sum(state["level"] for state in states) * torch.rand(()).item() / 3}

        self.held = self.register("held", {"level": 1.0}, merge=merge)
        return super().build_model()

    def loss(self, model, batch):
        self.held["level"] += 1
        return super().loss(model, batch) * self.held["level"]

    def build_optimizer(self, model):
        def add_noise(*_):
            model[0].bias.grad.add_(torch.randn(8))

        optimizer = super().build_optimizer(model)
        optimizer.register_step_pre_hook(add_noise)
        return optimizer

    def build_scheduler(self, optimizer, steps):
        return Jittery(optimizer), self.interval

    def derived_metrics(self, metrics):
        return {"draw": random.random()}


@pytest.mark.parametrize("interval", ["step", "epoch", "validation"])
def test_no_call_draws_from_what_its_process_happened_to_leave(interval):
    def train(run, **settings):
        trainer = DrawsEverywhere(run, shards=3, batch_size=7, eval_batch_size=2, **settings)
        trainer.interval = interval
        trainer.fit()

    Child(train, "one").ok()
    Child(lambda: train("three", procs=3, workers=1, checkpoint_every=1, log_every=1)).ok()
    assert outcome("three") == outcome("one")


def test_each_method_sees_the_counters_of_its_own_call():
    seen = {}

    def noting(name):
        def method(self, *arguments):
            seen.setdefault(name, []).append((self.step, self.epoch, self.task))
            return getattr(Toy, name)(self, *arguments)

        return method

    names = "train_data build_model batches update on_epoch_start on_step_end on_epoch_end score"
    cls = type("Noting", (Toy,), {name: noting(name) for name in names.split()})
    trainer = cls(tasks=["a", "b"], epochs=1, batch_size=11)
    assert [(trainer.step, trainer.epoch, trainer.task) for _ in trainer] == [
        (2, 1, "a"),
        (4, 2, "b"),
    ]
    assert seen["train_data"] == [(0, 0, "a"), (0, 0, "b")]
    assert seen["build_model"] == [(0, 0, "a"), (2, 1, "b")]
    assert seen["on_epoch_start"] == [(0, 1, "a"), (2, 2, "b")]
    assert seen["update"] == [(0, 1, "a"), (1, 1, "a"), (2, 2, "b"), (3, 2, "b")]
    assert seen["on_step_end"] == [(1, 1, "a"), (2, 1, "a"), (3, 2, "b"), (4, 2, "b")]
    assert seen["on_epoch_end"] == [(2, 1, "a"), (4, 2, "b")]
    assert set(seen["score"]) == {(2, 1, "a"), (4, 2, "a"), (4, 2, "b")}


class OwnOrder(Toy):
    def batches(self, data, epoch):
        sizes = itertools.accumulate(itertools.cycle([2, 2 + epoch]), initial=0)
        borders = list(itertools.takewhile(lambda border: border <= len(data), sizes))
        order = torch.randperm(len(data))
        return (order[a:b] for a, b in itertools.pairwise(borders))


def test_a_trainers_own_batches_resume_at_the_one_after_the_last_trained_on():
    settings = {"steps_per_epoch": 7, "schedule": {"name": "linear"}}
    OwnOrder("reference", **settings).fit()
    Child(lambda: fit_until(OwnOrder(checkpoint_every=1, workers=2, **settings), 11)).wait()
    OwnOrder(**settings).fit()
    assert outcome("run") == outcome("reference")
    assert [len(reprotrain.replay("run", step).indices) for step in (1, 2, 10, 11)] == [2, 3, 2, 4]


class AsksItsWorker(Noisy):
    def __getitem__(self, index):
        if info := torch.utils.data.get_worker_info():
            torch.manual_seed(info.seed)
        return super().__getitem__(index)


def test_a_data_set_that_seeds_itself_in_workers_gives_the_same_bits():
    cls = type("Asking", (Toy,), {"train_data": lambda self: AsksItsWorker(22)})
    for workers in (0, 2):
        Child(lambda n: cls(f"run{n}", workers=n).fit(), workers).ok()
    assert outcome("run2") == outcome("run0")


def test_a_dead_worker_ends_the_run_and_leaves_no_other():
    Path("hold").touch()
    child = Child(lambda: Held(workers=2, steps_per_epoch=40).fit())
    wait_for(lambda: steps_made("run") == 5)
    os.kill(max(set(child.group()) - {child.pid}), signal.SIGKILL)
    Path("hold").unlink()
    assert child.wait().code != 0 and "A loader worker died" in child.err
    wait_for(lambda: not child.group())


def test_the_store_that_nccl_would_meet_through_lasts_as_long_as_the_run():
    class Meeting(Toy):
        def on_epoch_end(self, model, metrics):
            store = next(iter(torch.distributed.distributed_c10d._world.pg_map.values()))[1]
            store.set(f"step {self.step}", "made")

    Child(lambda: Meeting(shards=2, procs=2, epochs=1).fit()).ok()
