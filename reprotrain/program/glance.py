"""A glance tells whether a row has changed, and is quick enough for every step.

Reading a large tensor would slow the step, and reading one on a GPU would make it wait. So those
are known by their memory, and by torch's count of the writes to it. All else is read, since that
count misses a write through `.data` or NumPy, and a generator's state is a new tensor each time.
"""

from typing import Any

from torch import Tensor

from ..storage.encoding import GENERATORS
from ..torch_private import times_written
from .rows import ABSENT, Row
from .values import Digester, Opaque, content_digest

_READ = 1 << 16  # a tensor of so many elements is not read, nor one after so many bytes of a row


class Glance(Digester):
    """Notes what is in a row's place now."""

    def __init__(self, row: Row, reads_all: bool = False) -> None:
        super().__init__()
        self.row, self.reads_all = row, reads_all
        self._held: list[Tensor] = []  # or a new tensor might be given the memory of an old one
        try:
            self.found = None if (value := row.current()) is ABSENT else self.digest(value)
        except Opaque:
            self.found = None

    def has_changed(self) -> bool:
        return Glance(self.row, self.reads_all).found != self.found

    def known(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            if self.reads_all or (self.size < _READ and value.is_cpu and value.numel() < _READ):
                return None
            self._held.append(value)
            return f"{value.data_ptr() if not value.is_sparse else 0} {times_written(value)}"
        if isinstance(value, GENERATORS):
            return content_digest(value)
        return "the trainer" if "_reprotrain_scope" in getattr(value, "__dict__", ()) else None
