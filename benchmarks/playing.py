"""Rollouts on several processes, and replay buffers of several sizes."""

import importlib
import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from reprotrain import ReplayBuffer, Trainer
from reprotrain.run.session import driving
from reprotrain.training.loop_events import EpochClosed, Stepped

from . import work

WIDTH = 16


def rounds(procs: str) -> float:
    """Seconds for an epoch of the PPO example, with 8 x 2,048 moves and one pass of 4 steps."""
    ppo = importlib.import_module("examples.ppo")
    usual = {"horizon": 2048, "passes": 1, "batch_size": 4096, "epochs": 4, "quiet": True}
    trainer = ppo.Ppo(
        **ppo.SETTINGS | usual | {"validation": {"every_epochs": 0}}, procs=int(procs)
    )
    with driving(trainer) as driver:
        ends = [time.perf_counter() for each in driver.all_events() if type(each) is EpochClosed]
        driver.finish()
    return statistics.median(b - a for a, b in pairwise(ends))


class Remembering(Trainer):
    """Its loss samples from a full buffer and adds to it. `plain` has tensors in its place."""

    def __init__(self, size: int, plain: bool = False, **settings: Any) -> None:
        super().__init__(quiet=True, **settings)
        columns = torch.rand(size, WIDTH), torch.rand(size, 1)
        self.buffer = ReplayBuffer(size)
        if plain:
            self.register("columns", [*columns])
        for first in range(0, 0 if plain else size, 10_000):
            self.buffer.extend(
                zip(*(each[first : first + 10_000] for each in columns), strict=True)
            )

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def train_data(self) -> Any:
        return torch.utils.data.TensorDataset(torch.rand(3200, WIDTH), torch.rand(3200, 1))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        self.buffer.extend(zip(*batch, strict=True))
        inputs, targets = map(torch.cat, zip(batch, self.buffer.sample(16), strict=True))
        return nn.functional.mse_loss(model(inputs), targets)


def step(size: str) -> float:
    """The mean seconds of a step on two shards, with the ends of epochs that are not saved."""
    trainer = Remembering(int(size), shards=2, epochs=10, checkpoint={"every_epochs": 10})
    with driving(trainer) as driver:
        ends = [time.perf_counter() for each in driver.all_events() if type(each) is Stepped]
    return (ends[-1] - ends[100]) / (len(ends) - 101)


def save(kind: str) -> float:
    """Seconds until a million examples are on the disk, at the end of an epoch."""
    trainer = Remembering(1_000_000, kind == "tensors", steps_per_epoch=1, epochs=6)
    with driving(trainer) as driver:
        times = [
            time.perf_counter()
            for each in driver.all_events()
            if type(each) in (Stepped, EpochClosed)
        ]
    return statistics.median(b - a for a, b in zip(times[::2], times[1::2], strict=True))


if __name__ == "__main__":
    work.answer(globals())
