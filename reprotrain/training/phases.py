"""The phases of a step: one for each time that an optimizer moves.

A GAN's batch is used several times, by the critic and then by the generator. If those were steps of
their own, a kill could fall between them, and the loop would have to remember whose turn it is.
Here they are one step. Each has its own key, and finds gradients for its own optimizer alone.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import ReprotrainError, suggestion
from ..optim.optimization import ONLY, Optimization
from ..optim.optimizers import needs_closure, parameters_of
from ..program.user_calls import overrides
from ..state.state import State


@dataclass(slots=True)
class Phase:
    name: str  # its optimizer's
    optimization: Optimization
    parameters: list[Tensor]
    others: list[Tensor]  # the parameters that only other optimizers hold
    key: str  # is added to the purpose of each call
    has_closure: bool

    @contextlib.contextmanager
    def others_frozen(self) -> Iterator[None]:
        """Freeze the other optimizers' parameters, so that they get no gradient here."""
        thawed = [parameter for parameter in self.others if parameter.requires_grad]
        for parameter in thawed:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in thawed:
                parameter.requires_grad_(True)


def phases_of(state: State, parameters: list[Tensor], with_closure: set[str]) -> list[Phase]:
    """Return the coming step's phases. An optimizer may have gained parameters since the last."""
    if (only := state.optimizations.get(ONLY)) is not None:
        return [Phase(ONLY, only, parameters, [], "", ONLY in with_closure)]
    phases = []
    for number, name in enumerate(_names(state)):
        optimization = state.optimizations[name]
        held = set(parameters_of(optimization.optimizer))
        own = [parameter for parameter in parameters if parameter in held]
        others = [parameter for parameter in state.optimized() if parameter not in held]
        phases.append(Phase(name, optimization, own, others, f"/{number}", name in with_closure))
    return phases


def _names(state: State) -> list[str]:
    with state.calling("phases", state.progress.step):
        given = state.trainer.phases
        names: Any = given() if callable(given) else given
        names = [] if isinstance(names, str) or names is None else list(names)
    if not names:
        raise ReprotrainError("phases() must return a list of one or more optimizers' names.")
    for name in names:
        if name not in state.optimizations:
            raise ReprotrainError(
                f"phases() names '{name}', which build_optimizer() did not return. "
                + suggestion(str(name), state.optimizations)
            )
    return list(names)


def gets_closure(state: State, optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether each `step` gets a closure. The user's own `update` may make its own."""
    is_users = overrides(state.trainer, "update") and not isinstance(optimizer, torch.optim.LBFGS)
    if is_users or not needs_closure(optimizer):
        return False
    if state.config.trainer.precision == "fp16":
        raise ReprotrainError(
            f"{type(optimizer).__name__} needs a closure, and fp16 skips the steps that overflow, "
            "which it cannot do within one. Use trainer.precision=bf16 or fp32."
        )
    return True
