import math
from pathlib import Path

import ir_measures
import pytest
import torch
from processes import cli
from reprotrain.recipes.ranker import trec
from reprotrain.recipes.ranker.collection import Collection
from reprotrain.recipes.ranker.config import CollectionConfig, KnrmConfig
from reprotrain.recipes.ranker.data import Query, Shelf
from reprotrain.recipes.ranker.model import CENTRES, WIDTHS, Knrm, _KernelSums, ranking_loss
from tiny_recipes import tiny

from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose


def test_knrm_is_its_formula_whatever_the_padding():
    config = KnrmConfig(width=4, idf=False)
    shelf = Shelf(Collection.of_texts(["a b b", "a b c c c"], None), "abc", None, config)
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
    scores = model(shelf.batch([Query("q", "b c", {"0": 0.5, "1": 0.0}, {})]))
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


def test_a_run_file_can_be_the_first_stage():
    command = [*tiny("ranker"), "trainer.max_steps=1", "run.dir=run", "data.first_stage=first.run"]
    Path("first.run").write_text(
        "".join(f"q{q} Q0 d{n} {n + 1} {-n} mine\n" for q in range(10) for n in range(6))
    )
    compose(command).trainer().fit()
    assert {line.split()[2] for line in Path("run/test.run").read_text().splitlines()} == {
        f"d{n}" for n in range(6)
    }


def test_trec_files():
    Path("d").write_text(
        "<DOC>\n<DOCNO> a-1 </DOCNO>\n<TEXT>x &amp; y</TEXT>\n</DOC><doc><docno>2</docno>z</doc>"
    )
    Path("q").write_text(
        "<top>\n<num> Number: 301\n<title> oil spills\n<desc> Description:\nmore\n</top>\n"
    )
    config = CollectionConfig()
    assert [(n, t.split()) for _, n, t in trec.read_documents(Path("d"), config)] == [
        ("a-1", ["x", "&", "y"]),
        ("2", ["z"]),
    ]
    assert [(n, t.strip()) for _, n, t in trec.read_queries(Path("q"), config)] == [
        ("301", "oil spills")
    ]
    Path("j").write_text("query-id\tcorpus-id\tscore\r\n1\ta\t2\r\n\r\n")
    assert trec.read_judgements(Path("j"), None) == {"1": {"a": 2}}
    Path("d").write_text("<DOC>\n<DOCNO>1</DOCNO>\n<DOC>")
    with pytest.raises(ReprotrainError, match="line 3"):
        list(trec.read_documents(Path("d"), config))
