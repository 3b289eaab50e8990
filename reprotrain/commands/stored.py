"""This module builds a stored run's trainer again, for the commands that compute with it."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from .. import slices
from ..config import Config
from ..data.datasets import Data
from ..determinism import portable
from ..determinism.flags import deterministic_mode
from ..errors import ReprotrainError
from ..log import log_level
from ..program.user_calls import TrainerProtocol, scope_of
from ..rebuild.blueprint import header_of, values_in
from ..rebuild.origin import changed_since, origin_of, plain_attributes
from ..rebuild.trainers import Factory, create, rebuild, reconfigure
from ..run.changes import changed_rows, check_settings, other_arithmetic
from ..run.history import History
from ..run.identity import Description, describe_run
from ..run.refusals import AnotherRun
from ..settings import flatten, to_plain, with_keywords
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.differences import listed
from ..storage.folder import RunFolder
from ..storage.manifest import Blueprint, Manifest
from ..storage.saver import write_checkpoint


def stored_trainer(
    blueprint: Blueprint,
    config: Mapping[str, Any],
    factory: Factory | None,
    settings: Mapping[str, Any],
    device: str = "auto",
    needs_data: bool = True,
) -> TrainerProtocol:
    """Build the trainer that a manifest or a checkpoint describes, for the devices here."""
    trainer = rebuild(blueprint, config, factory, needs_data)
    stored = trainer.config
    here = {"run.device": "cpu" if stored.run.device == "cpu" else device, "run.workers": 0}
    reconfigure(trainer, with_keywords(with_keywords(stored, here), settings))
    scope_of(trainer).device = None  # its constructor may have asked for the stored one
    return trainer


def run_trainer(
    folder: RunFolder, factory: Factory | None, settings: dict[str, Any]
) -> TrainerProtocol:
    """Build the trainer that computes a run's steps again, on the kind of device that made them."""
    run, settings = folder.existing_manifest(), settings | {"run.dir": folder.path}
    trainer = stored_trainer(run.trainer, run.config, factory, settings, run.device_kind)
    for name, value in plain_attributes(trainer).items():
        if f"self.{name}" in run.inventory:  # a script may have set it to its class's own value
            vars(trainer).setdefault(name, value)
    return trainer


@contextlib.contextmanager
def opened(trainer: TrainerProtocol, folder: RunFolder) -> Iterator[tuple[History, Description]]:
    """Build a trainer's program beside a run's folder, and work under the trainer's flags."""
    manifest = folder.existing_manifest()
    with slices.using(None), deterministic_mode(trainer.config.trainer, trainer.device):
        portable.check_kernels(trainer.config.trainer, trainer.device)
        with log_level(logging.ERROR):  # its warnings were given when the run began
            description = describe_run(trainer, Data(trainer))
        scope_of(trainer).registry.reset()
        yield History(trainer, description.data, folder, manifest), description


def check_is_the_run(history: History, description: Description) -> list[str]:
    """Refuse settings or data that are not the run's. Return the other rows that differ."""
    folder, manifest = history.folder, history.manifest
    check_settings(folder, manifest, description)
    if other_arithmetic(manifest, history.trainer):  # so the inventories cannot be compared
        return []
    rows = changed_rows(manifest, description)
    if own := sorted(description.identifying.intersection(rows)):
        raise AnotherRun(f"{folder.path} holds a run with other data or attributes:\n{listed(own)}")
    return rows


def save_state(state: State, path: Path, **notes: Any) -> Checkpoint:
    """Write a state as a checkpoint, with all that `load` needs."""
    snapshot = state.complete(state.capture())
    snapshot.notes |= header_of(state.trainer) | notes
    write_checkpoint(path, snapshot)
    return Checkpoint(path)


def later_attributes(manifest: Manifest) -> dict[str, Any]:
    """Return the attributes that a script set after the constructor. Call it in that program."""
    bare = manifest.trainer | {"attributes": {}}
    fresh = stored_trainer(bare, manifest.config, None, {}, manifest.device_kind)
    return changed_since(plain_attributes(fresh), values_in(manifest.trainer)[2])


def changed_trainer(
    manifest: Manifest,
    factory: Factory | None,
    attributes: dict[str, Any],
    change: Callable[[Config], Config],
) -> TrainerProtocol:
    """Create a stored run's trainer anew, with other settings.

    Swapping the config afterwards would leave what the constructor has made of the old one: a
    criterion with the old margin, a path into the old folder. So the constructor runs with the new
    settings, and only the `attributes` that were set after it are taken from the stored run.
    """
    trainer = stored_trainer(manifest.trainer, manifest.config, factory, {}, manifest.device_kind)
    old, new = trainer.config, change(trainer.config)
    if factory is not None:
        reconfigure(trainer, new)
        return trainer
    origin = origin_of(trainer)
    call = inspect.signature(type(trainer).__init__).bind(trainer, *origin.args, **origin.kwargs)
    _follow(call, old, new)
    trainer = create(type(trainer), call.args[1:], call.kwargs, new, copy.deepcopy(attributes))
    scope_of(trainer).device = None  # its constructor may have asked for one
    return trainer


def _follow(call: inspect.BoundArguments, old: Config, new: Config) -> None:
    """Change the arguments that stand for changed settings, as the constructor may read those."""
    before, now = flatten(to_plain(old)), flatten(to_plain(new))
    changes = {key: value for key, value in now.items() if before.get(key) != value}
    for name, parameter in [*call.signature.parameters.items()][1:]:
        given = call.arguments.get(name, parameter.default)
        if parameter.kind is parameter.VAR_KEYWORD:
            for keyword, value in call.arguments.get(name, {}).items():
                given[keyword] = _followed(keyword, value, old, changes)
        elif (value := _followed(name, given, old, changes)) is not given:
            call.arguments[name] = value


def _followed(name: str, given: Any, old: Config, changes: dict[str, Any]) -> Any:
    if isinstance(given, MutableMapping):  # the whole config, or a section of it
        for key, value in changes.items():
            _replace_within(given, key.removeprefix(f"{name}.").split("."), value)
        return given
    if name == "run_dir" and given is not None and "run.dir" in changes:
        return Path(changes["run.dir"]) if isinstance(given, Path) else changes["run.dir"]
    for key, value in changes.items():
        if key.rpartition(".")[2] == name and _is_setting(old, key, given):
            return value
    return given


def _is_setting(config: Config, key: str, value: Any) -> bool:
    try:
        return with_keywords(config, {key: value}) == config
    except ReprotrainError:
        return False


def _replace_within(tree: Any, path: list[str], value: Any) -> None:
    if isinstance(tree, MutableMapping) and path[0] in tree:
        if path[1:]:
            _replace_within(tree[path[0]], path[1:], value)
        else:
            tree[path[0]] = value
