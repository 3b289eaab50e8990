"""All processes of a sliced run take part in a save, and process 0 alone commits it.

It asks the others, which stand between two steps as it does, for a snapshot and then for their
files. Each answers once its files are synced, so a kill before the rename leaves no checkpoint.
"""

import functools
from pathlib import Path

from torch import Tensor

from .. import slices
from ..determinism.digests import digest
from ..processes.group import Group
from ..state.state import State
from ..storage.frozen import share
from ..storage.snapshot import SliceFiles, Snapshot


class SlicedSaves:
    def __init__(self, state: State, group: Group) -> None:
        self.state, self.group = state, group
        self.tensors: dict[tuple[str, bool], dict[str, Tensor]] = {}  # by part, and if frozen
        self.shared: dict[tuple[Path, str], tuple[str, str]] = {}  # frozen files, by their content
        group.errands |= {"snapshot": self._capture, "save": self._write}

    def capture(self) -> Snapshot:
        """Return a snapshot that has its fingerprint, and lacks the sliced tensors."""
        snapshot: Snapshot = self.group.ask("snapshot")
        snapshot.write_slices = functools.partial(self.group.ask, "save")
        return snapshot

    def _capture(self, _: object) -> Snapshot:
        snapshot, shares = self.state.capture(), self.state.config.checkpoint.frozen == "once"
        snapshot.digests()
        self.tensors = {}
        for name, part in snapshot.parts.items():
            for key in [key for key, tensor in part.tensors.items() if slices.is_sliced(tensor)]:
                kind = name, shares and key in part.frozen
                self.tensors.setdefault(kind, {})[key] = part.tensors.pop(key)
        return snapshot

    def _write(self, asked: dict[int, Path]) -> SliceFiles:
        from ..storage.slice_files import write_slices  # which no plain run waits to import

        folder, mesh, own = asked[0], slices.current(), []
        for (part, is_frozen), tensors in self.tensors.items():
            name = f"{part}-{self.group.rank + 1}-of-{self.group.size}.safetensors"
            if not is_frozen:
                own.append((part, name, write_slices(folder / name, tensors)))
                continue
            content = folder.parent, digest({k: mesh.own_rows(t) for k, t in tensors.items()})
            if content not in self.shared or not (folder / self.shared[content][0]).exists():
                file_sum = write_slices(folder / f"frozen-{name}", tensors)
                self.shared[content] = share(folder / f"frozen-{name}", file_sum), file_sum
            own.append((part, *self.shared[content]))
        self.tensors = {}
        return [file for files in self.group.gather(own) for file in files]
