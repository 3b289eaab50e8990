"""A run folder: its files, its lock, and which of its checkpoints is the truth."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..log import log
from .checkpoint import FORMAT, Checkpoint, Damaged, list_checkpoints, name_of
from .files import sync_folder, writing
from .identity import ADDED_SETTINGS

PathLike = str | os.PathLike[str]


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.abspath(path))
        self.manifest = self.path / "manifest.json"
        self.journal = self.path / "journal.jsonl"
        self.result = self.path / "result.json"
        self.checkpoints = self.path / "checkpoints"
        self.parent = self.checkpoints / "parent"  # a copy of what init_from named

    @classmethod
    def existing(cls, path: PathLike) -> "RunFolder":
        folder = cls(path)
        if folder.read_manifest() is None:
            runs = sorted(str(found.parent) for found in folder.path.glob("*/manifest.json"))
            hint = f" It holds these: {', '.join(runs[:5])}" if runs else ""
            raise ReprotrainError(f"{path} is not a run folder: it has no manifest.json.{hint}")
        return folder

    def read_manifest(self) -> dict[str, Any] | None:
        try:
            manifest = json.loads(self.manifest.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            manifest = None
        if not isinstance(manifest, dict) or not {"format", "identity"} <= manifest.keys():
            raise ReprotrainError(
                f"{self.manifest} is damaged, or is not reprotrain's. Nothing was changed. "
                "Restore the file, or choose another run.dir."
            )
        if manifest["format"] > FORMAT:
            raise ReprotrainError(
                f"{self.path} was written by a newer reprotrain. Upgrade to open it."
            )
        manifest["identity"]["settings"] = ADDED_SETTINGS | manifest["identity"]["settings"]
        return manifest

    def read_result(self) -> dict[str, Any]:
        """`result.json` is derived from the checkpoints, so a bad one counts as none."""
        try:
            result = json.loads(self.result.read_bytes())
        except (OSError, ValueError):
            return {}
        return result if isinstance(result, dict) else {}

    def checkpoint_path(self, step: int, pending: bool = False) -> Path:
        return self.checkpoints / name_of(step, pending)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's one writer. The lock dies with the process."""
        import filelock

        taken = [p.name for p in (self.journal, self.result, self.checkpoints) if p.exists()]
        if self.read_manifest() is None and taken:
            raise ReprotrainError(
                f"{self.path} holds {' and '.join(taken)}, but no manifest.json, "
                "so it is not a run "
                "of reprotrain. Nothing was changed. Choose another run.dir."
            )
        lock = filelock.FileLock(self.path / ".reprotrain.lock", thread_local=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0.5)  # a killed run's processes may need a moment to go
            except filelock.Timeout:
                raise ReprotrainError(
                    f"{self.path} is in use: another run holds its lock. Wait for that one, "
                    "stop it, or choose another run.dir."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def newest(self) -> tuple[Checkpoint | None, list[Path]]:
        """Return the newest whole checkpoint, and the damaged ones that are newer."""
        damaged: dict[Path, str] = {}
        for path in reversed(list_checkpoints(self.checkpoints)):
            try:
                checkpoint = Checkpoint(path).check()
            except Damaged as error:
                damaged[path] = str(error)
                continue
            for fault in damaged.values():
                log.warning(f"{fault} Falling back to {path.name}.")
            return checkpoint, list(damaged)
        if damaged or self.read_result().get("checkpoint"):
            raise ReprotrainError(
                "\n".join([f"{self.path} has no whole checkpoint left.", *damaged.values()])
                + "\nRestore one from a backup. To start again from step 0, delete the run "
                "folder or choose another run.dir."
            )
        return None, []

    def tidy(self, damaged: list[Path]) -> None:
        """Set damaged checkpoints aside, and clear what a killed save or deletion left."""
        with writing(self.checkpoints):
            self.checkpoints.mkdir(exist_ok=True)
            for path in damaged:
                aside = path.with_name(f"damaged-{path.name}")
                while aside.exists():
                    aside = aside.with_name(aside.name + "+")
                path.rename(aside)
                log.warning(f"Set {path.name} aside as {aside}.")
            for pattern in (".partial-*", ".deleted-*"):
                for path in self.checkpoints.glob(pattern):
                    shutil.rmtree(path)
            sync_folder(self.path)
