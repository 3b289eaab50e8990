"""Finding a value that one call of `loss` leaves for a later call within the same step.

A GAN may keep its noise in an attribute, from the critic's phase for the generator's. But a phase
goes through all of a process's shards before the next begins, so each would find the last shard's
noise. The same holds for a `WholeBatch`'s function. It shows if a shard is computed once as it is,
and once with all such values forgotten between the calls.
"""

from typing import Any

from torch import Tensor

from ..errors import ReprotrainError
from ..program.memory import Memory
from .protocol import TrainerProtocol
from .whole_batch import WholeBatch


class Caller:
    """Calls `loss` in the trainer's place, and counts. With a memory, each call starts from it."""

    def __init__(self, trainer: TrainerProtocol, memory: Memory | None = None) -> None:
        self.trainer, self.memory, self.calls = trainer, memory, 0

    def loss(self, *arguments: Any) -> Any:
        self._begin()
        loss = self.trainer.loss(*arguments)
        if not isinstance(loss, WholeBatch):
            return loss

        def function(*tensors: Tensor) -> Any:
            self._begin()
            return loss.function(*tensors)

        return WholeBatch(function, *loss.tensors)

    def _begin(self) -> None:
        self.calls += 1
        if self.memory is not None:
            self.memory.put_back()


def refusal(paths: list[str]) -> ReprotrainError:
    return ReprotrainError(
        f"loss() leaves {', '.join(paths)} for a later call in the same step, which may be for "
        "another shard. Draw such a value in collate(), so that it is in the batch; give it to the "
        "WholeBatch as a tensor; or set trainer.shards=1."
    )
