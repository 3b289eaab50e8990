"""Faults to plant in a sound trainer."""

import time

import numpy as np
import torch
from torch import nn
from toys import Noisy, Toy


class Unseeded(Noisy):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().random(), y


class InPlace(Noisy):
    def __getitem__(self, index):
        self.x[index] *= 1.01
        return super().__getitem__(index)


class SetVocabulary(Toy):
    def train_data(self):
        words = "the quick brown fox jumps over a lazy dog".split()
        ids = {word: n for n, word in enumerate(set(words))}
        return [(torch.full((4,), ids[word] / 9), torch.ones(1)) for word in words]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 100)


class Clocked(nn.Module):
    def forward(self, x):
        return x + time.time() % 1


class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(np.random.default_rng().random(1, np.float32))


class NoisyBackward(nn.Module):
    def forward(self, x):
        return Jitter.apply(x)


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.rand(x.shape, generator=self.generator)


def with_data(kind):
    return type("Planted", (Toy,), {"train_data": lambda self: kind(22)})


def with_layer(kind):
    return type(
        "Planted",
        (Toy,),
        {"build_model": lambda self: nn.Sequential(nn.Linear(4, 8), kind(), nn.Linear(8, 1))},
    )
