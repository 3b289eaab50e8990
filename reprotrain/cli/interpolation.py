"""This module resolves `${...}` in a composed config, as `hydra.main` would."""

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..config import Config
from ..errors import ReprotrainError
from ..settings import flatten, with_changes
from .overrides import as_typed, parse


def unresolved(tree: DictConfig) -> dict[str, Any]:
    """Return the config as a dict, unresolved and without Hydra's own settings."""
    own = OmegaConf.masked_copy(tree, [str(key) for key in tree if key != "hydra"])
    return cast(dict[str, Any], OmegaConf.to_container(own))


def resolved_settings(tree: DictConfig, defaults: Config) -> dict[str, Any]:
    raw = _settings_in(tree)
    settings = _resolved(tree, list(raw))
    for key, value in flatten(raw).items():
        if isinstance(value, str) and "${" in value:
            _read_text_by_type(settings, key, defaults)
    return settings


def lines_that_depend_on_the_sweep(tree: DictConfig) -> list[str]:
    """Return interpolated settings as overrides, as a job's process knows nothing of its sweep."""
    keys = [key for key, value in flatten(_settings_in(tree)).items() if "${" in str(value)]
    return [f"{key}={as_typed(value)}" for key, value in _resolved(tree, keys).items()]


def _settings_in(tree: DictConfig) -> dict[str, Any]:
    """Leave out the keys that start with an underscore, which are for the command line alone."""
    return {key: value for key, value in unresolved(tree).items() if key[0] != "_"}


def _resolved(tree: DictConfig, keys: list[str]) -> dict[str, Any]:
    own = copy.deepcopy(tree)
    OmegaConf.set_readonly(own.hydra, False)
    if OmegaConf.is_missing(own.hydra.runtime, "output_dir"):
        with contextlib.suppress(OmegaConfBaseException):  # an error only for who reads it
            own.hydra.runtime.output_dir = os.path.abspath(own.hydra.run.dir)
    hydras = HydraConfig.instance()
    before = hydras.cfg
    hydras.set_config(own)
    try:
        found = {key: OmegaConf.select(own, key, throw_on_missing=True) for key in keys}
        return {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in found.items()
        }
    finally:
        hydras.cfg = before


def _read_text_by_type(settings: dict[str, Any], key: str, defaults: Config) -> None:
    """Parse text from an environment variable like an override, if the setting takes no text."""
    *sections, name = key.split(".")
    for section in sections:
        settings = settings.get(section, {}) if isinstance(settings, Mapping) else {}
    if isinstance(text := settings.get(name), str):
        try:
            with_changes(defaults, {key: text})
        except ReprotrainError:
            typed = parse(f"{name}={text}")
            settings[name] = text if typed.is_sweep_override() else typed.value()
