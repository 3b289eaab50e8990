"""From Hydra overrides to a typed config. Nothing here imports torch for a built-in recipe."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ..config import Config
from ..errors import ReprotrainError, nearest, suggestion
from ..installation import CONFIGS, LATER_CONFIGS
from ..log import log
from ..settings import flatten, to_plain, unknown_key, with_changes

if TYPE_CHECKING:
    from ..trainer import Trainer

_OWN_GROUPS = ("data", "model", "recipe", "experiment", "preset")
_RECIPES = "reprotrain.recipes."
_ABOUT_THE_DATA = ("data", "validation")
_PATH_KEYS = re.compile(
    r"[+]*(run\.dir|trainer\.init_from|data\.(train|valid|test|documents|queries|first_stage)|vocabulary\.file)"
)


@dataclass(frozen=True)
class Job:
    target: str  # the Trainer subclass
    config: Config

    def trainer(self) -> "Trainer":
        return _trainer_class(self.target)(self.config)


def options(group: str, folders: Sequence[Path] = ()) -> dict[str, Path]:
    roots = [CONFIGS, LATER_CONFIGS, *folders]
    return {file.stem: file for root in roots for file in sorted((root / group).glob("*.yaml"))}


def parse(argument: str) -> Override:
    """Parse one override. A value that Hydra's grammar rejects, a path say, is taken as text."""
    key, equals, value = argument.partition("=")
    is_plain_path = _PATH_KEYS.fullmatch(key) and not re.search(r"""^['"]|^null$|,|\$\{""", value)
    as_text = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    attempts = [] if is_plain_path else [argument]
    if equals or is_plain_path:
        attempts.append(as_text)
    for attempt in attempts:
        with contextlib.suppress(HydraException):
            return OverridesParser.create().parse_override(attempt)
    raise ReprotrainError(
        f"Cannot read '{argument}'. A setting is written key=value, as in trainer.epochs=3."
    )


def sweep(arguments: Sequence[str], multirun: bool) -> list[list[str]]:
    """Return the overrides of each job."""
    jobs: list[list[str]] = [[]]
    for override in map(parse, arguments):
        key = override.get_key_element()
        if not override.is_sweep_override():
            jobs = [[*job, str(override.input_line)] for job in jobs]
        elif multirun and override.is_discrete_sweep():
            jobs = [
                [*job, f"{key}={value}"]
                for job in jobs
                for value in override.sweep_string_iterator()
            ]
        else:
            value = str(override.input_line).partition("=")[2]
            raise ReprotrainError(
                f"'{override.input_line}' lists several values. Add --multirun to run each, "
                f"""write a list as '{key}=[{value}]', or quote text as "{key}='{value}'"."""
            )
    return jobs


def compose(arguments: Sequence[str], folders: Sequence[Path] = (), name: str | None = None) -> Job:
    """Compose twice: to learn which trainer is meant, then on top of that trainer's defaults."""
    choices, values = _sorted_out([parse(argument) for argument in arguments], folders)
    if name is not None:  # a whole config of the user's own, merged last
        choices.append(f"+{_as_group(name, folders)}")
    with _hydra(folders):
        outline = _compose({}, choices, folders)
        target = next(
            (str(o.value()) for o in values if o.key_or_group == "_target_"),
            outline.get("_target_"),
        )
        if target is None:
            for override in values:
                _refuse_a_mistyped_group(override.key_or_group)
            recipes = ", ".join(options("recipe", folders))
            raise ReprotrainError(
                f"Name a recipe, as in +recipe=nmt_brnn. There are: {recipes}. See --help."
            )
        _check_fit(outline, target)
        target, schema_name = _for_the_model(outline, target)
        data = outline.get("data", {})
        own_files = data.get("train") or any(o.key_or_group == "data.train" for o in values)
        if own_files and "_recipe_of_data_" in outline and "name" not in data:
            choices.append("data=files")  # the synthetic corpus's small model would not suit them
        elif "_kind_of_model_" in outline:
            choices += _data_alone(outline["_data_"])
        defaults = _find(schema_name)() if schema_name else _default_config(target)
        schema = to_plain(defaults)
        lines = [_checked_line(o, schema) for o in values if o.key_or_group != "_target_"]
        tree = _compose(schema, [*choices, *lines], folders, resolve=True)
    settings = {key: value for key, value in tree.items() if key[0] != "_"}
    return Job(target, with_changes(defaults, settings))


