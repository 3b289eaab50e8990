"""Editions. The fixture `upgrade` hides the second until it is called."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from test_tools import RELEASED, Released
from tiny_recipes import tiny
from torch import nn
from toys import Toy, outcome, result_of

import reprotrain
from reprotrain import Config, ReprotrainError
from reprotrain.cli.compose import compose
from reprotrain.config import RunConfig, TrainerConfig
from reprotrain.determinism import editions


class Evolving(Toy):
    def build_model(self):
        activation = {1: nn.Tanh, 2: nn.ReLU}[self.config.trainer.edition]
        return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, 1))


@pytest.fixture
def upgrade(monkeypatch):
    second = editions.EDITIONS[2]
    monkeypatch.delitem(editions.EDITIONS, 2)
    return lambda: monkeypatch.setitem(editions.EDITIONS, 2, second)


def editions_by_folder():
    manifests = Path("runs").glob("*/manifest.json")
    return {path.parent.name: json.loads(path.read_text())["edition"] for path in manifests}


def test_a_run_keeps_its_edition_and_its_folder_after_an_upgrade(upgrade):
    Evolving("reference").fit()
    next(iter(Evolving(None)))
    before = editions_by_folder()
    upgrade()
    Evolving(None).fit()
    assert Evolving(None, edition=1).fit() == result_of("reference")
    assert editions_by_folder() == before
    (run,) = Path("runs").iterdir()
    assert outcome(run) == outcome("reference")
    for stored in (run, reprotrain.export(run)):
        assert isinstance(reprotrain.load(stored).model[1], nn.Tanh)
    assert reprotrain.replay(run, 5).record["step"] == 5


@pytest.mark.parametrize("order", [(None, 1), (1, None)])
def test_a_new_run_gets_the_newest_and_the_setting_gives_the_old_bits_elsewhere(upgrade, order):
    old = Evolving("reference").fit()["fingerprint"]
    upgrade()
    found = {edition: Evolving(None, edition=edition).fit()["fingerprint"] for edition in order}
    assert found[1] == old != found[None] == Evolving(None, edition=2).fit()["fingerprint"]
    assert sorted(editions_by_folder().values()) == [1, 2]
    assert "edition" in str(reprotrain.diff(*Path("runs").iterdir()))


def test_a_named_folder_refuses_another_edition_and_so_does_an_older_release(upgrade, monkeypatch):
    upgrade()
    Evolving(epochs=1).fit()
    with pytest.raises(ReprotrainError, match=r"trainer\.edition: 2 -> 1"):
        Evolving(edition=1).fit()
    monkeypatch.delitem(editions.EDITIONS, 2)
    for use in (Evolving().fit, lambda: reprotrain.load("run"), Evolving("new", edition=2).fit):
        with pytest.raises(ReprotrainError, match="has no edition 2"):
            use()


def test_a_run_that_records_no_edition_has_the_first(upgrade):
    upgrade()
    shutil.copytree(RELEASED / "format-1-63c0f65/toy/killed", "run")
    loaded = reprotrain.load("run", factory=lambda: Released("run"))
    trainer = Released("run", allow_drift=True)
    trainer.fit()
    assert loaded.trainer.config.trainer.edition == trainer.config.trainer.edition == 1


def test_a_users_subclass_has_the_same_bits_in_every_edition(upgrade):
    first = Toy("first").fit()["fingerprint"]
    upgrade()
    assert Toy("second").fit()["fingerprint"] == first


@pytest.mark.parametrize("recipe", ["nmt_brnn", "transformer_lm"])
def test_a_tuned_recipe_has_new_bits_and_a_users_subclass_of_it_the_old(recipe):
    def fingerprint(edition, is_subclass):
        settings = f"trainer.edition={edition}", f"run.dir={edition}-{is_subclass}"
        trainer = compose([*tiny(recipe), "trainer.epochs=1", *settings]).trainer()
        own = type("Own", (type(trainer),), {"__module__": __name__})
        return (own(trainer.config) if is_subclass else trainer).fit()["fingerprint"]

    assert fingerprint(1, False) == fingerprint(2, True) != fingerprint(2, False)


@dataclasses.dataclass(frozen=True)
class OwnTrainerSection(TrainerConfig):
    edition: str = "paperback"


def test_a_recipe_is_not_tuned_by_a_users_own_setting_of_that_name():
    trainer = compose([*tiny("nmt_brnn"), "trainer.edition=1", "run.dir=first"]).trainer()
    settings = vars(trainer.config.trainer) | {"edition": "paperback"}
    own = dataclasses.replace(
        trainer.config, trainer=OwnTrainerSection(**settings), run=RunConfig(dir="own", procs=1)
    )
    assert type(trainer)(own).fit()["fingerprint"] == trainer.fit()["fingerprint"]


@dataclasses.dataclass(frozen=True)
class InTheTrainerSection(Config):
    trainer: OwnTrainerSection = dataclasses.field(default_factory=OwnTrainerSection)


@dataclasses.dataclass(frozen=True)
class OwnRunSection(RunConfig):
    edition: str = "paperback"


@dataclasses.dataclass(frozen=True)
class InTheRunSection(Config):
    run: OwnRunSection = dataclasses.field(default_factory=OwnRunSection)


@dataclasses.dataclass(frozen=True)
class AtTheTop(Config):
    edition: str = "paperback"


@pytest.mark.parametrize(
    ("config", "read", "folders"),
    [
        (AtTheTop, lambda config: config.edition, 2),
        (InTheTrainerSection, lambda config: config.trainer.edition, 2),
        (InTheRunSection, lambda config: config.run.edition, 1),
    ],
)
def test_a_users_own_setting_of_that_name_stays_theirs(upgrade, config, read, folders):
    upgrade()
    cls = type("Own", (Toy,), {"__annotations__": {"config": config}})
    for edition in ("hardback", "paperback"):
        trainer = cls(None, edition=edition, epochs=1)
        trainer.fit()
        assert read(trainer.config) == edition
    assert len(editions_by_folder()) == folders


def test_a_recheck_compares_the_journals_fields_that_both_sides_have():
    def resume_after(change):
        shutil.rmtree("run", ignore_errors=True)
        Toy(epochs=1).fit()
        journal, manifest = Path("run/journal.jsonl"), Path("run/manifest.json")
        records = [json.loads(line) for line in journal.read_text().splitlines()]
        journal.write_text("".join(json.dumps(change(record)) + "\n" for record in records))
        manifest.write_text(manifest.read_text().replace('"python": "', '"python": "other '))
        return Toy().fit()

    assert resume_after(lambda record: {k: v for k, v in record.items() if k != "lr"})["exact"]
    assert resume_after(lambda record: record | {"retired": 1})["exact"]
    with pytest.raises(ReprotrainError, match="step 1, computed again, differs"):
        resume_after(lambda record: record | {"lr": 1})
