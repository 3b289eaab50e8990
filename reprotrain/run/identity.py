"""Which run a trainer stands for, and refusing a folder that holds another.

A command with another rate or other data must not go on from an old run's checkpoints, nor be
served its result. So all that is known to decide a result is written down as the run's identity,
and is compared at each opening. What only may decide it is the environment, which `changes.py`
looks into.
"""

import math
import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ..config import Config, is_universal
from ..determinism import editions
from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..program.memory import Memory
from ..program.summary import values_of
from ..settings import flatten, to_plain
from ..storage.changes import changes_between, listed
from ..storage.checkpoint import Checkpoint
from ..storage.folder import RunFolder
from ..storage.limits import limits_of, lowered
from ..storage.manifest import Environment, Identity, Manifest
from ..training.attributes import MOST_ITEMS
from ..training.data import Data
from ..training.protocol import TrainerProtocol, scope_of
from ..training.surroundings import around_trainer
from . import provenance
from .data_digests import Described, describe_data
from .later_settings import without_later_settings
from .origin import note_attributes, origin_of
from .parent import find_parent, late_parts_that_differ

WAYS_ON = "To go on, undo the change. For a new run, choose another run.dir or delete this one."
_LONGEST_SHOWN = 80
_SOURCE = "_provenance_"  # the asset that says where the others came from, and not what they are


@dataclass
class Description:
    """A run as the program at hand would make it."""

    identity: Identity
    environment: Environment
    data: Described
    parent: Checkpoint | None
    memory: Memory  # all that the untrained trainer can reach
    values: dict[str, str]  # those in it that may be settings
    provenance: dict[str, str]  # of the assets
    edition: int  # that they and the data were made in


class AnotherRun(ReprotrainError):
    """The folder holds a run with another identity."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return (
            f"{self.finding}\n{WAYS_ON} trainer.init_from starts a new run from this one's weights."
        )


def describe_run(trainer: TrainerProtocol, data: Data) -> Description:
    """Prepare the assets and the data, and describe the run."""
    config, scope = trainer.config, scope_of(trainer)
    note_attributes(trainer)
    scope.untrained.undo_training(MOST_ITEMS)
    parent = find_parent(config)
    data.prepare(parent.part("assets") if parent else {})
    described = describe_data(data)
    scope.registry.note_untrained()
    scope.untrained.memory = memory = around_trainer(trainer, data)

    attributes = without_later_settings(_unregistered_attributes(trainer), config)
    assets = without_later_settings(dict(scope.assets), config)
    source = {str(key): str(value) for key, value in assets.pop(_SOURCE, {}).items()}
    # A path says where, not what, and a private attribute is often a cache or a test's probe.
    loose = {name for name, value in attributes.items() if name.startswith("_") or _has_path(value)}
    paths = {
        key: value
        for key, value in flatten(to_plain(config)).items()
        if not key.startswith("run.") and _has_path(value)
    }
    identity = Identity(
        settings={key: value for key, value in settings_of(config).items() if key not in paths},
        attributes={name: _brief(v) for name, v in attributes.items() if name not in loose},
        data={name: f"{d['examples']} examples, {d['digest']}" for name, d in described.items()},
        assets={name: digest(value) for name, value in assets.items()},
        parent=parent.fingerprint if parent else None,
    )
    environment = Environment(
        attributes={name: _brief(v) for name, v in attributes.items() if name in loose},
        paths=paths,
        packages=provenance.packages(),
        hardware=provenance.hardware(trainer.device, config.trainer.portable),
        code=provenance.other_code(),
    )
    values = values_of(memory, ["self", None])
    edition = editions.requested(config) or editions.newest()
    return Description(identity, environment, described, parent, memory, values, source, edition)


def check_identity(
    folder: RunFolder, manifest: Manifest, config: Config, description: Description, task: int
) -> None:
    """Refuse unless the folder holds the run that is described. It has come as far as `task`."""
    stored, now = manifest.identity, description.identity
    # A setting that the user has added since changes nothing at its default.
    defaults = {k: v for k, v in settings_of(type(config)()).items() if k in now.settings}
    changes: list[Any] = changes_between(defaults | stored.settings, now.settings)
    if (edition := editions.requested(config)) not in (None, manifest.edition):
        changes.append(f"trainer.edition: {manifest.edition} -> {edition}")
    changes += changes_between(stored.attributes, now.attributes, "self.")
    changes += changes_between(_inputs(stored), _inputs(now))
    for noun in late_parts_that_differ(folder, description.parent):
        changes.append(f"parent: the same weights, with other {noun}")
    changes += _forbidden_limits(manifest, config, task)
    if changes:
        changes += changes_between(manifest.provenance, description.provenance)
        raise AnotherRun(
            f"{folder.path} holds a run with other settings or data:\n{listed(changes)}"
        )


def _inputs(identity: Identity) -> dict[str, Any]:
    return {"data": identity.data, "assets": identity.assets, "parent": identity.parent}


def _forbidden_limits(manifest: Manifest, config: Config, task: int) -> list[str]:
    limits = limits_of(config.trainer)
    if task > 0 and limits["epochs"] != manifest.limits["epochs"]:
        rule = "fixed once the second task has begun"
    elif lowered(manifest.limits, limits):
        rule = "limits may only be raised"
    else:
        return []
    return [f"{change} ({rule})" for change in changes_between(manifest.limits, limits, "trainer.")]


def settings_of(config: Config) -> dict[str, Any]:
    """The settings that decide the result, less the limits and the edition."""
    plain = without_later_settings(to_plain(config, paths=False), config)
    del plain["run"], plain["checkpoint"], plain["trainer"]["epochs"], plain["trainer"]["max_steps"]
    if is_universal(config.trainer):
        del plain["trainer"]["threads"]
    # As text, since JSON has no infinity.
    return {k: repr(v) if v in (math.inf, -math.inf) else v for k, v in flatten(plain).items()}


def _unregistered_attributes(trainer: TrainerProtocol) -> dict[str, Any]:
    """`prepare` may have registered some since they were noted."""
    targets = scope_of(trainer).registry.target_ids()
    registered = {name for name, value in vars(trainer).items() if id(value) in targets}
    return {k: v for k, v in origin_of(trainer).attributes.items() if k not in registered}


def _has_path(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_path, value))
    if isinstance(value, str):
        return len(value) > 1 and os.path.isabs(value)
    return isinstance(value, PurePath)


def _brief(value: Any) -> str:
    """An attribute as text if that is short, and else its digest."""
    text = str(value) if isinstance(value, PurePath) else repr(value)
    may_be_a_set = "{" in text  # whose order follows the hash seed
    if len(text) <= _LONGEST_SHOWN and not may_be_a_set:
        return text
    return f"digest {digest(_spelled(value))}"


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return [(_spelled(key), _spelled(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_spelled(item) for item in value] if isinstance(value, list | tuple) else repr(value)
