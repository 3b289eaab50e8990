"""Each recipe learns its generated corpus when that is written in another script.

Only the model's size and the run's length are set. How the text is split is left to the defaults.
"""

import itertools
import re
from pathlib import Path

import pytest
from reprotrain.recipes.ranker.sources import _synthetic as collection
from reprotrain.recipes.tagger.data import _synthetic as tagged_lines
from reprotrain.recipes.textcat.corpus import _topics
from reprotrain.recipes.transformer_lm.corpus import _stories

import reprotrain
from reprotrain.cli.compose import compose


def syllables(letters, marks):
    return [letter + mark for mark in marks for letter in letters]


def letters(first, count):
    return [chr(first + n) for n in range(count)]


UNITS = {  # and what stands between words
    "Chinese": (letters(0x4E00, 3000), ""),
    "Japanese": ([*letters(0x3042, 80), *letters(0x30A2, 80), *letters(0x5B57, 800)], ""),
    "Thai": (syllables(letters(0x0E01, 46), ["", *letters(0x0E34, 6), *letters(0x0E48, 4)]), ""),
    "Arabic": (syllables(letters(0x0628, 19), ["", *letters(0x064E, 3)]), " "),
    "Hindi": (syllables(letters(0x0915, 20), ["", *letters(0x093E, 5)]), " "),
    "Korean": (letters(0xAC00, 2000), " "),
}


class Writer:
    """Gives each word a spelling of two units."""

    def __init__(self, script):
        self.units, self.gap = UNITS[script]
        self.numbers = {}

    def word(self, word):
        n, count = self.numbers.setdefault(word.lower(), len(self.numbers)), len(self.units)
        return self.units[n % count] + self.units[(-1 - n - n // count) % count]

    def __call__(self, text):
        return self.gap.join(map(self.word, re.findall(r"\w+", text)))


def fit(recipe, settings, **files):
    for name, lines in files.items():
        Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    data = [f"data.{name}={name}" for name in files]
    command = [f"+recipe={recipe}", "run.dir=run", "run.procs=1", "trainer.shards=1"]
    return compose([*command, *data, *settings.split()]).trainer().fit()["metrics"]


@pytest.mark.parametrize("script", UNITS)
def test_the_translator(script):
    write, words = Writer(script), ["red", "green", "blue", "black", "white"]
    pairs = [" ".join(p) for p in itertools.permutations(words, 4)]
    settings = (
        "model.width=32 model.layers=1 model.dropout=0 model.embedding_dropout=0 optimizer.lr=0.02 "
        "model.init_range=0.3 model.tie_embeddings=false trainer.epochs=1 "
        "trainer.steps_per_epoch=120 schedule.warmup_steps=5 trainer.batch_size=32"
    )
    scores = fit("nmt_brnn", settings, train=[f"{text}\t{write(text)}" for text in pairs])["valid"]
    assert min(scores["bleu"], scores["chrf"]) > 80
    assert reprotrain.load("run").predict(pairs[:1]) == [write(pairs[0])]


@pytest.mark.parametrize("script", ["Chinese", "Thai", "Hindi"])
def test_the_language_model(script):
    write = Writer(script)
    settings = (
        "model.width=32 model.layers=1 trainer.max_steps=60 schedule.warmup_steps=5 "
        "optimizer.lr=0.02 generation.tokens=6"
    )
    stories = [*map(write, itertools.islice(_stories("train", "main"), 600))]
    assert fit("transformer_lm", settings, train=stories)["valid"]["loss"] < 2.5
    prompt = write("the")
    (text,) = reprotrain.load("run").predict([prompt])
    assert text.startswith(prompt)
    assert {*text[len(prompt) :]} <= {*"".join(stories)}
    assert len(text) > len(prompt)


@pytest.mark.parametrize("script", ["Japanese", "Thai", "Arabic"])
def test_the_classifier(script):
    write = Writer(script)
    rows = [f"{write(text)}\t{write(label)}" for text, label in _topics("train", "main")]
    settings = "model.width=16 trainer.max_steps=40 optimizer.lr=0.02"
    assert fit("textcat", settings, train=["text\tlabel", *rows])["valid"]["accuracy"] > 0.7


def test_the_tagger():
    """Chinese is tagged character by character, and asked about as it is written."""
    write = Writer("Chinese")

    def by_characters(line):
        word, _, tag = line.partition(" ")
        tags = tag, tag.replace("B-", "I-")
        return map(" ".join, zip(write.word(word), tags, strict=True)) if line else [""]

    rows = [row for line in tagged_lines("train", "main") for row in by_characters(line)]
    settings = (
        "model.width=16 model.character_width=16 trainer.max_steps=160 optimizer.lr=0.05 "
        "schedule.warmup_steps=2 model.dropout=0"
    )
    assert fit("tagger", settings, train=rows)["valid"]["f1"] > 0.6
    characters = [row[0] for row in rows[: rows.index("")]]
    (answer,) = reprotrain.load("run").predict(["".join(characters)])
    assert answer["tokens"] == characters
    assert answer["spans"]


@pytest.mark.parametrize("script", ["Chinese", "Thai", "Korean"])
def test_the_ranker(script):
    write, (*tables, judgements) = Writer(script), collection("main")
    documents, queries = (
        [f"{row.split()[0]}\t{write(row.split(None, 1)[1])}" for row in rows[1:]] for rows in tables
    )
    settings = "trainer.epochs=2 trainer.steps_per_epoch=16"
    scores = fit("ranker", settings, documents=documents, queries=queries, train=judgements)["test"]
    assert scores["map"] > scores["first_stage_map"] + 0.02 > 0.15
