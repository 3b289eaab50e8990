"""exp, log and the other functions are computed as polynomials in the basic operations.

Each library has its own, and they differ in the last bit. Each of these takes float32 or float64,
and gives the same type.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mpmath
import numpy as np
import torch
from torch import Tensor

from .scalars import precise


def _in_parts(constant: mpmath.mpf, bits: int, count: int) -> list[float]:
    """Split a constant into terms. All but the last have exact products with integers."""
    if count == 1:
        return [float(constant)]
    first = precise.fadd(constant, 0, prec=bits)
    return [float(first), *_in_parts(constant - first, bits, count - 1)]


class _Format(NamedTuple):
    bits: int  # after the point
    bias: int  # of the exponent
    integer: torch.dtype  # of the same size
    ln2: list[float]
    exp: list[float]  # each polynomial's coefficients, from the lowest power up
    atanh: list[float]
    erf: list[float]
    erfc: list[float]
    erfc_end: float  # from where it is 0


LN2, LN10, ROOT_PI = map(float, (precise.ln2, precise.ln10, precise.sqrt(precise.pi)))
_QUARTER_TURN = _in_parts(precise.pi / 2, 32, 4)
_MOST_REDUCED = 2**20  # angles up to which those parts give exact products

# Taylor's series.
_EXP = [1 / math.factorial(n) for n in range(1, 14)]
_ATANH = [2 / n for n in range(1, 23, 2)]
_ERF = [(-1) ** n * 2 / (math.factorial(n) * (2 * n + 1)) / ROOT_PI for n in range(13)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(10)]
# (1 + 2x) exp(x^2) erfc(x) in u = (x - 4) / (x + 4), by mpmath's `chebyfit` for x up to `erfc_end`.
# fmt: off
_ERFC_32 = [
    1.23299513, -0.139621005, 0.0153775113, 0.0680909907, -0.100996661, 0.0938416007,
    -0.0665676141, 0.0364032941, -0.0161133853, 0.00678378371, 0.000803659493,
]
_ERFC_64 = [
    1.2329951186255526, -0.13962111684056253, 0.015379652102619558, 0.06809705425469323,
    -0.10103906603629459, 0.09373283499833023, -0.0663303658124095, 0.03716751553777026,
    -0.01619773405599449, 0.005031969975753176, -0.0007577732973669146, -0.00019925668432389153,
    0.00015062169704678355, -2.439924428312988e-05, -1.1222046316669005e-05, 5.709784760966506e-06,
    2.9377854943443786e-07, -8.254699744871162e-07, 7.471952780500971e-08, 1.1005996198640057e-07,
    -1.799947545903142e-08, -1.4091982822555755e-08, 1.868487385473519e-09, 1.263782858042137e-09,
]
_FORMATS = {
    torch.float32: _Format(
        23, 127, torch.int32, _in_parts(precise.ln2, 15, 2),
        _EXP[:7], _ATANH[:5], _ERF[:7], _ERFC_32, 10.5,
    ),
    torch.float64: _Format(
        52, 1023, torch.int64, _in_parts(precise.ln2, 40, 2),
        _EXP, _ATANH, _ERF, _ERFC_64, 28.0,
    ),
}
# fmt: on


def divided(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Return `a / b`. Given a plain number on either side, torch may multiply by a reciprocal."""
    if not isinstance(b, Tensor):
        assert isinstance(a, Tensor)
        return a / a.new_full((), b)
    return (a if isinstance(a, Tensor) else b.new_full((), a)) / b


def sqrt(x: Tensor) -> Tensor:
    """Return the root as IEEE 754 rounds it, which torch's CPU library does not always do."""
    if not x.is_cpu:
        return x.sqrt()
    result = torch.empty_like(x)
    with np.errstate(invalid="ignore"):
        np.sqrt(x.numpy(force=True), out=result.numpy())
    return result


def rsqrt(x: Tensor) -> Tensor:
    return divided(1, sqrt(x))


def exp(x: Tensor) -> Tensor:
    rest, first, second = _exp_in_factors(x)
    return rest.add_(1).mul_(first).mul_(second)


def expm1(x: Tensor) -> Tensor:
    rest, first, second = _exp_in_factors(x)
    return rest.mul_(first).add_(first.sub_(divided(1, second))).mul_(second)


