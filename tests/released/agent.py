"""A program with rollouts and a replay buffer, for the run in `played/`. Never edit it."""

import numpy as np
import torch
from torch import nn

from reprotrain import ReplayBuffer, Rollouts, Trainer


class Agent(Trainer):
    def __init__(self, **settings):
        usual = {"epochs": 3, "batch_size": 2, "device": "cpu", "checkpoint_every": 1}
        super().__init__(**usual | settings)
        self.memory = ReplayBuffer(5, keep="reservoir")

    def build_model(self):
        return nn.Linear(2, 1)

    def train_data(self):
        return Rollouts(self.play, [{"place": torch.zeros(2)} for _ in range(2)], passes=2)

    def play(self, model, item):
        item["place"] = item["place"] / 2 + model(item["place"]) + torch.rand(2)
        lengths = [1, 1 + self.epoch % 3]
        return [(item["place"], np.float32(n), n, {"steps": torch.ones(n)}, "a") for n in lengths]

    def collate(self, examples):
        return examples

    def loss(self, model, batch):
        self.memory.extend(batch)
        examples = [*batch, *self.memory]
        errors = [model(x) - float(y) * n - more["steps"].sum() for x, y, n, more, _ in examples]
        return torch.cat(errors).square().mean()
