"""`checkpoint.frozen=once`, and a resume that builds one model."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from processes import Child
from safetensors.torch import load_file
from torch import nn
from toys import Toy, fit_until, result_of

import reprotrain
from reprotrain import ReprotrainError

ONCE = {"checkpoint": {"frozen": "once"}}


class Probe(Toy):
    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False)
        return model

    def prepare(self):
        return {"table": torch.arange(9)}


def frozen_files(run="run"):
    return {
        path.name: path.stat().st_mtime_ns for path in Path(run, "checkpoints/frozen").iterdir()
    }


def test_frozen_tensors_are_written_once_and_change_no_bit():
    killed = Child(lambda: fit_until(Probe(checkpoint_every=1, **ONCE), 7)).wait()
    assert killed.code == -signal.SIGKILL, killed.err
    before = frozen_files()
    result = Probe(**ONCE).fit()
    assert result == Probe("reference").fit() and frozen_files() == before and len(before) == 2
    own, whole = (
        load_file(Path(r, result["checkpoint"], "model.safetensors")) for r in ("run", "reference")
    )
    assert (sorted(own), len(whole)) == (["3.bias", "3.weight"], 4)
    assert reprotrain.verify("run").ok


def test_what_is_made_from_such_a_run_outlives_it():
    Probe(**ONCE).fit()
    scores = reprotrain.load("run").evaluate()
    reprotrain.export("run", "small")
    next(iter(Probe("child", init_from="run", **ONCE)))
    shutil.rmtree("run")
    assert len(load_file("small/model.safetensors")) == 4
    assert reprotrain.load("small").evaluate() == scores
    child = Probe("child", init_from="run", **ONCE).fit()
    assert child["fingerprint"] == Probe("other", init_from="small").fit()["fingerprint"]


def test_a_frozen_tensor_that_changes_gets_a_new_file_and_the_old_goes_with_its_checkpoints():
    class Drifting(Probe):
        def on_epoch_end(self, model, metrics):
            model[0].bias.add_(1)

    settings = {"validation": {"every_epochs": 0}, **ONCE}
    biases = [epoch.model()[0].bias for epoch in list(Drifting(**settings))]
    assert len(frozen_files()) == 1 + 3
    torch.testing.assert_close(biases[2], biases[0] + 2)
    Drifting(epochs=4, keep_checkpoints=1, validation={"every_epochs": 0}).fit()
    assert frozen_files() == {} and result_of("run")["step"] == 16


def test_a_damaged_frozen_file_is_refused():
    Probe(epochs=1, **ONCE).fit()
    for name in frozen_files():
        path = Path("run/checkpoints/frozen", name)
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(ReprotrainError, match=r"frozen/.* does not match its checksum"):
        Probe(**ONCE).fit()


def test_a_resume_builds_one_model():
    class Hooked(Toy):
        def build_model(self):
            with open("built", "a") as file:
                file.write("x")
            return super().build_model().append(nn.BatchNorm1d(1))

        def on_epoch_start(self, model):
            model[2].p *= 0.5

    settings = {"validation": {"every_epochs": 0}, "checkpoint_every": 1}
    assert Child(lambda: fit_until(Hooked(**settings), 7)).wait().code == -signal.SIGKILL
    Path("built").write_text("")
    Child(lambda: Hooked(**settings).fit()).ok()
    assert Path("built").read_text() == "x"
    assert result_of("run") == Hooked("reference", **settings).fit()


@pytest.mark.parametrize("until", [2, None])
@pytest.mark.parametrize("kept_as", ["attribute", "hook"])
def test_what_is_put_on_an_optimizer_is_neither_lost_nor_brought_back(kept_as, until):
    def shrink(optimizer, *_):
        optimizer.param_groups[0]["params"][0].detach().mul_(0.9)

    class Marking(Toy):
        def update(self, model, optimizer):
            if self.step == 0 and kept_as == "hook":
                optimizer.register_step_post_hook(shrink)
            elif self.step == 0:
                optimizer.is_warm = True
            if self.step == until:
                vars(optimizer).pop("is_warm", None)
                optimizer._optimizer_step_post_hooks.clear()
            if hasattr(optimizer, "is_warm"):
                shrink(optimizer)
            optimizer.step()

    for _ in Marking():
        break
    assert Marking().fit()["fingerprint"] == Marking("reference").fit()["fingerprint"]
