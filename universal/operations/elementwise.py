"""These kernels work element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import functions
from ..functions import divided
from . import scattering
from .table import Unsupported, floating, is_basic, is_sparse, kernel, without_negative_zero

Number = Tensor | float
_PIECE = 1 << 16  # elements that stay in the cache through a polynomial's many passes


def in_pieces(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """Apply a function to tensors of one shape, in cache-sized pieces. Keep the layout of `x`."""
    x = floating(x)
    if x.numel() <= _PIECE or not x.is_cpu:
        return function(x, *others)
    result = torch.empty_like(x)
    order = sorted(range(x.dim()), key=result.stride, reverse=True)
    pieces = (each.permute(order).reshape(-1).split(_PIECE) for each in (result, x, *others))
    for target, *arguments in zip(*pieces, strict=True):
        target.copy_(function(*arguments))
    return result


def unary(name: str, function: Callable[..., Tensor]) -> None:
    @kernel(name)
    def compute(x: Tensor, *settings: Any, **named: Any) -> Tensor:
        return in_pieces(lambda piece: function(piece, *settings, **named), x)


def _in_float64(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x.double()).to(x.dtype)


for _name in "cos erf erfc erfinv exp expm1 log log1p log2 sin".split():
    unary(_name, getattr(functions, _name))
unary("log10", _in_float64(lambda x: divided(functions.log(x), functions.LN10)))
unary("exp2", lambda x: functions.power(x.new_full((), 2), x))
unary("tan", lambda x: functions.sin(x) / functions.cos(x))
unary("sinh", _in_float64(lambda x: (functions.expm1(x) - functions.expm1(-x)) * 0.5))
unary("cosh", _in_float64(lambda x: (functions.exp(x) + functions.exp(-x)) * 0.5))
unary("atanh", lambda x: (functions.log1p(x) - functions.log1p(-x)) * 0.5)
kernel("sqrt")(lambda x: functions.sqrt(floating(x)))
kernel("rsqrt")(lambda x: functions.rsqrt(floating(x)))
kernel("reciprocal")(lambda x: divided(1, floating(x)))


def _are_basic(*values: Any, **named: Any) -> bool:
    return all(map(is_basic, values))


@kernel(
    "abs ceil floor frac round sgn sign trunc",
    is_exact=lambda *values, decimals=0, **_: not decimals and _are_basic(*values),
)
def _to_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = math.pow(10, decimals)
    return divided((x * scale).round_(), scale)


def _is_negative(x: Tensor) -> Tensor:
    """Return the sign bit, but False for NaN, whose sign follows the processor that made it."""
    return x.signbit() & ~x.isnan()


kernel("signbit")(_is_negative)


@kernel("copysign")
def _copy_sign(sizes: Tensor, signs: Number) -> Tensor:
    sizes, signs = _promoted(sizes, signs)
    return torch.where(_is_negative(signs), -sizes.abs(), sizes.abs())


def _is_one_operation(a: Number, b: Number, alpha: float = 1, **_: Any) -> bool:
    """Tell whether there is no factor: kernels round `a + alpha * b` once or twice."""
    return alpha in (1, -1) and is_basic(a) and is_basic(b)


def _is_sparse_or_complex(x: Tensor) -> bool:
    return is_sparse(x) or x.dtype in (torch.complex64, torch.complex128)


def _in_common(x: Any, other: Number) -> Tensor:
    """Convert `x` to the result's dtype, so that a factor cannot overflow a smaller one."""
    wider: Tensor = x.to(torch.result_type(x, other)) if isinstance(x, Tensor) else x
    return wider


@kernel("add", _is_one_operation, _is_sparse_or_complex)
def _add(a: Tensor, b: Any, alpha: float = 1) -> Tensor:
    if isinstance(b, Tensor) and b.is_sparse:
        return scattering.plus_sparse(a, _multiply(b, alpha))
    if torch.result_type(a, b).is_complex:
        (p, q), (r, s) = _complex_parts(a, b)
        return torch.complex(p + r * alpha, q + s * alpha)
    return a + _in_common(b, a) * alpha


kernel("sub", _is_one_operation, _is_sparse_or_complex)(lambda a, b, alpha=1: _add(a, b, -alpha))
kernel("rsub", _is_one_operation)(lambda a, b, alpha=1: b - _in_common(a, b) * alpha)


@kernel("mul", _are_basic, _is_sparse_or_complex)
def _multiply(a: Tensor, b: Any) -> Tensor:
    if a.is_sparse or (isinstance(b, Tensor) and b.is_sparse):
        return scattering.with_values(a, b, torch.mul)
    (p, q), (r, s) = _complex_parts(a, b)
    return torch.complex(p * r - q * s, p * s + q * r)


