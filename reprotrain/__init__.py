"""PyTorch training that gives the same bits, every time."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Interrupted, ReprotrainError
from .installation import VERSION

if TYPE_CHECKING:
    from .commands.diff import diff as diff
    from .commands.export import export as export
    from .commands.fork.api import fork as fork
    from .commands.listing import list_runs as list_runs
    from .commands.load import load as load
    from .commands.replay import replay as replay
    from .commands.report import report as report
    from .commands.reproduce import reproduce as reproduce
    from .commands.verify.api import assert_reproducible as assert_reproducible
    from .commands.verify.api import verify as verify
    from .config import Config as Config
    from .data.rollouts import Rollouts as Rollouts
    from .data.stream import Lanes as Lanes
    from .data.to_device import to_device as to_device
    from .gpu.transfers import on_host as on_host
    from .losses.whole_batch import WholeBatch as WholeBatch
    from .program.replay_buffer import ReplayBuffer as ReplayBuffer
    from .run.epoch import Epoch as Epoch
    from .trainer import Trainer as Trainer

__version__ = VERSION

# Imported on first use, so that `--help` and `inspect` do not wait for torch.
_HOMES = {
    "Config": "config",
    "Epoch": "run.epoch",
    "Lanes": "data.stream",
    "ReplayBuffer": "program.replay_buffer",
    "Rollouts": "data.rollouts",
    "Trainer": "trainer",
    "WholeBatch": "losses.whole_batch",
    "assert_reproducible": "commands.verify.api",
    "diff": "commands.diff",
    "export": "commands.export",
    "fork": "commands.fork.api",
    "list_runs": "commands.listing",
    "load": "commands.load",
    "replay": "commands.replay",
    "report": "commands.report",
    "reproduce": "commands.reproduce",
    "on_host": "gpu.transfers",
    "to_device": "data.to_device",
    "verify": "commands.verify.api",
}
__all__ = ["Interrupted", "ReprotrainError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reprotrain' has no attribute '{name}'")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
