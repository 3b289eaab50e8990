"""Text in other scripts than Latin, and settings that do not suit the data."""

import pytest
from reprotrain.recipes.tagger.running_text import Splitter
from reprotrain.recipes.text.scripts import bleu_tokenizer, lacks_spaces
from tiny_recipes import tiny
from toys import Toy

from reprotrain.cli.compose import compose


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("我们在 IBM 工作。", "zh"),
        ("私は東京に住んでいます。", "char"),
        ("ฉันทำงานที่บ้าน", "char"),
        ("मैं घर जा रहा हूँ।", "intl"),
        ("هل أنت بخير؟", "intl"),
        ("나는 집에 간다.", "char"),
        ("Über den Fluss, sagt 李 leise.", "13a"),
        ("", "13a"),
    ],
)
def test_bleu_has_the_scripts_tokenizer(text, tokenizer):
    assert bleu_tokenizer(text.split()) == tokenizer


def test_a_script_is_noticed_however_late_it_comes_and_spaces_in_it_are_kept():
    assert lacks_spaces(["plain words"] * 5000 + ["我们今天喝绿茶。"] * 500)
    assert not lacks_spaces(["我们 今天 喝 绿茶 。"] * 500)


def test_a_perfect_chinese_translation_scores_100_among_latin_names(tmp_path):
    command = [*tiny("nmt_brnn"), "data.valid_share=0"]
    rows = (f"we drink tea\t我们今天喝绿茶。{f'Brand{n}' * (n % 4 == 0)}\n" for n in range(200))
    (tmp_path / "pairs.tsv").write_text("".join(["source\ttarget\n", *rows]), "utf-8")
    (trainer := compose([*command, "trainer.max_steps=1"]).trainer()).fit()
    outputs = [{"loss": (0.0, 1), "texts": [("我们今天喝绿茶。",) * 2]}]
    assert trainer.score(outputs)["bleu"] == pytest.approx(100)


def test_unspaced_text_is_split_as_the_taggers_training_data_was(capsys):
    def words_in(inputs, forms):
        return Splitter(forms).words_in(inputs)

    text = "王明在IBM工作了很多年。"
    by_characters = words_in([text, ["王明"]], ["王", "IBM", "。"])
    assert by_characters == [[*"王明在", "IBM", *"工作了很多年。"], ["王明"]]
    assert words_in(["홍길동은 간다"], [*"홍길동은간다"]) == [[*"홍길동은간다"]]
    assert words_in(["홍길동은 간다"], ["홍길동", "은"]) == [["홍길동은", "간다"]]
    assert words_in(["ที่บ้าน"], [*"ที่บ้าน"]) == [[*"ที่บ้าน"]]
    assert words_in(["ที่บ้าน"], ["ที่", "า"]) == [["ที่", "บ้", "า", "น"]]
    assert words_in(["王明 在 北京"], ["王明", "在"]) == [["王明", "在", "北京"]]
    assert not capsys.readouterr().err
    assert words_in([text], ["王明", "在"]) == [[text[:-1], "。"]]
    assert "is tagged as one word" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "warns"), [({}, True), ({"epochs": 4}, False), ({"max_steps": 2}, False)]
)
def test_a_run_that_ends_within_its_warm_up_says_so(settings, warns, capsys):
    Toy(schedule={"warmup_steps": 16}, **settings).fit()
    assert ("All 12 steps lie within the warm-up" in capsys.readouterr().err) == warns
