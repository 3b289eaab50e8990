"""Describing a run whose data depends on its edition.

A run's edition is in its folder, and its data names that folder. An older edition of a recipe may
tokenise or split the same files differently. So if such a run may be meant, the data is first made
as that edition makes it, to see whether the run is found.
"""

import contextlib
import glob
from pathlib import Path

from ..determinism import editions
from ..errors import ReprotrainError
from ..log import held_back
from ..storage.folder import RunFolder
from ..training.data import Data
from ..training.protocol import TrainerProtocol, scope_of
from .identity import Description, describe_run, settings_of
from .naming import choose_folder, name_of
from .origin import note_end_of_training
from .rebuild import reconfigure


def describe_in_its_edition(trainer: TrainerProtocol, data: Data) -> Description:
    config = trainer.config
    is_recipe = any(cls.__module__.startswith("reprotrain.recipes.") for cls in type(trainer).mro())
    if not is_recipe or editions.requested(config) is not None:
        return describe_run(trainer, data)
    if config.run.dir is not None:
        stored = RunFolder(config.run.dir).read_manifest()
        return _describe(trainer, data, stored.edition) if stored else describe_run(trainer, data)
    for edition in _older_editions(trainer):
        with held_back() as said:
            with contextlib.suppress(ReprotrainError):
                description = _describe(trainer, data, edition)
                stored = choose_folder(trainer, description).read_manifest()
                if stored and stored.edition == edition:
                    return description
            said.clear()
        note_end_of_training(trainer)  # what `prepare` has set is no setting
        scope_of(trainer).registry.reset()
        data.forget()
    return describe_run(trainer, data)


def _describe(trainer: TrainerProtocol, data: Data, edition: int) -> Description:
    config = trainer.config
    reconfigure(trainer, editions.pinned(config, edition))
    try:
        return describe_run(trainer, data)
    finally:
        reconfigure(trainer, config)


def _older_editions(trainer: TrainerProtocol) -> list[int]:
    """Those of the runs in the default place that have the trainer's settings."""
    settings, found = settings_of(trainer.config), set()
    for path in Path("runs").glob(f"{glob.escape(name_of(trainer))}-*"):
        with contextlib.suppress(ReprotrainError):
            stored = RunFolder(path).read_manifest()
            if stored and stored.identity.settings == settings:
                found.add(stored.edition)
    return sorted(found - {editions.newest()})
