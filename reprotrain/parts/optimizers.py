"""The optimizers that the config can name, clipping, and the fp16 loss scale."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..config import OptimizerConfig
from .weights import fits_in, grown


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    decay = 0.01 * (config.name == "adamw") if config.weight_decay is None else config.weight_decay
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
    """Torch's fused Adam, less its checks at each step, and for sparse gradients too.

    Of those it updates only the rows that have one.
    """

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.update()

    def has_hooks(self) -> bool:
        return bool(self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks)

    @torch.no_grad()
    def update(self) -> None:
        """`step` without torch's wrapper, which costs a small model 5% of its time."""
        self._opt_called = True  # a schedule looks for this
        sparse, dense = [], []
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            sparse += [(p, p.grad, group) for p in used if p.grad.is_sparse]
            dense.append([p for p in used if not p.grad.is_sparse])
        for parameter, gradient, group in sparse:
            self._step_rows(parameter, gradient.coalesce(), group)
        if all(map(self._is_plain, self.param_groups, dense)):
            for group, parameters in zip(self.param_groups, dense, strict=True):
                self._step_fused(parameters, group)
            return
        for parameter, _, _ in sparse:
            parameter.grad = None
        inspect.unwrap(torch.optim.Adam.step)(self)
        for parameter, gradient, _ in sparse:
            parameter.grad = gradient

    def _is_plain(self, group: dict[str, Any], parameters: list[Tensor]) -> bool:
        started = all(p.dtype is torch.float32 and self.state.get(p) for p in parameters)
        return started and bool(group["fused"]) and not group["amsgrad"]

    def _step_fused(self, parameters: list[Any], group: dict[str, Any]) -> None:
        if not parameters:
            return
        states = [self.state[parameter] for parameter in parameters]
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, [torch.ones_like(steps[0])] * len(steps))
        (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )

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


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def take_moments(optimizer: torch.optim.Optimizer, states: Mapping[int, dict[str, Any]]) -> None:
    """Load copies of other parameters' states, by place. The rate and other settings stay."""
    parameters, own = parameters_of(optimizer), optimizer.state_dict()
    taken = {place: _fitted(state, parameters[place]) for place, state in states.items()}
    taken = {place: state for place, state in taken.items() if state}
    optimizer.load_state_dict({**own, "state": own["state"] | taken})


def _fitted(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """The moments of a parameter that may have grown, with zeros in its new rows."""
    state = copy.deepcopy(state)
    moments = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.dim()}
    smaller = {k: v for k, v in moments.items() if fits_in(v, parameter)}
    shapes = {moment.shape for moment in smaller.values()}
    if not shapes or tuple(map(max, zip(*shapes, strict=True))) == parameter.shape:
        return state
    if len(shapes) > 1:  # factored, as Adafactor's are, so that no corner is the old parameter's
        return {}
    for name, moment in smaller.items():
        larger = grown(moment.to_dense(), torch.zeros_like(parameter))
        state[name] = larger.to_sparse(moment.sparse_dim()) if moment.is_sparse else larger
    return state


def kind_of(optimizer: torch.optim.Optimizer) -> tuple[str, list[str]]:
    """The class, and those of its options that call for further moments."""
    options = [key for key in ("amsgrad", "centered", "momentum") if optimizer.defaults.get(key)]
    return type(optimizer).__name__, options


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
