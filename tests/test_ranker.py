import json
import math
import subprocess
import sys
from pathlib import Path

import ir_measures
import pytest
import torch
from processes import cli
from reprotrain.recipes.ranker.batches import IndexedCollection, Query
from reprotrain.recipes.ranker.collection import Analyser, Collection
from reprotrain.recipes.ranker.config import KnrmConfig
from reprotrain.recipes.ranker.model import CENTRES, WIDTHS, Knrm, _KernelSums, ranking_loss
from tiny_recipes import tiny

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose


def test_knrm_is_its_formula_whatever_the_padding():
    config = KnrmConfig(width=4, idf=False)
    indexed = IndexedCollection(
        Collection.of_texts(["a b b", "a b c c c"], Analyser(None)), "abc", Analyser(None), config
    )
    model = Knrm(3, config)
    torch.nn.init.normal_(model.linear.weight)
    vectors = torch.nn.functional.normalize(model.embedding.weight).detach()
    features = [
        sum(
            math.log1p(
                sum(
                    math.exp(-((vectors[q] @ vectors[d] - mu) ** 2) / 2 / sigma**2)
                    for d in (1, 2, 2)
                )
            )
            for q in (2, 3)
        )
        / 2
        for mu, sigma in zip(CENTRES, WIDTHS, strict=True)
    ]
    scores = model(indexed.batch([Query("q", "b c", {"0": 0.5, "1": 0.0}, {})]))
    assert len(features) == 11 and scores[0].item() == pytest.approx(
        model.linear(torch.tensor([*features, 0.5])).item(), abs=1e-4
    )


def test_the_kernels_gradient():
    cosine = torch.linspace(-1, 0.999, 24, dtype=torch.float64).view(2, 3, 4).requires_grad_()
    assert torch.autograd.gradcheck(_KernelSums.apply, cosine)


@pytest.mark.parametrize(
    ("kind", "value"),
    [("softmax", 0.37754), ("cross_entropy", 0.47408), ("hinge", 0.5), ("mse", 0.125)],
)
def test_the_losses(kind, value):
    assert ranking_loss(
        kind, torch.tensor([[1.0, 0.5]]), torch.tensor([[1.0, 0.0]])
    ) == pytest.approx(value, abs=1e-5)


def test_it_beats_bm25_and_writes_runs_that_score_as_reported():
    trainer = compose(
        ["+recipe=ranker", "run.dir=run", "trainer.epochs=2", "trainer.shards=1"]
    ).trainer()
    test = trainer.fit()["metrics"]["test"]
    assert test["map"] > test["first_stage_map"] > 0
    files = ir_measures.read_trec_qrels("run/test.qrels"), ir_measures.read_trec_run("run/test.run")
    assert ir_measures.calc_aggregate([ir_measures.AP], *files)[ir_measures.AP] == pytest.approx(
        test["map"]
    )
    query = trainer.eval_data("test")[0]
    printed = cli("predict", "run", "-", stdin=f"{query.name}\t{query.text}\n").ok().out
    assert printed and Path("run/test.run").read_text().startswith(printed)


def test_judgements_that_match_nothing_are_reported(capsys):
    command = [*tiny("ranker"), "trainer.max_steps=1"]
    with open("qrels.txt", "a") as file:
        file.write("q77 0 d1 1\nq1 0 d99 1\n")
    assert compose(command).trainer().fit()["data"]["train"]["unmatched"] == 2
    said = capsys.readouterr().err
    assert "match no query" in said and "match no document, such as d99" in said
    with pytest.raises(ReprotrainError, match="all 62 judgements match no query"):
        compose([*command, "data.number_queries=true"]).trainer().fit()


def train(*settings):
    command = [*tiny("ranker"), "trainer.max_steps=2", "run.dir=run", *settings]
    return compose(command).trainer()


def predicted(text, **settings):
    Path("input.txt").write_text(text)
    trained = reprotrain.load("run", **settings)
    return trained.predict(trained.trainer.read_inputs(Path("input.txt")))


def test_a_run_file_can_be_the_first_stage_of_its_own_queries_alone():
    trainer = train("data.first_stage=first.run", "data.number_queries=true")
    Path("qrels.txt").write_text("".join(f"{q} 0 d{q % 5} 1\n" for q in range(1, 11)))
    rows = (f"{q} Q0 d{n} {n + 1} {-n} mine\n" for q in range(1, 11) for n in range(6))
    Path("first.run").write_text("".join(rows))
    trainer.fit()
    listed = {f"d{n}" for n in range(6)}
    assert {line.split()[2] for line in Path("run/test.run").read_text().splitlines()} == listed
    assert [line.split()[2] for line in predicted("more29")] == ["d29"]
    own = predicted(Path("queries.tsv").read_text().splitlines()[3])  # q3 is the fourth
    assert {tuple(line.split()[:3]) for line in own} == {("4", "Q0", name) for name in listed}


def test_a_query_word_that_the_given_documents_lack_still_counts():
    train().fit()
    line = json.dumps({"query": "topic1", "documents": ["more1 more6", "more2 more7"]})
    [output] = predicted(f"\n{line}")
    assert output["scores"][0] != output["scores"][1]


def test_evaluating_other_queries_and_training_queries(capsys):
    train().fit()
    Path("new.tsv").write_text("051\tmore1\n052\tzzz\n")
    Path("new.qrels").write_text("51 0 d1 1\n52 0 d1 1\n")
    other = reprotrain.load("run", **{"data.test": "new.qrels", "data.queries": "new.tsv"})
    assert other.evaluate()["first_stage_map"] == 0.5
    assert "1 of 2 test queries have no candidates" in capsys.readouterr().err
    for file, flattered in (("run/test.qrels", False), ("qrels.txt", True)):
        reprotrain.load("run", **{"data.test": file}).evaluate()
        assert ("scores are too high" in capsys.readouterr().err) == flattered


def test_a_long_query_is_reported_or_refused(capsys):
    command = [*tiny("ranker"), "model.max_len=12", "trainer.max_steps=1"]
    with open("queries.tsv", "a") as file:
        file.write(f"long\t{'common ' * 13}\n")
    compose(command).trainer().fit()
    assert (
        "queries.tsv: truncated 1 texts to model.max_len=12, which cuts 3"
        in capsys.readouterr().err
    )
    with pytest.raises(ReprotrainError, match=r"queries.tsv: query long has 13 tokens"):
        compose([*command, "data.overflow=error"]).trainer().fit()


def test_the_first_stage_does_not_start_jax_and_leaves_it_to_the_user():
    Path("jax").mkdir()
    Path("jax/lax.py").write_text("def top_k(*_): raise SystemExit('JAX has taken the GPU')")
    program = """
from reprotrain.recipes.ranker.collection import library
assert library("bm25s").BM25
import jax.lax
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    plain = subprocess.run([sys.executable, "-c", "import bm25s"], capture_output=True, text=True)
    assert "JAX has taken the GPU" in plain.stderr
