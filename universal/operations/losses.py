"""These are the losses that torch does not build from basic operations, as it does L1."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..functions import divided, log, log1p
from ..sums import total
from .activations import log_sigmoid
from .reductions import mean
from .table import composite, floating, kernel

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for `reduction`


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return mean(losses) if reduction == _MEAN else total(losses, keepdim=False)


def _reduced_backward(gradient: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (divided(gradient, slopes.numel()) if reduction == _MEAN else gradient)


def _loss_of_difference(
    name: str, loss: Callable[..., Tensor], slope: Callable[..., Tensor]
) -> None:
    @kernel(name)
    def forward(x: Tensor, target: Tensor, reduction: int = _MEAN, *settings: Any) -> Tensor:
        return _reduced(loss(x - target, *settings), reduction)

    @kernel(f"{name}_backward")
    def backward(g: Tensor, x: Tensor, target: Tensor, reduction: int, *settings: Any) -> Tensor:
        return _reduced_backward(g, slope(x - target, *settings), reduction)


def _huber(gap: Tensor, delta: float = 1) -> Tensor:
    return torch.where(gap.abs() < delta, gap * gap * 0.5, (gap.abs() - 0.5 * delta) * delta)


_loss_of_difference("mse_loss", lambda gap: gap * gap, lambda gap: gap * 2)
_loss_of_difference("huber_loss", _huber, lambda gap, delta: gap.clamp(-delta, delta))
_loss_of_difference(
    "smooth_l1_loss",
    lambda gap, beta=1: divided(_huber(gap, beta), beta) if beta else gap.abs(),
    lambda gap, beta: divided(gap, beta).clamp_(-1, 1) if beta else gap.sign(),
)


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


@kernel("binary_cross_entropy")
def _binary(p: Tensor, target: Tensor, weight: Tensor | None = None, how: int = _MEAN) -> Tensor:
    if not all(((each >= 0) & (each <= 1)).all() for each in (p, target)):
        raise RuntimeError("binary_cross_entropy needs inputs and targets between 0 and 1.")
    losses = (target - 1) * log1p(-p).clamp_(min=-100) - target * log(p).clamp_(min=-100)
    return _reduced(_weighted(losses, weight), how)


@kernel("binary_cross_entropy_backward")
def _binary_backward(
    gradient: Tensor, p: Tensor, target: Tensor, weight: Tensor | None = None, how: int = _MEAN
) -> Tensor:
    slopes = (p - target) / ((1 - p) * p).clamp_(min=1e-12)
    return _reduced_backward(gradient, _weighted(slopes, weight), how)


@kernel("binary_cross_entropy_with_logits")
def _binary_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    losses = (target - 1) * log_sigmoid(-x) - _weighted(target * log_sigmoid(x), positive_weight)
    return _reduced(_weighted(losses, weight), reduction)


def _targets(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """Return the class dimension, and along it the classes, which are used, and their weights."""
    dim = min(1, x.dim() - 1)
    classes = target.long().reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :])
    is_used = classes != ignored
    classes = classes * is_used
    weights = is_used.to(x.dtype) if weight is None else weight[classes] * is_used
    return dim, classes, is_used, weights


@kernel("nll_loss_forward nll_loss2d_forward")
def _negative_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    if target.is_floating_point() or (x.dim() > 1 and target.shape != x.shape[:1] + x.shape[2:]):
        found = f"{list(target.shape)} of {target.dtype}"
        raise RuntimeError(f"nll_loss needs one integer for each row of {list(x.shape)}: {found}.")
    dim, classes, is_used, weights = _targets(x, target, weight, ignored)
    if weight is not None and len(weight) != x.shape[dim]:
        raise RuntimeError(f"nll_loss has {len(weight)} weights for {x.shape[dim]} classes.")
    losses = (x.gather(dim, classes).neg_() * weights).where(is_used, 0).squeeze(dim)
    count = total(weights, keepdim=False)
    if reduction == _NONE:
        return losses, count
    summed = total(losses, keepdim=False)
    return summed / count if reduction == _MEAN else summed, count


@kernel("nll_loss_backward nll_loss2d_backward")
def _negative_likelihood_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Tensor:
    dim, classes, is_used, weights = _targets(x, target, weight, ignored)
    if reduction == _NONE:
        gradient = gradient.reshape(classes.shape)
    slopes = -weights * (gradient / count if reduction == _MEAN else gradient)
    return x.new_zeros(x.shape).scatter_(dim, classes, slopes.where(is_used, 0))


# Torch has these as one C++ expression each, whose sides x86's compiler and Arm's evaluate in
# opposite orders. Autograd adds a tensor's gradients in the order in which its uses were made.


def _reduced_within(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@composite("kl_div")
def _divergence(x: Tensor, target: Tensor, how: int = _MEAN, *, log_target: bool = False) -> Tensor:
    losses = target.exp() * (target - x) if log_target else target.xlogy(target) - target * x
    return _reduced_within(losses, how)


@composite("poisson_nll_loss")
def _poisson(x: Tensor, target: Tensor, is_log: bool, full: bool, eps: float, how: int) -> Tensor:
    losses = x.exp() - target * x if is_log else x - target * (x + eps).log()
    if full:
        stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return _reduced_within(losses, how)


@composite("cosine_similarity")
def _cosine(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (F.normalize(floating(x), dim=dim, eps=eps) for x in torch.broadcast_tensors(a, b))
    return (a * b).sum(dim)
