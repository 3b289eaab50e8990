"""Faults planted in a sound trainer. Each must be caught, and named."""

import contextlib
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import cli
from test_checkpoints import flip
from tiny_recipes import RECIPES, tiny
from torch import nn
from toys import Noisy, Toy, contents

import reprotrain
from reprotrain.cli.compose import compose
from reprotrain.verifying import api


@pytest.fixture(scope="module", autouse=True)
def shared_interpreters(tmp_path_factory):
    """Start the two interpreters once. Each job still has a process of its own."""
    with api._interpreters() as started, pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "_interpreters", lambda: contextlib.nullcontext(started))
        yield


class Unseeded(Noisy):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().random(), y


class InPlace(Noisy):
    def __getitem__(self, index):
        self.x[index] *= 1.01
        return super().__getitem__(index)


class SetVocabulary(Toy):
    def train_data(self):
        words = "the quick brown fox jumps over a lazy dog".split()
        ids = {word: n for n, word in enumerate(set(words))}
        return [(torch.full((4,), ids[word] / 9), torch.ones(1)) for word in words]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 100)


class Clocked(nn.Module):
    def forward(self, x):
        return x + time.time() % 1


class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(np.random.default_rng().random(1, np.float32))


class NoisyBackward(nn.Module):
    def forward(self, x):
        return Jitter.apply(x)


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.rand(x.shape, generator=self.generator)


def with_data(kind):
    return type("Planted", (Toy,), {"train_data": lambda self: kind(22)})


def with_layer(kind):
    return type(
        "Planted",
        (Toy,),
        {"build_model": lambda self: nn.Sequential(nn.Linear(4, 8), kind(), nn.Linear(8, 1))},
    )


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        (
            with_data(Unseeded),
            ["Unseeded", "x + np.random.default_rng().random()", "unseeded generator"],
        ),
        (with_data(InPlace), ["InPlace", "changed in place (x)"]),
        (SetVocabulary, ["enumerate(set(words))", "sorted()"]),
        (
            with_layer(Counting),
            ["model.1.calls (int)", "self.register", "forward pass of module '1' (Counting)"],
        ),
        (
            with_layer(Clocked),
            ["forward pass of module '1' (Clocked)", "operation add", "reads the clock"],
        ),
        (
            with_layer(NoisyBackward),
            ["backward pass of module '1' (NoisyBackward)", "return gradient *"],
        ),
        (
            with_layer(Private),
            ["model.1.generator (torch.Generator)", "operation rand", "test_verify.py:"],
        ),
    ],
    ids=["rng", "in place", "set", "counter", "clock", "backward", "generator"],
)
def test_a_planted_fault_is_caught_and_named(trainer, words):
    with pytest.raises(AssertionError) as caught:
        reprotrain.assert_reproducible(trainer, steps=4)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipe_raises_a_false_alarm(recipe):
    verdict = reprotrain.verify(compose([*tiny(recipe), "trainer.shards=2"]).trainer, steps=3)
    assert [check.held for check in verdict.checks] == [True] * 8 and not verdict.notes, verdict
    assert not Path("runs").exists()


def test_a_stored_run_is_proved_and_not_changed():
    Toy(tasks=["a", "b"], epochs=2, ewc_lambda=1.0, keep_checkpoints=2).fit()
    before = contents("run")
    assert reprotrain.verify("run", steps=2).ok
    assert "steps 1 to 16, from the seed  held" in cli("verify", "run", "--all").ok().out
    assert contents("run") == before


@pytest.mark.parametrize(
    "file", ["checkpoints/step-00000004/optimizer.safetensors", "journal.jsonl"]
)
def test_a_changed_byte_is_found(file):
    Toy().fit()
    flip(Path("run", file))
    failed = [check for check in reprotrain.verify("run", steps=1).checks if check.held is False]
    assert Path(file).name in str(failed[0])


ClockedRun = with_layer(Clocked)


def test_a_stored_run_that_cannot_be_repeated_names_its_culprit():
    ClockedRun().fit()
    verdict = reprotrain.verify("run", factory=ClockedRun)
    assert (
        not verdict.ok
        and "parts at step 1, in the loss" in str(verdict)
        and "(Clocked)" in verdict.culprits[0]
    )
