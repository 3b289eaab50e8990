"""The optimizers that the config can name."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..config import OptimizerConfig

_ADAMW_DECAY = 0.01  # torch's default
_OPTIONS = (
    "lr eps weight_decay decoupled_weight_decay amsgrad maximize fused foreach capturable".split()
)


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    decay = config.weight_decay
    if decay is None:
        decay = _ADAMW_DECAY if config.name == "adamw" else 0.0
    if config.name == "sgd":
        return torch.optim.SGD(parameters, config.lr, config.momentum, weight_decay=decay)
    return Adam(
        parameters,
        config.lr,
        config.betas,
        config.eps,
        decay,
        fused=all(p.is_floating_point() and p.is_contiguous() for p in parameters) or None,
        decoupled_weight_decay=config.name == "adamw",
    )


class Adam(torch.optim.Adam):
    """Torch's Adam, for sparse gradients too. Of those it updates only the rows that have one.

    `SparseAdam` has no weight decay, and takes no dense gradient. The name is in each fingerprint.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        # Sparse ones first: the order in which states are created is in the fingerprint too.
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    self._step_rows(parameter, parameter.grad.coalesce(), group)
        for group in self.param_groups:
            self._step_dense(group)
        return loss

    def _step_dense(self, group: dict[str, Any]) -> None:
        """By torch's function. The base class's `step` would run the optimizer's hooks again."""
        used = [p for p in group["params"] if p.grad is not None and not p.grad.is_sparse]
        states = [self._state_of(parameter, group) for parameter in used]
        adam(
            used,
            [parameter.grad for parameter in used],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            [state["step"] for state in states],
            has_complex=not group["fused"] and any(map(torch.is_complex, used)),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{option: group[option] for option in _OPTIONS},
        )

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            on_device = group["fused"] or group["capturable"]
            state["step"] = torch.zeros((), device=parameter.device if on_device else "cpu")
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
            if group["amsgrad"]:
                state["max_exp_avg_sq"] = torch.zeros_like(parameter)
        return state

    def _step_rows(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self._state_of(parameter, group)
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


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
