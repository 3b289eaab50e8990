"""`evaluate` and `report` show where a model goes wrong, and `predict` says what it answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from processes import cli
from reprotrain.recipes.tagger.running_text import Splitter, tagged
from reprotrain.recipes.textcat.scores import findings
from tiny_recipes import RECIPES, tiny
from torchmetrics.functional import classification

import reprotrain
from reprotrain.cli.compose import compose
from reprotrain.findings import Findings, by_class


def fit(recipe, *settings):
    return compose([*tiny(recipe), "run.dir=run", *settings]).trainer().fit()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_interval_is_around_the_runs_own_score_and_the_worst_come_first(recipe):
    result = fit(recipe, "data.valid_share=0.4")
    scores, found = reprotrain.load("run").examine("valid")
    assert scores == result["metrics"]["valid"]
    low, high = found.interval()
    whole = found.score(np.sum(found.sums, 0, np.float64))
    assert whole == pytest.approx(scores[found.metric], rel=1e-5) and low <= whole <= high
    if found.mistakes:
        worst = max(found.mistakes, key=lambda mistake: mistake.badness)
        assert worst.texts["text"].startswith(found.worst(1)[0]["text"].removesuffix(" ..."))


def test_the_interval_is_scipys():
    values = np.random.default_rng(0).exponential(size=400)
    found = Findings("mean", np.stack([values, values**0], 1), lambda t: t[0] / t[1], [])
    wanted = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0)
    assert found.interval() == pytest.approx(tuple(wanted.confidence_interval), abs=0.01)


def test_the_matrix_and_the_classes_are_those_of_torchmetrics():
    given, due = torch.randint(3, (2, 200), generator=torch.Generator().manual_seed(0))
    masks = torch.eye(4, dtype=torch.bool)
    found = findings(masks[given], masks[due], torch.ones(200), [""] * 200, "abc", "f1")
    matrix = classification.multiclass_confusion_matrix(given, due, 3).tolist()
    assert [[found.confusion[a, b] for b in "abc"] for a in "abc"] == matrix
    for column, name in enumerate(["precision", "recall", "f1_score"]):
        wanted = getattr(classification, f"multiclass_{name}")(given, due, 3, None).tolist()
        assert [row[column] for row in by_class(found.confusion).values()] == pytest.approx(wanted)


def test_the_command_and_the_pages_show_them_and_text_stays_text():
    fit("textcat")
    Path("test.csv").write_text("text,label\n<script>\x1b[2J it</script> <b>,<i>new</i>\n", "utf-8")
    done = cli("evaluate", "run", "test.csv", "--out", "errors.html").ok()
    assert json.loads(done.out)["examples:(unseen)"] == 1
    assert (
        all(part in done.err for part in ("95% interval", "recall", "script"))
        and "\x1b" not in done.err
    )
    page = Path("errors.html").read_text()
    assert 'class="matrix"' in page and "&lt;" in page and "<script" not in page
    assert 'class="matrix"' in reprotrain.report("run").read_text()
    assert "goes wrong" not in reprotrain.report("run", errors=False).read_text()
    Path("topics.csv").unlink()
    assert "The errors cannot be shown" in reprotrain.report("run").read_text()


TABLES = {
    "gap.csv": ('text\nthe first\n""\nthe third\n', [None] * 3),
    "named.csv": ("Ticket #,Customer wrote:\n7,the first\n8,\n9,the third\n", [None] * 3),
    "ids.jsonl": (
        "".join(f'{{"id": "x{n}", "text": "a b"}}\n' for n in range(3)),
        ["x0", "x1", "x2"],
    ),
}


@pytest.mark.parametrize("recipe", ["textcat", "tagger", "nmt_brnn", "transformer_lm"])
def test_each_row_has_one_answer_with_its_number_and_id(recipe):
    fit(recipe, "trainer.max_steps=1")
    trained = reprotrain.load("run")
    for name, (content, ids) in TABLES.items():
        Path(name).write_text(
            content.replace("text", "source") if recipe == "nmt_brnn" else content
        )
        answers = trained.predict_file(name)
        assert [(each["row"], each.get("id")) for each in answers] == [*enumerate(ids, 1)], name


def test_a_comma_does_not_cut_an_input_in_silence():
    fit("textcat", "trainer.max_steps=1")
    Path("a.csv").write_text("Hi, my card was stolen\nmy card, which is new\n")
    with pytest.raises(reprotrain.ReprotrainError, match=r"data\.text"):
        reprotrain.load("run").predict_file("a.csv")


def test_translation_keeps_its_direction_in_another_file():
    Path("train.csv").write_text("de,en\n" + "".join(f"eins {n},one {n}\n" for n in range(20)))
    Path("test.csv").write_text("en,de\none,eins\n")
    Path("lone.csv").write_text("de\neins\n")
    fit("nmt_brnn", "data.train=train.csv", "data.test=test.csv", "trainer.max_steps=1")
    trainer = reprotrain.load("run").trainer
    assert trainer.eval_data("test")[0].source_text == "eins"
    assert [[*trainer.read_inputs(Path(name))] for name in ("test.csv", "lone.csv")] == [
        ["eins"]
    ] * 2


def test_text_is_split_as_training_was_and_a_span_has_its_characters():
    text = " @mary  left the U.S., Mr. Li said so."
    [words] = Splitter(["@paul", "U.S.", "Mr.", "so"]).words_in([text])
    assert words == "@mary left the U.S. , Mr. Li said so .".split()
    tags = ["B-PER", "O", "B-LOC", "I-LOC", *"OOOOOO"]
    spans = tagged(text, words, tags, ["O", "B-PER", "B-LOC", "I-LOC"])["spans"]
    assert [text[s["start_char"] : s["end_char"]] for s in spans] == ["@mary", "the U.S."]


@pytest.mark.parametrize("policy", ["window", "truncate"])
def test_a_long_sentence_is_scored_whole_and_its_spans_once(policy):
    Path("test.conll").write_text("a O\n" * 2 + "b B-PER\n" + "c I-PER\n" * 3 + "d B-LOC\n")
    result = fit("tagger", "model.max_len=6", "data.test=test.conll", f"data.overflow={policy}")
    assert [result["metrics"]["test"][f"examples:{kind}"] for kind in ("PER", "LOC")] == [1, 1]


def test_a_small_file_gets_enough_steps_and_a_warm_up_that_fits():
    Path("a.csv").write_text("text,label\n" + "".join(f"say {n},c{n % 2}\n" for n in range(30)))
    small = "model.width=4 model.rows=16 trainer.epochs=2 run.dir=run run.procs=1".split()
    compose(["+recipe=textcat", "data.train=a.csv", *small]).trainer().fit()
    rates = [json.loads(line)["lr"] for line in Path("run/journal.jsonl").read_text().splitlines()]
    assert len(rates) == 40 and rates.index(max(rates)) == 2
