"""Layer, group, batch and instance norms are one formula, over different dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..functions import rsqrt
from ..sums import total
from .elementwise import lerp
from .reductions import mean, norm
from .table import kernel

Gradients = tuple[Tensor | None, ...]


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` less its mean, that mean, and the variance."""
    middle = mean(x, dims, keepdim=True)
    centred = x - middle
    return centred, middle, mean(centred * centred, dims, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x.mul_(weight.view(shape))
    return x if bias is None else x.add_(bias.view(shape))


def _to_input(gradient: Tensor, normed: Tensor, scale: Tensor, dims: Sequence[int]) -> Tensor:
    along = normed * mean(gradient * normed, dims, keepdim=True)
    return (gradient - mean(gradient, dims, keepdim=True)).sub_(along).mul_(scale)


def _to_parameters(
    gradient: Tensor, normed: Tensor, dims: Sequence[int], wanted: Sequence[bool]
) -> Gradients:
    def summed(x: Tensor) -> Tensor:
        return total(x, dims, keepdim=False) if dims else x.clone()

    return summed(gradient * normed) if wanted[1] else None, summed(gradient) if wanted[2] else None


def _weighted(gradient: Tensor, weight: Tensor | None, shape: Sequence[int]) -> Tensor:
    return gradient if weight is None else gradient * weight.view(shape)


@kernel("native_layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    if list(x.shape[-len(shape) :]) != list(shape):
        return torch.native_layer_norm(x, shape, weight, bias, eps)  # torch's error
    centred, middle, variance = _moments(x.contiguous(), range(-len(shape), 0))
    scale = rsqrt(variance.add_(eps))
    return _affine(centred.mul_(scale), weight, bias, shape), middle, scale


@kernel("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    middle: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    normed, inner = (x - middle).mul_(scale), range(-len(shape), 0)
    d_x = _to_input(_weighted(gradient, weight, shape), normed, scale, inner) if wanted[0] else None
    return d_x, *_to_parameters(gradient, normed, range(x.dim() - len(shape)), wanted)


@kernel("native_group_norm")
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    channels: int,
    size: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = x.contiguous().view(rows, groups, channels // groups * size)
    centred, middle, variance = _moments(grouped, [2])
    scale = rsqrt(variance.add_(eps))
    y = _affine(centred.mul_(scale).view(rows, channels, size), weight, bias, (-1, 1))
    return y.view(x.shape), middle[..., 0], scale[..., 0]


@kernel("native_group_norm_backward")
def _group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    middle: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    rows: int,
    channels: int,
    size: int,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    gradient, scale = gradient.reshape(rows, channels, size), scale[..., None]
    normed = (x.reshape(rows, groups, -1) - middle[..., None]).mul_(scale)
    weighted = _weighted(gradient, weight, (-1, 1)).reshape(normed.shape)
    d_x = _to_input(weighted, normed, scale, [2]).reshape(x.shape) if wanted[0] else None
    return d_x, *_to_parameters(gradient, normed.reshape(gradient.shape), [0, 2], wanted)


def _around_channels(x: Tensor) -> tuple[list[int], list[int]]:
    """Return all dimensions but the channels, and the shape of a value for each channel."""
    return [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]


@kernel("native_batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor | None,
    variances: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    dims, shape = _around_channels(x)
    if x.dim() < 4 or not x.movedim(1, -1).is_contiguous():  # torch keeps only channels-last
        x = x.contiguous()
    if training:
        centred, middle, variance = _moments(x, dims)
        count = x.numel() // x.shape[1]
        if means is not None and variances is not None:
            means.copy_(lerp(means, middle.flatten(), momentum))
            variances.copy_(lerp(variances, variance.flatten() * (count / (count - 1)), momentum))
    else:
        assert means is not None and variances is not None
        middle, variance = means.clone(), variances.view(shape)
        centred = x - middle.view(shape)
    scale = rsqrt(variance + eps)
    return _affine(centred.mul_(scale), weight, bias, shape), middle.flatten(), scale.flatten()


@kernel("native_batch_norm_backward")
def _batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    means: Tensor | None,
    variances: Tensor | None,
    middle: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    dims, shape = _around_channels(x)
    scale, weighted = scale.view(shape), _weighted(gradient, weight, shape)
    normed = (x - middle.view(shape)).mul_(scale)
    d_x = _to_input(weighted, normed, scale, dims) if training else weighted * scale
    return d_x if wanted[0] else None, *_to_parameters(gradient, normed, dims, wanted)


@kernel("embedding_renorm_")
def _renorm_rows(table: Tensor, tokens: Tensor, most: float, p: float) -> Tensor:
    used = tokens.unique().long()
    rows = table.index_select(0, used)
    lengths = norm(rows, p, 1, keepdim=True)
    return table.index_copy_(0, used, rows.where(lengths <= most, rows * most / (lengths + 1e-7)))
