"""Using a stored model: `load` and `export`."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..errors import ReprotrainError, suggestion
from ..log import log
from ..parts import portable
from ..parts.determinism import autocast, strict
from ..parts.team import Team
from ..settings import with_keywords
from ..storage.checkpoint import Checkpoint
from ..storage.folder import PathLike, RunFolder
from ..storage.lookup import best_checkpoint
from ..storage.saver import safetensors, write_folder
from ..training import blueprint, evaluation
from ..training.data import Data
from ..training.history import model_from

if TYPE_CHECKING:
    from ..trainer import Trainer

_EXPORTED = ("buffers", "registered", "assets")


def stored_trainer(
    notes: Mapping[str, Any], factory: blueprint.Factory | None, settings: Mapping[str, Any]
) -> "Trainer":
    """Build the trainer that a manifest or a checkpoint describes, for the devices here."""
    trainer = blueprint.rebuild(notes["trainer"], notes["config"], factory)
    here = {"device": "cpu" if trainer.config.run.device == "cpu" else "auto", "workers": 0}
    vars(trainer)["config"] = with_keywords(with_keywords(trainer.config, here), settings)
    trainer._context.device = None
    return trainer


class Trained:
    """A stored model with its trainer."""

    def __init__(
        self, trainer: "Trainer", checkpoint: Checkpoint, recorded: Mapping[str, Any]
    ) -> None:
        if trainer.config.trainer.portable:
            with contextlib.suppress(ReprotrainError):  # the weights load all the same
                portable.settle(trainer.config.trainer, trainer.device)
        trainer._context.assets = checkpoint.part("assets")
        trainer._context.registry.remember()
        with strict(trainer.config.trainer, trainer.device):
            self._state = model_from(trainer, checkpoint)
        self._recorded = recorded
        self.trainer, self.model = self._state.trainer, self._state.model.eval()

    def predict(self, inputs: Iterable[Any]) -> list[Any]:
        state, inputs = self._state, list(inputs)
        with (
            strict(state.config.trainer, state.device),
            evaluation.untouched(state),
            torch.no_grad(),
        ):
            state.randomness.key("predict")
            with autocast(state.config.trainer, state.device)():
                return list(self.trainer.predict(self.model, inputs)) if inputs else []

    def evaluate(self, split: str | None = None) -> dict[str, float]:
        """Score "valid" or "test": by default the latter, if there is one."""
        state = self._state
        with strict(state.config.trainer, state.device):
            for name in [split] if split else ["test", "valid"]:
                try:
                    data = Data(self.trainer).get(state.context.task, name)
                except (ReprotrainError, OSError) as error:
                    if not self._recorded.get(name):
                        raise
                    log.warning(f"{error}\nSo these are the {name} scores that the run recorded.")
                    return dict(self._recorded[name])
                if data is not None:
                    return evaluation.evaluate(state, data, Team())
        raise ReprotrainError(
            f"This run has no {split or 'test or valid'} data. Name a file to evaluate on."
        )


def load(
    run: PathLike,
    *,
    factory: blueprint.Factory | None = None,
    task: str | None = None,
    **settings: Any,
) -> Trained:
    """Open a run's best checkpoint, one checkpoint, or an export. It needs no training data.

    `factory` returns the trainer, if its class cannot be imported. `task` is the one to
    predict or evaluate, by default the last. Further keywords change settings.
    """
    checkpoint, _ = best_checkpoint(run)
    recorded = {} if settings or task else RunFolder(run).read_result().get("metrics", {})
    trained = Trained(stored_trainer(checkpoint.state, factory, settings), checkpoint, recorded)
    if task is not None:
        learned = trained.trainer.config.trainer.tasks[: trained._state.progress.task + 1]
        if task not in learned:
            raise ReprotrainError(
                f"This model has not learned a task '{task}'. {suggestion(task, learned)}"
            )
        trained._state.context.task = learned.index(task)
    return trained


def export(run: PathLike, out: PathLike | None = None) -> Path:
    """Write the best weights, config and assets to a new folder, and return its path."""
    checkpoint, _ = best_checkpoint(run)
    path = Path(out or f"{Path(run).resolve().name}-export")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
    rest = {k: t for k, t in checkpoint.tensors("assets").items() if k.startswith(_EXPORTED)}
    files = {
        "model.safetensors": safetensors(checkpoint.tensors("model")),
        "state.safetensors": safetensors(rest),
    }
    state = checkpoint.state
    parts = {part: state["parts"][part] for part in (*_EXPORTED, "progress")}
    parts |= {"ewc": [], "optimizer": {"kind": "no optimizer", "param_groups": []}}
    config = [json.dumps(state["config"], indent=2).encode() + b"\n"]
    write_folder(
        path.absolute(),
        {**files, "config.json": config},
        {**state, "files": sorted(files), "parts": parts},
    )
    return path
