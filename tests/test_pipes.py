"""`predict`, with a program at the other end that waits for each answer."""

import json
import os
import queue
import sys
import threading
from pathlib import Path

import pytest
from processes import Child, cli, wait_for
from tiny_recipes import tiny

from reprotrain.cli.compose import compose

_RANKED = json.dumps({"query": "word1 topic2", "documents": ["word1", "topic2 common"]})
INPUTS = {
    "nmt_brnn": ["The dog sees the cat.", "", "The cat."],
    "transformer_lm": ["Once upon", "", "Once upon"],
    "textcat": ["one, two", "", "three"],
    "tagger": ["The dog barks .", "", "Go"],
    "ranker": [_RANKED, _RANKED.replace("word1", "word2")],
}


def _predict_between(questions, answers, *options):
    from reprotrain.cli.main import main

    os.dup2(os.open(questions, os.O_RDONLY), 0)
    os.dup2(os.open(answers, os.O_WRONLY), 1)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    return main(["predict", "run", "-", *options])


def _put_lines(path, lines):
    with open(path) as pipe:
        for line in pipe:
            lines.put(line.rstrip("\n"))


def started(*options):
    os.mkfifo("questions")
    os.mkfifo("answers")
    child, answers = Child(_predict_between, "questions", "answers", *options), queue.Queue()
    reader = threading.Thread(target=_put_lines, args=("answers", answers), daemon=True)
    reader.start()
    return child, answers, reader


def trained(recipe):
    compose([*tiny(recipe), "trainer.max_steps=1", "run.dir=run"]).trainer().fit()
    Path("inputs").write_text("".join(f"{line}\n" for line in INPUTS[recipe]))
    return cli("predict", "run", "inputs").ok().out.splitlines()


def rounded(line):
    """A batch of one differs from a larger one in the last bits."""
    is_json = line.startswith("{")
    return json.loads(line, parse_float=lambda x: round(float(x), 3)) if is_json else line


@pytest.mark.parametrize("recipe", INPUTS)
def test_each_line_is_answered_before_the_next_is_written(recipe):
    expected, (child, answers, reader) = trained(recipe), started()
    with open("questions", "w") as questions:
        for line, answer in zip(INPUTS[recipe], expected, strict=True):
            print(line, file=questions, flush=True)
            assert rounded(answers.get(timeout=60)) == rounded(answer)
    child.ok()
    reader.join()
    assert answers.empty()


def test_a_sentence_in_columns_may_come_a_line_at_a_time():
    trained("tagger")
    child, answers, _ = started()
    with open("questions", "w") as questions:
        print("Ann B-PER", file=questions, flush=True)
        wait_for(lambda: "as it comes" in child.err)
        print("runs O\n", file=questions, flush=True)
        assert json.loads(answers.get(timeout=60))["tokens"] == ["Ann", "runs"]
    child.ok()


def test_the_ranker_ends_each_answer_with_an_empty_line_even_if_nothing_matches():
    trained("ranker")
    child, answers, _ = started()
    with open("questions", "w") as questions:
        print("id\ttext", file=questions, flush=True)
        wait_for(lambda: "as it comes" in child.err)
        for query, count in (("q7\tcommon word1", 8), ("q8\tabsent", 0)):
            print(query, file=questions, flush=True)
            lines = [*iter(lambda: answers.get(timeout=60), "")]
            assert [line.split()[0] for line in lines] == [query[:2]] * count
    child.ok()


def test_a_pipe_that_is_read_whole_gives_a_files_bits():
    expected, (child, answers, reader) = trained("textcat"), started("--whole")
    Path("questions").write_text(Path("inputs").read_text())
    child.ok()
    reader.join()
    assert list(answers.queue) == expected


def test_the_tagger_keeps_every_word_of_a_line():
    tokens = [json.loads(line)["tokens"] for line in trained("tagger")]
    assert tokens == [["The", "dog", "barks", "."], [], ["Go"]]
