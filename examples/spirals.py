"""A Trainer subclass in one page. Kill it at any time, run it again, and compare fingerprints.

python examples/spirals.py
torchrun --nproc-per-node 2 examples/spirals.py     # the same bits
"""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from reprotrain import Trainer


def spirals(size: int) -> TensorDataset:
    """Three noisy arms. The draws are keyed, so each split has its own, every time."""
    labels, radius = torch.randint(3, (size,)), torch.rand(size)
    angle = 2 * math.pi * labels / 3 + 5 * radius + 0.2 * torch.randn(size)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


class Spirals(Trainer):
    def build_model(self) -> nn.Module:
        hidden = [nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(64, 3))

    def train_data(self) -> TensorDataset:
        return spirals(2000)

    def eval_data(self, split: str) -> TensorDataset:
        return spirals(500)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        logits = model(points)
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())
        return nn.functional.cross_entropy(logits, labels)


if __name__ == "__main__":
    for epoch in Spirals(run_dir="runs/spirals", seed=7, epochs=5, lr=0.01, shards=2, quiet=True):
        if epoch.is_main:
            accuracy, origin = epoch.metrics["valid/accuracy"], " (cached)" if epoch.cached else ""
            print(f"epoch {epoch.index}  accuracy {accuracy:.3f}  {epoch.fingerprint}{origin}")
