"""Code that a folder names runs only if it is trusted.

To load a model is to import its class, and so to run a script that a stranger may have written.
Code is trusted if it is installed, or already imported, or the caller says so. So is that of the
user's own runs: as Jupyter does for a notebook, each run leaves a hash in the user's cache.
"""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..storage.differences import listed
from ..storage.folder import RunFolder
from ..storage.manifest import Address, Blueprint
from .importing import imported_module, name_of
from .provenance import distributions
from .source_copy import copies_of


class Untrusted(ReprotrainError):
    def __init__(self, code: list[Any]) -> None:
        here = [each for each in code if not os.path.isabs(each) or os.path.exists(each)] or code
        super().__init__(
            f"This would run code that none of your own runs has recorded:\n{listed(here)}\n"
            "Read it. If you trust it, add --trust-code or, in Python, trust_code=True."
        )


def remember(blueprint: Blueprint, config: Mapping[str, Any]) -> None:
    """Note that a run's code is this user's. If that fails, they are asked when they load it."""
    if blueprint.get("sources") or _remote_code(config):
        with contextlib.suppress(OSError, RuntimeError):  # a container may have no home
            (mark := _mark(blueprint, config)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_own(blueprint: Blueprint, config: Mapping[str, Any]) -> bool:
    """Tell whether one of this user's runs had these very files, with the classes among them."""
    files = {(name, each["file"]) for name, each in blueprint.get("sources", {}).items()}
    if all((name_of(a), a["file"]) in files or _is_at_hand(a) for a in _addresses(blueprint)):
        with contextlib.suppress(OSError, RuntimeError):
            return _mark(blueprint, config).stat().st_uid == os.getuid()  # a cache may be shared
    return False


def untrusted(blueprint: Blueprint, config: Mapping[str, Any], factory: object) -> list[str]:
    """List what building the trainer would run, though it is neither installed nor imported."""
    addresses = [] if factory else _addresses(blueprint)
    files = (each["file"] or each["module"] for each in addresses if not _is_at_hand(each))
    remote = (f"the code that {name}.trust_remote_code allows" for name in _remote_code(config))
    return [*dict.fromkeys(files), *remote]


def check_trusted(folder: RunFolder, factory: object, trust_code: bool) -> None:
    """Refuse a run whose class may not be imported. If its script is gone, trust runs the copy."""
    manifest = folder.existing_manifest()
    is_trusted = trust_code or is_own(manifest.trainer, manifest.config)
    if not is_trusted and (asks := untrusted(manifest.trainer, manifest.config, factory)):
        raise Untrusted([*copies_of(folder).files(), *asks])
    if trust_code and not os.path.exists(manifest.trainer["class"]["file"] or "/"):
        sys.dont_write_bytecode = True  # into the run's folder
        sys.path.append(str(folder.source))


def _addresses(blueprint: Blueprint) -> list[Address]:
    return [blueprint["class"], blueprint["config_class"]]


def _is_at_hand(address: Address) -> bool:
    package = address["module"].partition(".")[0]
    if package == "reprotrain":
        return True
    if (module := imported_module(address)) is None:
        return package in distributions() and package not in sys.stdlib_module_names
    # A process that is started afresh would import the file, if it found no other of that name.
    file = address["file"]
    return not (file and os.path.exists(file)) or file == getattr(module, "__file__", None)


def _remote_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Find the sections of a config that let `transformers` run a model's own code."""
    sections = {name: each for name, each in config.items() if isinstance(each, dict)}
    return {name: each for name, each in sections.items() if each.get("trust_remote_code")}


def _mark(blueprint: Blueprint, config: Mapping[str, Any]) -> Path:
    code = json.dumps([blueprint.get("sources"), _remote_code(config)], sort_keys=True)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "reprotrain")
    cache = Path(os.environ.get("REPROTRAIN_CACHE") or usual).expanduser()
    return cache / "trusted" / hashlib.sha256(code.encode()).hexdigest()
