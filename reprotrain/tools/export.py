"""`export`: a checkpoint with only the parts that prediction needs."""

import json
from pathlib import Path

from torch import Tensor

from ..errors import ReprotrainError
from ..storage.folder import PathLike
from ..storage.lookup import best_checkpoint
from ..storage.saver import safetensors, write_folder
from ..training.parts import PARTS


def export(run: PathLike, out: PathLike | None = None) -> Path:
    """Write the best weights, config and assets to a new folder, and return its path."""
    checkpoint, _ = best_checkpoint(run)
    path = Path(out or f"{Path(run).resolve().name}-export")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
    kept = [part.name for part in PARTS if part.for_prediction and checkpoint.has(part.name)]
    tensors: dict[str, dict[str, Tensor]] = {}
    for part in kept:
        tensors.setdefault(checkpoint.file_of(part), {}).update(checkpoint.tensors(part))
    state = checkpoint.state | {
        "files": sorted(tensors),
        "parts": {part: checkpoint.tree(part) for part in kept},
    }
    files = {name: safetensors(held) for name, held in tensors.items()}
    config = json.dumps(state["config"], indent=2).encode() + b"\n"
    write_folder(path.absolute(), {**files, "config.json": [config]}, state)
    return path
