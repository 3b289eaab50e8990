import signal
from pathlib import Path

import pytest
import torch
from processes import Child, cli
from tiny_recipes import RECIPES, tiny
from torch import nn
from toys import Toy, fit_until, outcome, result_of

from reprotrain.cli.compose import compose

pytestmark = pytest.mark.gpu
GPU = "cuda"


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "settings", [[], ["trainer.precision=bf16", "trainer.tf32=true", "run.workers=2"]]
)
def test_each_recipe_twice_and_across_a_kill(recipe, settings):
    command = [*tiny(recipe), f"run.device={GPU}", *settings]
    cli(*command, "run.dir=a").ok()
    cli(*command, "run.dir=b").ok()
    job = compose([*command, "run.dir=c", "checkpoint.every_steps=1"])
    assert Child(lambda: fit_until(job.trainer(), 5)).wait().code == -signal.SIGKILL
    cli(*command, "run.dir=c").ok()
    assert outcome("a") == outcome("b") == outcome("c")


class Recurrent(Toy):
    def build_model(self):
        return nn.LSTM(1, 16, num_layers=2, dropout=0.3, bidirectional=True, batch_first=True)

    def loss(self, model, batch):
        return (model(batch[0][:, :, None])[0].mean((1, 2)) - batch[1][:, 0]).square().mean()


SETTINGS = {"tasks": ["a", "b"], "epochs": 2, "ewc_lambda": 1.0}


def test_a_plain_bidirectional_lstm_with_dropout():
    Child(lambda: Recurrent("reference", device=GPU, **SETTINGS).fit()).ok()
    Child(lambda: fit_until(Recurrent(device=GPU, checkpoint_every=1, **SETTINGS), 11)).wait()
    Child(lambda: Recurrent(device=GPU, **SETTINGS).fit()).ok()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize(("first", "second"), [("cpu", GPU), (GPU, "cpu")])
def test_a_checkpoint_crosses_devices_with_optimizer_and_ewc(first, second):
    def cross():
        *_, last = Recurrent(device=second, allow_drift=True, **SETTINGS).iter_train(
            only_cached=True
        )
        with last._history.state_at(last.step) as state:
            assert state.capture().fingerprint() == last.fingerprint
            assert state.capture().parts["ewc"].tensors
        moments = next(iter(state.optimization.optimizer.state.values()))["exp_avg"]
        assert moments.device.type == next(state.model.parameters()).device.type == second
        Recurrent(device=second, allow_drift=True, **SETTINGS).fit()

    Child(lambda: fit_until(Recurrent(device=first, **SETTINGS), 13)).wait()
    Child(cross).ok()
    assert (
        result_of("run")["step"] == 16
        and Path("run", result_of("run")["checkpoint"], "ewc.safetensors").exists()
    )


def test_two_gpus_give_the_bits_of_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for procs in (1, 2):
        Child(
            lambda n: Recurrent(f"run{n}", device=GPU, shards=3, procs=n, **SETTINGS).fit(), procs
        ).ok()
    assert outcome("run1") == outcome("run2")
