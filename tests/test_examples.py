"""The examples of real training loops: each learns, and keeps its bits across a kill."""

import importlib
import signal
import sys
from pathlib import Path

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


def test_a_users_own_lora_and_its_export():
    rows = [f"{['word', 'topic'][n % 2]} {'more ' * (n % 5)},label {n % 2}" for n in range(210)]
    Path("train.csv").write_text("\n".join(["text,label", *rows]))
    base = str(save_model(Path("base").absolute(), "bert"))
    metrics = across_a_kill("lora", "Lora", base=base, epochs=3, lr=0.02)
    assert metrics["valid"]["accuracy"] == 1
    Child(lambda: reprotrain.export("run", "hf", format="huggingface")).ok()
    outputs = transformers.pipeline("text-classification", "hf")(["word more", "topic more"])
    assert [output["label"] for output in outputs] == ["label 0", "label 1"]
