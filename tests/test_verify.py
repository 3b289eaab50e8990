import contextlib
from pathlib import Path

import pytest
from planted import (
    Clocked,
    Counting,
    InPlace,
    NoisyBackward,
    Private,
    SetVocabulary,
    Unseeded,
    with_data,
    with_layer,
)
from test_checkpoints import flip
from tiny_recipes import RECIPES, tiny
from toys import Toy, contents

import reprotrain
from reprotrain.cli.compose import compose
from reprotrain.cli.main import _dispatch
from reprotrain.commands.verify import api


@pytest.fixture(scope="module", autouse=True)
def shared_interpreters(tmp_path_factory):
    """Start the two interpreters once. Each job still has a process of its own."""
    with api._interpreters() as started, pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "_interpreters", lambda: contextlib.nullcontext(started))
        yield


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
            ["model.1.calls is changed and read within a step", "Register that with a merge"],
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
            ["model.1.generator is changed and read", "draw from torch's global generator"],
        ),
    ],
    ids=["rng", "in place", "set", "counter", "clock", "backward", "generator"],
)
def test_a_planted_fault_is_caught_and_named(trainer, words):
    with pytest.raises(AssertionError) as caught:
        reprotrain.assert_reproducible(trainer, steps=3)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipe_raises_a_false_alarm(recipe):
    verdict = reprotrain.verify(compose([*tiny(recipe), "trainer.shards=2"]).trainer, steps=3)
    assert [check.held for check in verdict.checks] == [True] * 8 and not verdict.notes, verdict
    assert not Path("runs").exists()


def test_a_stored_run_is_proved_and_not_changed(capsys):
    Toy(tasks=["a", "b"], epochs=2, ewc_lambda=1.0, keep_checkpoints=2).fit()
    before = contents("run")
    assert reprotrain.verify("run", steps=2).ok
    assert _dispatch(["verify", "run", "--all"]) == 0
    assert "steps 1 to 16, from the seed  held" in capsys.readouterr().out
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
