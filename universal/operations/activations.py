"""These kernels compute the activations and softmax."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import functions
from ..functions import divided, erfc, exp, expm1, sigmoid, tanh
from ..sums import total
from .elementwise import in_pieces, unary
from .table import kernel, without_negative_zero

_ROOT_HALF = math.sqrt(0.5)
_GELU_SCALE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715  # of its form with tanh


def _activation(name: str, function: Callable[..., Tensor], slope: Callable[..., Tensor]) -> None:
    """Register a function and its derivative. Both take the input, then the layer's settings."""
    unary(name, function)

    @kernel(f"{name}_backward")
    def backward(gradient: Tensor, x: Tensor, *settings: Any, **named: Any) -> Tensor:
        return in_pieces(lambda piece: slope(piece, *settings, **named), x).mul_(gradient)


unary("sigmoid", sigmoid)
unary("tanh", tanh)
kernel("sigmoid_backward")(lambda gradient, y: (1 - y).mul_(y) * gradient)
kernel("tanh_backward")(lambda gradient, y: (1 - y * y) * gradient)
kernel("relu")(lambda x: without_negative_zero(x.relu()))
kernel("hardtanh")(lambda x, low=-1, high=1: without_negative_zero(x.clamp(low, high)))


def _leaky(values: Tensor, x: Tensor, slope: Tensor | float = 0.01, *_: bool) -> Tensor:
    return values.where(x > 0, values * slope)


kernel("leaky_relu_backward")(_leaky)
kernel("leaky_relu _prelu_kernel")(lambda x, *slope: _leaky(x, x, *slope))
kernel("_prelu_kernel_backward")(lambda g, x, w: (_leaky(g, x, w), (x * g).masked_fill_(x > 0, 0)))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, inner: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, expm1(x * inner).mul_(alpha * scale))


unary("elu", _elu)
unary("celu", lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))


@kernel("elu_backward")
def _elu_backward(
    gradient: Tensor, alpha: float, scale: float, inner: float, is_result: bool, x: Tensor
) -> Tensor:
    below = x + alpha * scale if is_result else exp(x * inner).mul_(alpha * scale)
    return below.mul_(inner).masked_fill_(x > 0, scale).mul_(gradient)


def _gelu_gate(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
        return sigmoid((x * x).mul_(_GELU_CUBE).add_(1).mul_(x).mul_(_GELU_SCALE))
    return erfc(x * -_ROOT_HALF).mul_(0.5)


def _gelu_slope(x: Tensor, approximate: str = "none") -> Tensor:
    x = x.clamp(-100, 100)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        rise = (x * x).mul_(3 * _GELU_CUBE).add_(1).mul_(_GELU_SCALE).mul_(gate).mul_(1 - gate)
    else:
        rise = exp((x * x).mul_(-0.5)).mul_(_ROOT_HALF / functions.ROOT_PI)
    return rise.mul_(x).add_(gate)


_activation("gelu", lambda x, **kind: _gelu_gate(x, **kind).mul_(x), _gelu_slope)


def _silu_slope(x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return (1 - gate).mul_(x).add_(1).mul_(gate)


_activation("silu", lambda x: sigmoid(x).mul_(x), _silu_slope)


def _mish_slope(x: Tensor) -> Tensor:
    gate = tanh(functions.softplus(x))
    return (1 - gate * gate).mul_(sigmoid(x)).mul_(x).add_(gate)


_activation("mish", lambda x: tanh(functions.softplus(x)).mul_(x), _mish_slope)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.where(x * beta > threshold, divided(functions.softplus(x * beta), beta))


_activation(
    "softplus",
    _softplus,
    lambda x, beta, threshold: sigmoid(x * beta).masked_fill_(x * beta > threshold, 1),
)


def _hard_gate(x: Tensor) -> Tensor:
    return divided((x + 3).clamp_(0, 6), 6)


_activation("hardsigmoid", _hard_gate, lambda x: divided((x.abs() < 3).to(x.dtype), 6))
_activation(
    "hardswish",
    lambda x: _hard_gate(x).mul_(x),
    lambda x: divided(x, 3).add_(0.5).masked_fill_(x <= -3, 0).masked_fill_(x >= 3, 1),
)


def _unless_near_zero(values: Tensor, x: Tensor, gap: float = 0.5) -> Tensor:
    return values.masked_fill(x.abs() <= gap, 0)


kernel("hardshrink_backward softshrink_backward")(_unless_near_zero)
kernel("hardshrink")(lambda x, gap=0.5: _unless_near_zero(x, x, gap))
kernel("softshrink")(lambda x, gap=0.5: _unless_near_zero(x - x.sign() * gap, x, gap))


def _logit(p: Tensor, eps: float | None = None) -> Tensor:
    p = p if eps is None else p.clamp(eps, 1 - eps)
    return functions.log(p / (1 - p))


def _logit_slope(p: Tensor, eps: float | None = None) -> Tensor:
    is_outside = (p < (eps or 0)) | (p > 1 - (eps or 0))
    return divided(1, (1 - p).mul_(p)).masked_fill_(is_outside, math.nan if eps is None else 0)


_activation("logit", _logit, _logit_slope)


def log_sigmoid(x: Tensor) -> Tensor:
    return in_pieces(functions.softplus, -x).neg_()


kernel("log_sigmoid_forward")(lambda x: (log_sigmoid(x), x.new_empty(0)))
kernel("log_sigmoid_backward")(lambda gradient, x, _: in_pieces(sigmoid, -x).mul_(gradient))


@kernel("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return in_pieces(sigmoid, gates).mul_(values)


@kernel("glu_backward")
def _glu_backward(gradient: Tensor, x: Tensor, dim: int) -> Tensor:
    values, gates = x.chunk(2, dim)
    gates = in_pieces(sigmoid, gates)
    return torch.cat([gates * gradient, (1 - gates) * gates * values * gradient], dim)


def _below_the_largest(x: Tensor, dim: int) -> Tensor:
    x = x.contiguous()
    return x - without_negative_zero(x.amax(dim, keepdim=True)) if x.numel() else x.clone()


@kernel("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    weights = in_pieces(exp, _below_the_largest(x, dim))
    return weights.div_(total(weights, dim))


@kernel("_safe_softmax")
def _softmax_or_zeros(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not x.numel():
        return x.clone()
    is_all_masked = x.amax(dim, keepdim=True) == -math.inf
    weights = _softmax(x.to(dtype or x.dtype), dim)
    return weights.masked_fill_(is_all_masked, 0) if is_all_masked.any() else weights


@kernel("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = _below_the_largest(x, dim)
    return x.sub_(functions.log(total(in_pieces(exp, x), dim)))


@kernel("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return (gradient - total(gradient * y, dim)).mul_(y)


@kernel("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return gradient - in_pieces(exp, y).mul_(total(gradient, dim))
