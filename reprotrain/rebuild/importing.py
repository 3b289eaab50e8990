"""This module finds a stored run's classes again, in a module that may be a script.

Importing a script runs it, and a script that trains at its top level would then train, in the
middle of `load`. So the import is ended where it would begin to.
"""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..storage.manifest import Address

_importing = False  # a global, since the script's own calls are what must find out


class ScriptWouldTrain(BaseException):
    """Ends the import. It is no `Exception`, so that the script does not catch it."""


def stop_if_only_importing() -> None:
    if _importing:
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


def class_at(address: Address) -> Any:
    try:
        return functools.reduce(getattr, address["name"].split("."), _module_at(address))
    except (ImportError, AttributeError) as error:
        raise ReprotrainError(
            f"Cannot import the class {address['name']} from "
            f"{address['file'] or address['module']} ({error}). Put its module on PYTHONPATH or, "
            "from Python, pass factory=<a function that returns the trainer>."
        ) from None


def _module_at(address: Address) -> Any:
    name, file = address["module"], address["file"]
    if file is not None:
        running = sys.modules["__main__"]
        if os.path.abspath(getattr(running, "__file__", "")) == file:
            return running
        name = Path(file).stem if name == "__main__" else name
        folder = Path(file).parent.parent if Path(file).name == "__init__.py" else Path(file).parent
        for _ in range(name.count(".")):  # up to the folder that holds the outermost package
            folder = folder.parent
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # and it stays, for the imports inside its functions
    return sys.modules.get(name) or _import_for_classes(name)


def _import_for_classes(name: str) -> Any:
    global _importing
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        raise ImportError(f"no module named '{name}'")
    if name in sys.modules:  # its package has imported it
        return sys.modules[name]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    _importing = True
    try:
        spec.loader.exec_module(module)
    except ScriptWouldTrain:
        pass
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _importing = False
    return module
