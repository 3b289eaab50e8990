"""The examples of real training loops: each learns, and keeps its bits across a kill."""

import gzip
import importlib
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from processes import Child
from tiny_models import save_model
from toys import fit_until, outcome

import reprotrain

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(module, name, run, **settings):
    sys.dont_write_bytecode = True
    sys.path.append(str(EXAMPLES))
    source = importlib.import_module(module)
    usual = getattr(source, "SETTINGS", {}) | {"device": "cpu"}
    return getattr(source, name)(run_dir=run, **usual | settings)


def across_a_kill(module, name, **settings):
    Child(lambda: example(module, name, "reference", **settings).fit()).ok()
    killed = Child(
        lambda: fit_until(example(module, name, "run", checkpoint_every=2, **settings), 5)
    )
    assert killed.wait().code == -signal.SIGKILL, killed.err
    said = Child(lambda: example(module, name, "run", procs=2, **settings).fit()).ok().err
    assert "Resuming from step 4" in said and "processes: 2" in said
    assert "warning" not in said and "replayed" not in said and "Changed" not in said
    assert outcome("run") == outcome("reference")
    return outcome("run")[0]["metrics"]


def test_the_gan():
    assert across_a_kill("gan", "Gan", epochs=2, ema_decay=0.9)["test"]["precision"] > 0


def test_the_two_towers():
    assert across_a_kill("two_towers", "TwoTowers", epochs=1)["test"]["accuracy"] > 0.8


def test_ppo_has_one_fingerprint_on_any_processes_and_ends_rounds_on_its_kl():
    small = {"epochs": 4, "horizon": 64, "batch_size": 128, "passes": 4, "target_kl": 1e-3}
    metrics = across_a_kill("ppo", "Ppo", **small)  # which falls between two uses of a round
    Child(lambda: example("ppo", "Ppo", "three", procs=3, **small).fit()).ok()
    assert outcome("three") == outcome("reference")
    assert 4 < outcome("run")[0]["step"] < 4 * 16 and metrics["train"]["self.stop_epoch"]


@pytest.mark.slow
def test_ppo_balances_the_pole():
    assert example("ppo", "Ppo", "run", epochs=10).fit()["metrics"]["valid"]["return"] > 200


def test_dqn():
    metrics = across_a_kill("dqn", "Dqn", epochs=3, steps_per_epoch=3, capacity=300)
    assert metrics["train"]["episode"] > 8


@pytest.mark.parametrize("method", [{"buffer": 40}, {"rehearsal": 40}], ids=str)
def test_der_and_rehearsal_remember_what_plain_training_forgets(method):
    generator = np.random.default_rng(0)
    patterns = (generator.random(784) < 0.2) | (generator.random((10, 784)) < 0.05)  # much alike
    for prefix, count in (("train", 1500), ("t10k", 100)):
        labels = np.arange(count, dtype="u1") % 10
        images = (patterns[labels] * generator.integers(256, size=(count, 784))).astype("u1")
        Path(f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.data))
        Path(f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.data))
    usual = {"folder": ".", "tasks": ["01", "23", "45"], "batch_size": 10, "lr": 0.1, "shards": 2}
    across_a_kill("der", "Der", **usual | method)
    plain = example("der", "Der", "plain", **usual).fit()["tasks"]["test"]["average"]
    assert plain < 0.7 and outcome("run")[0]["tasks"]["test"]["average"] > 0.95


def test_a_users_own_lora_and_its_export():
    rows = [f"{['word', 'topic'][n % 2]} {'more ' * (n % 5)},label {n % 2}" for n in range(210)]
    Path("train.csv").write_text("\n".join(["text,label", *rows]))
    base = str(save_model(Path("base").absolute(), "bert"))
    metrics = across_a_kill("lora", "Lora", base=base, epochs=3, lr=0.02)
    assert metrics["valid"]["accuracy"] == 1
    Child(lambda: reprotrain.export("run", "hf", format="huggingface")).ok()
    outputs = transformers.pipeline("text-classification", "hf")(["word more", "topic more"])
    assert [output["label"] for output in outputs] == ["label 0", "label 1"]
