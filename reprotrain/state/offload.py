"""Keeping one state at a time on a GPU.

A model that fills the GPU would train for days, and die when its best checkpoint is loaded beside
it for the final test. So the live state waits in the host's memory meanwhile.
"""

import contextlib
import gc
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import slices
from ..program.registered import tensors_of
from ..torch_private import tree_leaves
from .state import State


def free_unused(device: torch.device) -> None:
    """Free the GPU memory of an earlier model and optimizer, which cycles keep alive."""
    if device.type == "cuda":
        gc.collect()


@contextlib.contextmanager
def offloaded(state: State) -> Iterator[None]:
    """Keep a state on the CPU for a while. It loses its gradients, so no step may follow."""
    for parameter in state.parameters():
        parameter.grad = None
    held = map(slices.own_rows, _tensors(state))
    places = {tensor: tensor.device for tensor in held if tensor.is_cuda}
    for tensor in places:
        tensor.data = tensor.data.cpu()
    try:
        yield
    finally:
        free_unused(state.device)
        for tensor, device in places.items():
            tensor.data = tensor.data.to(device)
        if places:
            state.model.to(state.device)  # cuDNN's RNNs then put their weights side by side again


def _tensors(state: State) -> list[Tensor]:
    moments = [[*each.optimizer.state.values()] for each in state.optimizations.values()]
    # What was registered before the model stays, since a copy of the trainer takes it from here.
    built = [tensors_of(entry.target) for entry in state.registry.values() if entry.with_model]
    own = [*state.model.parameters(), *state.model.buffers(), built]
    held = tree_leaves([own, moments, [part.tensors() for part in state.extensions]])
    return [tensor for tensor in held if isinstance(tensor, Tensor) and tensor.is_leaf]
