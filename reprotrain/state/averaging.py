"""`trainer.ema_decay`: a moving average of the weights, which is what gets scored and shipped.

An average that is kept beside the run is easily lost by a resume, or left out of an export. As a
part of the state it is neither. Training, the Fisher and the next task go on from the raw weights.
"""

import torch
from torch import Tensor, nn

from .. import slices
from ..model import weights
from ..optim.optimizers import has_modes
from ..program.user_calls import TrainerProtocol
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from .state import Extension, Part, State

_GROWTH = 10  # a growing average covers about the last tenth of its steps


class Average(Extension):
    name = "average"
    layout = Layout(own_file=True)
    title = "averaged weights"

    def __init__(self) -> None:
        self.means: dict[str, Tensor] = {}  # of what is, or has been, trained; and of statistics
        self.updates = 0  # of a growing average, in this task

    @classmethod
    def is_used(cls, trainer: TrainerProtocol) -> bool:
        return trainer.config.trainer.ema_decay is not None

    def read(self, state: State) -> Encoded:
        encoded = _encoded(state, self.means)
        if self.updates:
            encoded.notes["averaged_updates"] = self.updates
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        stored = checkpoint.tensors(self.name).items()
        self.means = {k: t.to(state.device) for k, t in stored if not k.startswith("registered/")}
        self.updates = checkpoint.state.get("averaged_updates", 0)

    def tensors(self) -> list[Tensor]:
        return list(self.means.values())

    def begin_task(self, state: State) -> None:
        self.means, self.updates = {}, 0
        self._move(state, 1.0)

    def after_update(self, state: State) -> None:
        decay = state.config.trainer.ema_decay
        if isinstance(decay, str):
            self.updates += 1
            self._move(state, min(1.0, _GROWTH / self.updates))
        else:
            self._move(state, 1 - (decay or 0.0))

    @torch.no_grad()
    def _move(self, state: State, share: float) -> None:
        """Move the means, in float32 at least: bf16 would round so small a change away."""
        means = {}
        for name, tensor in _averaged(state).items():
            mean = self.means.get(name)
            if mean is not None and mean.shape == tensor.shape:
                means[name] = mean.lerp_(tensor.to(mean.dtype), share)
            elif tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                wide = torch.promote_types(tensor.dtype, torch.float32)
                means[name] = tensor.to(wide, copy=True, memory_format=torch.contiguous_format)
        self.means = means

    def put_in_for_scoring(self, state: State) -> None:
        named = _averaged(state)
        for name in sorted(self.means.keys() & named.keys()):
            named[name].detach().copy_(self.means[name])


class OptimizersAverage(Part):
    """Saves, in the average's place, the weights that an optimizer's own `eval` puts in."""

    name, layout = Average.name, Average.layout

    def read(self, state: State) -> Encoded | None:
        if not _has_own_average(state):
            return None
        with state.evaluating():
            named = weights.parameters(state.model).items()
            means = {k: p.detach().clone() for k, p in named if p.requires_grad}
        return _encoded(state, means)


def _has_own_average(state: State) -> bool:
    return any(has_modes(each.optimizer) for each in state.optimizations.values())


def _averaged(state: State) -> dict[str, Tensor]:
    """Return the weights, and the statistics: those of the raw weights would not suit the mean."""
    return {**weights.parameters(state.model), **weights.running_statistics(state.model)}


def _encoded(state: State, means: dict[str, Tensor]) -> Encoded:
    """Encode means. A tied weight has one, under the first of its names."""
    encoded = Encoded.named(dict(sorted(means.items())))
    first_names = {tensor: name for name, tensor in _averaged(state).items() if name in means}
    named = state.model.state_dict(keep_vars=True).items()
    encoded.notes["averaged"] = {
        weights.plain(name): first_names[each]
        for name, each in named
        if isinstance(each, Tensor) and each in first_names
    }
    if state.registry and _has_own_average(state):  # which covers the weights of a loss, say
        with state.evaluating():
            trained = {slices.own_rows(parameter).data_ptr() for parameter in state.optimized()}
            for name, tensor in Encoded.of(state.registry.read(), "registered").tensors.items():
                if slices.own_rows(tensor).data_ptr() in trained:
                    encoded.tensors[name], encoded.notes["averaged"][name] = tensor.clone(), name
    return encoded


def final_weights(checkpoint: Checkpoint, part: str = "model") -> dict[str, Tensor]:
    """Return a part's tensors, with the averaged ones in their places."""
    stored = checkpoint.tensors(part)
    if checkpoint.has(Average.name) and stored.keys() & checkpoint.state["averaged"].keys():
        means = checkpoint.tensors(Average.name)
        for name, first_name in checkpoint.state["averaged"].items():
            if name in stored:  # a model's `state_dict` may leave some out
                stored[name] = means[first_name].to(stored[name].dtype)
    return stored
