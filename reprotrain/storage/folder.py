"""A `RunFolder` knows a run's files, its lock, and which of its checkpoints is the truth.

A kill can leave the journal, the result and the checkpoints at different steps. So only one of them
is believed, the newest whole checkpoint, and the others are brought back to it.
"""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..log import log
from . import lock
from .checkpoint import FORMAT, Checkpoint, Damaged, list_checkpoints, name_of
from .files import replace_json, sync_folder, writing
from .manifest import Manifest
from .migrations import lifted_manifest
from .shapes import StoredResult, fits, read_json

PathLike = str | os.PathLike[str]
_AGREED = ".agreed"


class InUse(ReprotrainError):
    def __init__(self, folder: "RunFolder") -> None:
        super().__init__(
            f"{folder.path} is in use: another run holds its lock. Wait for that one, "
            "stop it, or choose another run.dir."
        )
        self.folder = folder


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.abspath(path))
        self.manifest = self.path / "manifest.json"
        self.journal = self.path / "journal.jsonl"
        self.records = self.path / "epoch-records.jsonl"
        self.inputs = self.path / "inputs.jsonl"
        self.result = self.path / "result.json"
        self.checkpoints = self.path / "checkpoints"
        self.parent = self.checkpoints / "parent"  # a copy of what init_from named
        self.source = self.path / "source"  # a copy of the user's Python files
        self.requirements = self.path / "requirements.txt"

    @property
    def rechecked(self) -> "RunFolder":
        """Return the hidden folder in which this run is trained again, to be compared."""
        return RunFolder(self.path / ".recheck")

    def own_files(self) -> tuple[str, ...]:
        """List the files and folders that we write. A user may keep others beside them."""
        own = (*vars(self).values(), self.rechecked.path)
        return tuple(str(path) for path in own if path != self.path)

    def command(self, name: str) -> str:
        """Return a command on this folder, safe to paste into a shell."""
        is_near = self.path.is_relative_to(Path.cwd())
        near = str(self.path.relative_to(Path.cwd()) if is_near else self.path)
        return shlex.join(["python", "-m", "reprotrain", name, re.sub("^-", "./-", near)])

    def ancestor(self, number: int) -> "RunFolder":
        """Return the folder with the manifest and source of a fork's ancestor. 0 is the oldest."""
        return RunFolder(self.path / "ancestors" / str(number + 1))

    def existing_manifest(self) -> Manifest:
        """Return the manifest, for a command that was given this folder as a run's."""
        manifest = self.read_manifest()
        if manifest is None:
            runs = sorted(str(found.parent) for found in self.path.glob("*/manifest.json"))
            hint = f" It holds these: {', '.join(runs[:5])}" if runs else ""
            raise ReprotrainError(
                f"{self.path} is not a run folder: it has no manifest.json.{hint}"
            )
        return manifest

    def read_manifest(self) -> Manifest | None:
        try:
            plain = read_json(self.manifest)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise ReprotrainError(f"Cannot read {self.manifest}: {error.strerror}.") from None
        try:
            if plain["format"] > FORMAT:
                raise ReprotrainError(
                    f"{self.path} was written by a newer reprotrain. Upgrade to open it."
                )
            return Manifest.from_plain(lifted_manifest(plain))
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
            raise ReprotrainError(
                f"{self.manifest} is damaged, or is not reprotrain's. Nothing was changed. "
                "Restore the file, or choose another run.dir."
            ) from None

    def write_manifest(self, manifest: Manifest) -> None:
        replace_json(self.manifest, manifest.to_plain())

    def read_result(self) -> dict[str, Any]:
        """Read `result.json`. It is derived from the checkpoints, so a bad one counts as none."""
        try:
            result = read_json(self.result)
        except OSError:
            return {}
        return dict(result) if fits(result, StoredResult) else {}

    def checkpoint_path(self, step: int, pending: bool = False) -> Path:
        return self.checkpoints / name_of(step, pending)

    @contextlib.contextmanager
    def locked(self, patience: float = 0.5) -> Iterator[None]:
        """Be the folder's one writer. The lock dies with the process, which may take a moment."""
        ours = (self.journal, self.records, self.inputs, self.result, self.checkpoints, self.source)
        taken = [path.name for path in ours if path.exists()]
        if self.read_manifest() is None and taken:
            raise ReprotrainError(
                f"{self.path} holds {' and '.join(taken)}, but no manifest.json, "
                "so it is not a run of reprotrain. Nothing was changed. Choose another run.dir."
            )
        if (release := lock.acquire(self.path, patience)) is None:
            raise InUse(self)
        try:
            self.take_files_of(RunFolder(self.path / _AGREED))  # if a kill came in between
            yield
        finally:
            release()

    def adopt_rechecked(self) -> None:
        """Put the files of a recheck that has agreed in place of these. A rename commits that."""
        with writing(self.path):
            self.rechecked.path.rename(self.path / _AGREED)
            sync_folder(self.path)
        self.take_files_of(RunFolder(self.path / _AGREED))

    def take_files_of(self, other: "RunFolder") -> None:
        """Move another folder's files here, the manifest first. It may be begun again."""
        if other.path.exists():
            with writing(self.path):
                for path in sorted(other.path.iterdir(), key=lambda path: path != other.manifest):
                    shutil.rmtree(self.path / path.name, ignore_errors=True)
                    path.replace(self.path / path.name)
                sync_folder(self.path)
                other.path.rmdir()

    def newest(self, checks: bool = True) -> tuple[Checkpoint | None, list[Path]]:
        """Return the newest whole checkpoint, and the damaged ones that are newer."""
        damaged: dict[Path, str] = {}
        for path in reversed(list_checkpoints(self.checkpoints)):
            try:
                checkpoint = Checkpoint(path).check() if checks else Checkpoint(path)
            except Damaged as error:
                damaged[path] = str(error)
                continue
            for fault in damaged.values() if checks else ():
                log.warning(f"{fault} Falling back to {path.name}.")
            return checkpoint, list(damaged)
        if damaged or self.read_result().get("checkpoint"):
            raise ReprotrainError(
                "\n".join([f"{self.path} has no whole checkpoint left.", *damaged.values()])
                + "\nRestore one from a backup. To start again from step 0, delete the run "
                "folder or choose another run.dir."
            )
        return None, []

    def existing_checkpoint(self) -> Checkpoint:
        """Return the newest whole checkpoint, for a command that needs one."""
        self.existing_manifest()
        newest, _ = self.newest()
        if newest is None:
            raise ReprotrainError(f"{self.path} has no checkpoint yet. Train for an epoch first.")
        return newest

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


def run_of(checkpoint: Checkpoint) -> RunFolder | None:
    """Return the run that a checkpoint lies in. An export has none."""
    folder = RunFolder(Path(os.path.abspath(checkpoint.path)).parent.parent)
    is_within = folder.checkpoints.exists() and folder.checkpoints.samefile(checkpoint.path / "..")
    return folder if is_within and folder.manifest.exists() else None


def best_checkpoint(path: PathLike) -> tuple[Checkpoint, Checkpoint]:
    """Return a run's best and newest checkpoints. A checkpoint or an export is both."""
    if (Path(path) / "state.json").exists() or (Path(path) / "checksums.json").exists():
        checkpoint = Checkpoint(Path(path))
        return checkpoint, checkpoint
    folder = RunFolder(path)
    newest = folder.existing_checkpoint()
    if (step := newest.state["best_step"]) == newest.state["step"]:
        return newest, newest
    if not folder.checkpoint_path(step).exists():
        raise ReprotrainError(
            f"The best checkpoint, {folder.checkpoint_path(step)}, is gone. Name another one, or "
            f"rebuild it: {folder.command('replay')} --step {step} --out FOLDER"
        )
    return Checkpoint(folder.checkpoint_path(step)), newest
