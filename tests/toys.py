"""Small trainers, and what it means for two runs to be the same."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

from reprotrain import Trainer
from reprotrain.run.session import driving
from reprotrain.training.loop_events import Stepped


class Noisy:
    """Examples that draw from all three generators."""

    def __init__(self, size):
        self.x = torch.randn(size, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(4)
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True)


class Toy(Trainer):
    """Three epochs of four steps, the last of each smaller."""

    def __init__(self, run_dir="run", **settings):
        usual = {"epochs": 3, "batch_size": 6, "lr": 0.02, "device": "cpu"}
        super().__init__(run_dir=run_dir, **usual | settings)

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))

    def train_data(self):
        return Noisy(22)

    def eval_data(self, split):
        return Noisy(5)

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def fit_until(trainer, step, number=signal.SIGKILL):
    """Train, and signal this process right after a step, once the save under way is done."""
    with driving(trainer) as driver:
        for event in driver.all_events():
            if isinstance(event, Stepped) and driver.state.progress.step == step:
                driver.checkpointer.saver.wait()
                os.kill(os.getpid(), number)


def as_if_long(folder="."):
    """Make the runs under a folder say that they have trained for an hour."""
    for path in Path(folder).rglob("checkpoints/step-*/state.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"seconds": 3600.0}))
        sums = json.loads(path.with_name("checksums.json").read_text())
        sums["state.json"] = xxhash.xxh3_128_hexdigest(path.read_bytes())
        path.with_name("checksums.json").write_text(json.dumps(sums))


def manifest_of(run):
    return json.loads(Path(run, "manifest.json").read_text())


def result_of(run):
    return json.loads(Path(run, "result.json").read_text())


def journal_of(run):
    return [json.loads(line) for line in Path(run, "journal.jsonl").read_text().splitlines()]


def outcome(run):
    """The result, the journal, and the bytes of the newest weights and optimizer."""
    result = result_of(run)
    assert result["status"] == "finished"
    files = (
        Path(run, result["checkpoint"], f"{name}.safetensors")
        for name in ("model", "optimizer", "ewc")
    )
    return result, journal_of(run), [file.read_bytes() for file in files if file.exists()]


def stored_tensors(run):
    """The newest checkpoint's tensors, put together from whatever files have their rows."""
    folder = Path(run, result_of(run)["checkpoint"])
    state, rows = json.loads((folder / "state.json").read_text()), {}
    for part in ("model", "optimizer", "ewc", "average"):
        names = state["frozen_files"].get(part), f"{part}.safetensors"
        for name in [*{*names} & {*state["files"]}, *state.get("slices", {}).get(part, ())]:
            for key, tensor in load_file(folder / name).items():
                data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
                rows[part, key] = rows.get((part, key), b"") + data
    return rows


def sliced_outcome(run):
    """As `outcome`, for runs whose files may be cut in other ways."""
    return *outcome(run)[:2], stored_tensors(run)


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rank():
    """This process's number in a run of several, or None. `torch.distributed` does not say."""
    ours = torch.distributed.distributed_c10d._world.pg_map
    return next((group.rank() for group in ours), None)
