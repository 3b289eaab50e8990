"""KNRM (Xiong et al. 2017), with the first stage's score as one more feature.

Shapes: N pairs, Q query and D document tokens, K kernels.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.precision import widened
from .batches import Batch
from .config import KnrmConfig

CENTRES = [-0.9, -0.7, -0.5, -0.3, -0.1, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0]
WIDTHS = [0.1] * 10 + [0.001]  # the last kernel counts exact matches


class _KernelSums(torch.autograd.Function):
    """[N, Q, D] -> [K, N, Q]: exp(-(cosine - centre)^2 / (2 width^2)), summed over D.

    One kernel at a time and in place. Autograd would keep five tensors of [K, N, Q, D].
    """

    @staticmethod
    def forward(ctx: Any, cosine: Tensor) -> Tensor:
        sums, ctx.slopes = [], []
        for centre, width in zip(CENTRES, WIDTHS, strict=True):
            distance = cosine - centre
            # Clamped, since exp is many times slower where its result is subnormal.
            kernel = distance.square().mul_(-0.5 / width**2).clamp_(min=-30).exp_()
            sums.append(kernel.sum(2))
            if ctx.needs_input_grad[0]:
                ctx.slopes.append(distance.mul_(kernel))
        return torch.stack(sums)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> Tensor:
        total = torch.zeros_like(ctx.slopes[0])
        for slope, gradient, width in zip(ctx.slopes, gradients, WIDTHS, strict=True):
            total.addcmul_(slope, gradient[:, :, None], value=-1 / width**2)
        return total


class Knrm(nn.Module):
    started: Tensor

    def __init__(self, words: int, config: KnrmConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1 + words, config.width, padding_idx=0)
        self.embedding.weight.detach().mul_(math.pow(config.width, -0.5))
        self.register_buffer("started", torch.zeros(1 + words, dtype=torch.bool))  # see lsa.py
        self.linear = nn.Linear(len(CENTRES) + 1, 1)
        with torch.no_grad():  # untrained, the model ranks as the first stage does
            self.linear.weight.zero_()[0, -1] = 1.0
            self.linear.bias.zero_()

    def forward(self, batch: Batch) -> Tensor:
        """[N]"""
        query, document = (F.normalize(self.embedding(ids), dim=2) for ids in batch[:2])
        exact = batch.query_terms[:, :, None] == batch.document_terms[:, None]
        cosine = torch.where(exact, 1.0, widened(query @ document.mT))  # [N, Q, D]
        cosine = cosine.masked_fill((batch.document_terms == 0)[:, None], -2.0)  # far from all
        sums = _KernelSums.apply(cosine)  # type: ignore[no-untyped-call]
        features = (sums.log1p() * batch.query_weights).sum(2).T  # [N, K]
        with torch.autocast(features.device.type, enabled=False):  # half precision would tie scores
            scores: Tensor = self.linear(torch.cat([features, batch.first_stage[:, None]], 1))
        return scores[:, 0]


def ranking_loss(kind: str, scores: Tensor, grades: Tensor) -> Tensor:
    """For scores and grades of [B, 2], with the better document first."""
    margin = scores[:, 0] - scores[:, 1]
    if kind == "softmax":
        return (-margin).sigmoid().mean()
    if kind == "cross_entropy":
        return F.softplus(-margin).mean()
    return (1 - margin).relu().mean() if kind == "hinge" else F.mse_loss(scores, grades)
