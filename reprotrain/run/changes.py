"""These functions compare the program at hand with a stored run: settings, inventory, inputs."""

import dataclasses
from typing import Any

from ..config import Config
from ..credentials import HIDDEN, without_secrets
from ..program import inputs
from ..program.caches import CACHE
from ..program.user_calls import TrainerProtocol, scope_of
from ..program.values import is_within
from ..rebuild import provenance
from ..settings import flatten, to_plain
from ..storage.differences import Change, changes_between, listed
from ..storage.folder import RunFolder
from ..storage.inputs import WRITTEN, Input, read_inputs
from ..storage.limits import limits_of, lowered
from ..storage.manifest import Manifest
from ..storage.rows import differing, is_ignored, is_opaque
from .identity import METRIC, Description, arithmetic_of, provenance_of, settings_of
from .init_from import late_parts_that_differ
from .refusals import AnotherRun

_GONE = object()


def check_settings(folder: RunFolder, manifest: Manifest, description: Description) -> None:
    """Refuse a folder whose run has other settings, another parent, or higher limits."""
    if changes := other_run(folder, manifest, description):
        changes += map(str, changes_between(manifest.provenance, provenance_of(description)))
        raise AnotherRun(f"{folder.path} holds a run with other settings:\n{listed(changes)}")


def other_run(folder: RunFolder, manifest: Manifest, description: Description) -> list[str]:
    config, limits = description.trainer.config, limits_of(description.trainer.config.trainer)
    changes: list[Any] = changed_settings(manifest, config)
    changes += changes_between(
        {"parent": manifest.identity.parent}, {"parent": description.identity.parent}
    )
    for noun in late_parts_that_differ(folder, description.parent):
        changes.append(f"parent: the same weights, with other {noun}")
    if lowered(manifest.limits, limits):
        lower = changes_between(manifest.limits, limits, "trainer.")
        changes += (f"{change} (limits may only be raised)" for change in lower)
    return [*map(str, changes)]


def changed_settings(manifest: Manifest, config: Config) -> list[Change]:
    """List the settings that differ. One that was added since counts as having had its default."""
    now, defaults = settings_of(config), settings_of(type(config)())
    stored = {k: v for k, v in defaults.items() if k in now} | manifest.identity.settings
    # One that has been taken out of the config class is gone, unlike an item of a dict.
    kept = {k: v for k, v in stored.items() if k in now or k in defaults or _is_item(k, config)}
    secrets = {k for k, v in flatten(without_secrets(to_plain(config))).items() if v == HIDDEN}
    secrets |= {k for k, v in flatten(manifest.config).items() if v == HIDDEN}
    return [change for change in changes_between(kept, now) if change.key not in secrets]


def changed_rows(manifest: Manifest, description: Description) -> list[str]:
    """List the rows that differ. A cache may come or go, and a metric unless a hook may read it."""
    before, now = manifest.inventory, description.inventory
    metrics = (path for path in before.keys() ^ now.keys() if path.startswith(METRIC))
    idle = [path for path in metrics if path.removeprefix(METRIC) not in description.read_metrics]
    idle += [path for path in before.keys() ^ now.keys() if path.startswith(CACHE)]
    return differing(before, now, [*scope_of(description.trainer).ignored, *idle])


def program_changes(folder: RunFolder, manifest: Manifest, description: Description) -> list[str]:
    """List what keeps the program from being the stored run's, but for rows that are opaque."""
    if arithmetic := other_arithmetic(manifest, description.trainer):
        return [arithmetic]
    before, now = manifest.inventory, description.inventory
    values = changes_between(manifest.identity.attributes, description.identity.attributes, "self.")
    values += changes_between(
        manifest.limits, limits_of(description.trainer.config.trainer), "trainer."
    )
    shown = {change.key: str(change) for change in values}
    changes = [
        shown.get(path)
        or path + (" (new)" if path not in before else "" if path in now else " (gone)")
        for path in changed_rows(manifest, description)
        if not (is_opaque(before.get(path)) and before[path] == now.get(path))
    ]
    scope, steered = scope_of(description.trainer), read_inputs(folder.inputs)[1]
    rows = {
        path for each in steered.values() for path in each if not is_ignored(path, scope.ignored)
    }
    if rows and not scope.is_looping:
        changes.append(
            f"{', '.join(sorted(rows))}, which the body of a loop over the trainer has set"
        )
    return changes + [
        f"{'the variable' if old.name[0] == '$' else 'the file'} {new.name}"
        for old, new in inputs_then_and_now(folder, manifest, description)
        if old.digest != new.digest
    ]


def inputs_then_and_now(
    folder: RunFolder, manifest: Manifest, description: Description
) -> list[tuple[Input, Input]]:
    """Read a run's inputs again. A file is looked for where the settings now say that it lies."""
    before, now = manifest.environment.paths, description.environment.paths
    moves = [(old, now[k]) for k, old in before.items() if isinstance(old, str) and k in now]
    held, pairs = set(description.held_paths), []
    ignored = scope_of(description.trainer).ignored
    for old in read_inputs(folder.inputs)[0].values():
        moved = (new + old.name[len(at) :] for at, new in moves if is_within(old.name, at))
        name = next(moved, old.name)
        if not is_ignored(name, ignored) and (name in held or not old.is_held):
            new = old if old.digest == WRITTEN else inputs.now(old, name)
            pairs.append((old, new._replace(name=name, is_held=old.is_held)))
    return pairs


def other_arithmetic(manifest: Manifest, trainer: TrainerProtocol) -> str | None:
    if manifest.arithmetic == arithmetic_of(trainer):
        return None
    version, number = manifest.environment.packages["reprotrain"], manifest.arithmetic["reprotrain"]
    return f"the arithmetic of its own release, reprotrain {version} (number {number})"


def platform_changes(manifest: Manifest, description: Description) -> list[str]:
    before = manifest.environment
    changes = changes_between(before.packages, provenance.versions_of(before.packages))
    changes += changes_between(before.hardware, description.environment.hardware, "hardware.")
    return [*map(str, changes)]


def _is_item(key: str, config: Config) -> bool:
    section: Any = config
    for name in key.split("."):
        if not dataclasses.is_dataclass(section):
            return section is not _GONE
        section = getattr(section, name, _GONE)
    return False
