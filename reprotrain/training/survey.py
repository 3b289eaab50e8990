"""What a run is: its identity, its surroundings, and the folder that it belongs in."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from ..parts.digests import digest
from ..settings import flatten, to_plain
from ..storage import identity, provenance
from ..storage.checkpoint import Checkpoint
from ..storage.folder import RunFolder
from ..storage.snapshot import Snapshot
from . import blueprint
from .data import Data
from .parent import find_parent, has_other_terms, terms_digest

if TYPE_CHECKING:
    from ..trainer import Trainer


@dataclass
class Survey:
    identity: dict[str, Any]  # a change here makes another run
    surroundings: dict[str, Any]  # a change here may alter the bits, so they are checked
    data: dict[str, dict[str, Any]]
    parent: Checkpoint | None
    constants: Snapshot  # what prediction needs, for each checkpoint


def survey(trainer: "Trainer", data: Data) -> Survey:
    """Prepare the assets and the data, and describe the run."""
    config, context = trainer.config, trainer._context
    parent = find_parent(config)
    data.prepare(parent.part("assets") if parent else {})
    described = data.describe()
    context.registry.remember()
    constants = Snapshot(notes={"config": to_plain(config), "trainer": blueprint.describe(trainer)})
    constants.add("assets", context.assets)

    # A path says where, not what, and a private attribute is often a cache or a test's probe.
    attributes = {
        name: value
        for name, value in context.attributes.items()
        if name not in _registered(trainer)
    }
    loose = {name for name, value in attributes.items() if name.startswith("_") or _has_path(value)}
    settings = identity.settings_of(config)
    paths = {
        key: value
        for key, value in flatten(to_plain(config)).items()
        if not key.startswith("run.") and _has_path(value)
    }
    return Survey(
        identity={
            "settings": {key: value for key, value in settings.items() if key not in paths},
            "attributes": {k: _brief(v) for k, v in attributes.items() if k not in loose},
            "data": {
                name: f"{d['examples']} examples, {d['digest']}" for name, d in described.items()
            },
            "assets": {name: digest(value) for name, value in context.assets.items()},
            "parent": parent and parent.fingerprint,
        },
        surroundings={
            "attributes": {k: _brief(v) for k, v in attributes.items() if k in loose},
            "paths": paths,
            "packages": provenance.packages(),
            "hardware": provenance.hardware(trainer.device, config.trainer.portable),
            "code": provenance.other_code(),
        },
        data=described,
        parent=parent,
        constants=constants,
    )


def choose_folder(trainer: "Trainer", found: Survey) -> RunFolder:
    """`run.dir`, or a name made of the identity, so that the same command resumes."""
    if trainer.config.run.dir is not None:
        return RunFolder(trainer.config.run.dir)
    name = trainer.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(trainer).__name__).lower()
    limits = identity.limits_of(trainer.config.trainer)

    def folder_of(key: Any) -> RunFolder:
        return RunFolder(Path("runs", f"{name}-{digest(key)[:8]}"))

    key: Any = identity.for_naming(found.identity)
    if found.parent is not None:
        with_terms = [key, terms_digest(found.parent)]
        if folder_of(with_terms).manifest.exists() or has_other_terms(folder_of(key), found.parent):
            key = with_terms
    usual, shorter = folder_of(key), folder_of([key, limits])
    manifest = usual.read_manifest()
    too_long = manifest is not None and identity.lowered(manifest["limits"], limits)
    return shorter if too_long or shorter.manifest.exists() else usual


def _registered(trainer: "Trainer") -> set[str]:
    targets = {id(entry.target) for entry in trainer._context.registry.values()}
    return {name for name, value in vars(trainer).items() if id(value) in targets}


def _has_path(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_path, value))
    return isinstance(value, PurePath) or (
        isinstance(value, str) and len(value) > 1 and os.path.isabs(value)
    )


def _brief(value: Any) -> str:
    text = str(value) if isinstance(value, PurePath) else repr(value)
    stable = len(text) <= 80 and "{" not in text  # a set's order follows the hash seed
    return text if stable else f"digest {digest(_spelled(value))}"


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return [(_spelled(key), _spelled(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_spelled(item) for item in value] if isinstance(value, list | tuple) else repr(value)
