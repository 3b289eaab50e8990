"""This module builds a trainer again: in this process, in another, or from a stored run.

A pickled trainer would run whatever a file says, and carry along what training did to it. So we
repeat its creation instead: the same class, with the same arguments and attributes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..config import Config
from ..credentials import HIDDEN, without_secrets
from ..errors import ReprotrainError
from ..program.user_calls import TrainerProtocol
from ..settings import to_plain, with_changes
from ..storage.manifest import Blueprint
from .blueprint import values_in
from .importing import classes_of
from .origin import changed_since, origin_of, plain_attributes

Factory = Callable[[], TrainerProtocol]


def reconfigure(trainer: TrainerProtocol, config: Config) -> None:
    """Replace a trainer's config, which is read-only to its own code. No state may exist yet."""
    vars(trainer)["config"] = config


def factory_of(trainer: TrainerProtocol) -> Factory:
    """Return a function, fit for cloudpickle, that repeats the trainer's creation."""
    cls, origin = type(trainer), origin_of(trainer)
    attributes = origin.attributes
    if attributes is None:  # only those set after the constructor, which sets the rest
        fresh = cls(*origin.args, **origin.kwargs)
        attributes = changed_since(plain_attributes(fresh), plain_attributes(trainer))
    return functools.partial(create, cls, origin.args, origin.kwargs, trainer.config, attributes)


def rebuild(
    blueprint: Blueprint,
    stored_config: Mapping[str, Any],
    factory: Factory | None,
    needs_data: bool = True,
) -> TrainerProtocol:
    """Build a stored run's trainer, with its stored config. A secret's place has its default."""
    if factory is not None:
        trainer = factory()
        if origin_of(trainer).attributes is not None:  # it has trained, and is not ours to change
            trainer = factory_of(trainer)()
        reconfigure(trainer, _with_stored(trainer.config, stored_config))
        return trainer
    cls, config_class = classes_of(blueprint)
    if blueprint["arguments"] is None or (needs_data and blueprint.get("left_out")):
        raise needs_a_factory(blueprint)
    config = _with_stored(config_class(), stored_config)
    args, kwargs, attributes = values_in(blueprint)
    return create(cls, args, kwargs, config, attributes)


def needs_a_factory(blueprint: Blueprint) -> ReprotrainError:
    data = ", ".join(blueprint.get("left_out", ()))
    given = f"data, which no run folder holds ({data})" if data else "what no checkpoint can hold"
    return ReprotrainError(
        f"{blueprint['class']['name']} was given {given}. From Python, pass "
        "factory=<a function that returns the trainer>; or move the arguments into its config."
    )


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


def _with_stored(config: Config, stored: Mapping[str, Any]) -> Config:
    return with_changes(config, _with_secrets(stored, to_plain(config)))


def _with_secrets(stored: Any, own: Any) -> Any:
    """Fill in what stored settings have hidden, where a config of the program's own has it."""
    if isinstance(stored, dict) and isinstance(own, dict):
        return {key: _with_secrets(each, own.get(key, each)) for key, each in stored.items()}
    return own if HIDDEN in str(stored) and stored in (HIDDEN, without_secrets(own)) else stored
