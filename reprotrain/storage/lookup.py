"""Finding the checkpoint that a path stands for."""

from pathlib import Path

from ..errors import ReprotrainError
from .checkpoint import Checkpoint
from .folder import PathLike, RunFolder


def newest_checkpoint(folder: RunFolder) -> Checkpoint:
    newest, _ = folder.newest()
    if newest is None:
        raise ReprotrainError(f"{folder.path} has no checkpoint yet. Train for an epoch first.")
    return newest


def best_checkpoint(path: PathLike) -> tuple[Checkpoint, Checkpoint]:
    """Return a run's best and newest checkpoints. A checkpoint or an export is both."""
    if (Path(path) / "state.json").exists() or (Path(path) / "checksums.json").exists():
        checkpoint = Checkpoint(Path(path))
        return checkpoint, checkpoint
    folder = RunFolder(path)
    folder.existing_manifest()
    newest = newest_checkpoint(folder)
    if (step := newest.state["best_step"]) == newest.state["step"]:
        return newest, newest
    if not folder.checkpoint_path(step).exists():
        raise ReprotrainError(
            f"The best checkpoint, {folder.checkpoint_path(step)}, is gone. Name another one, or "
            f"rebuild it: python -m reprotrain replay {path} --step {step} --out FOLDER"
        )
    return Checkpoint(folder.checkpoint_path(step)), newest
