"""The same causal model, with two backward passes written by hand, and larger initial weights.

At a small width, half of a step goes on what lies between the matrix products: turning queries and
keys where they lie scattered, an attention kernel that is made for long rows, and the activation.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..layers.dropout import replace_dropout
from ..layers.editions import takes_tuned_path
from ..layers.products import Linear
from .causal import CausalModel
from .config import TransformerConfig
from .stack import Block, Cache

_SHORT = 128  # tokens up to which all scores are held. Beyond that, torch's kernel is the quicker
_GAIN = 1.732  # on torch's initial weights, so that a layer keeps its input's variance


class TunedBlock(Block):
    _linear = Linear

    def _attend(self, projected: Tensor, turns: Tensor | None, cache: Cache | None) -> Tensor:
        is_short = cache is None and projected.shape[1] <= _SHORT
        if turns is None or not (is_short and takes_tuned_path(self, projected)):
            return super()._attend(projected, turns, cache)
        return _Attention.apply(projected, turns[:, 0])  # type: ignore[no-untyped-call, no-any-return]

    def _activate(self, inner: Tensor) -> Tensor:
        if not takes_tuned_path(self, inner):
            return super()._activate(inner)
        return _SquaredRelu.apply(inner)  # type: ignore[no-untyped-call, no-any-return]


class TunedCausalModel(CausalModel):
    _block = TunedBlock

    def __init__(self, words: int, config: TransformerConfig) -> None:
        super().__init__(words, config)
        replace_dropout(self)
        for name, parameter in self.stack.named_parameters():
            if name.endswith("_in.weight"):
                parameter.detach().mul_(_GAIN)


class _Attention(torch.autograd.Function):
    """Rotary, causal attention: [B, T, 3, heads, D] and the turns [T, D / 2] -> [B, T, H]."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, turns: Tensor) -> Tensor:
        rows, tokens, _, heads, width = projected.shape
        parts = projected.new_empty(3, rows, heads, tokens, width)
        parts.copy_(projected.permute(2, 0, 3, 1, 4))
        turns = turns * math.pow(width, -0.25)  # on both queries and keys, which scales the scores
        _turn(parts[:2], turns)
        query, key, value = parts.flatten(1, 2)
        future = projected.new_full((tokens, tokens), -torch.inf).triu_(1)
        weights = torch.baddbmm(future, query, key.mT).softmax(-1)
        mixed: Tensor = weights @ value
        ctx.save_for_backward(parts, turns, weights, mixed)
        return mixed.view(rows, heads, tokens, width).transpose(1, 2).flatten(2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        parts, turns, weights, mixed = ctx.saved_tensors
        (query, key, value), d_parts = parts.flatten(1, 2), torch.empty_like(parts)
        d_query, d_key, d_value = d_parts.flatten(1, 2)
        d_mixed = gradient.unflatten(2, (parts.shape[2], -1)).transpose(1, 2).flatten(0, 1)
        # The softmax's: each weight times how far its gradient lies above their weighted mean.
        mean = (d_mixed * mixed).sum(-1, keepdim=True)
        d_scores = (d_mixed @ value.mT).sub_(mean).mul_(weights)
        torch.bmm(d_scores, key, out=d_query)
        torch.bmm(d_scores.mT, query, out=d_key)
        torch.bmm(weights.mT, d_mixed, out=d_value)
        _turn(d_parts[:2], turns.conj_physical())
        return d_parts.permute(1, 3, 0, 2, 4), None


def _turn(x: Tensor, turns: Tensor) -> None:
    torch.view_as_complex(x.unflatten(-1, (-1, 2))).mul_(turns)


class _SquaredRelu(torch.autograd.Function):
    """Its gradient takes one pass over memory, where autograd's takes four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.addcmul(gradient.new_zeros(()), gradient, *ctx.saved_tensors, value=2)