def _sorted_out(
    overrides: list[Override], folders: Sequence[Path]
) -> tuple[list[str], list[Override]]:
    """Separate choices of a group's option from settings."""
    choices, values = [], []
    for override in overrides:
        key, value = override.key_or_group, override.value()
        if key.startswith(("hydra.", "hydra/")) and key != "hydra.searchpath":
            log.warning(f"{key} has no effect: a run's files all go to run.dir.")
        elif key == "hydra.searchpath":
            raise ReprotrainError("Name a folder of configs with --config-dir.")
        elif (known := options(key, folders)) and not isinstance(value, dict):
            if value is not None and str(value) not in known:
                raise ReprotrainError(
                    f"There is no {key} called '{value}'. {suggestion(str(value), known)}"
                )
            own = key in _OWN_GROUPS  # listed in config.yaml, where Hydra would refuse a "+"
            choices.append(f"{key}={value or 'null'}" if own else str(override.input_line))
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
    if "." not in key and (group := nearest(key, _OWN_GROUPS, 0.8)):
        raise ReprotrainError(f"There is no setting '{key}'. Did you mean '{group}'?")


def _check_fit(outline: dict[str, Any], target: str) -> None:
    for group in ("data", "model"):
        recipe = outline.get(f"_recipe_of_{group}_")
        if recipe and target.startswith(_RECIPES) and target.split(".")[2] != recipe:
            raise ReprotrainError(
                f"That choice of {group} belongs to +recipe={recipe}, not {target.split('.')[2]}."
            )


def _for_the_model(outline: dict[str, Any], target: str) -> tuple[str, str | None]:
    """The trainer and the config class. A kind of model may have others than its recipe."""
    kind, schema = outline.get("_kind_of_model_"), outline.get("_schema_")
    own, is_ours = outline.get("_for_models_", {}).get(kind), target.startswith(_RECIPES)
    if kind is not None and own is None and is_ours:
        raise ReprotrainError(
            f"model={kind} is for the recipes textcat, tagger, ranker and transformer_lm."
        )
    if own is None:
        return target, schema
    has_our_schema = is_ours or (schema or "").startswith(_RECIPES)
    return own["_target_"] if is_ours else target, own["_schema_"] if has_our_schema else schema


def _data_alone(choice: str | None) -> list[str]:
    """Our choices of data also size and train the recipe's own model. Leave that out."""
    if not (file := CONFIGS / "data" / f"{choice}.yaml").exists():
        return []
    kept = {k: v for k, v in yaml.safe_load(file.read_bytes()).items() if k in _ABOUT_THE_DATA}
    ConfigStore.instance().store("_alone_", kept, "data", "_global_")
    return ["data=_alone_"]


def _as_group(name: str, folders: Sequence[Path]) -> str:
    name = name.removesuffix(".yaml")
    file = next((f for folder in folders if (f := folder / f"{name}.yaml").exists()), None)
    if file is None:
        raise ReprotrainError(f"Found no {name}.yaml. Name its folder with --config-dir.")
    try:
        ConfigStore.instance().store(name, OmegaConf.load(file), "_primary_", "_global_")
    except yaml.YAMLError as error:
        raise ReprotrainError(f"{file} is not valid YAML: {error}") from None
    return f"_primary_={name}"


@contextlib.contextmanager
def _hydra(folders: Sequence[Path]) -> Iterator[None]:
    for folder in folders:
        if not folder.is_dir():
            raise ReprotrainError(f"There is no config folder {folder}.")
        sys.path += [p for p in (str(folder), str(folder.parent), os.getcwd()) if p not in sys.path]
    try:
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ReprotrainError(
            str(error).partition("\nConfig search path")[0].strip() or repr(error.__cause__)
        ) from None


def _compose(
    schema: dict[str, Any], lines: list[str], folders: Sequence[Path], resolve: bool = False
) -> dict[str, Any]:
    ConfigStore.instance().store("schema", schema)
    paths = ",".join(
        QuotedString(f"file://{folder}", Quote.single).with_quotes()
        for folder in (*folders, LATER_CONFIGS)
    )
    overrides = [*lines, f"hydra.searchpath=[{paths}]"]
    composed = hydra.compose("config", overrides, return_hydra_config=True)
    with open_dict(composed):
        composed["_data_"] = composed.pop("hydra").runtime.choices.get("data")
    return OmegaConf.to_container(composed, resolve=resolve, throw_on_missing=resolve)  # type: ignore[return-value]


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
