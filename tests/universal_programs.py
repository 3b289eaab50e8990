"""Runs in universal arithmetic, whose bits are stored in universal_bits.json.

python tests/universal_programs.py --record      after a change that is meant to change them
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from tiny_recipes import tiny
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toys import journal_of, result_of
from universal_cases import CASES, computed, random_draws

from reprotrain import Trainer
from reprotrain.cli.compose import compose
from reprotrain.config import TrainerConfig
from reprotrain.determinism.digests import digest
from reprotrain.determinism.flags import choose_device, deterministic_mode

HERE = Path(__file__).absolute().parent
STORED = HERE / "universal_bits.json"
RECIPES = {
    "nmt_brnn": "model.width=32 trainer.steps_per_epoch=6 schedule.warmup_steps=2",
    "transformer_lm": "model.width=32 schedule.name=cosine schedule.warmup_steps=2",
    "textcat": "model.width=32",
}
PROGRAMS = [*RECIPES, "tutorial", "two tasks"]


class Images(Trainer):
    """A user's own layers, optimizer and schedule, with a Fisher between two tasks."""

    def build_model(self):
        front = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*front, nn.Dropout(0.1), nn.Linear(36, 3))

    def train_data(self):
        images = torch.randn(24, 1, 8, 8)
        return TensorDataset(images, images[:, 0, 0, :3].argmax(1))

    def eval_data(self, split):
        return self.train_data()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def distribution(self, model, batch):
        return torch.distributions.Categorical(logits=model(batch[0]))

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)

    def build_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def tutorials_class():
    blocks = re.findall(
        r"```python\n(.*?)```", (HERE.parent / "docs/tutorial.md").read_text(), re.S
    )
    block = next(block for block in blocks if "class Signs(" in block)
    Path("tutorial.py").write_text(block.partition("\nfor epoch in")[0])
    sys.path.insert(0, ".")
    try:
        return __import__("tutorial").Signs
    finally:
        del sys.path[0]


def trainer_for(name, run, arithmetic="universal", threads=1, device="cpu", procs=1):
    settings = {
        "trainer.arithmetic": arithmetic,
        "trainer.threads": threads,
        "trainer.shards": 2,
        "checkpoint.every_steps": 4,
        "run.dir": run,
        "run.device": device,
        "run.procs": procs,
        "run.quiet": True,
    }
    if name in RECIPES:
        overrides = [f"{key}={value}" for key, value in settings.items()]
        return compose([*tiny(name), *RECIPES[name].split(), *overrides]).trainer()
    if name == "tutorial":
        return tutorials_class()(settings, epochs=2, steps_per_epoch=10, lr=0.01)
    return Images(settings, tasks=["a", "b"], epochs=2, batch_size=8, ewc_lambda=5.0, clip_norm=1.0)


def bits_of(name, run=None, **settings):
    """The fingerprint, and a digest of each number in the journal and of each score."""
    result = trainer_for(name, run := run or name, **settings).fit()
    assert result_of(run)["exact"]
    return f"{result['fingerprint']} {digest([journal_of(run), result['metrics'], result['best']])}"


def bits_of_operations(device="cpu"):
    with deterministic_mode(TrainerConfig(arithmetic="universal"), choose_device(device)):
        found = {name: digest(computed(name, device=device)) for name in CASES}
        torch.manual_seed(0)
        return found | {"random draws": digest(random_draws(device))}


if __name__ == "__main__":
    assert sys.argv[1:] == ["--record"], __doc__
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        bits = {name: bits_of(name) for name in PROGRAMS}
    STORED.write_text(
        json.dumps({"runs": bits, "operations": bits_of_operations()}, indent=1) + "\n"
    )
