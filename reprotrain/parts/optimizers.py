"""The optimizers that the config can name, clipping, and the fp16 loss scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..config import OptimizerConfig


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    decay = 0.01 * (config.name == "adamw") if config.weight_decay is None else config.weight_decay
    if config.name == "sgd":
        return torch.optim.SGD(parameters, config.lr, config.momentum, weight_decay=decay)
    kind = LazyAdam if sparse_parameters(model) else torch.optim.Adam
    return kind(
        parameters,
        config.lr,
        config.betas,
        config.eps,
        decay,
        fused=all(p.is_floating_point() and p.is_contiguous() for p in parameters) or None,
        decoupled_weight_decay=config.name == "adamw",
    )


class LazyAdam(torch.optim.Adam):
    """Adam that also takes sparse gradients. For those it updates only the rows that have one."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        aside = []
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    self._step_rows(parameter, parameter.grad.coalesce(), group)
                    aside.append((parameter, parameter.grad))
                    parameter.grad = None
        super().step()
        for parameter, gradient in aside:
            parameter.grad = gradient

    def _step_rows(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        step = float(state["step"].add_(1))
        (beta1, beta2), rate, decay = group["betas"], group["lr"], group["weight_decay"]
        rows, values = gradient.indices()[0], gradient.values()
        tables = parameter, state["exp_avg"], state["exp_avg_sq"]
        weight, mean, square = pieces = [table.index_select(0, rows) for table in tables]
        if decay and group["decoupled_weight_decay"]:
            weight.mul_(1 - rate * decay)
        elif decay:
            values = values.add(weight, alpha=decay)
        mean.lerp_(values, 1 - beta1)
        square.mul_(beta2).addcmul_(values, values, value=1 - beta2)
        spread = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
        weight.addcdiv_(mean, spread, value=-rate / (1 - beta1**step))
        for table, piece in zip(tables, pieces, strict=True):
            table.index_copy_(0, rows, piece)


def gradient_values(parameters: Sequence[Tensor]) -> list[Tensor]:
    """The gradients as dense tensors that can be changed in place."""
    gradients = (parameter.grad for parameter in parameters)
    return [g._values() if g.is_sparse else g for g in gradients if g is not None]


def clip(gradients: list[Tensor], max_norm: float | None, max_value: float | None) -> float:
    """Clip in place, by norm and then by value. Return the norm from before."""
    if not gradients:
        return 0.0
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if max_norm is not None and max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
    if max_value is not None:
        for gradient in gradients:
            gradient.clamp_(-max_value, max_value)
    return norm


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16, by the rule of torch's `GradScaler`.

    That class learns of a step through its own backward pass, which a process whose
    shards are empty does not make.
    """

    scale: float = 65536.0
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps += 1
        if overflowed or self.good_steps == 2000:
            self.scale *= 0.5 if overflowed else 2.0
            self.good_steps = 0
