"""`trainer.init_from` names the checkpoint that a run starts from: its parent.

A parent may later be trained on, moved or deleted, and a run that only pointed at it could then be
neither replayed nor told from another. So the run keeps a copy, and knows it by its fingerprint.
"""

from pathlib import Path

from ..config import Config
from ..errors import ReprotrainError
from ..state.state import Extension
from ..storage.checkpoint import Checkpoint
from ..storage.folder import RunFolder, best_checkpoint
from ..storage.saver import copy_checkpoint, delete
from ..training.parts import PARTS

# The parts that are newer than the best checkpoint, each with a noun for messages. They have files
# of their own, which the parent's fingerprint does not cover.
_LATE_PARTS = {
    part.name: part.title
    for part in PARTS
    if issubclass(part, Extension) and part.made_from_the_best
}


def find_parent(config: Config) -> Checkpoint | None:
    source = config.trainer.init_from
    if source is None:
        return None
    if source == config.run.dir:
        raise ReprotrainError(
            "trainer.init_from names this run's own folder. Choose a new run.dir."
        )
    if config.run.dir is not None:
        folder = RunFolder(config.run.dir)
        manifest = folder.read_manifest()
        same_source = manifest and manifest.config["trainer"]["init_from"] == str(source)
        if folder.parent.exists() and (same_source or not source.exists()):
            return Checkpoint(folder.parent)
    return _BestWithLateParts(*best_checkpoint(source))


class _BestWithLateParts(Checkpoint):
    """A run's best checkpoint, with the late parts of its newest."""

    def __init__(self, best: Checkpoint, newest: Checkpoint) -> None:
        self.newest = newest
        self.late_files = {file for part in _LATE_PARTS for file in newest.own_files(part)}
        super().__init__(best.path)
        self.state["parts"] |= {part: newest.tree(part) for part in _LATE_PARTS if newest.has(part)}
        older = {file for part in _LATE_PARTS for file in self.own_files(part)}
        self.state["files"] = sorted({*self.state["files"]} - older | self.late_files)
        self.slices |= {part: newest.slices.get(part, []) for part in _LATE_PARTS}
        self.checksums |= {name: newest.checksums[name] for name in self.late_files}

    def file(self, name: str) -> Path:
        return self.newest.file(name) if name in self.late_files else super().file(name)


def late_parts_that_differ(folder: RunFolder, parent: Checkpoint | None) -> list[str]:
    """If a run began from the same weights as `parent`, name the late parts that were others."""
    if parent is None or not folder.parent.exists():
        return []
    kept = Checkpoint(folder.parent)
    if kept.fingerprint != parent.fingerprint:
        return []
    return [noun for part, noun in _LATE_PARTS.items() if _sums(kept, part) != _sums(parent, part)]


def _sums(checkpoint: Checkpoint, part: str) -> list[str]:
    return [checkpoint.checksums[file] for file in checkpoint.own_files(part)]


def keep_parent(parent: Checkpoint, folder: RunFolder) -> None:
    """Copy the parent into the run, which can then be resumed and replayed without it."""
    stale = folder.parent.exists() and Checkpoint(folder.parent).fingerprint != parent.fingerprint
    if stale or late_parts_that_differ(folder, parent):
        delete(folder.parent)  # left by a start that stored nothing else
    if not folder.parent.exists():
        copy_checkpoint(parent, folder.parent)
