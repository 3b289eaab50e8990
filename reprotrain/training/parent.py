"""`trainer.init_from`: the checkpoint that a run starts from."""

from collections.abc import Iterator
from pathlib import Path

from ..config import Config
from ..errors import ReprotrainError
from ..storage.checkpoint import Checkpoint
from ..storage.folder import RunFolder
from ..storage.lookup import best_checkpoint
from ..storage.saver import delete, write_folder

_TERMS = "ewc.safetensors"


def find_parent(config: Config) -> Checkpoint | None:
    source = config.trainer.init_from
    if source is None:
        return None
    if config.run.dir is not None:
        if source == config.run.dir:
            raise ReprotrainError(
                "trainer.init_from names this run's own folder. Choose a new run.dir."
            )
        kept = RunFolder(config.run.dir).parent
        manifest = RunFolder(config.run.dir).read_manifest() or {}
        same_source = manifest.get("config", {}).get("trainer", {}).get("init_from") == str(source)
        if kept.exists() and (same_source or not source.exists()):
            return Checkpoint(kept)  # the parent may since have been extended, moved or deleted
    return _WithLatestTerms(*best_checkpoint(source))


class _WithLatestTerms(Checkpoint):
    """A run's best checkpoint, with the EWC terms of its newest: they are taken at the best."""

    def __init__(self, best: Checkpoint, newest: Checkpoint) -> None:
        super().__init__(best.path)
        self.newest = newest
        self.state["parts"]["ewc"] = newest.state["parts"]["ewc"]
        self.checksums[_TERMS] = newest.checksums.get(_TERMS, "")
        self.state["files"] = sorted({*self.state["files"], *newest.state["files"]})

    def file(self, name: str) -> Path:
        return self.newest.file(name) if name == _TERMS else super().file(name)


def terms_digest(parent: Checkpoint) -> str:
    return parent.checksums[_TERMS] if parent.state["parts"]["ewc"] else ""


def has_other_terms(folder: RunFolder, parent: Checkpoint | None) -> bool:
    """Whether a run began from the same weights as `parent`, but with other EWC terms.

    A parent is known by its best checkpoint's fingerprint, which is older than its last term.
    """
    if parent is None or not folder.parent.exists():
        return False
    kept = Checkpoint(folder.parent)
    return kept.fingerprint == parent.fingerprint and terms_digest(kept) != terms_digest(parent)


def unprotected_tasks(parent: Checkpoint) -> list[str]:
    learned = parent.state["config"]["trainer"]["tasks"][: parent.progress()["task"] + 1]
    return [task for task in learned if task not in parent.state["parts"]["ewc"]]


def keep_parent(parent: Checkpoint, folder: RunFolder) -> None:
    """Copy the parent into the run, which can then be resumed and replayed without it."""
    stale = folder.parent.exists() and Checkpoint(folder.parent).fingerprint != parent.fingerprint
    if stale or has_other_terms(folder, parent):
        delete(folder.parent)  # left by a start that stored nothing else
    if not folder.parent.exists():
        files = {name: parent.file(name) for name in parent.state["files"]}
        write_folder(
            folder.parent, {name: _blocks(path) for name, path in files.items()}, parent.state
        )


def _blocks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 22), b"")
