"""All processes of a sliced run take part in a save, and process 0 alone commits it.

It asks the others, which stand between two steps as it does, for a snapshot and then for their
files. Each answers once its files are synced, so a kill before the rename leaves no checkpoint.
"""

import functools
import itertools
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from .. import slices
from ..determinism.digests import digest
from ..processes.group import Group
from ..state.state import State
from ..storage.files import wait_until_seen
from ..storage.frozen import share
from ..storage.snapshot import SliceFiles, Snapshot

# Torch holds two copies of a file as it writes it, so a part of more than `_SMALL` bytes is split.
_SMALL, _FILES = 1 << 24, 8


class _File(NamedTuple):
    part: str
    number: int
    is_frozen: bool


class SlicedSaves:
    def __init__(self, state: State, group: Group) -> None:
        self.state, self.group = state, group
        self.of_the_epoch: Snapshot | None = None  # that has just closed, with its digests
        self.files: dict[_File, dict[str, Tensor]] = {}  # of the last snapshot
        self.shared: dict[tuple[Path, str], tuple[str, str]] = {}  # frozen files, by their content
        group.errands |= {"snapshot": self._capture, "save": self._write}

    def capture(self) -> Snapshot:
        """Return a snapshot that has its fingerprint, and lacks the sliced tensors."""
        snapshot: Snapshot = self.group.ask("snapshot")
        snapshot.write_slices = functools.partial(self.group.ask, "save")
        return snapshot

    def _capture(self, _: object) -> Snapshot:
        snapshot, self.of_the_epoch = self.of_the_epoch or self.state.capture(), None
        shares = self.state.config.checkpoint.frozen == "once"
        snapshot.digests()
        self.files = {}
        for name, part in snapshot.parts.items():
            sliced = {key: t for key, t in part.tensors.items() if slices.is_sliced(t)}
            ends = [*itertools.accumulate(t.nbytes // self.group.size for t in sliced.values())]
            for key, end in zip(sliced, ends, strict=True):
                number = end // max(_SMALL, ends[-1] // _FILES + 1)
                file = _File(name, number + 1, shares and key in part.frozen)
                self.files.setdefault(file, {})[key] = part.tensors.pop(key)
        return snapshot

    def _write(self, asked: dict[int, Path]) -> SliceFiles:
        from ..storage.slice_files import write_slices  # which no plain run waits to import

        folder, own = asked[0], []
        wait_until_seen(folder)
        for (part, number, is_frozen), tensors in self.files.items():
            name = f"{part}-{number}-process-{self.group.rank}.safetensors"
            if not is_frozen:
                own.append((part, name, write_slices(folder / name, tensors)))
                continue
            content = folder.parent, digest({k: slices.own_rows(t) for k, t in tensors.items()})
            if content not in self.shared or not (folder / self.shared[content][0]).exists():
                file_sum = write_slices(folder / f"frozen-{name}", tensors)
                self.shared[content] = share(folder / f"frozen-{name}", file_sum), file_sum
            own.append((part, *self.shared[content]))
        self.files = {}
        return [file for files in self.group.gather(own) for file in files]
