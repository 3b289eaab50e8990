"""What the last release computed, and what it offered, must hold in every later one.

The records in released/edition-1 were made with `trainer.portable`, so they are valid on every
x86-64 CPU with AVX2, under one version of torch. `make released` compares on any other platform.
"""

import json
import platform
import shutil
from pathlib import Path

import interface
import programs
import pytest
import record
import torch
from processes import Child, cli
from toys import Toy

import reprotrain

RELEASED = Path(__file__).parent / "released"
RECORDS = RELEASED / "edition-1"
CHANGED = programs.CORRECTED + programs.TUNED
INTERFACE = json.loads((RELEASED / "interface.json").read_text())

on_the_recorded_platform = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64")
    or not torch.__version__.startswith("2.13.0"),
    reason="the records are of torch 2.13.0 on x86-64 Linux",
)


def differences_after_training(name, *settings, plant=lambda: None):
    def train():
        plant()
        return programs.train(name, "trainer.portable=true", *settings)

    shutil.copytree(RELEASED / "data", "data")
    said = Child(train).ok().err
    (run,) = Path("runs").iterdir()
    return record.differences(run, RECORDS / name), said


@on_the_recorded_platform
@pytest.mark.parametrize("name", [n for n in programs.NAMES if n not in CHANGED])
def test_a_new_run_has_the_released_bits(name):
    assert differences_after_training(name)[0] == []


@on_the_recorded_platform
@pytest.mark.parametrize("name", CHANGED)
def test_a_corrected_or_tuned_program_has_them_in_edition_1_and_a_folder_of_its_own(name):
    assert differences_after_training(name, "trainer.edition=1")[0] == ["the default folder's name"]


@on_the_recorded_platform
@pytest.mark.parametrize("name", programs.NAMES)
def test_a_run_that_the_release_was_killed_in_goes_on_to_its_bits(name):
    shutil.copytree(RECORDS / name / "runs", "runs")
    differences, said = differences_after_training(name)
    assert differences == [] and f"Resuming from step {programs.KILLED_AT[name]} " in said
    warnings = [line for line in said.splitlines() if "warning" in line]
    ties = [line for line in warnings if "cannot tell step 3 from step 6" in line]
    assert len(ties) == (name in ("nmt_brnn", "textcat", "ranker", "tagger"))  # at this size
    assert (warnings != ties) == (name in programs.CORRECTED)


@on_the_recorded_platform
def test_a_fork_at_a_step_that_the_release_did_not_store_has_its_bits():
    shutil.copytree(RELEASED / "data", "data")
    shutil.copytree(next((RECORDS / "two_tasks/runs").iterdir()), "old")
    cli("fork", "old", "--step", 2, "run.dir=new").ok()
    assert (
        Path("new/journal.jsonl").read_text() == (RECORDS / "two_tasks/journal.jsonl").read_text()
    )


def shift_the_keys():
    from reprotrain.determinism import keys

    seeds = keys.seeds
    keys.seeds = lambda seed, purpose, counter: seeds(seed, purpose, counter + 1)


def add_shards_from_the_left():
    from reprotrain.parallel import tree_sum

    def fold(span, node, add):
        leaves = [leaf for n in range(*span) if (leaf := node((n, n + 1))) is not None]
        for leaf in leaves[1:]:
            add(leaves[0], leaf)
        return leaves[0] if leaves else None

    tree_sum.fold = fold


@on_the_recorded_platform
@pytest.mark.parametrize("plant", [shift_the_keys, add_shards_from_the_left])
def test_the_lock_sees_a_planted_fault(plant):
    differences, _ = differences_after_training("stateful", plant=plant)
    assert {"result.json: fingerprint", "journal.jsonl"} <= set(differences)


def takes_the_same_calls(released, now):
    """Old parameters keep their places, and new ones are keywords with a default."""
    added = [parameter.split(" ", 2) for parameter in now if parameter not in released]
    optional = all(kind == "keyword_only" and default != "required" for _, kind, default in added)
    return optional and [parameter for parameter in now if parameter in released] == released


def test_released_names_take_the_same_calls():
    now = interface.names()
    broken = {
        name: now.get(name)
        for name, released in INTERFACE["names"].items()
        if name not in now or not takes_the_same_calls(released, now[name])
    }
    assert broken == {}


def test_that_comparison_sees_a_moved_or_a_new_required_parameter():
    a, b = "a positional_or_keyword required", "b positional_or_keyword 1"
    assert takes_the_same_calls([a, b], [a, b, "c keyword_only None"])
    for now in ([b, a], [a], [a, b, "c keyword_only required"], [a, "b positional_or_keyword 2"]):
        assert not takes_the_same_calls([a, b], now)


def test_trainer_has_no_new_name_that_a_subclass_may_use():
    released = {name.partition(".")[2] for name in INTERFACE["names"] if name[:8] == "Trainer."}
    names = {*vars(reprotrain.Trainer), *vars(Toy())} - {"config"}
    assert {name for name in names if not name.startswith(("__", "_reprotrain_"))} - released == {
        "listen"  # which nothing of ours looks up on a trainer
    }


@pytest.mark.parametrize("own", [lambda self, *arguments: 1 / 0, "a setting"])
def test_a_subclass_keeps_its_own_listen(own):
    cls = type("Listens", (Toy,), {"listen": own})
    cls(run={"loggers": ["tensorboard"]}).fit()
    forked = reprotrain.fork("run", 4, factory=cls, lr=0.01)
    assert forked["step"] == 12 and vars(cls)["listen"] is own


def test_released_commands_and_settings_remain():
    now = interface.interface()
    for section in ("commands", "groups"):
        for name, released in INTERFACE[section].items():
            assert set(released) <= set(now[section][name]), name
    for recipe, released in INTERFACE["settings"].items():
        assert {key: now["settings"][recipe].get(key, "gone") for key in released} == released


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: reprotrain.load("run"), "model trainer predict evaluate"),
        (lambda: reprotrain.diff("run", "run"), "same step cause changes"),
        (
            lambda: reprotrain.replay("run", 1),
            "model optimizer fingerprint record fault indices examples texts save",
        ),
    ],
    ids=["load", "diff", "replay"],
)
def test_what_the_functions_return_keeps_its_names(call, names):
    Toy(epochs=1).fit()
    assert set(names.split()) <= set(dir(call()))
