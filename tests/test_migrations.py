"""The plain settings that a stored config gets in place of its edition."""

import copy
import json
from pathlib import Path

import pytest

from reprotrain.cli.compose import compose
from reprotrain.settings import flatten, to_plain, with_changes
from reprotrain.storage.migrations import _with_recipe_settings, write_out_edition

FIRST_RELEASE = Path(__file__).parent / "released/stored/format-1-04548ec"
RECIPES = ["nmt_brnn", "transformer_lm", "textcat", "ranker", "tagger"]
SUBCLASS = {"class": {"module": "__main__", "name": "Mine", "file": "/project/mine.py"}}


def stored(program):
    (path,) = (FIRST_RELEASE / program).glob("killed/manifest.json")
    manifest = json.loads(path.read_text())
    return manifest["config"], manifest["trainer"]


def lifted(program, changes, is_subclass=False):
    config, blueprint = stored(program)
    for key, value in changes.items():
        section, name = key.split(".")
        config.setdefault(section, {})[name] = value
    return flatten(write_out_edition(config, SUBCLASS if is_subclass else blueprint))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_lifted_config_leaves_no_setting_to_todays_defaults(recipe):
    config, blueprint = stored(recipe)
    before = copy.deepcopy(config)
    written = _with_recipe_settings(write_out_edition(config, blueprint))
    today = with_changes(compose([f"+recipe={recipe}"]).config, written)
    assert flatten(to_plain(today)).keys() - flatten(written).keys() <= {"trainer.edition"}
    assert config == before


@pytest.mark.parametrize(
    ("recipe", "key", "given", "first", "second", "subclass_in_second"),
    [
        ("nmt_brnn", "trainer.ema_decay", None, None, "growing", None),
        ("nmt_brnn", "trainer.ema_decay", 0.9, 0.9, 0.9, 0.9),
        ("nmt_brnn", "data.max_held_out", None, None, 2_000, None),
        ("transformer_lm", "data.overflow", "auto", "truncate", "window", "truncate"),
        ("transformer_lm", "data.overflow", "error", "error", "error", "error"),
        ("textcat", "data.valid_share", 0.4, 0.5, 0.4, 0.4),
        ("tagger", "data.valid_share", 0.0, 0.0, 0.0, 0.0),
        ("ranker", "data.valid_share", 0.4, 0.4, 0.4, 0.4),
        ("ranker", "data.character_pairs", None, False, True, True),
    ],
)
def test_what_an_edition_implied(recipe, key, given, first, second, subclass_in_second):
    assert lifted(recipe, {key: given})[key] == first
    changes = {key: given, "trainer.edition": 2}
    assert lifted(recipe, changes)[key] == second
    assert lifted(recipe, changes, is_subclass=True)[key] == subclass_in_second
    assert "trainer.edition" not in lifted(recipe, changes)


def test_a_translator_with_sparse_embeddings_had_no_average():
    changes = {"trainer.edition": 2, "model.sparse_embeddings": True}
    assert lifted("nmt_brnn", changes)["trainer.ema_decay"] is None


def test_a_stream_of_text_had_its_exact_share():
    changes = {"data.document": "stream", "data.valid_share": 0.4}
    assert lifted("transformer_lm", changes)["data.valid_share"] == 0.4


@pytest.mark.parametrize(
    ("metric", "mode"), [("wer", "max"), ("val-loss", "max"), ("loss", "auto"), ("bleu", "auto")]
)
def test_the_first_edition_maximised_names_that_it_did_not_know(metric, mode):
    changes = {"validation.metric": metric}
    assert lifted("own_update", changes)["validation.mode"] == mode
    assert lifted("own_update", changes | {"trainer.edition": 2})["validation.mode"] == "auto"


def test_a_users_own_settings_stay_theirs():
    changes = {"trainer.edition": "paperback", "data.overflow": "auto", "data.valid_share": 0.4}
    assert lifted("own_update", changes).items() >= changes.items()
