"""The folder that a run belongs in.

With a time stamp for a name, a job that is queued again starts afresh. The default name is a digest
of the run's identity, so the same command finds its run, and any other command another folder.
These names must be the same in every release.
"""

import re
from pathlib import Path
from typing import Any

from ..determinism import editions
from ..determinism.digests import digest
from ..storage.folder import RunFolder
from ..storage.limits import limits_of, lowered
from ..storage.manifest import ADDED_SETTINGS, Identity, Manifest
from ..training.protocol import TrainerProtocol, overrides
from ..training.source import schedule_reads_length
from .identity import Description
from .parent import late_parts_digest, late_parts_that_differ
from .reading_limits import reads_limits


def choose_folder(
    trainer: TrainerProtocol, description: Description, is_variant: bool = False
) -> RunFolder:
    """`run.dir`, or the default. If that holds a run which does not fit, more is digested."""
    config = trainer.config
    if config.run.dir is not None:
        return RunFolder(config.run.dir)

    def folder_of(basis: Any) -> RunFolder:
        return RunFolder(Path("runs", f"{name_of(trainer)}-{digest(basis)[:8]}"))

    def extended_if(basis: Any, more: Any, needed: bool) -> Any:
        """A run that once needed the longer name keeps it, whatever becomes of the other folder."""
        return [basis, more] if needed or folder_of([basis, more]).manifest.exists() else basis

    basis: Any = _without_added_settings(description.identity)
    if (parent := description.parent) is not None:
        differ = late_parts_that_differ(folder_of(basis), parent)
        basis = extended_if(basis, late_parts_digest(parent), bool(differ))
    if (edition := editions.requested(config)) is not None:
        manifest = folder_of(basis).read_manifest()
        # With no run there yet, the folder is the newest edition's, which the plain command makes.
        usual = manifest.edition if manifest else editions.newest()
        needed = editions.has_setting(config) and edition != usual
        basis = extended_if(basis, {"edition": edition}, needed)
    basis = extended_if(basis, variant_of(description), is_variant)
    manifest = folder_of(basis).read_manifest()
    needed = manifest is not None and not _leads_on(manifest, trainer)
    return folder_of(extended_if(basis, limits_of(config.trainer), needed))


def name_of(trainer: TrainerProtocol) -> str:
    return trainer.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(trainer).__name__).lower()


def variant_of(description: Description) -> str:
    """A digest of what is not in the identity, and yet is often what tells two trials apart."""
    held = {path: value for path, value in description.values.items() if path.startswith("self.")}
    contents = {name: split["content_digest"] for name, split in description.data.items()}
    return digest(
        [held, contents, description.environment.paths, description.environment.attributes]
    )


def _leads_on(manifest: Manifest, trainer: TrainerProtocol) -> bool:
    """Whether going on with a stored run gives the bits of a fresh one, under the trainer's limits.

    If it may not, a short trial run would change the result of the real one after it.
    """
    config = trainer.config.trainer
    limits = limits_of(config)
    if limits == manifest.limits:
        return True
    moves_a_border = len(config.tasks) > 1 and limits["epochs"] != manifest.limits["epochs"]
    knows_its_length = schedule_reads_length(trainer) or reads_limits(type(trainer))
    # A run's last epoch is validated in any case, and its hook is shown those scores.
    rule = trainer.config.validation
    validates_more = rule.every_epochs != 1 and bool(rule.every_epochs or rule.every_steps)
    sees_its_end = knows_its_length or (validates_more and overrides(trainer, "on_epoch_end"))
    return not (lowered(manifest.limits, limits) or moves_a_border or sees_its_end)


def _without_added_settings(identity: Identity) -> dict[str, Any]:
    """Leave out added settings that are not used, so that a command finds an older run's folder."""
    used = {
        key: value
        for key, value in identity.settings.items()
        if key not in ADDED_SETTINGS or value != ADDED_SETTINGS[key]
    }
    return vars(identity) | {"settings": used}
