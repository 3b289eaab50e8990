"""A result changes only with the number of its arithmetic, and the released interface remains.

The fingerprints are of runs with `trainer.portable`, so they are valid on every x86-64 CPU with
AVX2, under one version of torch.
"""

import json
import os
import platform
import shutil
from pathlib import Path

import fingerprints
import interface
import programs
import pytest
import record
import torch
from processes import Child
from toys import Toy

import reprotrain

FINGERPRINTS = json.loads(fingerprints.FILE.read_text())
INTERFACE = json.loads((record.HERE / "interface.json").read_text())

on_the_recorded_platform = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64")
    or not torch.__version__.startswith("2.13.0"),
    reason="the fingerprints are of torch 2.13.0 on x86-64 Linux",
)


def entry_after_training(name, plant=lambda: None):
    def train():
        os.environ.update(record.PORTABLE)
        plant()
        upgrade = fingerprints.UPGRADES.get(name, [])
        return programs.train(name, "trainer.portable=true", "run.dir=run", *upgrade)

    shutil.copytree(record.HERE / "data", "data")
    Child(train).ok()
    return fingerprints.entry_of(name, Path("run"))


@on_the_recorded_platform
@pytest.mark.parametrize("name", programs.NAMES)
def test_a_program_has_the_result_that_is_stored_for_its_arithmetic(name):
    now = entry_after_training(name)
    if name in FINGERPRINTS and (refusal := fingerprints.refusal(name, FINGERPRINTS[name], now)):
        pytest.fail(refusal)
    assert now == FINGERPRINTS.get(name), f"Record again: {fingerprints.COMMAND}"


def shift_the_keys():
    from reprotrain.determinism import keys

    seeds = keys.seeds
    keys.seeds = lambda seed, purpose, counter: seeds(seed, purpose, counter + 1)


def add_shards_from_the_left():
    from reprotrain.determinism import tree_sum

    def fold(span, node, add):
        leaves = [leaf for n in range(*span) if (leaf := node((n, n + 1))) is not None]
        for leaf in leaves[1:]:
            add(leaves[0], leaf)
        return leaves[0] if leaves else None

    tree_sum.fold = fold


@on_the_recorded_platform
@pytest.mark.parametrize("plant", [shift_the_keys, add_shards_from_the_left])
def test_the_stored_fingerprints_show_a_planted_fault(plant):
    now = entry_after_training("stateful", plant)
    refusal = fingerprints.refusal("stateful", FINGERPRINTS["stateful"], now)
    assert "another fingerprint and journal" in refusal and "raise ARITHMETIC" in refusal


def entry(fingerprint="a", journal="a", **numbers):
    return {"fingerprint": fingerprint, "journal": journal, "arithmetic": numbers}


@pytest.mark.parametrize(
    ("plain", "recipe", "is_recorded"),
    [
        (entry(library=3), entry(library=3, recipe=1), True),
        (entry(library=3), entry("b", library=3, recipe=1), False),
        (entry(journal="b", library=3), entry(library=3, recipe=1), False),
        (entry(library=3), entry("b", library=3, recipe=2), True),
        (entry("b", library=3), entry("b", library=3, recipe=2), False),
        (entry("b", library=4), entry("b", library=4, recipe=1), True),
        (entry("b", library=2), entry("b", library=2, recipe=1), False),
    ],
)
def test_a_changed_result_is_recorded_only_with_a_raised_number(plain, recipe, is_recorded):
    file, new = Path("fingerprints.json"), {"plain": plain, "recipe": recipe}
    old = {"plain": entry(library=3), "recipe": entry(library=3, recipe=1)}
    fingerprints.save(old, file)
    if is_recorded:
        fingerprints.save(new, file)
    else:
        with pytest.raises(SystemExit, match="ARITHMETIC"):
            fingerprints.save(new, file)
    assert json.loads(file.read_text()) == (new if is_recorded else old)


def takes_the_same_calls(released, now):
    """Old parameters keep their places and defaults, and new ones have a default."""
    placed = [parameter for parameter in released if "positional" in parameter.split()[1]]
    old, new = (
        {name: default for name, _, default in (each.split(" ", 2) for each in parameters)}
        for parameters in (released, now)
    )
    optional = all(new[name] != "required" for name in new.keys() - old.keys())
    return optional and old.items() <= new.items() and now[: len(placed)] == placed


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
    assert takes_the_same_calls([a, "b keyword_only 1"], [a, b])
    for now in ([b, a], [a], [a, b, "c keyword_only required"], [a, "b positional_or_keyword 2"]):
        assert not takes_the_same_calls([a, b], now)


@pytest.mark.parametrize("own", [lambda self, *arguments: 1 / 0, "a setting"])
def test_a_subclass_keeps_its_own_listen(own):
    cls = type("Listens", (Toy,), {"listen": own})
    cls(run={"loggers": ["tensorboard"]}).fit()
    forked = reprotrain.fork("run", 4, factory=cls, lr=0.01)
    assert forked["step"] == 12 and vars(cls)["listen"] is own


def test_released_commands_and_settings_remain():
    now = interface.interface()
    for section in ("commands", "groups", "settings"):
        for name, released in INTERFACE[section].items():
            assert set(released) <= set(now[section][name]), name
    released = INTERFACE["defaults"]
    assert {key: now["defaults"].get(key, "gone") for key in released} == released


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
