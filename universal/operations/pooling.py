"""These kernels compute average and max pooling.

An average's windows are the same along each row, so it is taken one axis at a time. An axis is a
table of which inputs lie in which window. Turned over, that table gives the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..sums import total
from .scattering import added_at, places_in
from .table import is_basic, kernel

Sizes = Sequence[int]
Axis = tuple[Tensor, Tensor]  # [windows, inputs], true for a member; and what each sum is over


def _sums_along(x: Tensor, dim: int, members: Tensor) -> Tensor:
    """Sum each window along a dimension. The members of a window must be adjacent."""
    counts = members.sum(1, keepdim=True)
    offsets = torch.arange(max(1, int(counts.max())), device=x.device)
    places = (members.int().argmax(1, keepdim=True) + offsets).clamp_(max=members.shape[1] - 1)
    windows = x.movedim(dim, -1)[..., places].masked_fill_(offsets >= counts, 0)
    return total(windows, -1, keepdim=False).movedim(-1, dim)


def _average(x: Tensor, axes: Sequence[Axis], divisor: int | None, backward: bool) -> Tensor:
    sizes = torch.ones((), dtype=torch.int64, device=x.device)
    for _, counts in axes:
        sizes = sizes[..., None] * counts
    sizes = sizes if divisor is None else torch.full_like(sizes, divisor)
    x = x / sizes if backward else x
    for dim, (members, _) in enumerate(axes, -len(axes)):
        x = _sums_along(x, dim, members.T if backward else members)
    return (x if backward else x / sizes).contiguous()


def _between(starts: Tensor, ends: Tensor, size: int) -> Tensor:
    places = torch.arange(size, device=starts.device)
    return (starts[:, None] <= places) & (places < ends[:, None])


def _sliding(
    x: Tensor,
    count: int,
    sizes: Sizes,
    strides: Sizes = (),
    paddings: Sizes = (0,),
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[list[Axis], int | None]:
    axes = []
    settings = (list(each) * (count // len(each)) for each in (sizes, strides or sizes, paddings))
    for length, size, stride, padding in zip(x.shape[-count:], *settings, strict=True):
        last = length + 2 * padding - size + (stride - 1) * rounds_up
        starts = torch.arange(0, min(last + 1, length + padding), stride, device=x.device) - padding
        ends = (starts + size).clamp_(max=length + padding)
        members = _between(starts, ends, length)
        axes.append((members, ends - starts if counts_padding else members.sum(1)))
    return axes, divisor


def _adaptive(x: Tensor, counts: Sizes) -> tuple[list[Axis], None]:
    axes = []
    for length, count in zip(x.shape[-len(counts) :], counts, strict=True):
        edges = torch.arange(count + 1, device=x.device) * length
        members = _between(edges[:-1] // count, -(-edges[1:] // count), length)
        axes.append((members, members.sum(1)))
    return axes, None


def _register(count: int) -> None:
    name = f"avg_pool{count}d"
    kernel(name)(lambda x, *how: _average(x, *_sliding(x, count, *how), False))
    kernel(f"{name}_backward")(lambda g, x, *how: _average(g, *_sliding(x, count, *how), True))
    kernel(f"_adaptive_{name}")(lambda x, counts: _average(x, *_adaptive(x, counts), False))
    kernel(f"_adaptive_{name}_backward")(
        lambda g, x: _average(g, *_adaptive(x, g.shape[-count:]), True)
    )

    for name in (f"max_pool{count}d_with_indices", f"adaptive_max_pool{count}d"):
        # Torch's own copies the first of the largest.
        kernel(name, lambda x, *_: is_basic(x))(getattr(torch.ops.aten, name))

        @kernel(f"{name}_backward")
        def to_the_largest(gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
            planes = places_in([*x.shape[:-count], *[1] * count], x) * math.prod(x.shape[-count:])
            return added_at(x.new_zeros(x.shape), planes + settings[-1], gradient)


_register(2)  # which torch also uses for one dimension
_register(3)
