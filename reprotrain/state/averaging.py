"""`trainer.ema_decay`: a moving average of the weights, which is what gets scored and shipped.

An average that is kept beside the run is easily lost by a resume, or left out of an export. As a
part of the state it is neither. Training, the Fisher and the next task go on from the raw weights.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..model import weights
from ..program.user_calls import TrainerProtocol
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from .state import Extension, State

_GROWTH = 10  # a growing average covers about the last tenth of its steps


class Average(Extension):
    name = "average"
    layout = Layout(own_file=True)
    title = "averaged weights"

    def __init__(self) -> None:
        self.means: dict[str, Tensor] = {}  # of the parameters that are, or have been, trained
        self.updates = 0  # of a growing average, in this task

    @classmethod
    def is_used(cls, trainer: TrainerProtocol) -> bool:
        return trainer.config.trainer.ema_decay is not None

    def read(self, state: State) -> Encoded:
        encoded = Encoded.named(dict(sorted(self.means.items())))
        # A tied weight is stored under each of its names, and its mean under the first.
        first_names = {p: name for name, p in weights.parameters(state.model).items()}
        encoded.notes["averaged"] = {
            weights.plain(name): first_names[p]
            for name, p in state.model.named_parameters(remove_duplicate=False)
            if first_names[p] in self.means
        }
        if self.updates:
            encoded.notes["averaged_updates"] = self.updates
        return encoded

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        self.means = {k: t.to(state.device) for k, t in checkpoint.tensors(self.name).items()}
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
        for name, parameter in weights.parameters(state.model).items():
            mean = self.means.get(name)
            if mean is not None and mean.shape == parameter.shape:
                means[name] = mean.lerp_(parameter.to(mean.dtype), share)
            elif parameter.requires_grad:
                wide = torch.promote_types(parameter.dtype, torch.float32)
                means[name] = parameter.to(wide, copy=True, memory_format=torch.contiguous_format)
        self.means = means

    @contextlib.contextmanager
    def evaluating(self, state: State) -> Iterator[None]:
        named = weights.parameters(state.model)
        raw = {k: named[k].detach().to("cpu", copy=True) for k in self.means.keys() & named.keys()}
        for name in raw:
            named[name].detach().copy_(self.means[name])
        try:
            yield
        finally:
            for name, value in raw.items():
                named[name].detach().copy_(value)


def final_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return a checkpoint's dense weights, with the averaged ones in their places."""
    stored = checkpoint.tensors("model")
    if checkpoint.has(Average.name):
        means = checkpoint.tensors(Average.name)
        for name, first_name in checkpoint.state["averaged"].items():
            if name in stored:  # a model's `state_dict` may leave some out
                stored[name] = means[first_name].to(stored[name].dtype)
    return stored
