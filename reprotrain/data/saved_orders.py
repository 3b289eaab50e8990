"""The order of the batches that an epoch has yet to train on, as a part of the state.

`batches` is asked at an epoch's start, and may read the state then, as a curriculum does. Asked
again after a resume, with the later state, it would give another order. So a checkpoint within an
epoch holds the order itself.
"""

import numpy as np
import torch
from torch import Tensor

from ..program.user_calls import overrides
from ..state.state import Part, State
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from .batches import Order, Orders, as_list

_MOST_INDICES = 4_000_000  # 32 MB. A longer order is asked for again


class SavedOrders(Part):
    name = "order"
    layout = Layout(fingerprinted=False, immutable=True)  # it shows in the journal's batches

    def __init__(self) -> None:
        self.orders: Orders = {}  # the source keeps them here
        self._packed: dict[tuple[int, int], tuple[Tensor, Tensor] | None] = {}

    def read(self, state: State) -> Encoded:
        progress = state.progress
        goes_on = progress.pass_goes_on(state.config)
        if not goes_on or not overrides(state.trainer, "batches"):  # the default reads no state
            return Encoded.of({}, self.name)
        packed, room = {}, _MOST_INDICES
        for which in sorted(self.orders):
            if which >= (progress.task, progress.data_pass):
                if which not in self._packed:
                    self._packed[which] = _pack(self.orders[which], room)
                if (tensors := self._packed[which]) is None:
                    break
                packed[which], room = tensors, room - len(tensors[0])
        self._packed = {which: kept for which, kept in self._packed.items() if which in self.orders}
        return Encoded.of(packed, self.name)

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        for which, (indices, sizes) in checkpoint.part(self.name).items():
            self.orders[which] = indices.split(sizes.tolist())


def _pack(order: Order, room: int) -> tuple[Tensor, Tensor] | None:
    """All indices end to end, and the batches' sizes. None if they are too many, or no numbers."""
    if len(order) * len(as_list(order[0])) > room:
        return None
    batches = [as_list(batch) for batch in order]
    indices = [index for batch in batches for index in batch]
    if not all(map(_is_whole_number, indices)):
        return None
    sizes = [len(batch) for batch in batches]
    return torch.tensor([*map(int, indices)], dtype=torch.int64), torch.tensor(sizes)


def _is_whole_number(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int or isinstance(index, np.integer)
