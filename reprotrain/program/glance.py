"""A glance tells whether a row has changed, and is quick enough for every step.

Reading a large tensor would slow the step, and reading one on a GPU would make it wait. So a tensor
is known by its memory, and by torch's count of the writes to it. That count misses a write
through `.data` or NumPy, so the values are read as well where that is cheap, or is asked for.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import slices
from ..gpu.transfers import is_dense
from ..storage.encoding import GENERATORS
from ..torch_private import times_written
from .rows import Row
from .values import Digester, Opaque, content_digest

_CHEAP = 1 << 16  # bytes of one row


class Glance(Digester):
    """Notes what is in a row's place now."""

    def __init__(self, row: Row, reads_all: bool = False) -> None:
        super().__init__()
        self.row, self.reads_all = row, reads_all
        self._held: list[Any] = []  # or a new tensor might be given the address of an old one
        self.found = self.digest(row.current())

    def has_changed(self) -> bool:
        return Glance(self.row, self.reads_all).found != self.found

    def known(self, value: Any) -> str | None:
        if isinstance(value, Tensor) and not is_lazy(value):
            return self._describe(value)
        if isinstance(value, GENERATORS):  # whose state is a new tensor each time
            return content_digest(value)
        return "the trainer" if "_reprotrain_scope" in getattr(value, "__dict__", ()) else None

    def _describe(self, tensor: Tensor) -> str:
        if not is_dense(tensor) or slices.is_sliced(tensor):
            self._held.append(tensor)
            return f"{id(tensor)} {times_written(tensor)}"
        self._held.append(tensor.untyped_storage())
        found = str(hash((tensor.data_ptr(), tensor.shape, tensor.stride(), times_written(tensor))))
        if self.reads_all or (self.size + tensor.nbytes < _CHEAP and tensor.is_cpu):
            self.size += tensor.nbytes
            found += content_digest(tensor)
        return found

    def _parts(self, value: Any) -> Iterable[Any]:
        """Know what pickle cannot take apart by its attributes, or it would hide their changes."""
        try:
            return super()._parts(value)
        except Opaque:
            return [getattr(value, "__dict__", None)]
