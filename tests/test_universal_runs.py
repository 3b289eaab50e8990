"""Whole runs in universal arithmetic. The stored bits came from another machine than yours."""

import doctest
import json
import signal
import sys
import textwrap

import pytest
import torch
from processes import DEVICES, Child
from reprotrain.universal.operations import COMPOSITES, EXACT_OPERATIONS, KERNELS
from tiny_models import pretrained, save_model
from tiny_recipes import tiny
from torch.nn import functional as F
from toys import Toy, fit_until, journal_of, outcome
from universal_programs import HERE, PROGRAMS, STORED, bits_of, bits_of_operations, trainer_for

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose

BITS = json.loads(STORED.read_text())
PAGE = HERE.parent / "docs/universal.md"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_has_the_stored_bits(name, device):
    found = Child(lambda: print(bits_of(name, device=device))).ok().out
    assert found.strip() == BITS["runs"][name]


@pytest.mark.parametrize("device", DEVICES)
def test_each_operation_has_the_stored_bits(device):
    found = Child(lambda: print(json.dumps(bits_of_operations(device)))).ok().out
    assert json.loads(found) == BITS["operations"]


def test_each_operation_has_them_on_the_branches_that_torch_takes_for_a_gpu():
    def as_on_a_gpu():
        def claiming(name, answer):
            real = getattr(torch.Tensor, name)
            return property(
                lambda x: answer if sys._getframe(1).f_globals is vars(F) else real.__get__(x)
            )

        torch.Tensor.is_cuda = claiming("is_cuda", True)
        torch.Tensor.is_cpu = claiming("is_cpu", False)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers._get_foreach_kernels_supported_devices = lambda: ["cpu"]
        print(json.dumps(bits_of_operations()))

    assert json.loads(Child(as_on_a_gpu).ok().out) == BITS["operations"]


@pytest.mark.parametrize(
    ("name", "change"), [("two tasks", {"threads": 2}), ("textcat", {"procs": 2})]
)
def test_a_killed_run_ends_with_them_on_other_threads_or_processes(name, change):
    assert Child(lambda: fit_until(trainer_for(name, name), 5)).wait().code == -signal.SIGKILL
    assert Child(lambda: print(bits_of(name, **change))).ok().out.strip() == BITS["runs"][name]


@pytest.mark.parametrize("recipe", ["bert", "gpt2", "tagger", "elmo"])
def test_other_models_have_the_same_bits_on_two_threads(recipe):
    if recipe in ("bert", "gpt2"):
        folder = save_model("model", recipe)
        command = pretrained("textcat" if recipe == "bert" else "transformer_lm", folder)
    else:
        command = tiny(recipe)
    command += ["trainer.arithmetic=universal", "trainer.epochs=1", "trainer.shards=1"]

    def train():
        for n in (1, 2):
            compose([*command, f"trainer.threads={n}", f"run.dir={n}"]).trainer().fit()

    Child(train).ok()
    assert outcome("1") == outcome("2")


def test_the_tools_compute_in_it_too():
    result = Toy(arithmetic="universal", shards=2).fit()
    assert reprotrain.replay("run", 7).record == journal_of("run")[6]
    assert reprotrain.load("run").evaluate("test") == result["metrics"]["test"]
    assert Toy("native", shards=2).fit()["fingerprint"] != result["fingerprint"]
    with pytest.raises(ReprotrainError, match=r"trainer\.arithmetic"):
        Toy(shards=2).fit()


def test_a_refusal_stops_the_run_and_leaves_torch_as_it_was():
    class Counts(Toy):
        def loss(self, model, batch):
            return model(batch[0]).exp().lgamma().mean()

    with pytest.raises(ReprotrainError, match=r"aten\.lgamma.*\n.*return model\(batch"):
        Counts(arithmetic="universal").fit()
    assert torch.ones(1).lgamma() == 0 and torch.backends.mkldnn.enabled


@pytest.mark.parametrize("setting", [{"precision": "bf16"}, {"compile": True}, {"portable": True}])
def test_settings_that_it_cannot_have(setting):
    with pytest.raises(ReprotrainError, match="arithmetic=universal needs"):
        Toy(arithmetic="universal", **setting)


def listing():
    def paragraph(title, names):
        words = ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: (n.strip("_"), n)))
        return textwrap.fill(f"**{title}** {words}.", 120, break_long_words=False)

    ours = {name.partition(".")[0] for name in [*KERNELS, *COMPOSITES]}
    return f"{paragraph('Ours:', ours)}\n\n{paragraph('Exact as they are:', EXACT_OPERATIONS)}\n"


def test_the_page_lists_what_is_covered_and_its_example_runs():
    """`python tests/test_universal_runs.py` writes the list."""
    assert PAGE.read_text().endswith(listing())
    assert doctest.testfile(str(PAGE), module_relative=False) == (0, 7)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition("**Ours:**")[0] + listing())
