"""Dropout with fewer random bits.

Torch draws 64 for each element. 16 are enough, to within 1 in 65,536 of the share.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def dropout(x: Tensor, share: float) -> Tensor:
    return x * dropout_factors(x, x.shape, share) if share else x


def dropout_factors(like: Tensor, shape: Sequence[int], share: float) -> Tensor:
    """0 for an element that is dropped. The others make up for those."""
    dropped, count = round(share * 2**16), math.prod(shape)
    if dropped in (0, 2**16):
        return F.dropout(like.new_ones(shape), share)
    draws = like.new_empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[:count].view(shape) >= dropped - 2**15
    return kept.to(like.dtype).mul_(2**16 / (2**16 - dropped))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p if self.training else 0.0)


def replace_dropout(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, Dropout(child.p))
