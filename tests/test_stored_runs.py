"""Runs that earlier commits stored open whole. `released/record.py` makes them."""

import json
import math
import os
import platform
import shutil
from pathlib import Path

import agent
import answers
import own_recipe  # noqa: F401  # a script that is imported already needs no trust
import programs
import pytest
import record
from processes import Child

import reprotrain
from reprotrain.cli.main import main

RUNS = sorted(path.parent for path in record.STORED.glob("*/*/*/manifest.json"))
CORRECTED = ["miscounted"]  # its release computed it wrongly
SAMPLED_ANEW = [
    "pretrained_lora"
]  # by `generate`, and after the start token that its release forgot

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the runs have trainer.portable, which needs x86-64 Linux",
)


def label(stored):
    return stored.relative_to(record.STORED).as_posix()


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def journal_in(folder):
    return [json.loads(line) for line in Path(folder, "journal.jsonl").read_text().splitlines()]


def saved_steps(run):
    return sorted(read(path)["step"] for path in Path(run).glob("checkpoints/step-*/state.json"))


def has_average(folder):
    return any(folder.rglob("average.safetensors"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def roughly(value):
    """Equal but for rounding, at any depth. A mapping may have gained keys."""
    if isinstance(value, dict):
        return Including({key: roughly(each) for key, each in value.items()})
    if isinstance(value, list):
        return [*map(roughly, value)]
    is_number = isinstance(value, float)
    return pytest.approx(value, rel=1e-4, abs=1e-6, nan_ok=True) if is_number else value


class Including(dict):
    def __eq__(self, other):
        return all(key in other and other[key] == value for key, value in self.items())

    def __ne__(self, other):
        return not self == other


def on_a_copy(check, stored):
    """Call a check in a process with the stored runs' kernels, beside a copy in `old`."""
    shutil.copytree(stored, "old")
    shutil.copytree(record.HERE / "data", "data")

    def call():
        name = answers.program_of(stored.parent)
        if name != "toy":
            os.environ.update(record.PORTABLE)
        check(name, stored)

    Child(call).ok()


def predicts_and_scores_as_it_did(name, stored):
    expected = roughly(read(stored.parent / "expected.json")[stored.name])
    if name in SAMPLED_ANEW:
        expected["predictions"] = texts = answers.predictions(name, "old")
        assert all(map(str.startswith, texts, answers.inputs(name)))
    assert expected["predictions"] == answers.predictions(name, "old")
    assert expected["scores"] == answers.scores(name, "old")
    exported = reprotrain.export("old", "exported")
    assert expected["predictions"] == answers.predictions(name, exported)


def is_shown(stored):
    assert main(["inspect", "old"]) == 0
    (row,) = [row for row in reprotrain.list_runs(".") if Path(row.folder).name == "old"]
    assert (row.status == "finished") == (stored.name == "finished")
    assert row.step in (*saved_steps(stored), read(stored / "result.json")["step"])
    assert "<svg" in reprotrain.report("old").read_text("utf-8")
    assert reprotrain.diff("old", shutil.copytree("old", "copy")).same


def forks(name, stored):
    """Before its end, and at a checkpoint: other steps would need the release's arithmetic."""
    step = saved_steps(stored)[0 if stored.name == "finished" else -1]
    settings = answers.moved_data(name) | {"optimizer.lr": 0.0123, "run.dir": "fork"}
    result = reprotrain.fork("old", step, factory=answers.factory(name), **settings)
    assert result["status"] == "finished" and result["step"] > step
    assert journal_in("fork")[:step] == journal_in(stored)[:step]
    assert not reprotrain.diff("old", "fork").same


def goes_on(name, stored):
    step, settings = saved_steps(stored)[-1], ["run.dir=old", "run.allow_drift=true"]
    settings += [] if name == "toy" else ["trainer.portable=true"]
    if name in programs.RECIPES:
        assert programs.train(name, *settings) == 0
    else:
        programs.trainer_of(name, **programs.keywords(settings)).fit()
    result, journal = read("old/result.json"), journal_in("old")
    assert result["status"] == "finished" and result["step"] == len(journal)
    assert journal[:step] == journal_in(stored)[:step]
    assert (len(journal) > step) == (stored.name == "killed")
    assert all(math.isfinite(line["loss"]) for line in journal)
    assert has_average(Path("old", result["checkpoint"])) == has_average(stored)
    if name not in (*programs.RECIPES, *CORRECTED, "toy"):  # so all of its state has come back
        undisturbed = [line["loss"] for line in journal_in(stored.parent)]
        assert roughly(undisturbed) == [line["loss"] for line in journal]
    assert len(answers.predictions(name, "old")) == len(answers.inputs(name))


def opens_whole(name, stored):
    before = contents("old")
    predicts_and_scores_as_it_did(name, stored)
    is_shown(stored)
    forks(name, stored)
    assert contents("old") == before
    goes_on(name, stored)


@pytest.mark.parametrize("stored", RUNS, ids=label)
def test_a_stored_run_predicts_exports_and_forks_untouched_and_goes_on(stored):
    on_a_copy(opens_whole, stored)


def test_a_run_that_was_killed_within_a_round_goes_on_with_it_and_with_its_buffer():
    stored = record.HERE / "played"
    shutil.copytree(stored / "killed", "old")
    assert reprotrain.load("old", factory=agent.Agent).trainer.memory.seen == 12
    agent.Agent(run_dir="old", allow_drift=True).fit()
    undisturbed, resumed = ([line["loss"] for line in journal_in(run)] for run in (stored, "old"))
    assert roughly(undisturbed) == resumed and len(resumed) == 12


def test_a_run_that_maximised_an_error_rate_still_does():
    def check(name, stored):
        goes_on(name, stored)
        epochs = programs.trainer_of(name, run_dir="old", portable=True, allow_drift=True)
        rates = [epoch.metrics["valid/wer"] for epoch in epochs]
        assert read("old/result.json")["metrics"]["valid"]["wer"] == max(rates) > min(rates)

    on_a_copy(check, record.STORED / "format-1-04548ec/miscounted/killed")


@pytest.mark.parametrize(
    ("program", "answer"),
    [
        ("quick_nmt", "scores"),
        ("long_lines", "scores"),
        ("uneven_share", "scores"),
        ("chinese_ranker", "predictions"),
    ],
)
def test_the_stored_answers_tell_two_readings_of_a_setting_apart(program, answer):
    first, second = (
        read(record.STORED / release / program / "expected.json")["killed"][answer]
        for release in ("format-1-04548ec", "format-2-0b6fb62")
    )
    assert roughly(first) != second


def test_each_format_up_to_the_present_one_has_a_stored_run():
    programs.Toy(run_dir="new").fit()
    stored = {read(run / "manifest.json")["format"] for run in RUNS}
    assert stored == set(range(1, read("new/manifest.json")["format"] + 1))
