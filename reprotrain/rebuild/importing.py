"""This module finds a stored run's classes again, in a module that may be a script.

Importing a script runs it, and a script that trains at its top level would then train, in the
middle of `load`. So the import is ended where it would begin to.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import ReprotrainError
from ..storage.manifest import Address, Blueprint
from .provenance import distributions

_importing: list[str] = []  # a global, since the script's own calls are what must find out


class ScriptWouldTrain(BaseException):
    """Ends the import. It is no `Exception`, so that the script does not catch it."""


def stop_if_only_importing(blueprint: Blueprint | None = None) -> None:
    """End the import under way. With a blueprint, only that of the script which it names."""
    if _importing and (blueprint is None or name_of(blueprint["class"]) in _importing):
        raise ScriptWouldTrain


def address_of(cls: type) -> Address:
    module = sys.modules.get(cls.__module__)
    file, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
    is_ours = cls.__module__.startswith("reprotrain.")
    return Address(
        module=spec.name if spec else cls.__module__,
        name=cls.__qualname__,
        file=os.path.abspath(file) if file and not is_ours else None,
    )


def classes_of(blueprint: Blueprint) -> tuple[Any, Any]:
    """Import a run's trainer class and its config's. A folder can have nothing else called."""
    trainer = _class_at(blueprint["class"], "reprotrain.trainer")
    return trainer, _class_at(blueprint["config_class"], "reprotrain.config")


def imported_module(address: Address) -> ModuleType | None:
    running, file = sys.modules["__main__"], address["file"]
    is_running = file is not None and os.path.abspath(getattr(running, "__file__", "")) == file
    # While `CopiedModules` are in use, they stand for the running script too.
    if is_running and name_of(address) not in getattr(sys.meta_path[0], "copies", ()):
        return running
    return sys.modules.get(name_of(address))


def _class_at(address: Address, home_of_the_base: str) -> Any:
    where = f"{address['name']} from {address['file'] or address['module']}"
    try:
        module = imported_module(address) or _import(address)
        found = functools.reduce(getattr, address["name"].split("."), module)
    except (ImportError, AttributeError) as error:
        cure = "Put its module on PYTHONPATH; or add --trust-code, to run the folder's copy"
        if isinstance(error, AttributeError):  # the import ends where the script would train
            cure = "Define it at its module's top level, before any training"
        raise ReprotrainError(
            f"Cannot import the class {where} ({error}). {cure}; or, from Python, pass "
            "factory=<a function that returns the trainer>."
        ) from None
    bases = found.__mro__ if isinstance(found, type) else ()
    if not any(base.__module__ == home_of_the_base for base in bases):
        raise ReprotrainError(f"The run names {where}, which is no Trainer or Config class.")
    return found


def name_of(address: Address) -> str:
    name, file = address["module"], address["file"]
    return Path(file).stem if name == "__main__" and file else name


def _import(address: Address) -> Any:
    name, file = name_of(address), address["file"]
    if file is not None and name.partition(".")[0] not in distributions():
        folder = Path(file).parent.parent if Path(file).name == "__init__.py" else Path(file).parent
        for _ in range(name.count(".")):  # up to the folder that holds the outermost package
            folder = folder.parent
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # and it stays, for the imports inside its functions
    _importing.append(name)
    try:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            raise ImportError(f"no module named '{name}'")
        if name not in sys.modules:  # else its package has imported it
            sys.modules[name] = importlib.util.module_from_spec(spec)
            with contextlib.suppress(ScriptWouldTrain):
                spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]
    except BaseException:
        sys.modules.pop(name, None)
        raise
    finally:
        _importing.pop()
