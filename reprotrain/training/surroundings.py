"""What a run's methods can reach besides its declared state, and calling them without a trace.

A check of ours that calls `loss` would move a counter or a generator that the user keeps, and the
run would then depend on how often it is checked. So all of that is noted first, and put back.
"""

import contextlib
import io
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..determinism.keys import generators_restored
from ..errors import ReprotrainError
from ..log import log, log_level
from ..program import code
from ..program.holders import Numbers
from ..program.memory import Memory
from ..state import weights
from .data import Data
from .protocol import TrainerProtocol, scope_of
from .state import State

MODEL, OPTIMIZER = "model", "optimizer"  # the beginnings of paths
_MOST_COPIED = 256 << 20  # bytes of large tensors that a check copies, in case it writes them
_LOADING = "collate counts __getitem__ __getattr__ __len__ __call__ forward".split()
UNWITNESSED = "update step on_epoch_start on_step_end on_epoch_end".split()
COMPUTING = [
    *"batches phases loss distribution eval_batches eval_step score derived_metrics".split(),
    "forward",
    *UNWITNESSED,
]


def around_trainer(
    trainer: TrainerProtocol,
    data: Data | None,
    skipped: Collection[int] = (),
    only: Collection[str] | None = None,
) -> Memory:
    memory = Memory(skipped, scope_of(trainer).registry.target_ids(), only)
    memory.add({"self": trainer}, enter=True).add({"config": type(trainer.config)})
    sets = {} if data is None else data.by_name()
    return memory.add({k: v for k, v in sets.items() if not isinstance(v, list | tuple | Tensor)})


def around_state(state: State, data: Data | None) -> Memory:
    """The trainer's, and the plain attributes of the model's parts and of the optimizer."""
    model, optimizing = state.model, state.optimizing()
    declared = [*model.modules(), *model.parameters(), *model.buffers(), *optimizing]
    named = [*model.named_modules(), *model.named_parameters()]
    roots: dict[str, Any] = {weights.plain(f"{MODEL}.{name}".rstrip(".")): x for name, x in named}
    optimizers = [x for x in optimizing if isinstance(x, Optimizer)]
    roots |= {f"{OPTIMIZER}.{n}": each for n, each in enumerate(optimizers)}
    return around_trainer(state.trainer, data, {*map(id, declared)}).add(roots, enter=True)


def watch_loading(trainer: TrainerProtocol, data: Data) -> Callable[[], bool]:
    """Return a function that tells if anything has changed which loading a batch may read."""
    names = code.names_reached(around_trainer(trainer, data).functions, _LOADING)
    memory = around_trainer(trainer, data, only=names)

    def has_changed() -> bool:
        changed = next(memory.changed(), None)
        if changed is not None and not data.has_told_of_workers:
            data.has_told_of_workers = True
            log.info(
                f"Loading a batch may read {changed.paths_changed()[0]}, which changes within an "
                "epoch. Workers cannot follow that, so they rest from then to each epoch's end."
            )
        return changed is not None

    return has_changed


def names_in_training(memory: Memory) -> set[str]:
    """All that the methods which are called during an epoch may use."""
    return code.names_reached(memory.functions, [*_LOADING, *COMPUTING])


def iterators_in_use(memory: Memory) -> list[str]:
    """An iterator can be neither saved nor put back, so code that uses one is not called twice."""
    names = names_in_training(memory) if memory.iterators else ()
    return [path for path, name in memory.iterators if name in names]


@contextlib.contextmanager
def undone(memory: Memory, written: Collection[str] = ()) -> Iterator[None]:
    """Undo all that is done to a memory. A large tensor needs its path to be in `written`."""
    numbers = [holder for holder in memory.holders if isinstance(holder, Numbers)]
    memory.copy_large(written)
    try:
        with _gradients_restored([h.target for h in numbers if isinstance(h.target, Tensor)]):
            yield
    finally:
        memory.put_back()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """What a check makes the user's code print is no news, and would look like training."""
    with (
        log_level(logging.ERROR),
        contextlib.redirect_stdout(_Nowhere("stdout")),
        contextlib.redirect_stderr(_Nowhere("stderr")),
    ):
        yield


@contextlib.contextmanager
def without_trace(state: State, memory: Memory, written: Collection[str]) -> Iterator[None]:
    """For forward and backward passes. The copies are on the host, to spare a GPU's memory."""
    parameters, forward_state = state.parameters(), state.forward_state()
    values = [Numbers(parameter, "", "", None, always_copied=True) for parameter in parameters]
    forward_state.begin()
    uncopied = _copy_large_ones(memory, written)
    with (
        silenced(),
        generators_restored(state.device),
        _gradients_restored(parameters),
        undone(memory, written),
    ):
        try:
            yield
        finally:
            forward_state.rewind()
            for value in values:  # a forward pass may write them, as `max_norm` does
                value.put_back()
    if spoiled := [holder.path for holder in uncopied if not holder.holds(holder.kept)]:
        raise ReprotrainError(
            f"Training is about to change {spoiled[0]}, which is too large to be copied on the "
            "chance. Declare it with self.register. The checkpoints so far are kept."
        )


def _copy_large_ones(memory: Memory, written: Collection[str]) -> list[Numbers]:
    """The next step may be the first to write one. Return those that there is no room for."""
    large = [h for h in memory.holders if isinstance(h, Numbers) and h.is_only_digested]
    names = code.names_reached(memory.functions, COMPUTING) if large else set()
    room, uncopied = _MOST_COPIED, []
    for holder in sorted(large, key=lambda h: (h.name not in names, h.target.nbytes)):
        if holder.path in written:
            continue
        if (room := room - holder.target.nbytes) >= 0:
            holder.keep_a_copy()
        else:
            uncopied.append(holder)
    return uncopied


@contextlib.contextmanager
def _gradients_restored(tensors: list[Tensor]) -> Iterator[None]:
    leaves = [tensor for tensor in tensors if tensor.is_leaf]
    kept = [None if leaf.grad is None else leaf.grad.cpu() for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in zip(leaves, kept, strict=True):
            leaf.grad = None if gradient is None else gradient.to(leaf.device)


class _Nowhere(io.TextIOBase):
    """If a logging handler that is made meanwhile keeps it, it writes to the real stream again."""

    def __init__(self, stream: str) -> None:
        self.stream, self.real = stream, getattr(sys, stream)

    def write(self, text: str) -> Any:
        return (
            len(text) if isinstance(getattr(sys, self.stream), _Nowhere) else self.real.write(text)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def fileno(self) -> Any:
        return self.real.fileno()
