"""The settings that came after the first release, and must leave its runs' identities alone.

A subclass may have had a setting of the same name. That is then the subclass's, and stays.
"""

import copy
import dataclasses
from typing import Any

from ..config import CheckpointConfig, Config, RunConfig, TrainerConfig
from ..determinism.editions import EDITIONS
from ..settings import is_inherited, to_plain

# Each with its section, and the values at which it is no part of a run's identity. None: at any.
_LATER: list[tuple[str, Any, str, tuple[Any, ...] | None]] = [
    ("trainer", TrainerConfig, "edition", (None, *EDITIONS)),
    ("trainer", TrainerConfig, "ema_decay", (None,)),
    ("trainer", TrainerConfig, "compile", (False,)),
    ("trainer", TrainerConfig, "arithmetic", ("native",)),
    ("run", RunConfig, "recheck", None),
    ("run", RunConfig, "loggers", None),
    ("checkpoint", CheckpointConfig, "frozen", ("always", "once")),
]
_PATHS = {"init_from", "dir"}  # which an identity leaves out


def without_later_settings(value: Any, config: Config) -> Any:
    """Take them out of a config as a dict, wherever that lies in `value`.

    A program may keep such a copy, as `asdict` makes one, in an attribute or among its assets.
    """
    if type(value) is not dict:
        return value
    idle = [
        name
        for section, cls, name, values in _LATER
        if value.keys() >= {field.name for field in dataclasses.fields(cls)} - _PATHS
        and is_inherited(getattr(config, section), cls, name)
        and (values is None or value[name] in values)
    ]
    value = _as_released(value, config)
    return {k: without_later_settings(v, config) for k, v in value.items() if k not in idle}


def with_released_defaults(config: Config) -> Config:
    """For a user's subclass, which may read a setting whose default an edition has changed."""
    section: Any = getattr(config, "data", None)
    for field in dataclasses.fields(section) if dataclasses.is_dataclass(section) else ():
        if "released_default" in field.metadata and getattr(section, field.name) == field.default:
            config, section = copy.copy(config), copy.copy(section)  # as `editions.pinned` does
            object.__setattr__(section, field.name, field.metadata["released_default"])
            object.__setattr__(config, "data", section)
    return config


def _as_released(value: dict[str, Any], config: Config) -> dict[str, Any]:
    """A recipe marks its own in a field's metadata: `later`, or its `released_default`."""
    section: Any = getattr(config, "data", None)
    fields = dataclasses.fields(section) if dataclasses.is_dataclass(section) else ()
    marked = [field for field in fields if field.metadata.keys() & {"later", "released_default"}]
    if not marked or not value.keys() >= to_plain(section, paths=False).keys():
        return value
    unset = {field.name: field.metadata for field in marked if value[field.name] == field.default}
    return {
        name: unset[name]["released_default"] if name in unset else item
        for name, item in value.items()
        if "later" not in unset.get(name, ())
    }
