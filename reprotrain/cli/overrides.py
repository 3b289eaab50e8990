"""This module reads and writes a command's arguments in Hydra's grammar."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from ..errors import ReprotrainError
from ..installation import CONFIGS

OWN_GROUPS = ("data", "model", "recipe", "experiment", "preset")  # in config.yaml's order
_PATH_KEYS = re.compile(
    r"[+]*(run\.dir|trainer\.init_from|data\.(train|valid|test|documents|queries|first_stage)|vocabulary\.file)"
)


def options(group: str, folders: Sequence[Path] = ()) -> dict[str, Path]:
    roots = [CONFIGS, *folders]
    return {file.stem: file for root in roots for file in sorted((root / group).glob("*.yaml"))}


def parse(argument: str) -> Override:
    """Parse one override. A value that Hydra's grammar rejects, a path say, is taken as text."""
    key, equals, value = argument.partition("=")
    is_plain_path = _PATH_KEYS.fullmatch(key) and not re.search(r"""^['"]|^null$|,|\$\{""", value)
    attempts = [] if is_plain_path else [argument]
    if equals or is_plain_path:
        attempts.append(f"{key}={quoted(value)}")
    for attempt in attempts:
        with contextlib.suppress(HydraException):
            return OverridesParser.create().parse_override(attempt)
    raise ReprotrainError(
        f"Cannot read '{argument}'. A setting is written key=value, as in trainer.epochs=3."
    )


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_typed(value: Any) -> str:
    """Write a value so that Hydra reads it back."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{as_typed(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_typed, value)) + "]"
    if isinstance(value, str | Path):
        return quoted(str(value))
    return "null" if value is None else str(value).lower()


def of_one_job(arguments: Sequence[str]) -> list[str]:
    overrides = [parse(argument) for argument in arguments]
    for override in overrides:
        if override.is_sweep_override():
            key, _, value = str(override.input_line).partition("=")
            raise ReprotrainError(
                f"'{override.input_line}' lists several values. Add --multirun to run each, "
                f"""write a list as '{key}=[{value}]', or quote text as "{key}='{value}'"."""
            )
    return [str(override.input_line) for override in overrides]


def without_glob(override: Override, folders: Sequence[Path]) -> Override:
    """Replace a glob by the options that it matches."""
    if not isinstance(glob := override.value(), Glob):
        return override
    if not (names := glob.filter(sorted(options(override.key_or_group, folders)))):
        raise ReprotrainError(f"'{override.input_line}' matches no option of a config group.")
    return parse(f"{override.get_key_element()}={','.join(names)}")


def grid(overrides: Sequence[Override]) -> list[list[str]]:
    """Return the overrides of each combination of swept values."""
    choices = [
        [f"{each.get_key_element()}={value}" for value in each.sweep_string_iterator()]
        if each.is_sweep_override()
        else [str(each.input_line)]
        for each in overrides
    ]
    return [list(lines) for lines in itertools.product(*choices)]
