"""How another process, or a later one, builds the same trainer."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config import Config
from ..errors import ReprotrainError
from ..parts.encoding import decode, encode
from ..settings import changed, to_plain
from ..storage.identity import ADDED_SETTINGS

if TYPE_CHECKING:
    from ..trainer import Trainer

Factory = Callable[[], "Trainer"]
importing = False  # a user's script is being imported for its classes, and must not train


class ScriptWouldTrain(BaseException):
    """Ends the import of a script that trains at its top level."""


def factory_of(trainer: "Trainer") -> Factory:
    """Return a function, fit for cloudpickle, that repeats the trainer's creation."""
    context = trainer._context
    attributes = context.attributes if context.left_as is not None else _own_attributes(trainer)
    return functools.partial(_create, type(trainer), context.arguments, trainer.config, attributes)


def _own_attributes(trainer: "Trainer") -> dict[str, Any]:
    """The attributes that were set after the constructor: it will set the others again."""
    from .context import plain_attributes

    args, kwargs = trainer._context.arguments
    fresh = plain_attributes(type(trainer)(*args, **kwargs))
    return {
        k: v for k, v in plain_attributes(trainer).items() if repr(fresh.get(k, ...)) != repr(v)
    }


def _create(
    cls: type["Trainer"], arguments: Any, config: Config, attributes: Mapping[str, Any]
) -> "Trainer":
    trainer = cls(*arguments[0], **arguments[1])
    vars(trainer).update(attributes, config=config)
    return trainer


def describe(trainer: "Trainer") -> dict[str, Any]:
    """The JSON form, which each checkpoint holds."""
    from .context import overrides

    args, kwargs = trainer._context.arguments if overrides(trainer, "__init__") else ((), {})
    plain = [[_unconfigured(a) for a in args], {k: _unconfigured(v) for k, v in kwargs.items()}]
    attributes = {name: _storable([value]) for name, value in trainer._context.attributes.items()}
    return {
        "class": _address(type(trainer)),
        "config_class": _address(type(trainer.config)),
        "arguments": _storable(plain),
        "attributes": {name: tree[0] for name, tree in attributes.items() if tree is not None},
    }


def rebuild(
    blueprint: Mapping[str, Any], config: Mapping[str, Any], factory: Factory | None
) -> "Trainer":
    """Build a stored run's trainer, with its stored config."""
    config = ADDED_SETTINGS | dict(config)
    if factory is not None:
        trainer = factory()
        vars(trainer)["config"] = changed(trainer.config, config)
        return trainer
    cls = _find(blueprint["class"])
    if blueprint["arguments"] is None:
        raise ReprotrainError(
            f"{cls.__name__} was created with arguments that a checkpoint cannot hold. "
            "From Python, pass "
            "factory=<a function that returns the trainer>; or move the arguments into its config."
        )
    settings = changed(_find(blueprint["config_class"])(), config)
    arguments = decode(blueprint["arguments"], {})
    return _create(cls, arguments, settings, decode(blueprint["attributes"], {}))


def _unconfigured(value: Any) -> Any:
    return (
        to_plain(value)
        if type(value).__module__ == Config.__module__ or isinstance(value, Config)
        else value
    )


def _storable(value: Any) -> Any:
    tensors: dict[str, Any] = {}
    try:
        tree = encode(value, "", tensors)
    except ReprotrainError:
        return None
    return None if tensors else tree


def _address(cls: type) -> dict[str, Any]:
    module = sys.modules.get(cls.__module__)
    file, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
    own = cls.__module__.startswith("reprotrain.")
    return {
        "module": spec.name if spec else cls.__module__,
        "name": cls.__qualname__,
        "file": os.path.abspath(file) if file and not own else None,
    }


def _find(address: Mapping[str, Any]) -> Any:
    try:
        return functools.reduce(getattr, address["name"].split("."), _module(address))
    except (ImportError, AttributeError) as error:
        raise ReprotrainError(
            f"Cannot import the class {address['name']} from "
            f"{address['file'] or address['module']} ({error}). "
            "Put its module on PYTHONPATH or, from Python, "
            "pass factory=<a function that returns the trainer>."
        ) from None


def _module(address: Mapping[str, Any]) -> Any:
    name, file = address["module"], address["file"]
    if file is not None:
        running = sys.modules["__main__"]
        if os.path.abspath(getattr(running, "__file__", "")) == file:
            return running
        name = Path(file).stem if name == "__main__" else name
        depth = name.count(".") + (Path(file).name == "__init__.py")
        if (root := str(Path(file).parents[depth])) not in sys.path:
            sys.path.append(root)
    return sys.modules.get(name) or import_for_classes(name)


def import_for_classes(name: str) -> Any:
    """Import a module, which may be a script. It is stopped where it would start to train."""
    global importing
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        raise ImportError(f"no module named '{name}'")
    if name in sys.modules:
        return sys.modules[name]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    importing = True
    try:
        spec.loader.exec_module(module)
    except ScriptWouldTrain:
        pass
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        importing = False
    return module
