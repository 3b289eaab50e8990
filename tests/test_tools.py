import html.parser
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import cli
from safetensors.torch import load_file
from torch import nn
from toys import Toy, contents, journal_of, result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.determinism.digests import digest
from reprotrain.storage.checkpoint import Checkpoint

RELEASED = Path(__file__).parent / "released/stored"


class OtherLoss(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + (self.step >= 5))


@pytest.mark.parametrize(
    ("other", "step", "cause", "change"),
    [
        (lambda: Toy("b", seed=1), 0, "initial weights", "seed: 0 -> 1"),
        (lambda: Toy("b", batch_size=5), 1, "the batch", "trainer.batch_size: 6 -> 5"),
        (lambda: OtherLoss("b"), 6, "the loss", "OtherLoss.loss"),
        (lambda: Toy("b", lr=0.1), 1, "the update", "optimizer.lr"),
    ],
)
def test_diff_finds_where_and_why_two_runs_part(other, step, cause, change):
    Toy("a").fit()
    other().fit()
    difference = reprotrain.diff("a", "b")
    assert difference.step == step and cause in difference.cause and change in str(difference)


def test_another_loss_is_no_difference_in_the_data():
    Toy("a").fit()
    OtherLoss("b").fit()
    assert reprotrain.diff("a", "b").changes["data"] == []


def test_diffs_exit_codes():
    Toy("a").fit()
    Toy("b", checkpoint_every=1).fit()
    Toy("c", lr=0.1).fit()
    assert [cli("diff", "a", other).code for other in ("b", "c", "nowhere")] == [0, 1, 2]


def test_replay_rebuilds_any_step_and_changes_nothing():
    Toy(keep_checkpoints=1, shards=2).fit()
    before = contents("run")
    for step in (3, 6, 12):
        replayed = reprotrain.replay("run", step)
        assert (
            replayed.fingerprint == Toy(f"to{step}", max_steps=step, shards=2).fit()["fingerprint"]
        )
        assert replayed.record == journal_of("run")[step - 1]
    printed = cli("replay", "run", "--step", "6", "--examples", "--out", "six").ok().out
    assert len(printed.splitlines()) == 2 + 6 and Checkpoint(Path("six")).fingerprint in printed
    assert contents("run") == before
    with pytest.raises(ReprotrainError, match="ends at step 12"):
        reprotrain.replay("run", 13)


class Scaled(Toy):
    scale, words = 2.0, frozenset("ab")

    def loss(self, model, batch):
        return super().loss(model, batch) * self.scale * len(self.words)


@pytest.mark.parametrize("assigned", [{}, {"scale": 2.0}, {"scale": 3.0}])
def test_replay_has_the_attributes_of_the_class_and_those_that_a_script_set(assigned):
    trainer = Scaled()
    for name, value in assigned.items():
        setattr(trainer, name, value)
    trainer.fit()
    assert reprotrain.replay("run", 3).record == journal_of("run")[2]


def test_an_export_is_the_best_weights_for_plain_safetensors():
    best = Toy().fit()["best"]["checkpoint"]
    cli("export", "run", "small").ok()
    model = Toy().build_model()
    model.load_state_dict(load_file("small/model.safetensors"))
    assert torch.equal(model[0].weight, load_file(f"run/{best}/model.safetensors")["0.weight"])
    assert json.loads(Path("small/config.json").read_text())["optimizer"]["lr"] == 0.02
    assert (
        not Path("small/optimizer.safetensors").exists()
        and "exists" in cli("export", "run", "small").err
    )
    assert Toy("child", init_from="small", epochs=1).fit()["parent"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"


def test_a_report_shows_seeds_restarts_and_tasks_and_keeps_text_as_text():
    hostile = '"><script>alert(1)<\\script><img src=x>'
    settings = {"tasks": [hostile, "b"], "epochs": 1, "ewc_lambda": 1.0}
    next(iter(Toy(hostile, **settings)))
    Toy(hostile, **settings).fit()
    Toy("second", seed=1, **settings).fit()
    page = Page(cli("report", hostile, "second").ok().out.strip())
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert {"restart", "band", "mean"} < {attributes.get("class") for _, attributes in page.tags}
    for words in (
        f"after {hostile}",
        "over 2 seeds",
        "forgetting",
        result_of("second")["fingerprint"],
    ):
        assert words in page.text


class Released(Toy):
    """The trainer that wrote tests/released. Its data is made without a random draw."""

    def __init__(self, run_dir, **settings):
        usual = {
            "tasks": ["a", "b"],
            "epochs": 1,
            "ewc_lambda": 1.0,
            "schedule": {"name": "cosine"},
        }
        super().__init__(run_dir, **usual | settings)
        self.seen = self.register("seen", {(1, "a"): float("inf"), 2: 0})

    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))

    def train_data(self):
        return [(torch.tensor([n / 8, n % 3.0]), torch.ones(1)) for n in range(12)]

    def eval_data(self, split):
        return self.train_data()

    def on_step_end(self, model, metrics):
        self.seen[2] += 1


def test_a_setting_that_a_released_run_lacks_is_no_difference():
    Released("new").fit()
    assert reprotrain.diff(RELEASED / "format-1-63c0f65/toy/killed", "new").changes["config"] == []
    shutil.copytree(RELEASED / "format-1-63c0f65/toy/killed", "old")
    loaded = reprotrain.load("old", factory=lambda: Released("old", keep_optimizer=True))
    assert not loaded.trainer.config.trainer.keep_optimizer


@pytest.mark.parametrize("version", ["format-1-63c0f65/toy/killed", "format-2-ab92aa9/toy/killed"])
def test_a_released_run_opens_whole_and_goes_on(version):
    shutil.copytree(RELEASED / version, "run")
    stored = result_of("run")
    assert stored["fingerprint"] in cli("inspect", "run").ok().out
    assert reprotrain.load("run", factory=lambda: Released("run")).evaluate(
        "valid"
    ) == pytest.approx(stored["metrics"]["valid"])
    trainer = Released("run", allow_drift=True)  # it may be another CPU
    first, second = trainer
    assert (first.cached, first.fingerprint, second.cached) == (True, stored["fingerprint"], False)
    assert trainer.seen == {(1, "a"): float("inf"), 2: 4} and second.metrics["ewc"] > 0
    with first._history.state_at(first.step) as state:
        assert state.capture().fingerprint() == stored["fingerprint"]
    assert digest(first.model().state_dict()) == digest(
        load_file(first.checkpoint / "model.safetensors")
    )
    fresh = Released("fresh").fit()["fingerprint"]
    if journal_of("fresh")[:2] == journal_of(RELEASED / version):  # so the CPU is alike
        assert second.fingerprint == fresh
    assert not result_of("run")["exact"]  # another release's arithmetic counts as another program


def test_loading_a_script_that_trains_at_its_top_level_trains_nothing():
    script = (
        "from toys import Toy\nclass Mine(Toy): pass\nMine(epochs={}).fit()\nprint('trained')\n"
    )
    Path("script.py").write_text(script.format(1))
    subprocess.run([sys.executable, "script.py"], check=True)
    Path("script.py").write_text(script.format(2))
    before = contents("run")
    scores = json.loads(cli("evaluate", "run").ok().out)
    assert scores == result_of("run")["metrics"]["test"] and contents("run") == before
