"""The phases of a step: one for each time that an optimizer moves.

A GAN's batch is used several times, by the critic and then by the generator. If those were steps of
their own, a kill could fall between them, and the loop would have to remember whose turn it is.
Here they are one step. Each has its own key, and finds gradients for its own optimizer alone.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ..errors import ReprotrainError, suggestion
from ..optim.optimization import ONLY, Optimization
from ..optim.optimizers import parameters_of
from .state import State


@dataclass(slots=True)
class Phase:
    name: str  # its optimizer's
    optimization: Optimization
    parameters: list[Tensor]
    others: list[Tensor]
    key: str = ""  # is added to the purpose of each call

    @property
    def arguments(self) -> tuple[str, ...]:
        """Those of `loss`, after the batch."""
        return () if self.name == ONLY else (self.name,)

    @contextlib.contextmanager
    def others_frozen(self) -> Iterator[None]:
        """That also spares the backward pass their gradients."""
        thawed = [parameter for parameter in self.others if parameter.requires_grad]
        for parameter in thawed:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in thawed:
                parameter.requires_grad_(True)


class Phases:
    def __init__(self, state: State, parameters: list[Tensor]) -> None:
        self.state = state
        self._only = None
        if ONLY in state.optimizations:
            self._only = [Phase(ONLY, state.optimizations[ONLY], parameters, [])]
        self._split = {}
        for name, optimization in state.optimizations.items():
            held = set(parameters_of(optimization.optimizer))
            own, others = (
                [p for p in parameters if (p in held) is is_own] for is_own in (True, False)
            )
            self._split[name] = optimization, own, others

    def of_this_step(self) -> list[Phase]:
        if self._only is not None:
            return self._only
        return [Phase(name, *self._split[name], f"/{n}") for n, name in enumerate(self._names())]

    def _names(self) -> list[str]:
        """`Trainer` has no `phases`, so that a subclass with one optimizer may use that name."""
        state = self.state
        with state.calling("phases", state.progress.step):
            given = getattr(state.trainer, "phases", list(state.optimizations))
            names = given() if callable(given) else given
            names = [] if isinstance(names, str) or names is None else list(names)
        if not names:
            raise ReprotrainError("phases() must return a list of one or more optimizers' names.")
        for name in names:
            if name not in state.optimizations:
                raise ReprotrainError(
                    f"phases() names '{name}', which build_optimizer() did not return. "
                    + suggestion(str(name), state.optimizations)
                )
        return names
