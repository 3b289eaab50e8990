"""The projection onto a vocabulary, fused with its cross-entropy."""

from typing import Any

import torch
from torch import Tensor

from reprotrain.kernels import product

CHUNK = 1 << 23  # logits held at once, so memory does not grow with the batch


def softmax_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss and, without gradients, each token's plain loss and hit.

    The first equals `cross_entropy(linear(hidden, weight, bias), target, reduction="sum",
    label_smoothing=smoothing)` for hidden [N, H], weight [V, H] and target [N].
    """
    learn = torch.is_grad_enabled()
    return _SoftmaxLoss.apply(hidden, weight, bias, target, smoothing, learn)  # type: ignore[no-untyped-call, no-any-return]


class _SoftmaxLoss(torch.autograd.Function):
    """The logits' gradient is softmax minus target: form it in place while they are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        smoothing: float,
        learn: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        size = len(weight)
        rows = max(1, CHUNK // size)
        total = weight.new_zeros(())
        losses, hits, d_hidden = [], [], []
        d_weight = d_bias = None
        for x, gold in zip(hidden.split(rows), target[None].split(rows, 1), strict=True):
            logits = product(weight, x.T).to(weight.dtype)  # [V, n] suits the gradient
            if bias is not None:
                logits += bias[:, None]
            logits -= logits.amax(0)
            gold_logit = logits.gather(0, gold)[0]
            mean_logit = logits.mean(0) if smoothing else gold_logit
            mass = logits.exp_().sum(0)
            total += (mass.log() - torch.lerp(gold_logit, mean_logit, smoothing)).sum()
            losses.append(mass.log() - gold_logit)
            hits.append(gold_logit == 0)
            if learn:
                error = logits.mul_(1 / mass)
                if smoothing:
                    error -= smoothing / size
                error.scatter_(0, gold, error.gather(0, gold) - (1 - smoothing))
                d_hidden.append(error.T @ weight)
                piece = product(error, x).to(weight.dtype)
                d_weight = piece if d_weight is None else d_weight.add_(piece)
                if bias is not None:
                    d_bias = error.sum(1) if d_bias is None else d_bias.add_(error.sum(1))
        if learn:
            ctx.gradients = [torch.cat(d_hidden).to(hidden.dtype), d_weight, d_bias]
        per_token = torch.cat(losses), torch.cat(hits)
        ctx.mark_non_differentiable(*per_token)
        return total, *per_token

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place and handed over, so good for one backward pass
        return *(g if g is None else g.mul_(scale) for g in gradients), None, None, None
