"""A GAN that learns eight clusters on a ring: two optimizers, and averaged weights.

python examples/gan.py [PROCESSES]
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Adam, Optimizer

from reprotrain import Trainer

NOISE = 8
ANGLES = torch.arange(8) * torch.pi / 4
CENTRES = torch.stack([ANGLES.cos(), ANGLES.sin()], 1) * 2


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Gan(Trainer):
    def build_model(self) -> nn.Module:
        return nn.ModuleDict({"generator": network(NOISE, 2), "critic": network(2, 1)})

    def build_optimizer(self, model: Any) -> dict[str, Optimizer]:
        rate = self.config.optimizer.lr
        return {name: Adam(part.parameters(), rate, (0.5, 0.99)) for name, part in model.items()}

    def phases(self) -> list[str]:
        return ["critic", "critic", "generator"]

    def train_data(self) -> Tensor:
        return CENTRES.repeat(1600, 1) + 0.05 * torch.randn(8 * 1600, 2)

    def loss(self, model: Any, batch: Tensor, phase: str) -> Tensor:  # type: ignore[override]
        def judged(points: Tensor) -> Any:
            """Blurred at first, or the generator would settle on a few clusters."""
            return model.critic(points + max(0, 1 - self.step / 2000) * torch.randn_like(points))

        # A phase changes only its own optimizer's parameters, so nothing needs to be detached.
        on_fake = judged(model.generator(torch.randn(len(batch), NOISE, device=self.device)))
        if phase == "generator":
            return F.softplus(-on_fake).mean()
        return F.softplus(on_fake).mean() + F.softplus(-judged(batch)).mean()

    def eval_data(self, split: str) -> Tensor:
        return torch.randn(2000, NOISE)

    def eval_step(self, model: Any, noise: Tensor) -> Tensor:
        return torch.cdist(model.generator(noise).cpu(), CENTRES)

    def score(self, outputs: list[Tensor]) -> dict[str, float]:
        distances, nearest = torch.cat(outputs).min(1)
        hits = nearest[distances < 0.2]
        found = hits.bincount(minlength=8) > len(distances) / 50
        return {"precision": len(hits) / len(distances), "clusters": int(found.sum())}


SETTINGS: dict[str, Any] = {
    "epochs": 30,
    "batch_size": 128,
    "shards": 2,
    "lr": 2e-3,
    "ema_decay": 0.99,
    "validation": {"metric": "precision"},
}

if __name__ == "__main__":
    Gan(procs=int(sys.argv[1]) if sys.argv[1:] else 1, **SETTINGS).fit()
