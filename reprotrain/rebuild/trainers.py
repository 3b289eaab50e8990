"""This module builds a trainer again: in this process, in another, or from a stored run.

A pickled trainer would run whatever a file says, and carry along what training did to it. So we
repeat its creation instead: the same class, with the same arguments and attributes.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from ..config import Config
from ..errors import ReprotrainError
from ..program.user_calls import Scope, TrainerProtocol, overrides, scope_of
from ..settings import to_plain, with_changes
from ..storage.encoding import decode, encode
from ..storage.manifest import Blueprint
from .importing import address_of, class_at
from .origin import Origin, changed_since, origin_of, plain_attributes

Factory = Callable[[], TrainerProtocol]
_OMEGACONF = "_omegaconf_"  # marks an argument that was one of its containers


def reconfigure(trainer: TrainerProtocol, config: Config) -> None:
    """Replace a trainer's config, which is read-only to its own code. No state may exist yet."""
    vars(trainer)["config"] = config


def untrained_copy(trainer: TrainerProtocol) -> TrainerProtocol:
    """Return a trainer like this one, untrained, that shares no declared state with it.

    A past state needs a trainer of its own, since users keep their registered objects on `self`.
    The constructor is not called again, as it may be slow or have effects.
    """
    clone, scope, origin = object.__new__(type(trainer)), scope_of(trainer), origin_of(trainer)
    copies: dict[int, Any] = {id(trainer): clone}
    registry = scope.registry.untrained_copy(copies)
    registered = registry.target_ids()
    for name, value in vars(trainer).items():
        value = copies.get(id(value), value)
        if isinstance(value, types.MethodType) and value.__self__ is trainer:
            value = types.MethodType(value.__func__, clone)
        # Lists that hooks append to are the copy's own, so a replay adds nothing to the user's.
        is_collector = type(value) in (list, dict, set) and id(value) not in registered
        vars(clone)[name] = copy.copy(value) if is_collector else value
    vars(clone).update(
        _reprotrain_scope=Scope(
            registry=registry,
            assets=scope.assets,
            device=scope.device,
            ignored=scope.ignored,
            inputs=scope.inputs,
            original=scope.original or scope,
        ),
        _reprotrain_origin=Origin(origin.args, origin.kwargs, origin.attributes or {}),
    )
    return clone


def factory_of(trainer: TrainerProtocol) -> Factory:
    """Return a function, fit for cloudpickle, that repeats the trainer's creation."""
    cls, origin = type(trainer), origin_of(trainer)
    attributes = origin.attributes
    if attributes is None:  # only those set after the constructor, which sets the rest
        fresh = cls(*origin.args, **origin.kwargs)
        attributes = changed_since(plain_attributes(fresh), plain_attributes(trainer))
    return functools.partial(create, cls, origin.args, origin.kwargs, trainer.config, attributes)


def header_of(trainer: TrainerProtocol) -> dict[str, Any]:
    """Return what a checkpoint holds besides the state, so that `load` needs nothing else."""
    return {"config": to_plain(trainer.config), "trainer": blueprint_of(trainer)}


def blueprint_of(trainer: TrainerProtocol) -> Blueprint:
    origin = origin_of(trainer)
    args, kwargs = (origin.args, origin.kwargs) if overrides(trainer, "__init__") else ((), {})
    arguments = [[*map(_without_config, args)], {k: _without_config(v) for k, v in kwargs.items()}]
    attributes = {name: v for name, v in (origin.attributes or {}).items() if _is_storable(v)}
    return {
        "class": address_of(type(trainer)),
        "config_class": address_of(type(trainer.config)),
        "arguments": encode(arguments, "", {}) if _is_storable(arguments) else None,
        "attributes": encode(attributes, "", {}),
    }


def rebuild(
    blueprint: Blueprint, stored_config: Mapping[str, Any], factory: Factory | None
) -> TrainerProtocol:
    """Build a stored run's trainer, with its stored config."""
    if factory is not None:
        trainer = factory()
        reconfigure(trainer, with_changes(trainer.config, stored_config))
        return trainer
    cls = class_at(blueprint["class"])
    if blueprint["arguments"] is None:
        raise ReprotrainError(
            f"{cls.__name__} was created with arguments that a checkpoint cannot hold. "
            "From Python, pass factory=<a function that returns the trainer>; "
            "or move the arguments into its config."
        )
    config = with_changes(class_at(blueprint["config_class"])(), stored_config)
    args, kwargs = decode(blueprint["arguments"], {})
    args, kwargs = [*map(_as_given, args)], {k: _as_given(v) for k, v in kwargs.items()}
    return create(cls, args, kwargs, config, decode(blueprint["attributes"], {}))


def create(
    cls: Any, args: Any, kwargs: Any, config: Config, attributes: Mapping[str, Any]
) -> TrainerProtocol:
    """Construct a trainer. Its constructor sees `config`, whatever its arguments would give."""
    trainer: TrainerProtocol = cls.__new__(cls, *args, **kwargs)
    origin_of(trainer).imposed = config
    cls.__init__(trainer, *args, **kwargs)
    # Only what differs is set, or a class's attribute would become the instance's: another program.
    vars(trainer).update(changed_since(plain_attributes(trainer), attributes))
    reconfigure(trainer, config)
    return trainer


def _without_config(value: Any) -> Any:
    """Turn a config, or a section of one, into a dict. `Trainer` takes that in its place."""
    if type(value).__module__.startswith("omegaconf."):
        with contextlib.suppress(Exception):  # one with a missing value is not stored
            return {_OMEGACONF: to_plain(value)}
    is_config = isinstance(value, Config) or type(value).__module__ == Config.__module__
    return to_plain(value) if is_config else value


def _as_given(value: Any) -> Any:
    if not (isinstance(value, dict) and value.keys() == {_OMEGACONF}):
        return value
    from omegaconf import OmegaConf

    return OmegaConf.create(value[_OMEGACONF])


def _is_storable(value: Any) -> bool:
    """Tell whether JSON alone can hold a value."""
    tensors: dict[str, Any] = {}
    try:
        encode(value, "", tensors)
    except ReprotrainError:
        return False
    return not tensors