def _complex_parts(a: Tensor, b: Any) -> list[tuple[Tensor, ...]]:
    kind = torch.result_type(a, b)
    both = (torch.as_tensor(each, dtype=kind, device=a.device) for each in (a, b))
    return [torch.view_as_real(each.resolve_conj()).unbind(-1) for each in both]


kernel("polar")(lambda r, angle: torch.complex(r * functions.cos(angle), r * functions.sin(angle)))


def _promoted(a: Number, b: Number) -> list[Tensor]:
    """Convert both to floats of one dtype on one device."""
    kind = torch.result_type(a, b)
    kind = kind if kind.is_floating_point else torch.float32
    like = max((each for each in (a, b) if isinstance(each, Tensor)), key=lambda t: not t.is_cpu)
    return [torch.as_tensor(each, dtype=kind, device=like.device) for each in (a, b)]


def _is_true_division(a: Tensor, b: Number, rounding_mode: str | None = None, **_: Any) -> bool:
    return rounding_mode is None and isinstance(a, Tensor) and a.is_cpu and _are_basic(a, b)


@kernel("div", _is_true_division, is_sparse)
def _divide(a: Tensor, b: Number, rounding_mode: str | None = None) -> Tensor:
    if isinstance(a, Tensor) and a.is_sparse:
        return scattering.with_values(a, b, _divide)
    if rounding_mode == "floor":
        return _by_numpy(np.floor_divide, a, b)
    quotient = torch.div(*_promoted(a, b))
    return quotient.trunc_() if rounding_mode else quotient


def _by_numpy(function: Any, a: Number, b: Number) -> Tensor:
    """Apply a NumPy function that rests on C's exact `fmod`. Torch's vector kernel is not exact."""
    both = _promoted(a, b)
    with np.errstate(all="ignore"):
        return torch.as_tensor(function(*(t.numpy(force=True) for t in both))).to(both[0].device)


kernel("floor_divide")(lambda a, b: _by_numpy(np.floor_divide, a, b))
kernel("fmod")(lambda a, b: _by_numpy(np.fmod, a, b))
kernel("remainder")(lambda a, b: _by_numpy(np.remainder, a, b))


@kernel("addcmul")
def _add_product(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return x + (_in_common(a, x) if value == 1 else _in_common(a, x) * value) * b


kernel("addcdiv")(lambda x, a, b, value=1: x + _in_common(a, x) * value / b)


@kernel("lerp")
def lerp(start: Tensor, end: Tensor, weight: Number) -> Tensor:
    """Interpolate from the nearer end, so that both ends are met exactly."""
    gap = end - start
    if isinstance(weight, Tensor):
        return torch.where(weight.abs() < 0.5, start + gap * weight, end - gap * (1 - weight))
    return gap.mul_(weight).add_(start) if abs(weight) < 0.5 else gap.mul_(weight - 1).add_(end)


_POWERS: dict[Any, Callable[[Tensor], Tensor]] = {
    1: torch.clone,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: functions.sqrt,
    -0.5: functions.rsqrt,
    -1: lambda x: divided(1, x),
    -2: lambda x: divided(1, x * x),
}


@kernel("pow", takes=is_sparse)
def power(base: Number, exponent: Number) -> Tensor:
    if isinstance(base, Tensor) and base.is_sparse:
        return scattering.with_values(scattering.coalesced(base), exponent, power)
    if isinstance(exponent, complex) or isinstance(base, complex):
        raise Unsupported("for complex numbers")
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and exponent in _POWERS:
        return _POWERS[exponent](floating(base))
    kind = _promoted(base, exponent)[0]
    both = (torch.as_tensor(t, dtype=torch.float64, device=kind.device) for t in (base, exponent))
    return in_pieces(functions.power, *torch.broadcast_tensors(*both)).to(kind.dtype)


@kernel("xlogy")
def _x_log_y(x: Number, y: Number) -> Tensor:
    x, y = _promoted(x, y)
    return (x * functions.log(y)).masked_fill_((x == 0) & ~y.isnan(), 0)


@kernel("logaddexp")
def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = (a - b).abs_().masked_fill_(a == b, 0)  # or two infinities would give NaN
    return functions.softplus(-gap).add_(torch.maximum(a, b))


def _choosing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments: without_negative_zero(function(*arguments))


for _name in "clamp clamp_max clamp_min fmax fmin maximum minimum".split():
    kernel(_name)(_choosing(getattr(torch, _name)))


@kernel("arange")
def _arange(
    *limits: float, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    counts = torch.arange(math.ceil((end - start) / step), device=device).double()
    return floating(counts.mul_(step).add_(start), dtype or torch.float32)


@kernel("linspace", for_integers=True)
def _linspace(
    start: float, end: float, steps: int, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    counts, gaps = torch.arange(steps, device=device).double(), max(1, steps - 1)
    values = divided(counts * (end - start), gaps).add_(start).masked_fill_(counts == gaps, end)
    return floating(values, dtype or torch.float32)
