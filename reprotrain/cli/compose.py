"""Hydra overrides become a typed config. Nothing here imports torch for a built-in recipe."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from ..config import Config
from ..errors import ReprotrainError, nearest, suggestion
from ..events import Event
from ..installation import CONFIGS
from ..settings import flatten, to_plain, unknown_key, with_changes
from .interpolation import resolved_settings, unresolved
from .overrides import OWN_GROUPS, options, parse, quoted
from .primary import PRIMARY, store_primary

if TYPE_CHECKING:
    from ..trainer import Trainer

_RECIPES = "reprotrain.recipes."
_ABOUT_THE_DATA = ("data", "validation")
_NO_MEMORY = (
    "There is not enough memory. Check the model's sizes, or raise trainer.shards, which makes "
    "each forward pass smaller."
)
_KINDS = {  # by group, a recipe's table of them, and the recipes that have one
    "model": ("_for_models_", "textcat, tagger, ranker and transformer_lm"),
    "data": ("_for_data_", "nmt_brnn and transformer_lm"),
}


@dataclass(frozen=True)
class Job:
    target: str  # the Trainer subclass
    config: Config

    def trainer(self) -> "Trainer":
        return _trainer_class(self.target)(self.config)

    def fit(self, listener: Callable[[Event], None] | None = None) -> None:
        """Train in this process."""
        from ..torch_private import is_out_of_memory
        from ..trainer import Trainer

        try:
            trainer = self.trainer()
            if listener is not None:
                Trainer.listen(trainer, listener)  # a subclass may use the name for something else
            trainer.fit()
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
                raise
            lines = [_NO_MEMORY, f"Torch says: {error}", *getattr(error, "__notes__", [])]
            raise ReprotrainError("\n".join(lines)) from None


@dataclass(frozen=True)
class Composed:
    """Holds a job with its interpolations unresolved, as they may need its place in a sweep."""

    target: str
    defaults: Config
    tree: DictConfig  # with Hydra's own settings

    def job(self) -> Job:
        with hydras_errors():
            settings = resolved_settings(self.tree, self.defaults)
        return Job(self.target, with_changes(self.defaults, settings))


def compose(arguments: Sequence[str], folders: Sequence[Path] = (), name: str | None = None) -> Job:
    return composed(arguments, folders, name).job()


def composed(arguments: Sequence[str], folders: Sequence[Path], name: str | None) -> Composed:
    """Compose twice: to learn which trainer is meant, then on top of that trainer's defaults."""
    overrides = [parse(argument) for argument in arguments]
    if any(override.key_or_group == "hydra.searchpath" for override in overrides):
        raise ReprotrainError("Name a folder of configs with --config-dir.")
    hydras = [str(override.input_line) for override in overrides if override.is_hydra_override()]
    choices, values = _sorted_out([o for o in overrides if not o.is_hydra_override()], folders)
    with with_hydra(folders):
        choices += store_primary(name, folders)
        draft = _compose({}, choices, folders)
        outline = unresolved(draft)
        targets = (str(o.value()) for o in values if o.key_or_group == "_target_")
        target = next(targets, outline.get("_target_"))
        if target is None:
            for override in values:
                _refuse_a_mistyped_group(override.key_or_group)
            recipes = ", ".join(options("recipe", folders))
            raise ReprotrainError(
                f"Name a recipe, as in +recipe=nmt_brnn. There are: {recipes}. See --help."
            )
        _check_fit(outline, target)
        target, schema_name = _for_the_kind(outline, target)
        data = outline.get("data", {})
        own = ["train", "dataset"] if target.startswith(_RECIPES) else ["train"]
        given = {override.key_or_group for override in values}
        own_files = any(data.get(key) or f"data.{key}" in given for key in own)
        if own_files and "_recipe_of_data_" in outline and "name" not in data:
            choices.append("data=files")  # the synthetic corpus's small model would not suit them
        elif "_kind_of_model_" in outline:
            choices += _data_alone(draft.hydra.runtime.choices.get("data"), folders)
        defaults = _find(schema_name)() if schema_name else _default_config(target)
        schema = to_plain(defaults)
        lines = [_checked_line(o, schema) for o in values if o.key_or_group != "_target_"]
        tree = _compose(schema, [*choices, *hydras, *lines], folders)
    return Composed(target, defaults, tree)


def _sorted_out(
    overrides: list[Override], folders: Sequence[Path]
) -> tuple[list[str], list[Override]]:
    """Separate choices of a group's option from settings."""
    choices, values = [], []
    for override in overrides:
        key, value = override.key_or_group, override.value()
        if (known := options(key, folders)) and not isinstance(value, dict):
            if value is not None and str(value) not in known:
                raise ReprotrainError(
                    f"There is no {key} called '{value}'. {suggestion(str(value), known)}"
                )
            if key not in OWN_GROUPS:
                choices.append(str(override.input_line))
            elif value is None or override.is_delete():
                choices.append(f"{key}=[]")  # no option, also where a recipe has chosen one
            else:  # it is listed in config.yaml, where Hydra would refuse a "+"
                choices.append(f"{key}={value}")
        else:
            values.append(override)
    return choices, values


