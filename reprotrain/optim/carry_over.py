"""A new optimizer can take over an old one's state, though its parameters may have grown."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..model.weights import fits_in, grown
from .optimizers import parameters_of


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
