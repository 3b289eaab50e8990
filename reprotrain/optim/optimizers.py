"""This module builds the optimizers that the config can name, and moves state between them."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..config import OptimizerConfig
from ..model.weights import fits_in, grown
from ..torch_private import fused_adam_on_cpu, wrapped_only_for_hooks

_ADAMW_DECAY = 0.01  # torch's default


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables if table.sparse}


def build_optimizer(config: OptimizerConfig, parameters: list[Tensor]) -> torch.optim.Optimizer:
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
    """Extends torch's Adam to sparse gradients, and updates only the rows that have one.

    `SparseAdam` has no weight decay, and takes no dense gradient.
    """

    @wrapped_only_for_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(False):
            for group in self.param_groups:
                dense = []
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None and gradient.is_sparse:
                        self._step_rows(parameter, gradient.coalesce(), group)
                    elif gradient is not None:
                        dense.append(parameter)
                self._step_dense(dense, group)
        return loss

    def _step_dense(self, used: list[Any], group: dict[str, Any]) -> None:
        """Update by torch's function. The base class's `step` would run the hooks again."""
        states = [self.state.get(p) or self._new_state(p, group) for p in used]
        if group["fused"] and used and all(p.is_cpu and p.dtype is torch.float32 for p in used):
            fused_adam_on_cpu(used, states, group)
            return
        if group["fused"] and used and used[0].is_cuda:  # a gradient may have been sparse before
            for parameter, state in zip(used, states, strict=True):
                state["step"] = state["step"].to(parameter.device)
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
            lr=group["lr"],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            decoupled_weight_decay=group["decoupled_weight_decay"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
            fused=group["fused"],
            foreach=group["foreach"],
            capturable=group["capturable"],
        )

    def _new_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        on_device = group["fused"] or group["capturable"]
        device = parameter.device if on_device else "cpu"
        state = {"step": torch.zeros((), dtype=torch.float32, device=device)}  # as torch loads it
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = torch.zeros_like(parameter)
        self.state[parameter] = state
        return state

    def _step_rows(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state.get(parameter) or self._new_state(parameter, group)
        state["step"] = state["step"].cpu()  # to be read without a wait
        step = float(state["step"].add_(1))
        (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
        rows, values = gradient.indices()[0], gradient.values()
        tables = parameter, state["exp_avg"], state["exp_avg_sq"]
        weight, mean, square = pieces = [table.index_select(0, rows) for table in tables]
        if decay and group["decoupled_weight_decay"]:
            weight.mul_(1 - lr * decay)
        elif decay:
            values = values.add(weight, alpha=decay)
        mean.lerp_(values, 1 - beta1)
        square.mul_(beta2).addcmul_(values, values, value=1 - beta2)
        denominator = square.sqrt().div_(math.sqrt(1 - math.pow(beta2, step))).add_(group["eps"])
        weight.addcdiv_(mean, denominator, value=-lr / (1 - math.pow(beta1, step)))
        for table, piece in zip(tables, pieces, strict=True):
            table.index_copy_(0, rows, piece)


def is_plain(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether it is torch's or ours: those use no RNG, and hide no state."""
    return type(optimizer).__module__.partition(".")[0] in ("torch", "reprotrain")


def has_modes(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether it trains other weights than it would have scored, as schedule-free ones do."""
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def switch(optimizer: Any, mode: Literal["train", "eval"]) -> None:
    if has_modes(optimizer):
        getattr(optimizer, mode)()


@contextlib.contextmanager
def mode_restored(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Put an optimizer's mode back. It cannot be asked for, but shows in some flag."""

    def flags() -> list[bool]:
        tables = vars(optimizer), *optimizer.param_groups
        return [each for table in tables for each in table.values() if isinstance(each, bool)]

    before = flags()
    try:
        yield
    finally:
        switch(optimizer, "train")
        if flags() != before:
            switch(optimizer, "eval")


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


@contextlib.contextmanager
def giving_closure(optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> Iterator[None]:
    """Let a plain `optimizer.step()` have the closure, so that `update` is the same for all."""
    own, step = vars(optimizer).get("step"), optimizer.step  # a schedule puts a wrapper there
    vars(optimizer)["step"] = lambda closure=closure: step(closure)
    try:
        yield
    finally:
        del vars(optimizer)["step"]
        if own is not None:
            vars(optimizer)["step"] = own


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def regroup(
    optimizer: torch.optim.Optimizer, groups: list[list[str | None]], named: Mapping[str, Tensor]
) -> None:
    """Give a newly built optimizer the groups that it had come to have, by their parameters' names.

    The groups' learning rates and other options follow with `load_state_dict`.
    """
    if not all(name in named for group in groups for name in group):
        return  # they are not this model's, and `load_state_dict` says so if it matters
    wanted = [[named[name] for name in group if name is not None] for group in groups]
    del optimizer.param_groups[len(wanted) :]
    for group, parameters in zip(optimizer.param_groups, wanted, strict=False):
        group["params"][:] = parameters
    for names, parameters in list(zip(groups, wanted, strict=True))[len(optimizer.param_groups) :]:
        has_names = "param_names" in optimizer.param_groups[0]  # then every group must
        members = list(zip(names, parameters, strict=True)) if has_names else parameters
        optimizer.add_param_group({"params": members})


def take_moments(optimizer: torch.optim.Optimizer, states: Mapping[int, dict[str, Any]]) -> None:
    """Load copies of other parameters' states, by index. The learning rate and options stay."""
    parameters, own = parameters_of(optimizer), optimizer.state_dict()
    taken = {place: _fitted(state, parameters[place]) for place, state in states.items()}
    taken = {place: state for place, state in taken.items() if state}
    optimizer.load_state_dict({**own, "state": own["state"] | taken})


def _fitted(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Copy a parameter's state, with zeros in the rows that the parameter has gained."""
    state = copy.deepcopy(state)
    moments = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.dim()}
    smaller = {k: v for k, v in moments.items() if fits_in(v, parameter)}
    shapes = {moment.shape for moment in smaller.values()}
    old_shape = tuple(max(sizes) for sizes in zip(*shapes, strict=True))
    if not shapes or old_shape == parameter.shape:
        return state
    if len(shapes) > 1:  # factored, as Adafactor's are, so that no corner is the old parameter's
        return {}
    for name, moment in smaller.items():
        larger = grown(moment.to_dense(), torch.zeros_like(parameter))
        state[name] = larger.to_sparse(moment.sparse_dim()) if moment.is_sparse else larger
    return state


def kind_of(optimizer: torch.optim.Optimizer) -> tuple[str, list[str]]:
    """Return the optimizer's class name, and those of its options that add state."""
    options = [key for key in ("amsgrad", "centered", "momentum") if optimizer.defaults.get(key)]
    return type(optimizer).__name__, options
