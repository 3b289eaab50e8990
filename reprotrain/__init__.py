"""PyTorch training that gives the same bits, every time."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import Interrupted, ReprotrainError

if TYPE_CHECKING:
    from .config import Config
    from .epoch import Epoch
    from .parts.moving import to_device
    from .tools.compare import diff
    from .tools.page import report
    from .tools.replaying import replay
    from .tools.stored import export, load
    from .trainer import Trainer
    from .verifying.api import assert_reproducible, verify

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Epoch",
    "Interrupted",
    "ReprotrainError",
    "Trainer",
    "assert_reproducible",
    "diff",
    "export",
    "load",
    "replay",
    "report",
    "to_device",
    "verify",
]

# Imported on first use, so that `--help` and `inspect` do not wait for torch.
_HOMES = {
    "Config": "config",
    "Epoch": "epoch",
    "Trainer": "trainer",
    "assert_reproducible": "verifying.api",
    "diff": "tools.compare",
    "export": "tools.stored",
    "load": "tools.stored",
    "replay": "tools.replaying",
    "report": "tools.page",
    "to_device": "parts.moving",
    "verify": "verifying.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reprotrain' has no attribute '{name}'")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def _part_folder(name: str) -> Path:
    """`conf` and `recipes` lie inside this package once installed, and beside it in a checkout."""
    here = Path(__file__).parent
    return here / name if (here / name / "__init__.py").exists() else here.parent / name


class _CheckoutFinder:
    """Finds the two in a checkout, which comes first for a command typed in its root."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("reprotrain.conf", "reprotrain.recipes"):
            return None
        return spec_from_file_location(name, _part_folder(name.split(".")[1]) / "__init__.py")


if _part_folder("conf").parent != Path(__file__).parent:
    sys.meta_path.insert(0, _CheckoutFinder)
