"""A stored run's trainer, created anew with other settings.

To build the stored trainer and then swap its config would leave what its constructor has made of
the old one: a criterion with the old margin, a path into the old folder. So the constructor runs
with the new settings, and only what was set after it is taken from the stored run.
"""

import inspect
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import ReprotrainError
from ...program.user_calls import TrainerProtocol, scope_of
from ...rebuild.origin import changed_since, origin_of, plain_attributes
from ...rebuild.trainers import Factory, create, reconfigure
from ...settings import flatten, to_plain, with_keywords
from ...storage.encoding import decode
from ...storage.manifest import Manifest
from ..load import stored_trainer


def later_attributes(manifest: Manifest) -> dict[str, Any]:
    """Those that the script set after the constructor. This must run in the run's own program."""
    bare = manifest.trainer | {"attributes": {}}
    fresh = stored_trainer(bare, manifest.config, None, {}, manifest.device_kind)
    return changed_since(plain_attributes(fresh), decode(manifest.trainer["attributes"], {}))


def changed_trainer(
    manifest: Manifest,
    factory: Factory | None,
    attributes: dict[str, Any],
    change: Callable[[Config], Config],
) -> TrainerProtocol:
    trainer = stored_trainer(manifest.trainer, manifest.config, factory, {}, manifest.device_kind)
    old, new = trainer.config, change(trainer.config)
    if factory is not None:
        reconfigure(trainer, new)
        return trainer
    origin = origin_of(trainer)
    call = inspect.signature(type(trainer).__init__).bind(trainer, *origin.args, **origin.kwargs)
    _follow(call, old, new)
    trainer = create(type(trainer), call.args[1:], call.kwargs, new, attributes)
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
