import json
from pathlib import Path

import pytest
import torch
from processes import cli
from reprotrain.recipes.tagger.config import ColumnsConfig
from reprotrain.recipes.tagger.conll import read_sentences, read_untagged
from reprotrain.recipes.tagger.memory import Memory
from reprotrain.recipes.tagger.spans import scheme_of, scores, spans_of
from reprotrain.recipes.text.rows import Lines
from tiny_recipes import tiny

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose
from reprotrain.data.datasets import Data
from reprotrain.processes.group import Group
from reprotrain.storage.checkpoint import Checkpoint
from reprotrain.training.evaluation import evaluate


def sentences(text, **settings):
    Path("a").write_text(text)
    return [
        (s.words, s.tags)
        for s in read_sentences(Lines(Path("a"), None), ColumnsConfig(**settings), {})
    ]


def test_conll_columns():
    text = "-DOCSTART- -X- O\n\n# NN O\nEU NNP B-ORG\n\t \n#tag NN O\n# NN O"
    assert sentences(text) == [(["#", "EU"], ["O", "B-ORG"]), (["#tag", "#"], ["O", "O"])]
    assert sentences(text, tag=2)[0][1] == ["NN", "NNP"]
    with pytest.raises(ReprotrainError, match="line 2: 1 columns"):
        sentences("a O\nb\n")


def test_conllu_without_comments_ranges_and_empty_nodes():
    rows = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n t", "PART"), ("2.1", "go", "VERB")]
    text = "# text = don't\n" + "".join(
        f"{n}\t{form}\t_\t{tag}" + "\t_" * 6 + "\n" for n, form, tag in rows
    )
    assert sentences(text) == [(["do", "n t"], ["AUX", "PART"])]


_UNIVERSAL = "1\tEU\t_\tB-X" + "\t_" * 5 + "{0}\n2\twins\t_\tO" + "\t_" * 5 + "{0}"


@pytest.mark.parametrize(
    "text",
    [
        "# doc1\nEU B-X\nwins O",
        "My tags\n\ntokens\tner_tags\nEU\tB-X\nwins\tO",
        "Tag\tWord\tRemarks\nB-X\tEU\t\nO\twins\tchecked",
        '"EU"\t"B-X"\n"wins"\t"O"',
        "#\turl\t[2009]\n1\tEU\tB-X\tO\n2\twins\tO\tO",
        "1\tEU\tB-X\t-\tsomeone\n2\twins\tO\t-\t-",
        *(f"# sent_id 1\n#Checked\n{_UNIVERSAL.format(end)}" for end in ("\t_", "\t", "\t_\t*")),
    ],
)
def test_other_layouts(text):
    assert sentences(text) == [(["EU", "wins"], ["B-X", "O"])]


@pytest.mark.parametrize(
    "text",
    [
        "a O\n-DOCSTART- O\nb O",
        "sentence_id\tword\ttag\n1\ta\tO\n2\tb\tO",
        ",word,tag\n0,a,O\n1,,\n2,b,O",
    ],
)
def test_other_ends_of_a_sentence(text):
    assert [words for words, _ in sentences(text)] == [["a"], ["b"]]


def test_a_hash_that_opens_a_sentence_is_a_word_if_its_row_fits():
    assert sentences("a sym\n\n# sym")[1] == (["#"], ["sym"])
    assert sentences("a N O\n\n# SYM B-group")[1] == (["#"], ["B-group"])


@pytest.mark.parametrize(
    ("name", "text", "inputs"),
    [
        ("a.conll", "#love\nit\n\n#fail\n\nbad", [["#love", "it"], ["#fail"], ["bad"]]),
        ("a.txt", "1 EU B-X\n2 wins O\n", [["EU", "wins"]]),
        ("a.txt", "EU wins\nUS loses", ["EU wins", "US loses"]),
        ("a.tsv", "EU wins\nUS loses", ["EU wins", "US loses"]),
    ],
)
def test_predict_tells_columns_from_text(name, text, inputs):
    Path(name).write_text(text)
    assert list(read_untagged(Path(name), ColumnsConfig(word=2), {"O", "B-X"})) == inputs


