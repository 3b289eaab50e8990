"""Each parameter that the loss moves has an optimizer, also those that are not in the model.

An optimizer over `model.parameters()` leaves a loss's own parameters at their first values, and
nothing fails. So what a trainer holds is registered and trained, and any other gradient is refused.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ReprotrainError
from ..model.weights import widen
from ..optim.optimizers import parameters_of
from ..program.code import HOOKS
from ..program.registered import HELD, tensors_of
from ..program.replay_buffer import ReplayBuffer
from ..program.user_calls import TrainerProtocol, overrides, scope_of
from ..state.attributes import Attributes
from ..state.roots import inventory_of
from ..state.state import State


def register_held(
    trainer: TrainerProtocol, attributes: Mapping[str, Any], taken: Collection[Tensor] = ()
) -> None:
    """Register the buffers among some attributes, and those with parameters that the loss names."""
    registry = scope_of(trainer).registry
    widen_held(trainer)
    taken = {*taken, *registered_parameters(trainer), *_optimized(vars(trainer).values())}
    if found := {k: v for k, v in attributes.items() if not taken.issuperset(_learning(v))}:
        named = inventory_of(trainer, None).code.functions.names(["loss"])
        for name in (name for name in found if name in named):
            registry.add(HELD + name, found[name], None)
    for name, each in attributes.items():
        if isinstance(each, ReplayBuffer) and id(each) not in registry.target_ids():
            registry.add(HELD + name, each, None)
    registry.note_untrained()


def widen_held(trainer: TrainerProtocol) -> None:
    for each in vars(trainer).values():
        if isinstance(each, nn.Module) and trainer.config.trainer.precision == "fp64":
            widen(each, torch.float64)


def registered_parameters(trainer: TrainerProtocol) -> list[Tensor]:
    """List the parameters that the default optimizer takes besides the model's."""
    targets = [entry.target for entry in scope_of(trainer).registry.values()]
    taken = _optimized([*targets, *vars(trainer).values()])
    return [p for target in targets for p in _learning(target) if p not in taken]


def _learning(value: Any) -> list[Tensor]:
    """List a value's trainable tensors. A module in eval mode, as a teacher is, has none."""
    is_training = not isinstance(value, nn.Module) or value.training
    return [t for t in tensors_of(value) if is_training and t.is_leaf and t.requires_grad]


def _optimized(values: Iterable[Any]) -> set[Tensor]:
    return {p for each in values if isinstance(each, Optimizer) for p in parameters_of(each)}


class Untrained:
    """Watches the parameters that no optimizer has, and refuses a gradient for one."""

    def __init__(self, state: State) -> None:
        built = state.part(Attributes).built
        named = {r.value: path for path, r in built.rows.items() if type(r.value) is nn.Parameter}
        named |= {p: f"model.{name}" for name, p in state.model.named_parameters()}
        optimizers = [row.value for row in built.rows.values() if row.root != "model"]
        self.state, self.by_others = state, _optimized(optimizers) - set(state.optimized())
        taken = self._taken()
        moves_by_hand = {"grad", "add_param_group"} & state.functions.names(["update", *HOOKS])
        self.names = {} if moves_by_hand else {p: k for p, k in named.items() if p not in taken}
        for parameter in self.names:
            parameter.grad = None

    def check(self) -> None:
        moved = [parameter for parameter in self.names if parameter.grad is not None]
        taken = self._taken() if moved else ()  # a hook may have added some
        if names := [self.names[parameter] for parameter in moved if parameter not in taken]:
            raise ReprotrainError(
                f"The loss has a gradient for {', '.join(names[:4])}, which no optimizer trains. "
                "Put that in the model and in build_optimizer(), or freeze it with "
                ".requires_grad_(False)."
            )

    def _taken(self) -> set[Tensor]:
        state = self.state
        if overrides(state.trainer, "build_optimizer"):
            return self.by_others.union(state.optimized())
        # A teacher that a hook puts in eval mode is in the default optimizer, and is not meant.
        meant = {*state.model.parameters(), *registered_parameters(state.trainer)}
        return self.by_others | meant.intersection(state.optimized())
