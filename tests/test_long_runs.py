"""A checkpoint holds only the records that still decide something. The rest is in one file."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Toy, outcome

from reprotrain import Config
from reprotrain.config import ValidationConfig
from reprotrain.state import best

RECORDS = Path("run/epoch-records.jsonl")


def test_a_checkpoint_does_not_grow_with_the_epochs():
    assert len(list(Toy(epochs=60, steps_per_epoch=1, quiet=True))) == 60
    sizes = [path.stat().st_size for path in sorted(Path("run").glob("checkpoints/*/state.json"))]
    assert len(sizes) == 60 and sizes[-1] < 1.05 * sizes[5]
    assert [epoch.index for epoch in Toy(epochs=60, steps_per_epoch=1)] == [*range(1, 61)]


@given(
    st.lists(st.sampled_from([0.0, 0.5, 0.6, 1.0, 2.0, math.nan]), max_size=20),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([0.0, 0.3]),
    st.integers(0, 3),
)
def test_the_decisive_validations_decide_as_all_would(scores, patience, min_delta, warmup):
    config = replace(Config(), validation=ValidationConfig(patience=patience, min_delta=min_delta))
    every, kept = [], []
    for step, score in enumerate(scores):
        validation = {"step": step, "metrics": {"loss": score}, "warmup": step < warmup}
        every.append(validation | {"extra": step == len(scores) - 1})
        kept = best.decisive(config, [*kept, every[-1]])
        for decide in best.best_of, best.out_of_patience:
            assert decide(config, kept) == decide(config, every)
    assert best.best_of(config, kept[:-1]) == best.best_of(config, every[:-1])


@pytest.mark.parametrize(("first", "every_epochs"), [({"max_steps": 6}, 0), ({"epochs": 2}, 1)])
def test_an_extended_run_has_the_records_of_a_long_one(first, every_epochs):
    settings = {"validation": {"every_epochs": every_epochs, "every_steps": 5}}
    Toy(**settings | first).fit()
    assert [e.metrics for e in Toy(**settings)] == [e.metrics for e in Toy("long", **settings)]
    assert RECORDS.read_bytes() == Path("long", RECORDS.name).read_bytes()


@pytest.mark.parametrize("damage", [lambda text: text.replace("1", "7", 9), lambda text: ""])
def test_damaged_records_come_back_from_the_checkpoints(damage):
    expected = [(epoch.index, epoch.metrics) for epoch in Toy(epochs=5)]
    whole = RECORDS.read_text()
    RECORDS.write_text(damage(whole))
    assert [(epoch.index, epoch.metrics) for epoch in Toy(epochs=5)] == expected
    assert RECORDS.read_text() == whole


def test_the_manifest_and_the_newest_checkpoint_are_enough_to_go_on(capsys):
    settings = {"validation": {"every_epochs": 0}}
    *_, last = Toy("old", epochs=4, **settings)
    shutil.copytree(last.checkpoint, Path("run/checkpoints", last.checkpoint.name))
    for name in "manifest.json", "journal.jsonl":
        shutil.copy(Path("old", name), "run")
    assert [epoch.index for epoch in Toy(epochs=5, **settings)] == [3, 4, 5]
    assert "lacks 2 of the finished epochs" in capsys.readouterr().err
    Toy("reference", epochs=5, **settings).fit()
    assert outcome("run") == outcome("reference")
