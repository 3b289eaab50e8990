"""A blueprint is what a run stores of its trainer: the class, its arguments and its attributes.

Those are the user's values, and may be their training data or a token. A folder is sent to others,
so it keeps only what is short, or what the model needs, and no secret.
"""

import contextlib
import itertools
from collections.abc import Sized
from typing import Any

from ..config import Config
from ..errors import ReprotrainError
from ..program.user_calls import TrainerProtocol, overrides, scope_of, secrets_of
from ..settings import options_in, to_plain
from ..storage.encoding import decode, encode
from ..storage.manifest import Blueprint
from ..storage.rows import is_ignored
from .importing import address_of
from .origin import origin_of
from .source_copy import imported_sources
from .trust import remember

BRIEF = 500  # characters. A longer value is taken for data, unless the model needs it
_A_LINE = 80  # the same, for a value with as many items as a data set
_FEW_KEYS = 16
_OMEGACONF = "_omegaconf_"  # marks an argument that was one of its containers


def header_of(trainer: TrainerProtocol) -> dict[str, Any]:
    """Return what a checkpoint holds besides the state, so that `load` needs nothing else."""
    header: dict[str, Any] = {"config": stored_config(trainer), "trainer": blueprint_of(trainer)}
    remember(header["trainer"], header["config"])
    return header


def stored_config(trainer: TrainerProtocol) -> dict[str, Any]:
    return dict(secrets_of(trainer).hide(to_plain(trainer.config)))


def blueprint_of(trainer: TrainerProtocol) -> Blueprint:
    origin, sieve = origin_of(trainer), _Sieve(trainer)
    args, kwargs = (origin.args, origin.kwargs) if overrides(trainer, "__init__") else ((), {})
    names = itertools.chain(scope_of(trainer).arguments, itertools.repeat("arguments"))
    arguments = [
        [sieve.argument(each, name) for each, name in zip(args, names, strict=False)],
        {name: sieve.argument(each, name) for name, each in kwargs.items()},
    ]
    attributes = {k: v for k, v in (origin.attributes or {}).items() if sieve.keeps(v, k)}
    return {
        "class": address_of(type(trainer)),
        "config_class": address_of(type(trainer.config)),
        "arguments": encode(arguments, "", {}) if _is_storable(arguments) else None,
        "attributes": encode(secrets_of(trainer).hide(attributes), "", {}),
        "left_out": sieve.left_out,
        "sources": imported_sources(),
        "program": origin.program,
    }


def values_in(blueprint: Blueprint) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """Return the constructor's arguments and keywords, and the attributes."""
    try:
        args, kwargs = decode(blueprint["arguments"], {})
        attributes = {**decode(blueprint["attributes"], {})}
        return [*map(_as_given, args)], {k: _as_given(v) for k, v in kwargs.items()}, attributes
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ReprotrainError("The run's record of its trainer's arguments is damaged.") from None


class _Sieve:
    """Decides which of the user's values a blueprint keeps, and lists the data that it lacks."""

    def __init__(self, trainer: TrainerProtocol) -> None:
        self.trainer, self.secrets, self.left_out = trainer, secrets_of(trainer), list[str]()
        program = origin_of(trainer).program
        self.needed = program["needed"] if program else []
        sizes = [int(each.split()[0]) for each in program["data"].values()] if program else []
        self.sizes = {*sizes, sum(sizes[:2]), sum(sizes)}

    def argument(self, value: Any, name: str, is_needed: bool = False) -> Any:
        """Return an argument as it is stored. Data is emptied, which most constructors can bear."""
        value = _without_config(value)
        is_needed |= any(vars(self.trainer).get(each) is value for each in self.needed)
        if type(value) is dict and options_in(value) and not self._is_a_table(value):
            return {key: self.argument(item, key, is_needed) for key, item in value.items()}
        if not self._is_data(value, is_needed):
            return self.secrets.hide(value, name)
        self.left_out.append(name)
        return type(value)() if type(value) in (list, tuple, dict, set, str, bytes) else None

    def keeps(self, value: Any, name: str) -> bool:
        """Tell whether to store an attribute. The constructor sets again those that it has set."""
        is_later = name in origin_of(self.trainer).assigned_later
        if self._is_data(value, name in self.needed):
            self.left_out += [name] if is_later else []
            return False
        ignored = is_ignored(f"self.{name}", scope_of(self.trainer).ignored)
        return _is_storable(value) and (
            is_later or not (ignored or self.secrets.are_in(value, name))
        )

    def _is_a_table(self, value: dict[str, Any]) -> bool:
        """Tell whether a dict has an example under each key, and not options or columns."""
        texts = [each for each in value.values() if len(repr(each)) > _A_LINE]
        return len(value) > _FEW_KEYS and (len(value) in self.sizes or len(texts) > _FEW_KEYS)

    def _is_data(self, value: Any, is_needed: bool) -> bool:
        if not (isinstance(value, Sized) and _is_storable(value)):
            return False
        if len(value) in self.sizes and not isinstance(value, str):
            return len(repr(value)) > _A_LINE
        return not is_needed and len(repr(value)) > BRIEF


def _without_config(value: Any) -> Any:
    """Turn a config, or a section of one, into a dict. `Trainer` takes that in its place."""
    if type(value).__module__.startswith("omegaconf."):
        with contextlib.suppress(Exception):  # one with a missing value is not stored
            return {_OMEGACONF: to_plain(value)}
    is_config = isinstance(value, Config) or type(value).__module__ == Config.__module__
    return to_plain(value) if is_config else value


def _as_given(value: Any) -> Any:
    if type(value) is not dict:
        return value
    if value.keys() != {_OMEGACONF}:
        return {key: _as_given(item) for key, item in value.items()}
    from omegaconf import OmegaConf

    return OmegaConf.create(value[_OMEGACONF])


def _is_storable(value: Any) -> bool:
    """Tell whether JSON alone can hold a value."""
    tensors: dict[str, Any] = {}
    try:
        encode(value, "", tensors)
    except (ReprotrainError, RecursionError):
        return False
    return not tensors
