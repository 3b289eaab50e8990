"""Modules that a trainer holds beside its model: a loss with parameters, a teacher, a reference.

An optimizer over `model.parameters()` leaves a loss's own parameters at their first values. And a
copy that `build_model` makes has the weights from before `trainer.init_from`. Neither fails, and
both repeat. So the first kind is registered and trained, and the second follows the model.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ReprotrainError
from ..optim.optimizers import parameters_of
from ..program.registered import HELD, tensors_of
from ..program.user_calls import HOOKS, TrainerProtocol, scope_of
from ..state.attributes import Attributes
from ..state.roots import inventory_of
from ..state.shard_merge import same
from ..state.state import State
from ..torch_private import tree_leaves


def register_held(
    trainer: TrainerProtocol, attributes: Mapping[str, Any], taken: Collection[Tensor] = ()
) -> None:
    """Register those attributes that the loss names, if they have parameters to train."""
    registry = scope_of(trainer).registry
    taken = {*taken, *registered_parameters(trainer), *_optimized(vars(trainer).values())}
    if found := {k: v for k, v in attributes.items() if not taken.issuperset(_learning(v))}:
        named = inventory_of(trainer, None).code.functions.names(["loss"])
        for name in (name for name in found if name in named):
            registry.add(HELD + name, found[name], None)
    registry.note_untrained()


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
        taken = _optimized(row.value for row in built.rows.values()) | set(state.optimized())
        moves_by_hand = {"grad", "add_param_group"} & state.functions.names(["update", *HOOKS])
        self.state = state
        self.names = {} if moves_by_hand else {p: k for p, k in named.items() if p not in taken}
        for parameter in self.names:
            parameter.grad = None

    def check(self) -> None:
        moved = [parameter for parameter in self.names if parameter.grad is not None]
        taken = set(self.state.optimized()) if moved else ()  # a hook may have added some
        if names := [self.names[parameter] for parameter in moved if parameter not in taken]:
            raise ReprotrainError(
                f"The loss has a gradient for {', '.join(names[:4])}, which no optimizer trains. "
                "Put that in the model and in build_optimizer(), or freeze it with "
                ".requires_grad_(False)."
            )


@contextlib.contextmanager
def copies_following(model: nn.Module, others: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yield the names of the copies of the model or of a part. Then give them its new weights."""
    parts = list(model.modules()) if others else []
    originals = [each for part in parts for each in (_tensors(part), [*part.parameters()])]
    found = {
        name: (tensors, original)
        for name, tensors in zip(others, map(_tensors, others.values()), strict=True)
        if any(
            bool((t.flatten() != t.flatten()[:1]).any()) for t in tensors
        )  # constants are alike anyway
        for original in reversed(originals)
        if len(original) == len(tensors) and all(map(_is_a_copy, tensors, original))
    }
    yield list(found)
    for tensors, original in found.values():
        for tensor, source in zip(tensors, original, strict=True):
            tensor.data = source.detach().to(tensor.device, copy=True)


def _tensors(value: Any) -> list[Tensor]:
    value = [*value.state_dict(keep_vars=True).values()] if isinstance(value, nn.Module) else value
    return [t for t in tree_leaves(value) if isinstance(t, Tensor) and not t.is_sparse]


def _is_a_copy(tensor: Tensor, original: Tensor) -> bool:
    is_apart = tensor.data_ptr() != original.data_ptr()
    return is_apart and tensor.shape == original.shape and same(tensor.cpu(), original.cpu())