def _checked_line(override: Override, schema: dict[str, Any]) -> str:
    key, known = override.key_or_group, flatten(schema)
    if override.is_delete():
        raise ReprotrainError(f"A setting cannot be removed. To unset it, write {key}=null.")
    inside_dict = any(key.startswith(f"{name}.") for name, value in known.items() if value == {})
    if not (key in known or inside_dict or any(name.startswith(f"{key}.") for name in known)):
        _refuse_a_mistyped_group(key)
        raise unknown_key(key, list(known))
    return "++" + str(override.input_line).lstrip("+")


def _refuse_a_mistyped_group(key: str) -> None:
    if "." not in key and (group := nearest(key, OWN_GROUPS, 0.8)):
        raise ReprotrainError(f"There is no setting '{key}'. Did you mean '{group}'?")


def _check_fit(outline: dict[str, Any], target: str) -> None:
    for group in ("data", "model"):
        recipe = outline.get(f"_recipe_of_{group}_")
        if recipe and target.startswith(_RECIPES) and target.split(".")[2] != recipe:
            raise ReprotrainError(
                f"That choice of {group} belongs to +recipe={recipe}, not {target.split('.')[2]}."
            )


def _for_the_kind(outline: dict[str, Any], target: str) -> tuple[str, str | None]:
    """Choose the trainer and the config class, which a kind of model or data may replace."""
    schema, is_ours = outline.get("_schema_"), target.startswith(_RECIPES)
    kinds = {group: outline[key] for group in _KINDS if (key := f"_kind_of_{group}_") in outline}
    if len(kinds) > 1:
        raise ReprotrainError(f"data={kinds['data']} cannot be used with model={kinds['model']}.")
    own = None
    for group, kind in kinds.items():
        table, recipes = _KINDS[group]
        if (own := outline.get(table, {}).get(kind)) is None and is_ours:
            raise ReprotrainError(f"{group}={kind} is for the recipes {recipes}.")
    if own is None:
        return target, schema
    has_our_schema = is_ours or (schema or "").startswith(_RECIPES)
    return own["_target_"] if is_ours else target, own["_schema_"] if has_our_schema else schema


def _data_alone(choice: str | None, folders: Sequence[Path]) -> list[str]:
    """Choose a data set without the model sizes and training settings in its config."""
    file = CONFIGS / "data" / f"{choice}.yaml"
    if options("data", folders).get(str(choice)) != file:
        return []
    kept = {k: v for k, v in yaml.safe_load(file.read_bytes()).items() if k in _ABOUT_THE_DATA}
    ConfigStore.instance().store("_alone_", kept, "data", "_global_")
    return ["data=_alone_"]


@contextlib.contextmanager
def with_hydra(folders: Sequence[Path]) -> Iterator[None]:
    for folder in folders:
        if not folder.is_dir():
            raise ReprotrainError(f"There is no config folder {folder}.")
        sys.path += [p for p in (str(folder), str(folder.parent), os.getcwd()) if p not in sys.path]
    with hydras_errors(), hydra.initialize(None, "reprotrain", version_base="1.3"):
        yield


@contextlib.contextmanager
def hydras_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        text = str(error).partition("\nConfig search path")[0].strip() or repr(error.__cause__)
        missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
        if str(missing).startswith("hydra/"):
            text += "\nLaunchers and sweepers are plugins, as in: pip install hydra-joblib-launcher"
        raise ReprotrainError(text) from None


def _compose(schema: dict[str, Any], lines: list[str], folders: Sequence[Path]) -> DictConfig:
    """Compose a config. The user's folders are searched first, so a file there replaces ours."""
    ConfigStore.instance().store("schema", schema)
    paths = ",".join(quoted(f"file://{folder}") for folder in (*folders, CONFIGS))
    return hydra.compose(PRIMARY, [*lines, f"hydra.searchpath=[{paths}]"], return_hydra_config=True)


def _find(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module or name), name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise ReprotrainError(
            f"Cannot import {dotted}: {error}. Write it as module.Class, with the module in the "
            "working directory, beside the config folder, or on PYTHONPATH."
        ) from None


def _trainer_class(target: str) -> "type[Trainer]":
    from ..trainer import Trainer

    cls = _find(target)
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise ReprotrainError(
            f"_target_ must name a subclass of reprotrain.Trainer, and {target} is not one."
        )
    return cls


def _default_config(target: str) -> Config:
    from ..trainer import config_class

    return config_class(_trainer_class(target))()
