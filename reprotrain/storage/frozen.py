"""With `checkpoint.frozen=once`, checkpoints share the files of tensors that do not change.

A fine-tune with adapters changes a thousandth of its model, and would write all the rest again at
each save. Here the rest lies in `checkpoints/frozen/`, in files that are named by their checksums.
So nothing is taken on trust: if a "frozen" tensor does change, it gets a new file.
"""

import json
from pathlib import Path

from .files import checksum, checksum_of, replace_file, sync_folder, writing
from .saver import safetensors
from .snapshot import Snapshot


def share(file: Path, file_sum: str) -> str:
    """Move a file of a checkpoint that is being written among these. Return its name from there."""
    name = f"../frozen/{file_sum}.safetensors"
    with writing(path := file.parent / name):
        path.parent.mkdir(exist_ok=True)
        file.replace(path)
        sync_folder(path.parent)
    return name


class FrozenFiles:
    """Writes and deletes those files. Use it from one thread at a time."""

    def __init__(self, checkpoints: Path) -> None:
        self.checkpoints, self.folder = checkpoints, checkpoints / "frozen"
        self._whole: set[Path] = set()
        self._named_by: dict[Path, set[str]] = {}

    def take_from(self, snapshot: Snapshot) -> None:
        """Store its frozen tensors, unless they are here already, and leave it only their files."""
        for part, tensors in snapshot.remove_frozen().items():
            file_sum = checksum_of(safetensors(tensors))
            path = self.folder / f"{file_sum}.safetensors"
            with writing(path):
                if not path.exists() or (path not in self._whole and checksum(path) != file_sum):
                    self.folder.mkdir(exist_ok=True)
                    replace_file(path, safetensors(tensors))
                    sync_folder(self.checkpoints)
            self._whole.add(path)
            snapshot.frozen_files[part] = f"../{self.folder.name}/{path.name}", file_sum

    def delete_unused(self, newest: Path) -> None:
        """Delete the files that no checkpoint names, and what a killed save has left."""
        with writing(self.folder):
            others = {path.name for path in self.folder.glob("*")} - self._names_in(newest)
            for checkpoint in self.checkpoints.glob("*step-*") if others else ():
                others -= self._names_in(checkpoint, if_unreadable=others)
            for name in others:
                (self.folder / name).unlink()

    def _names_in(self, checkpoint: Path, if_unreadable: set[str] | None = None) -> set[str]:
        if checkpoint not in self._named_by:
            try:
                files = json.loads((checkpoint / "checksums.json").read_bytes())
                self._named_by[checkpoint] = {Path(name).name for name in files}
            except (OSError, ValueError, TypeError):  # somebody may yet mend it
                return set(if_unreadable or ())
        return self._named_by[checkpoint]
