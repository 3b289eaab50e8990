"""`trainer.compile`, really compiled. It needs a C++ compiler."""

import signal

import pytest
import torch
from processes import Child
from torch import nn
from toys import Toy, fit_until, journal_of, outcome

import reprotrain
from reprotrain.torch_private import graphs_compiled


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Dropout(0.2))
        self.outer = nn.Linear(16, 1)

    def forward(self, x):
        is_compiled = float(torch.compiler.is_compiling())
        return self.outer(self.inner(x).tanh().mean(1)), torch.full((), is_compiled)


class Ragged(Toy):
    """The resumed run meets the three lengths in another order."""

    def build_model(self):
        return Pooled()

    def train_data(self):
        return [(torch.randn(length, 4), torch.randn(1)) for length in (3, 3, 40, 40, 17, 17)]

    def eval_data(self, split):
        return self.train_data()[:2]

    def batches(self, data, epoch):
        return [[0, 1], [2, 3], [4, 5]]

    def loss(self, model, batch):
        output, is_compiled = model(batch[0])
        self.log("compiled", is_compiled)
        return nn.functional.mse_loss(output, batch[1])


def test_a_compiled_run_is_the_eager_one_to_rounding_and_itself_to_the_bit(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    usual = {"epochs": 2, "shards": 2, "optimizer": {"name": "sgd"}}

    def undisturbed():
        Ragged("reference", compile=True, **usual).fit()
        assert graphs_compiled() == 3  # one for each shape, and none for a step or an epoch

    Child(undisturbed).wait(600).ok()
    killed = Child(lambda: fit_until(Ragged(compile=True, checkpoint_every=1, **usual), 3)).wait()
    assert killed.code == -signal.SIGKILL, killed.err
    said = Child(lambda: Ragged(compile=True, procs=2, **usual).fit()).ok().err
    assert "Resuming from step 2" in said and "warning" not in said and "replayed" not in said
    assert outcome("run") == outcome("reference")

    Ragged("eager", **usual).fit()
    for compiled, eager in zip(journal_of("run"), journal_of("eager"), strict=True):
        assert (compiled["metrics"], eager["metrics"]) == ({"compiled": 1}, {"compiled": 0})
        for name in "loss", "grad_norm":
            assert compiled[name] == pytest.approx(eager[name], 1e-4)
    assert type(reprotrain.load("run").model) is Pooled


def test_torchs_own_layers_are_compiled_too_so_they_need_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))

    def train():
        from torch._inductor import config

        config.cpp.cxx = ("no-such-compiler",)
        with pytest.raises(reprotrain.ReprotrainError, match=r"needs a C\+\+ compiler"):
            Toy(compile=True).fit()

    Child(train).ok()
