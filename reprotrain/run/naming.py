"""This module finds the folder that a run belongs in.

With a time stamp for a name, a job that is queued again starts afresh. So a command looks among the
folders with its trainer's name for the run with its settings, data and plain attributes. If several
programs have made one, it takes its own. A new folder's name is a digest of those things.
"""

import contextlib
import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from ..determinism.digests import digest
from ..determinism.flags import dtype_of
from ..errors import ReprotrainError
from ..log import log
from ..program.user_calls import TrainerProtocol
from ..rebuild.origin import origin_of
from ..rebuild.trainers import reconfigure
from ..settings import flatten, with_changes
from ..storage.folder import RunFolder
from ..storage.manifest import Manifest
from ..storage.rows import without_clocks
from .changes import changed_rows, changed_settings, other_arithmetic, other_run, program_changes
from .identity import Description, settings_of


def choose_folder(description: Description) -> RunFolder:
    """Return `run.dir`; or the default folder whose program is most like this one; or a new one."""
    trainer = description.trainer
    if trainer.config.run.dir is not None:
        return RunFolder(trainer.config.run.dir)
    found, others = [], []
    for folder, manifest in _default_runs(trainer):
        if other_run(folder, manifest, description):
            continue
        is_comparable = not other_arithmetic(manifest, trainer)
        rows = changed_rows(manifest, description) if is_comparable else ()
        has_steps = any(folder.checkpoints.glob("step-*"))
        if telling := sorted(description.identifying.intersection(rows)):
            if has_steps and folder.read_result().get("status") != "finished":
                others.append(f"{folder.path} is unfinished, but has another {telling[0]}.")
        elif not (changes := len(program_changes(folder, manifest, description))) or has_steps:
            found.append((not is_comparable, changes, -folder.manifest.stat().st_mtime, folder))
    if found:
        return min(found, key=lambda each: each[:3])[3]
    if others:
        log.info(f"{others[-1]} So this is a new run.")
    return new_folder(description)


def new_folder(description: Description) -> RunFolder:
    """Name a folder by the settings that are not at their defaults, so a new one moves no run."""
    config, inventory = description.trainer.config, description.inventory
    defaults = settings_of(type(config)())
    settings = {k: v for k, v in description.identity.settings.items() if defaults.get(k, ()) != v}
    timeless = {path: without_clocks(each) for path, each in inventory.items()}
    identifying = {path: timeless.get(path) for path in description.identifying}
    basis: object = [settings, identifying, description.identity.parent]
    for number in itertools.count():
        folder = RunFolder(Path("runs", f"{name_of(description.trainer)}-{digest(basis)[:8]}"))
        manifest = folder.read_manifest()
        is_own = manifest and not manifest.starts and not changed_rows(manifest, description)
        if manifest is None or (is_own and not other_run(folder, manifest, description)):
            break
        basis = [basis, timeless, number]
    return folder


def name_of(trainer: TrainerProtocol) -> str:
    return trainer.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(trainer).__name__).lower()


def take_default_dtype(trainer: TrainerProtocol) -> None:
    """Make the caller's default dtype a setting, so that whoever opens the run has it too."""
    dtype, precision = torch.get_default_dtype(), trainer.config.trainer.precision
    if dtype in (torch.float32, dtype_of(trainer.config.trainer)) or origin_of(trainer).imposed:
        return
    if (dtype, precision) != (torch.float64, "fp32"):
        raise ReprotrainError(
            f"Torch's default dtype is {dtype}, and trainer.precision is {precision}. Remove "
            "set_default_dtype, and let trainer.precision alone choose: fp64, fp32, bf16 or fp16."
        )
    reconfigure(trainer, with_changes(trainer.config, {"trainer.precision": "fp64"}))


def take_implied_settings(trainer: TrainerProtocol) -> None:
    """Give the trainer the settings that an earlier release chose for a run which is to go on.

    A default that has changed since would make the same command another run, and leave the old
    one behind. `storage/migrations.py` lists those settings.
    """
    config, adopted = trainer.config, None
    defaults, own = settings_of(type(config)()), settings_of(config)
    runs = _default_runs(trainer) if config.run.dir is None else [_stored(config.run.dir)]
    for folder, manifest in runs:
        if manifest is None:
            continue
        if not changed_settings(manifest, config):
            return
        typed = manifest.implied.items()
        unset = [key for key, old in typed if key in own and own[key] in (defaults[key], old)]
        implied = with_changes(config, {key: flatten(manifest.config)[key] for key in unset})
        goes_on = manifest.drift or folder.read_result().get("status") != "finished"
        is_meant = config.run.dir or (goes_on and config.run.recheck != "all")
        if unset and is_meant and not changed_settings(manifest, implied):
            adopted = implied
    if adopted is not None:
        reconfigure(trainer, adopted)


def _stored(path: Path) -> tuple[RunFolder, Manifest | None]:
    return RunFolder(path), RunFolder(path).read_manifest()


def _default_runs(trainer: TrainerProtocol) -> Iterator[tuple[RunFolder, Manifest]]:
    for path in sorted(Path("runs").glob(f"{glob.escape(name_of(trainer))}-{'[0-9a-f]' * 8}")):
        with contextlib.suppress(ReprotrainError):  # one damaged run must not stop all others
            folder, manifest = _stored(path)
            if manifest is not None:
                yield folder, manifest
