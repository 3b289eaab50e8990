"""What a recipe says of its data before the first step, and the `data` command."""

import os
from pathlib import Path

import pytest
from processes import cli
from reprotrain.recipes.text.sources import Source
from tiny_recipes import RECIPES, tiny
from toys import Toy

from reprotrain.cli.compose import compose
from reprotrain.commands.data import describe


def shown(recipe, text, *settings, name="a.tsv"):
    Path(name).write_text(text, "utf-8")
    return describe(compose([f"+recipe={recipe}", f"data.train={name}", *settings]).trainer())


def rows(form, count=40):
    return "".join(form.format(n=n, half=n % 2) + "\n" for n in range(count))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_says_before_its_first_step_what_the_command_does(recipe, capsys):
    said = describe(compose(command := tiny(recipe)).trainer()).splitlines()
    assert not Path("runs").exists()
    assert said[0].startswith("train: ")
    assert all(any(word in line for line in said) for word in ("first ", "cut", "overlap: "))
    capsys.readouterr()
    compose([*command, "trainer.max_steps=1"]).trainer().fit()
    before, found, _ = capsys.readouterr().err.partition("step 1")
    assert found
    assert all(line in before for line in said)


def test_the_command_shows_columns_counts_cuts_and_overlap():
    Path("a.csv").write_text("id,Intent,Message\n1,hi,hello there you\n2,bye,go\n3,hi,hey\n")
    Path("b.csv").write_text("text,label\ngo,bye\nleave,bye\n")
    settings = "data.train=a.csv data.valid=b.csv model.max_len=4 data.overflow=truncate"
    done = cli("data", "+recipe=textcat", *settings.split()).ok()
    assert done.out.replace(f"{Path.cwd()}/", "").splitlines() == [
        "train: 3 texts of 5 tokens, 1 (20.0%) cut, from a.csv",
        "  columns: data.text is 'Message', data.label is 'Intent'; not read: id",
        "  first example: hello there -> ['hi']",
        "  2 labels: hi 2, bye 1",
        "valid: 2 texts of 2 tokens, none cut, from b.csv",
        "  columns: data.text is 'text', data.label is 'label'",
        "  overlap: 1 of 2 (50.0%) are in the training data too",
    ]
    assert "the scores on them are too good" in done.err
    assert sorted(os.listdir()) == ["a.csv", "b.csv"]


def test_the_command_describes_any_trainer():
    assert "first example: " in describe(Toy())


def test_a_vocabulary_that_knows_too_little_is_warned_of(capsys):
    shown("transformer_lm", "text\n" + rows("a{n} b{n} c{n}"), "vocabulary.size=10")
    assert "are unknown" in (said := capsys.readouterr().err) and "too good" not in said


@pytest.mark.parametrize("recipe", ["nmt_brnn", "transformer_lm", "textcat", "tagger", "ranker"])
def test_sound_data_draws_no_warning(recipe, capsys):
    describe(compose([f"+recipe={recipe}"]).trainer())
    assert "warning" not in capsys.readouterr().err.lower()


def test_a_readers_warning_is_given_again_when_the_tokens_are_cached():
    for name in ("a.txt", "copy.txt"):
        Path(name).write_text("My title\n\ntext,label\n" + rows("say {n} again,c{half}"))
        said = cli("data", "+recipe=textcat", f"data.train={name}").ok().err
        assert said.count("the header is on") == said.count(f"{name}: the header is on") == 1


@pytest.mark.parametrize("share", [0.03, 0.05, 0.15, 0.3, 0.4, 0.5])
@pytest.mark.parametrize("by", ["content", "row"])
def test_the_share_that_is_held_out_is_the_one_asked_for(share, by):
    inputs = [*map(str, range(1000))]
    held, rest = (Source(Path(), part, share, by).chosen(inputs) for part in ("held", "rest"))
    assert abs(held.sum() - 1000 * share) <= 1
    assert (held ^ rest).all()


def test_a_recipe_holds_out_the_share_that_is_asked_for():
    command = [*tiny("textcat"), "data.valid_share=0.4"]
    assert "valid: 16 texts" in describe(compose(command).trainer())


@pytest.mark.parametrize(
    ("setting", "cut"),
    [
        ("seed=0", "none cut"),
        ("data.overflow=auto", "none cut"),
        ("data.overflow=truncate", "(90.2%) cut"),
    ],
)
def test_the_language_model_keeps_all_of_a_long_document(setting, cut):
    settings = f"{setting} model.max_len=12 data.valid_share=0"
    assert cut in shown("transformer_lm", "a b c " * 34, *settings.split(), name="a.txt")
