"""Ten permutations of MNIST in turn, as in van de Ven and Tolias (arXiv 1809.10635).

    python examples/permuted_mnist.py FOLDER                  # with EWC
    python examples/permuted_mnist.py FOLDER --ewc-lambda 0   # without

FOLDER holds MNIST's four gzipped IDX files.
"""

import argparse
import functools
import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from reprotrain import Config, Trainer, order

Batch = tuple[Tensor, Tensor]
_HELD_OUT = 5000


@dataclass(frozen=True)
class MnistConfig(Config):
    folder: Path = Path("mnist")
    width: int = 1000


@functools.cache
def read_digits(folder: Path, prefix: str) -> list[tuple[Any, int]]:
    """Images padded to 32 x 32 and flattened, with their labels."""
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes()),
            "u1",
            offset=header,
        )
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    padded = np.pad(images.reshape(-1, 28, 28), ((0, 0), (2, 2), (2, 2))).reshape(-1, 1024)
    return list(zip(padded, labels.tolist(), strict=True))


class PermutedMnist(Trainer):
    config: MnistConfig

    def build_model(self) -> nn.Module:
        width = self.config.width
        hidden = [nn.Linear(1024, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(width, 10))

    def train_data(self) -> list[tuple[Any, int]]:
        return read_digits(self.config.folder, "train")[:-_HELD_OUT]

    def eval_data(self, split: str) -> list[tuple[Any, int]]:
        if split == "test":
            return read_digits(self.config.folder, "t10k")
        return read_digits(self.config.folder, "train")[-_HELD_OUT:]

    def collate(self, examples: list[tuple[Any, int]]) -> Batch:
        images, labels = zip(*examples, strict=True)
        pixels = np.stack(images).take(order.permutation(1024, "pixels", self.task), axis=1)
        return torch.from_numpy(pixels) / 255, torch.tensor(labels)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def distribution(self, model: nn.Module, batch: Batch) -> Categorical:
        return Categorical(logits=model(batch[0]))  # for the true Fisher

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ewc-lambda", type=float, default=150.0)
    parser.add_argument("--ewc-decay", type=float, help="for online EWC; 1 forgets no Fisher")
    parser.add_argument("--new-optimizer", action="store_true", help="for each task")
    parser.add_argument("--tasks", type=int, default=10)
    parser.add_argument("--steps", type=int, default=5000, help="for each task")
    parser.add_argument("--width", type=int, default=1000)
    parser.add_argument("--fisher-examples", type=int, default=4096)
    options = parser.parse_args()
    result = PermutedMnist(
        folder=options.folder,
        width=options.width,
        tasks=[str(number) for number in range(1, options.tasks + 1)],
        steps_per_epoch=options.steps,
        batch_size=128,
        eval_batch_size=1000,
        optimizer={"name": "adam", "lr": 1e-4},
        keep_optimizer=not options.new_optimizer,
        validation={"metric": "accuracy"},
        ewc_lambda=options.ewc_lambda,
        ewc_decay=options.ewc_decay,
        ewc_examples=options.fisher_examples,
        keep_checkpoints=1,
    ).fit()
    for split in ("valid", "test") if "tasks" in result else ():
        print(f"average {split} accuracy {result['tasks'][split]['average']:.2%}")


if __name__ == "__main__":
    main()
