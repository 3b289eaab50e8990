"""Whether a program may be spread over processes and workers.

Each of them has its own copy of what is not declared. If a step changes and reads such a thing, as
a loss that counts its calls does, the bits follow the number of processes.
"""

import sys
from typing import NamedTuple

from ..config import Config
from ..errors import ReprotrainError
from ..log import log
from ..training.data import Data
from ..training.state import State
from ..training.witness import hidden_state

_CURE = "Register that, with a merge, or draw from torch's global generator."


class Spread(NamedTuple):
    procs: int
    workers: int


def usable_workers(config: Config) -> int:
    """Workers are forks, and macOS ends a fork that touches its libraries. They change no bit."""
    if config.run.workers and sys.platform != "linux":
        log.info("run.workers needs Linux, so the batches are loaded in the training process.")
        return 0
    return config.run.workers


def safe_spread(state: State, data: Data, wanted: Spread, is_launched: bool) -> Spread:
    """Before any process of ours is started."""
    safe, fault = _safe(state, data, wanted)
    if safe != wanted:
        if is_launched:
            raise ReprotrainError(f"{fault} Each process would have its own. {_CURE}")
        fewer = "one process" if safe.workers == wanted.workers else "one process, without workers"
        log.warning(f"{fault} To keep the bits, it trains on {fewer}. {_CURE}")
    return safe


def check_spread(state: State, data: Data, spread: Spread) -> None:
    """Before each save, since a program may begin with that later."""
    safe, fault = _safe(state, data, spread)
    if safe != spread:
        raise ReprotrainError(
            f"{fault} Each process or worker has had its own, so the steps since the last "
            f"checkpoint are not kept. {_CURE} Or go on with run.procs=1 run.workers=0."
        )


def _safe(state: State, data: Data, wanted: Spread) -> tuple[Spread, str]:
    paths, is_in_loading = ([], False) if wanted == (1, 0) else hidden_state(state, data)
    fault = f"Within a step, the program changes and reads {', '.join(paths)}."
    return Spread(1, 0 if is_in_loading else wanted.workers) if paths else wanted, fault
