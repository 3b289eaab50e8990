"""A stack of causal, pre-norm transformer blocks. Shapes: B rows, T tokens, H width."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reprotrain import ReprotrainError, to_device

from ..layers.precision import widened
from ..layers.products import Linear
from .config import TransformerConfig

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # each block's keys and values so far


def angles(positions: int, width: int) -> Tensor:
    """[positions, width / 2]: each position times frequencies from 1 down to 1/10,000."""
    rates = [math.pow(10_000, -i / width) for i in range(0, width, 2)]
    return torch.outer(torch.arange(positions).double(), torch.tensor(rates, dtype=torch.float64))


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, classic: bool) -> None:
        super().__init__()
        width, inner = config.width, config.feedforward or 4 * config.width
        self.heads, self.classic = config.heads, classic
        self.attention_norm = nn.LayerNorm(width, bias=classic)
        self.attention_in = Linear(width, 3 * width, bias=classic)
        self.attention_out = Linear(width, width, bias=classic)
        self.feedforward_norm = nn.LayerNorm(width, bias=classic)
        self.feedforward_in = Linear(width, inner, bias=classic)
        self.feedforward_out = Linear(inner, width, bias=classic)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, turns: Tensor | None, cache: Cache | None) -> Tensor:
        projected = self.attention_in(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        x = x + self.dropout(self.attention_out(self._attend(projected, turns, cache)))
        inner = self._activate(self.feedforward_in(self.feedforward_norm(x)))
        output: Tensor = x + self.dropout(self.feedforward_out(inner))
        return output

    def _attend(self, projected: Tensor, turns: Tensor | None, cache: Cache | None) -> Tensor:
        query, key, value = projected.unbind(2)  # [B, T, heads, H / heads]
        if turns is not None:
            query, key = _rotated(query, turns), _rotated(key, turns)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        if cache is not None:
            if self in cache:
                key, value = (torch.cat(p, 2) for p in zip(cache[self], (key, value), strict=True))
            cache[self] = key, value
        # Padding lies to the right, where the causal mask hides it already.
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=query.shape[2] > 1)
        return mixed.transpose(1, 2).flatten(2)

    def _activate(self, inner: Tensor) -> Tensor:
        inner = inner.relu_()
        return inner if self.classic else inner * inner


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary positions: each pair of channels is a complex number, turned by an angle."""
    pairs = torch.view_as_complex(widened(x).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class Stack(nn.Module):
    """`classic` has sinusoidal positions, biases and ReLU; else rotary, none, and squared ReLU."""

    def __init__(self, config: TransformerConfig, classic: bool) -> None:
        super().__init__()
        self.config, self.classic = config, classic
        self.blocks = nn.ModuleList(Block(config, classic) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, bias=classic)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        """[B, T, H] -> [B, T, H]. With a filled cache, `x` is the one next token."""
        start = next(iter(cache.values()))[0].shape[2] if cache else 0
        stop = start + x.shape[1]
        check_length(stop, self.config.max_len)
        width = self.config.width // (1 if self.classic else self.config.heads)
        # Computed, not looked up: there is no table whose size could disagree with max_len.
        angle = angles(stop, width)[start:]
        waves = to_device(torch.stack([angle.cos(), angle.sin()], -1).float(), x.device)
        turns = None if self.classic else torch.view_as_complex(waves)[:, None]
        if self.classic:
            x = x * math.sqrt(width) + waves.flip(-1).flatten(1)
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, turns, cache)
        normed: Tensor = self.norm(x)
        return normed


def check_length(tokens: int, max_len: int) -> None:
    if tokens > max_len:
        raise ReprotrainError(
            f"The model was given {tokens:,} tokens, and model.max_len is {max_len}. "
            "Cut the text into shorter pieces, or raise model.max_len."
        )
