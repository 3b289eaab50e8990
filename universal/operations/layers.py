"""These composites compute attention, embedding bags, the RMS and weight norms, and resizing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from reprotrain.torch_private import softmax_or_zeros

from .table import composite

_SUM, _MEAN, _MAX = range(3)  # torch's numbers for a bag's `mode`


@composite("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = (query * (1 / math.sqrt(query.size(-1)) if scale is None else scale)) @ key.mT
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    mixed = F.dropout(softmax_or_zeros(scores), dropout) @ value
    if query.dim() == 4 and query.stride(1) < query.stride(2) and not dropout:
        return mixed.transpose(1, 2).contiguous().transpose(1, 2)  # as torch's, for a later `view`
    return mixed


@composite("embedding_bag")
@composite("embedding_bag.padding_idx")
def _bags(
    table: Tensor,
    tokens: Tensor,
    starts: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    tokens, count = tokens.flatten(), len(starts) - has_end
    places = torch.arange(len(tokens), dtype=starts.dtype, device=tokens.device)
    bags = torch.searchsorted(starts, places, right=True) - 1
    if padding is not None or has_end:
        used = (bags < count) & (tokens != (-1 if padding is None else padding % len(table)))
        tokens, bags, weights = tokens[used], bags[used], None if weights is None else weights[used]
    rows = F.embedding(tokens, table, scale_grad_by_freq=by_frequency, sparse=sparse)
    rows = rows if weights is None else rows * weights[:, None]
    empty, sizes = table.new_zeros(count, table.shape[1]), bags.bincount(minlength=count)
    if mode == _MAX:
        each = bags[:, None].expand_as(rows)
        result = empty.scatter_reduce(0, each, rows, "amax", include_self=False)
    else:
        result = empty.index_add(0, bags, rows)
    return result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result, bags, sizes, sizes


@composite("rms_norm")
def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    normed = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return normed if weight is None else normed * weight


@composite("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _resized(
    x: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None, corners: bool | None
) -> Tensor:
    """Resize one axis at a time: to the nearest element if `corners` is None, else linearly."""
    for axis, length in enumerate(x.shape[2:]):
        size = sizes[axis] if sizes else math.floor(length * (factors or [])[axis])
        step = 1 / factors[axis] if factors else length / size
        places = torch.arange(size, dtype=x.dtype, device=x.device)
        if corners is None:
            x = x.index_select(2 + axis, (places * step).long().clamp(max=length - 1))
            continue
        if corners:
            places = places * ((length - 1) / max(1, size - 1))
        else:
            places = ((places + 0.5) * step - 0.5).clamp(min=0)
        below = places.long().clamp(max=length - 1)
        low, high = (
            x.index_select(2 + axis, n) for n in (below, (below + 1).clamp(max=length - 1))
        )
        x = low.lerp(high, (places - below).view(-1, *[1] * (x.dim() - 3 - axis)))
    return x


for _name in ("nearest1d", "nearest2d", "nearest3d"):
    composite(f"upsample_{_name}.vec")(lambda x, sizes, factors: _resized(x, sizes, factors, None))
for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    composite(f"upsample_{_name}.vec")(
        lambda x, sizes, corners, factors: _resized(x, sizes, factors, corners)
    )
