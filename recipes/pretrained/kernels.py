"""A model's forward pass, with quicker linear layers and dropout on a CPU.

Linear layers are four fifths of a fine-tune's time. With AVX-512, `kernels.product` halves that on
AMD cores; without, torch's own product is the quicker. The calls are replaced and not the layers,
so the model stays as `transformers` made it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from reprotrain.kernels import product

from ..layers.dropout import dropout
from .tokens import Inputs

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def logits_of(model: nn.Module, inputs: Inputs, is_compiled: bool) -> Tensor:
    is_plain = is_compiled or not inputs["input_ids"].is_cpu or torch.is_autocast_enabled("cpu")
    with contextlib.nullcontext() if is_plain else _QuickKernels():
        logits: Tensor = model(**inputs).logits
    return logits.float()


class _QuickKernels(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.dropout and kwargs["training"] and not kwargs["inplace"]:
            return dropout(args[0], kwargs["p"])
        if not _HAS_AVX512:
            return function(*args, **kwargs or {})
        if function is F.linear and len(args) == 3:
            return _Linear.apply(*args)  # type: ignore[no-untyped-call]
        if function is torch.addmm and not kwargs and args[0].dim() == 1:  # GPT-2's layers
            return _Linear.apply(args[1], args[2].T, args[0])  # type: ignore[no-untyped-call]
        return function(*args, **kwargs or {})


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = product(x.reshape(-1, x.shape[-1]), weight.T)
        # Not a view, which a later layer could not change in place.
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            product(rows, weight).view(*gradient.shape[:-1], -1) if wanted[0] else None,
            product(rows.T, x.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
