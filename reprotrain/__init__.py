"""PyTorch training that gives the same bits, every time."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Interrupted, ReprotrainError
from .installation import VERSION

if TYPE_CHECKING:
    from .config import Config
    from .run.epoch import Epoch
    from .tools.diff import diff
    from .tools.export import export
    from .tools.fork.api import fork
    from .tools.listing import list_runs
    from .tools.load import load
    from .tools.replay import replay
    from .tools.report import report
    from .tools.reproduce import reproduce
    from .tools.verify.api import assert_reproducible, verify
    from .trainer import Trainer
    from .training.moving import to_device
    from .training.stream import Lanes
    from .training.whole_batch import WholeBatch
    from .transfers import on_host

__version__ = VERSION
__all__ = [
    "Config",
    "Epoch",
    "Interrupted",
    "Lanes",
    "ReprotrainError",
    "Trainer",
    "WholeBatch",
    "assert_reproducible",
    "diff",
    "export",
    "fork",
    "list_runs",
    "load",
    "on_host",
    "replay",
    "report",
    "reproduce",
    "to_device",
    "verify",
]

# Imported on first use, so that `--help` and `inspect` do not wait for torch.
_HOMES = {
    "Config": "config",
    "Epoch": "run.epoch",
    "Lanes": "training.stream",
    "Trainer": "trainer",
    "WholeBatch": "training.whole_batch",
    "assert_reproducible": "tools.verify.api",
    "diff": "tools.diff",
    "export": "tools.export",
    "fork": "tools.fork.api",
    "list_runs": "tools.listing",
    "load": "tools.load",
    "replay": "tools.replay",
    "report": "tools.report",
    "reproduce": "tools.reproduce",
    "on_host": "transfers",
    "to_device": "training.moving",
    "verify": "tools.verify.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reprotrain' has no attribute '{name}'")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