def _exp_in_factors(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Write exp(x) as exp(r) * 2^n with a small r. Return exp(r) - 1, and 2^n as two factors.

    One factor could hold neither the smallest powers nor the largest.
    """
    form = _FORMATS[x.dtype]
    r = x.clamp(-(form.bias + form.bits + 3) * LN2, (form.bias + 2) * LN2)
    n = (r * (1 / LN2)).round_()
    for part in form.ln2:
        r -= n * part
    exponents = n.to(form.integer).add_(2 * form.bias)
    half = exponents >> 1
    first, second = (e.mul_(1 << form.bits).view(x.dtype) for e in (exponents.sub_(half), half))
    return _polynomial(r, form.exp).mul_(r), first, second


def sigmoid(x: Tensor) -> Tensor:
    return divided(1, exp(-x).add_(1))


def tanh(x: Tensor) -> Tensor:
    less_one = expm1(x.abs().mul_(-2))
    return less_one.div_(less_one + 2).copysign_(x)


def log(x: Tensor) -> Tensor:
    n, rest = _log_in_terms(x)
    high, low = _FORMATS[x.dtype].ln2
    return rest.add_(n * low).add_(n * high)


def log2(x: Tensor) -> Tensor:
    n, rest = _log_in_terms(x)
    return divided(rest, LN2).add_(n)


def _log_in_terms(x: Tensor) -> tuple[Tensor, Tensor]:
    """Write x as m * 2^n with m near 1. Return n, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    is_usual = (x > 0) & (x < math.inf)
    m, n = torch.frexp(x.where(is_usual, 1))
    is_low = m < math.sqrt(0.5)
    m = torch.where(is_low, m * 2, m)
    z = (m - 1).div_(m + 1)
    rest = _polynomial(z * z, _FORMATS[x.dtype].atanh).mul_(z)
    unusual = x.where(x > 0, math.nan).masked_fill_(x == 0, -math.inf)
    return n.sub_(is_low.int()).to(x.dtype), rest.where(is_usual, unusual)


def log1p(x: Tensor) -> Tensor:
    whole = x + 1
    rounded_away = (x - (whole - 1)).div_(whole)
    return log(whole).add_(rounded_away.nan_to_num_(0, 0, 0))


def softplus(x: Tensor) -> Tensor:
    return log1p(exp(-x.abs())).add_(x.clamp(min=0))


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Compute the power in float64, since the exponent magnifies the logarithm's error."""
    x, y = base.double(), exponent.double()
    is_whole = y == y.floor()
    is_odd = is_whole & (y * 0.5 != (y * 0.5).floor())
    result = exp(log(x.abs()) * y)
    result = result.where(~is_odd, result.copysign(x))
    result.masked_fill_((x < 0) & (x > -math.inf) & ~is_whole, math.nan)
    return result.masked_fill_((y == 0) | (x == 1) | ((x == -1) & y.isinf()), 1).to(base.dtype)


def erfc(x: Tensor) -> Tensor:
    form = _FORMATS[x.dtype]
    z = x.abs().clamp_(max=form.erfc_end)
    tail = _polynomial((z - 4).div_(z + 4), form.erfc).div_((z * 2).add_(1))
    tail *= exp(z.mul_(z).neg_())
    return torch.where(x < 0, 2 - tail, tail)


def erf(x: Tensor) -> Tensor:
    near_zero = _polynomial(x * x, _FORMATS[x.dtype].erf).mul_(x)
    return near_zero.where(x.abs() < 0.5, (1 - erfc(x.abs())).copysign_(x))


def erfinv(x: Tensor) -> Tensor:
    """Invert erf by Newton's method, from Winitzki's estimate, which is right to 0.2%."""
    y = x.double().abs()
    w = log1p(-y).add_(log1p(y))
    middle = w * 0.5 + 2 / (math.pi * 0.147)
    z = sqrt((sqrt(middle * middle - divided(w, 0.147)) - middle).abs_())
    for _ in range(4):
        error = torch.where(y < 0.5, erf(z) - y, (1 - y) - erfc(z))
        z -= error * exp(z * z) * (ROOT_PI / 2)
    return z.masked_fill_(y == 1, math.inf).copysign_(x).to(x.dtype)


def sin(x: Tensor, quarter_turns: int = 0) -> Tensor:
    """Return the sine of x plus some quarter turns."""
    r = x.to(torch.float64, copy=True)
    n = (r * (2 / math.pi)).round_()
    for part in _QUARTER_TURN:
        r -= n * part
    quarter = n.nan_to_num_(0, 0, 0).clamp_(-_MOST_REDUCED, _MOST_REDUCED).long() + quarter_turns
    result = torch.where(quarter & 1 == 0, _polynomial(r * r, _SIN) * r, _polynomial(r * r, _COS))
    result = torch.where(quarter & 2 == 0, result, -result)
    if (is_huge := (x.abs() > _MOST_REDUCED) & x.isfinite()).any():
        function = precise.cos if quarter_turns else precise.sin
        result[is_huge] = r.new_tensor([float(function(each)) for each in x[is_huge].tolist()])
    return result.to(x.dtype)


def cos(x: Tensor) -> Tensor:
    return sin(x, quarter_turns=1)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result.add_(coefficient).mul_(x)
    return result.add_(coefficients[0])
