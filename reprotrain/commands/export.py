"""`export`: a checkpoint with only the parts that prediction needs."""

import json
from pathlib import Path
from typing import Literal

from torch import Tensor

from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..rebuild.trainers import Factory
from ..state.averaging import Average, final_weights
from ..state.core_parts import Weights
from ..storage.checkpoint import Checkpoint
from ..storage.folder import PathLike
from ..storage.lookup import best_checkpoint
from ..storage.saver import safetensors, write_folder
from ..training.parts import PARTS
from .huggingface import export_for_transformers


def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    format: Literal["reprotrain", "huggingface"] = "reprotrain",
    factory: Factory | None = None,
) -> Path:
    """Write the best weights, config and assets to a new folder, and return its path.

    The format "huggingface" builds the model, so it may need a `factory`, as `load` does.
    """
    if format not in ("reprotrain", "huggingface"):
        raise ReprotrainError(f"format must be 'reprotrain' or 'huggingface', not {format!r}.")
    checkpoint, _ = best_checkpoint(run)
    path = Path(out or f"{Path(run).resolve().name}-export")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
    if format == "huggingface":
        export_for_transformers(run, path, factory)
    else:
        _export_parts(checkpoint, path)
    return path


def _export_parts(checkpoint: Checkpoint, path: Path) -> None:
    kept = [part.name for part in PARTS if part.for_prediction and checkpoint.has(part.name)]
    tensors: dict[str, dict[str, Tensor]] = {}
    for part in kept:
        held = final_weights(checkpoint) if part == Weights.name else checkpoint.tensors(part)
        tensors.setdefault(checkpoint.file_of(part), {}).update(held)
    state = checkpoint.state | {
        "files": sorted(tensors),
        "frozen_files": {},
        "parts": {part: checkpoint.tree(part) for part in kept},
    }
    if checkpoint.has(Average.name):  # other weights, so another parent for `trainer.init_from`
        state["fingerprint"] = digest([checkpoint.fingerprint, Average.name])
    files = {name: safetensors(held) for name, held in tensors.items()}
    config = json.dumps(state["config"], indent=2).encode() + b"\n"
    write_folder(path.absolute(), {**files, "config.json": [config]}, state)
