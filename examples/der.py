"""DER++ on MNIST, as in Buzzega et al. (arXiv 2004.07211); or plain rehearsal.

    python examples/der.py FOLDER split --buffer 500
    python examples/der.py FOLDER permuted --buffer 5120
    python examples/der.py FOLDER split --rehearsal 500 --lr 0.1

FOLDER holds MNIST's four gzipped IDX files.
"""

import argparse
import functools
import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

from reprotrain import Config, ReplayBuffer, Trainer, order, to_device

SETTINGS: dict[str, Any] = {
    "optimizer": {"name": "sgd"},
    "eval_batch_size": 1000,
    "validation": {"metric": "accuracy"},
    "keep_checkpoints": 1,
}
SPLIT, PERMUTED = ["01", "23", "45", "67", "89"], [f"p{number}" for number in range(20)]
PROTOCOLS: dict[str, dict[str, Any]] = {
    "split": {"tasks": SPLIT, "batch_size": 10, "lr": 0.03, "alpha": 1.0, "beta": 0.5},
    "permuted": {"tasks": PERMUTED, "batch_size": 128, "lr": 0.2, "alpha": 0.5, "beta": 1.0},
}


@dataclass(frozen=True)
class DerConfig(Config):
    folder: Path = Path("mnist")
    buffer: int = 0  # examples. With none, the loss is the plain one
    alpha: float = 1.0  # the weight of keeping old examples' logits
    beta: float = 0.5  # and that of their labels
    held_out: int = 0  # training images to validate on


@functools.cache
def read(folder: Path, name: str, header: int) -> Tensor:
    data = bytearray(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header)


class Digits:
    """A task's images: those of the digits in its name, or all, with their pixels permuted."""

    def __init__(self, folder: Path, prefix: str, part: slice, task: str) -> None:
        self.images = read(folder, f"{prefix}-images-idx3", 16).view(-1, 784)
        self.labels = read(folder, f"{prefix}-labels-idx1", 8).long()
        self.rows, self.pixels = torch.arange(len(self.labels))[part], torch.arange(784)
        if task.isdigit():
            digits = torch.tensor([int(digit) for digit in task])
            self.rows = self.rows[torch.isin(self.labels[self.rows], digits)]
        else:
            self.pixels = torch.tensor(order.permutation(784, "pixels", task))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = int(self.rows[index])
        return self.images[row].index_select(0, self.pixels) / 255, self.labels[row]


class Der(Trainer):
    config: DerConfig

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.buffer = ReplayBuffer(self.config.buffer or 1, keep="reservoir")

    def build_model(self) -> nn.Module:
        layers = [nn.Linear(784, 100), nn.Linear(100, 100), nn.Linear(100, 10)]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])

    def train_data(self) -> Digits:
        return Digits(self.config.folder, "train", slice(self.config.held_out, None), self.task)

    def eval_data(self, split: str) -> Digits | None:
        folder, held_out = self.config.folder, self.config.held_out
        if split == "test":
            return Digits(folder, "t10k", slice(None), self.task)
        return Digits(folder, "train", slice(held_out), self.task) if held_out else None

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        logits = model(images)
        loss = F.cross_entropy(logits, labels)
        if len(self.buffer):
            old_images, _, old_logits = to_device(self.buffer.sample(len(labels)), self.device)
            loss += self.config.alpha * F.mse_loss(model(old_images), old_logits)
            old_images, old_labels, _ = to_device(self.buffer.sample(len(labels)), self.device)
            loss += self.config.beta * F.cross_entropy(model(old_images), old_labels)
        if self.config.buffer:
            self.buffer.extend(zip(images, labels, logits, strict=True))
        return loss

    def distribution(self, model: nn.Module, batch: list[Tensor]) -> Categorical:
        return Categorical(logits=model(batch[0]))  # for EWC

    def eval_step(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("protocol", choices=PROTOCOLS)
    for name in ("--buffer", "--rehearsal", "--held-out", "--seed"):
        parser.add_argument(name, type=int)
    for name in ("--lr", "--ewc-lambda", "--ewc-decay"):
        parser.add_argument(name, type=float)
    options = vars(parser.parse_args())
    result = Der(**SETTINGS | PROTOCOLS[options.pop("protocol")] | options).fit()
    split = "valid" if "held_out" in options else "test"
    print(f"average {split} accuracy {result['tasks'][split]['average']:.2%}")


if __name__ == "__main__":
    main()
