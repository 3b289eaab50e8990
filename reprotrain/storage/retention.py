"""This module decides which checkpoints are kept.

Listing the folder at each save would take ever longer in a run that keeps them all. So those that
are kept for good are not looked at again.
"""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from ..errors import ReprotrainError
from .checkpoint import list_checkpoints, name_of, step_of
from .files import writing
from .saver import delete


def size_on_disk(checkpoint: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in checkpoint.iterdir())


class Retention:
    """Keeps the newest `keep` checkpoints, or with None every epoch's.

    Of the saves within an epoch only the last two count, and only until the epoch ends.
    """

    def __init__(self, folder: Path, keep: int | None, epoch_ends: Iterable[int]) -> None:
        self.folder, self.keep = folder, keep
        steps = [0, *epoch_ends]
        self.ends, self.last_end = set(map(name_of, steps)), max(steps)
        self.in_question = list_checkpoints(folder)

    def prune(self, newest: Path, ends_epoch: bool, best: Collection[int]) -> None:
        """Delete what a save has made needless. The checkpoints at the steps in `best` stay."""
        if ends_epoch:
            self.ends.add(newest.name)
            self.last_end = step_of(newest)
        present = list_checkpoints(self.folder) if self.keep else [*self.in_question, newest]
        kept = [path for path in present if path.name in self.ends]
        kept += [path for path in present if step_of(path) > self.last_end][-2:]
        if self.keep is not None:
            kept = kept[-self.keep :]
        spared = {path.name for path in [*kept, newest]} | set(map(name_of, best))
        with writing(self.folder):
            for path in present:
                if path.name not in spared and path.exists():
                    delete(path)
        self.in_question = [p for p in present if p.name in spared and p.name not in self.ends]

    def check_room(self, size: int, epochs_left: int) -> None:
        """Refuse to go on if the checkpoints that are yet to be kept will not fit on the disk."""
        present, disk = len(list_checkpoints(self.folder)), shutil.disk_usage(self.folder)
        # Beside those that are kept there may be the best, and the one that is being written.
        more = epochs_left if self.keep is None else min(epochs_left, self.keep + 2 - present)
        if disk.total and more * size > disk.free:
            fitting = present + disk.free // size - 2
            cure = f"Set checkpoint.keep={fitting} or less" if fitting > 0 else "Make room"
            raise ReprotrainError(
                f"This run is to keep {more:,} more checkpoints of {size / 1e6:,.2f} MB, and the "
                f"disk of {self.folder} has {disk.free / 1e6:,.2f} MB free. {cure}, "
                "and the run goes on from its newest checkpoint."
            )
