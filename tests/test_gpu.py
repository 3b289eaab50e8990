"""The recipes and examples on a GPU, and checkpoints that come from one."""

import signal
import warnings
from pathlib import Path

import pytest
import torch
from processes import Child, cli
from test_examples import example
from test_gpu_hosts import same_across_a_kill
from test_stand_in import normed, recipe
from tiny_models import FAMILIES, pretrained, save_model
from tiny_recipes import RECIPES, tiny
from torch import nn
from toys import Toy, fit_until, outcome, result_of

from reprotrain.cli.compose import compose
from reprotrain.run.session import driving
from reprotrain.training.loop_events import StepBegins, Stepped

pytestmark = pytest.mark.gpu
GPU = "cuda"


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    "settings", [[], ["trainer.precision=bf16", "trainer.tf32=true", "run.workers=2"]]
)
def test_each_recipe_twice_and_across_a_kill(name, settings):
    command = [*tiny(name), f"run.device={GPU}", *settings]
    cli(*command, "run.dir=a").ok()
    cli(*command, "run.dir=b").ok()
    job = compose([*command, "run.dir=c", "checkpoint.every_steps=1"])
    assert Child(lambda: fit_until(job.trainer(), 5)).wait().code == -signal.SIGKILL
    cli(*command, "run.dir=c").ok()
    assert outcome("a") == outcome("b") == outcome("c")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("settings", [[], ["+preset=gpu", "model.lora_rank=2"]])
def test_each_pretrained_recipe_across_a_kill(name, settings):
    folder = save_model(Path("base").absolute(), FAMILIES[name])
    command = [*pretrained(name, folder), *settings, "checkpoint.every_steps=1"]
    same_across_a_kill(lambda run, **_: recipe(command)(run, GPU), step=5)


@pytest.mark.parametrize(("module", "name"), [("gan", "Gan"), ("two_towers", "TwoTowers")])
def test_examples_across_a_kill(module, name):
    sizes = {"epochs": 2, "steps_per_epoch": 4, "ema_decay": 0.9, "device": GPU}
    same_across_a_kill(lambda run, **more: example(module, name, run, **sizes, **more))


def waits_in_the_second_step(trainer):
    """Where torch itself says that the host has waited. An epoch's first step sets things up."""
    with driving(trainer) as driver, warnings.catch_warnings(record=True, action="always") as said:
        for event in driver.all_events():
            if isinstance(event, StepBegins) and driver.state.progress.step == 1:
                torch.cuda.set_sync_debug_mode("warn")
                said.clear()
            elif isinstance(event, Stepped) and driver.state.progress.step == 2:
                torch.cuda.set_sync_debug_mode("default")
                return [(w.filename, w.lineno) for w in said if "synchronizing" in str(w.message)]


@pytest.mark.parametrize("name", ["buffers", *(name for name in RECIPES if name != "textcat")])
def test_a_step_waits_at_most_three_times(name):
    """But for sparse gradients, which `textcat` has."""

    def count():
        if name == "buffers":
            trainer = normed("run", GPU, shards=2, ema_decay=0.9, clip_norm=0.1)
        else:
            trainer = recipe(tiny(name))("run", GPU)
        waits = waits_in_the_second_step(trainer)
        assert 0 < len(waits) <= 3, waits

    Child(count).ok()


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
