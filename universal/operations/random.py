"""These kernels draw random numbers and apply dropout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import draws
from ..draws import Generator
from .ordering import top
from .table import F, Unsupported, composite, floating, kernel


def _random_kernel(names: str) -> Callable[[F], F]:
    """Register a random kernel whose function takes the generator first."""

    def register(function: F) -> F:
        def compute(*arguments: Any, generator: Generator = None, **options: Any) -> Any:
            if generator is not None and generator.device.type != "cpu":
                raise Unsupported("with a GPU's generator")
            return function(generator, *arguments, **options)

        kernel(names, for_integers=True)(compute)
        return function

    return register


def _blank(shape: Tensor | Sequence[int], dtype: Any = None, **options: Any) -> Tensor:
    """Return the empty tensor that a function such as `rand` or `rand_like` is to fill."""
    make: Any = torch.empty_like if isinstance(shape, Tensor) else torch.empty
    blank: Tensor = make(shape, dtype=dtype, **options)
    return floating(blank, blank.dtype)


@_random_kernel("uniform_")
def _uniform(generator: Generator, x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return x.copy_(draws.uniform(x, generator).mul_(high - low).add_(low))


@_random_kernel("normal_")
def _fill_normal(generator: Generator, x: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    return x.copy_(draws.normal(x, generator).mul_(std).add_(mean))


@_random_kernel("normal")
def _normal(generator: Generator, mean: Any, std: Any = 1, *size: Any, **options: Any) -> Tensor:
    given = torch.broadcast_tensors(*(each for each in (mean, std) if isinstance(each, Tensor)))
    return _fill_normal(generator, _blank((size or given)[0], **options), mean, std)


_random_kernel("rand rand_like")(lambda g, shape, **how: _uniform(g, _blank(shape, **how)))
_random_kernel("randn randn_like")(lambda g, shape, **how: _fill_normal(g, _blank(shape, **how)))
_random_kernel("exponential_")(lambda g, x, rate=1: x.copy_(draws.exponential(x, g).mul_(1 / rate)))


@_random_kernel("random_")
def _fill_integers(generator: Generator, x: Tensor, *limits: int | None) -> Tensor:
    low, high = (0, *limits, None)[:2] if len(limits) < 2 else limits
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype is torch.bool else torch.iinfo(x.dtype).max + 1
    if high <= (low or 0):
        raise RuntimeError(f"There is no whole number from {low} to under {high}.")
    return x.copy_(draws.integers(x.shape, low or 0, high, generator))


@_random_kernel("randint")
def _randint(generator: Generator, *arguments: Any, dtype: Any = None, **options: Any) -> Tensor:
    *limits, shape = arguments
    return _fill_integers(generator, _blank(shape, dtype or torch.int64, **options), *limits)


_random_kernel("randint_like")(
    lambda g, x, *limits, **how: _fill_integers(g, _blank(x, **how), *limits)
)


@_random_kernel("randperm")
def _permutation(generator: Generator, size: int, dtype: Any = None, **options: Any) -> Tensor:
    keys = torch.from_numpy(draws.bits([size], np.int64, generator))
    return _blank([size], dtype or torch.int64, **options).copy_(keys.argsort(stable=True))


@_random_kernel("bernoulli_")
def _fill_bernoulli(generator: Generator, x: Tensor, chance: Tensor | float = 0.5) -> Tensor:
    chances = torch.as_tensor(chance)
    if not ((chances >= 0) & (chances <= 1)).all():
        raise RuntimeError("bernoulli needs chances between 0 and 1.")
    if isinstance(chance, Tensor):
        return x.copy_(draws.uniform(chance.expand(x.shape), generator) < chance)
    return x.copy_(draws.bernoulli(x.shape, chance, generator))


_random_kernel("bernoulli")(
    lambda g, x, *chance: _fill_bernoulli(g, torch.empty_like(x), *chance or [x])
)


@_random_kernel("multinomial")
def _multinomial(generator: Generator, weights: Tensor, count: int, again: bool = False) -> Tensor:
    if not ((weights >= 0).all() and weights.isfinite().all() and weights.any(-1).all()):
        raise RuntimeError("multinomial needs finite weights, none below 0 and not all 0.")
    weights = weights.double()
    if not again:  # a race, in which each has its weight as its speed
        return top(weights / draws.exponential(weights, generator), count)[1]
    shares = weights / weights.amax(-1, keepdim=True) * (2**62 // weights.shape[-1])
    ends = shares.long().cumsum(-1)
    points = draws.uniform(weights.new_empty(*weights.shape[:-1], count), generator)
    points = points * ends[..., -1:]
    return torch.searchsorted(ends, points.long().clamp_(max=ends[..., -1:] - 1), right=True)


@kernel("native_dropout", for_integers=True)
def _drop(x: Tensor, share: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = draws.bernoulli(x.shape, 1 - share, None).to(x.device)
    return _scale_kept(x, kept, 1 / (1 - share) if share < 1 else 0), kept


@kernel("native_dropout_backward")
def _scale_kept(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    return x * kept.view(torch.uint8).to(x.dtype).mul_(scale)


@composite("dropout")
def _dropout(x: Tensor, share: float, training: bool) -> Tensor:
    return torch.native_dropout(x, share, True)[0] if training and share else x