@pytest.mark.parametrize(
    ("gold", "cut"),
    [("B I I O", "B I O O"), ("B-P M-P E-P", "B-P M-P O"), ("B_P I_P 0", "B_P 0 0")],
)
def test_half_a_span_is_wrong_in_any_scheme(gold, cut):
    assert scores([(cut.split(), gold.split())])["f1"] == 0


def test_parts_of_speech_that_look_like_marks_are_not_joined():
    tags = ["B", "I", "NOUN"]
    assert len(spans_of(tags, scheme_of(tags))) == 3


def test_tags_that_training_lacks_are_reported(capsys):
    Path("test.conll").write_text("a O\nb B-NEW\n")
    compose([*tiny("tagger"), "trainer.max_steps=1", "data.test=test.conll"]).trainer().fit()
    assert "unseen in training count as errors: 'B-NEW'" in capsys.readouterr().err


def test_spans():
    tags = ["I-A", "I-A", "B-A", "I-B", "O", "S-A", "B-A", "E-A", "I-A"]
    assert spans_of(tags, scheme_of(tags)) == [
        (0, 2, "A"),
        (2, 3, "A"),
        (3, 4, "B"),
        (5, 6, "A"),
        (6, 8, "A"),
        (8, 9, "A"),
    ]
    found = scores([(["B-A", "O", "B-B"], ["B-A", "I-A", "B-B"])])
    assert (found["f1"], found["accuracy"]) == (0.5, 2 / 3)


@pytest.mark.parametrize(
    ("pooling", "value"), [("min", 1), ("max", 8), ("mean", 4), ("fade", 3.75)]
)
def test_the_memory_pools_in_shard_order(pooling, value):
    memory, shards = Memory(4, 1, pooling), []
    start = dict(memory.state_dict())
    for forms, vectors in (([2, 3, 2], [1.0, 9.0, 8.0]), ([2], [3.0])):
        memory(torch.tensor([forms]), torch.tensor([vectors])[..., None], torch.tensor(False))
        shards.append(dict(memory.state_dict()))
    merged = memory.merge(start, shards)
    assert merged["pools"][:, 0].tolist() == [0, 0, value, 9] and merged["counts"].tolist() == [
        0,
        0,
        3,
        1,
    ]


def test_checkpoints_scored_in_a_loop_equal_their_scores_in_fresh_processes():
    settings = [
        "trainer.epochs=3",
        "trainer.steps_per_epoch=null",
        "data.min_batches=1",
        "run.dir=run",
    ]
    trainer = compose([*tiny("tagger"), *settings]).trainer()
    epochs, data = list(trainer), Data(trainer)
    fresh = [json.loads(cli("evaluate", epoch.checkpoint).ok().out) for epoch in epochs]
    state = reprotrain.load("run")._built.state  # one model and one data set for all
    for index in (2, 0, 1, 0, 0, 2):
        state.load(Checkpoint(epochs[index].checkpoint), only_for_prediction=True)
        assert evaluate(state, data, "valid", Group()) == fresh[index]
    tokens = trainer.train_data().stats()["tokens"]  # so it was emptied at each epoch's start
    assert [epoch.model().memory.counts.sum() for epoch in epochs] == [tokens] * 3
    state.model.memory.empty()
    assert evaluate(state, data, "valid", Group()) != fresh[2]


def test_span_tags_may_stand_before_the_words():
    text = "O\tshow\nB-ACTOR\tanna\nI-ACTOR\tberg\n"
    words, tags = ["show", "anna", "berg"], ["O", "B-ACTOR", "I-ACTOR"]
    assert sentences(text) == [(words, tags)]
    assert list(read_untagged(Path("a"), ColumnsConfig(), tags)) == [words]
    assert sentences(text, word=1) == [(tags, words)]


@pytest.mark.parametrize(
    "lines", [["The dog barks ."], ["It barks .", "It bites ."], ["Generation X"], ["X a", "X b"]]
)
def test_a_sentence_with_a_word_that_is_a_tag_is_no_row_of_columns(lines):
    Path("a").write_text("\n".join(lines))
    assert list(read_untagged(Path("a"), ColumnsConfig(), {"DT", "X", "."})) == lines
