"""Convolutions in any number of dimensions are computed as matrix products over patches.

Shapes: N examples, G groups, C channels, P positions of the kernel on the input, and K places
within the kernel. A transposed convolution is an ordinary one's backward pass.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..sums import total
from .linear import matrix_product
from .table import Unsupported, kernel

Sizes = Sequence[int]


class _Geometry(NamedTuple):
    axes: list[tuple[int, int, int, int]]  # the kernel's size, stride, padding and dilation
    groups: int

    @classmethod
    def of(cls, weight: Tensor, groups: int, *settings: Sizes) -> "_Geometry":
        count = weight.dim() - 2
        spread = (list(each) * (count // len(each)) for each in settings)
        return cls(list(zip(weight.shape[2:], *spread, strict=True)), groups)

    def patches(self, x: Tensor) -> tuple[Tensor, Sizes]:
        """Unfold [N, G * C, ...] to [G, N * P, C * K], and return the shape of P too."""
        count = len(self.axes)
        x = F.pad(x, [padding for _, _, padding, _ in reversed(self.axes) for _ in "lr"])
        for dim, (size, stride, _, dilation) in enumerate(self.axes, 2):
            x = x.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
        positions = x.shape[2 : 2 + count]
        x = x.unflatten(1, (self.groups, -1)).movedim(2, 2 + count).transpose(0, 1)
        return x.flatten(2 + count).flatten(1, 1 + count), positions

    def rows(self, y: Tensor) -> Tensor:
        """Reshape [N, G * C, ...] to [G, N * P, C]."""
        return torch.unflatten(y.flatten(2), 1, (self.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)

    def matrices(self, weight: Tensor) -> Tensor:
        return torch.unflatten(weight.flatten(1), 0, (self.groups, -1))

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        patches, positions = self.patches(x)
        y = matrix_product(patches, self.matrices(weight).mT)
        y = torch.unflatten(y, 1, (len(x), math.prod(positions))).permute(1, 0, 3, 2)
        return y.contiguous().view(len(x), len(weight), *positions)

    def to_weight(self, gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return matrix_product(self.rows(gradient).mT, self.patches(x)[0]).view(weight.shape)

    def to_input(self, gradient: Tensor, weight: Tensor, sizes: Sizes) -> Tensor:
        """Return the input's gradient. Overlapping patches are added in the kernel's order."""
        positions, kernel_sizes = gradient.shape[2:], weight.shape[2:]
        patches = matrix_product(self.rows(gradient), self.matrices(weight))
        patches = patches.view(self.groups, len(gradient), *positions, *weight.shape[1:])
        patches = patches.transpose(0, 1).movedim(2 + len(positions), 2).flatten(1, 2)
        padded = (n + 2 * axis[2] for n, axis in zip(sizes, self.axes, strict=True))
        result = gradient.new_zeros(*patches.shape[:2], *padded)
        for place in itertools.product(*map(range, kernel_sizes)):
            window: list[Any] = [
                slice(at * dilation, at * dilation + (count - 1) * stride + 1, stride)
                for at, count, (_, stride, _, dilation) in zip(
                    place, positions, self.axes, strict=True
                )
            ]
            at_place: Any = (..., *place)
            result[..., *window].add_(patches[at_place])
        inner: list[Any] = [
            slice(axis[2], axis[2] + n) for n, axis in zip(sizes, self.axes, strict=True)
        ]
        return result[..., *inner].contiguous()


@kernel("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Tensor:
    geometry = _Geometry.of(weight, groups, stride, padding, dilation)
    if transposed:
        more = list(extra) * (len(geometry.axes) // len(extra))
        sizes = [
            (n - 1) * step - 2 * pad + (size - 1) * gap + 1 + added
            for n, (size, step, pad, gap), added in zip(
                x.shape[2:], geometry.axes, more, strict=True
            )
        ]
        y = geometry.to_input(x, weight, sizes)
    else:
        y = geometry.forward(x, weight)
    return y if bias is None else y.add_(bias.view(-1, *[1] * len(geometry.axes)))


@kernel("convolution_backward")
def _convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    geometry = _Geometry.of(weight, groups, stride, padding, dilation)
    d_x = d_weight = None
    if transposed:  # with a dilation, its extra padding may make room for more positions
        reach = (
            (n - 1) * step - 2 * pad + (size - 1) * gap + step
            for n, (size, step, pad, gap) in zip(x.shape[2:], geometry.axes, strict=True)
        )
        if any(have > most for have, most in zip(gradient.shape[2:], reach, strict=True)):
            raise Unsupported("with an output_padding as large as the stride")
    if wanted[0] and transposed:
        d_x = geometry.forward(gradient, weight)
    elif wanted[0]:
        d_x = geometry.to_input(gradient, weight, x.shape[2:])
    if wanted[1]:
        narrow, wide = (x, gradient) if transposed else (gradient, x)
        d_weight = geometry.to_weight(narrow, wide, weight)
    d_bias = total(gradient, [0, *range(2, x.dim())], keepdim=False) if wanted[2] else None
    return d_x, d_weight, d_bias
