"""Two encoders learn to match two views of one thing, with all the batch's others as negatives.

python examples/two_towers.py [PROCESSES]
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from reprotrain import Trainer, WholeBatch


def tower(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.GELU(), nn.Dropout(0.05), nn.Linear(128, 32))


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.text = tower(48), tower(24)
        self.log_scale = nn.Parameter(torch.tensor(2.0))


class TwoTowers(Trainer):
    def prepare(self) -> dict[str, Tensor]:
        return {"image": torch.randn(12, 48) / 2, "text": torch.randn(12, 24) / 2}

    def views(self, count: int) -> TensorDataset:
        things = torch.randn(count, 12)
        clean = [(things @ self.assets[name]).tanh() for name in ("image", "text")]
        return TensorDataset(*(view + 0.2 * torch.randn_like(view) for view in clean))

    def train_data(self) -> TensorDataset:
        return self.views(10_240)

    def eval_data(self, split: str) -> TensorDataset:
        return self.views(1024)

    def build_model(self) -> Towers:
        return Towers()

    def loss(self, model: Towers, batch: list[Tensor]) -> WholeBatch:
        """This sees one shard. `contrast` gets the rows of all."""
        return WholeBatch(
            self.contrast, model.image(batch[0]), model.text(batch[1]), model.log_scale
        )

    def contrast(self, images: Tensor, texts: Tensor, log_scale: Tensor) -> Tensor:
        logits = F.normalize(images) @ F.normalize(texts).T * log_scale.exp()
        partners = torch.arange(len(logits), device=logits.device)
        self.log("accuracy", (logits.argmax(1) == partners).float().mean())
        return (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2


SETTINGS: dict[str, Any] = {"epochs": 5, "batch_size": 256, "shards": 4, "lr": 3e-3}

if __name__ == "__main__":
    TwoTowers(procs=int(sys.argv[1]) if sys.argv[1:] else 1, **SETTINGS).fit()
