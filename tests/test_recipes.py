"""What holds for every recipe."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch
from crash_campaign import campaign
from processes import Child, cli
from safetensors.torch import load_file
from tiny_recipes import RECIPES, tiny
from toys import fit_until, journal_of, outcome, result_of

import reprotrain
from reprotrain.cli.compose import compose

LINES = [
    "The old king sees the otter.",
    "",
    "word1 " * 600,
    "a <pad> b </s>",
    "é\u2028ü",
    *["topic1 common"] * 6,
]


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_fingerprint_on_any_processes_and_across_a_kill(recipe):
    command = tiny(recipe)
    cli(*command, "run.dir=reference").ok()
    for procs, step in ((3, 3), (4, 5)):
        job = compose([*command, "run.dir=run", f"run.procs={procs}", "checkpoint.every_steps=1"])
        child = Child(lambda job, step: fit_until(job.trainer(), step), job, step).wait()
        assert child.code == -signal.SIGKILL, child.err
    cli(*command, "run.dir=run", "run.procs=2").ok()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_empty_subclass_gives_the_recipes_bits(recipe):
    command = [line for line in tiny(recipe) if not line.startswith("data.overflow")]
    ours = compose([*command, "data.valid_share=0.4", "run.dir=ours"]).trainer()

    class Mine(type(ours)):
        pass

    ours.fit()
    Mine(ours.config, run_dir="mine").fit()
    assert outcome("mine") == outcome("ours")


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_adds_no_attribute_to_a_recipe(recipe):
    trainer = compose(tiny(recipe)).trainer()
    before = set(vars(trainer))
    trainer.fit()
    assert set(vars(trainer)) == before


def test_a_short_crash_campaign():
    assert campaign(6, ["nmt_brnn", "tagger"]).total() == 6


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_and_its_export_predict_without_the_data(recipe):
    result = compose([*tiny(recipe), "run.dir=run"]).trainer().fit()
    assert reprotrain.load("run").evaluate("valid") == result["metrics"]["valid"]
    assert all(reprotrain.replay("run", 2).texts())
    reprotrain.export("run", "small")
    for path in Path().glob("*.*"):
        path.unlink()
    assert reprotrain.load("run").evaluate("valid") == result["metrics"]["valid"]
    lines = (
        LINES
        if recipe != "ranker"
        else [json.dumps({"query": x, "documents": LINES}) for x in LINES]
    )
    Path("input.txt").write_text("\n".join(lines))
    printed = cli("predict", "small", "input.txt").ok().out.splitlines()
    assert len(printed) == 11
    trained = reprotrain.load("run")
    inputs = list(trained.trainer.read_inputs(Path("input.txt")))
    for line in (0, 3):  # alone, a line gives what it gave beside a long one
        (alone,) = trained.predict([inputs[line]])
        assert alone == (printed[line] if isinstance(alone, str) else json.loads(printed[line]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_and_predicts_in_float64(recipe):
    compose([*tiny(recipe), "run.dir=run", "trainer.precision=fp64"]).trainer().fit()
    query = json.dumps({"query": LINES[0], "documents": LINES})
    Path("input.txt").write_text(query if recipe == "ranker" else LINES[0])
    trained = reprotrain.load("run")
    assert {p.dtype for p in trained.model.parameters()} == {torch.float64}
    assert len(trained.predict_file(Path("input.txt"))) == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_second_tasks_penalty_is_the_formulas_on_the_stored_tensors(recipe):
    settings = "trainer.tasks=[a,b] trainer.ewc_lambda=10 trainer.ewc_examples=3 trainer.epochs=1"
    command = [*tiny(recipe), *settings.split(), "trainer.precision=bf16", "trainer.shards=1"]
    result = compose([*command, "run.dir=run"]).trainer().fit()
    assert list(result["tasks"]["valid"]["matrix"]["b"]) == ["a", "b"]
    stored = load_file(Path("run", result["checkpoint"], "ewc.safetensors"))
    penalty = 0.0
    for name, weight in reprotrain.replay("run", 5).model.named_parameters():
        distance = weight.detach().double() - stored[f"optimal/a/{name}"]
        penalty += 10 / 2 * (stored[f"fisher/a/{name}"] * distance.square()).sum().item()
    assert penalty > 0 and journal_of("run")[5]["metrics"]["ewc"] == pytest.approx(
        penalty, rel=1e-3
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_second_task_rehearses_the_first_alike_on_two_processes(recipe):
    command = [*tiny(recipe), "trainer.tasks=[a,b]", "trainer.epochs=1", "trainer.rehearsal=5"]
    compose([*command, "run.dir=run"]).trainer().fit()
    cli(*command, "run.dir=spread", "run.procs=2").ok()
    assert outcome("spread") == outcome("run")
    first, second = (reprotrain.replay("run", step) for step in (3, 4))
    assert len(first.texts()) == len(first.indices)
    assert len(second.texts()) == 2 * len(second.indices)


@pytest.mark.parametrize("recipe", RECIPES)
def test_bf16_gives_other_bits_and_nearly_the_same_loss(recipe):
    for precision in ("fp32", "bf16"):
        settings = [f"trainer.precision={precision}", f"run.dir={precision}", "trainer.max_steps=2"]
        compose([*tiny(recipe), *settings]).trainer().fit()
    full, half = ([record["loss"] for record in journal_of(run)] for run in ("fp32", "bf16"))
    assert half != full and half == pytest.approx(full, rel=0.02)


@pytest.mark.parametrize(
    ("recipe", "settings", "metric", "floor"),
    [
        (
            "transformer_lm",
            "model.width=32 model.layers=1 trainer.max_steps=60 schedule.warmup_steps=5 "
            "optimizer.lr=0.02",
            "loss",
            -2.5,
        ),
        ("textcat", "model.width=16 trainer.max_steps=40 optimizer.lr=0.02", "accuracy", 0.7),
        (
            "tagger",
            "model.width=16 model.character_width=16 trainer.max_steps=160 optimizer.lr=0.05 "
            "schedule.warmup_steps=2 model.dropout=0",
            "f1",
            0.6,
        ),
    ],
)
def test_it_learns_its_generated_corpus(recipe, settings, metric, floor):
    compose(
        [f"+recipe={recipe}", "run.dir=run", "run.procs=1", "trainer.shards=1", *settings.split()]
    ).trainer().fit()
    assert math.copysign(result_of("run")["metrics"]["test"][metric], floor) > floor
    assert os.listdir() == ["run"]
