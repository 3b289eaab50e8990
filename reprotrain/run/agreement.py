"""All processes of a run must hold the same program and state.

Only process 0 writes, so a peer with other data or other weights would spoil the gradients and
leave no trace. They compare digests when they start and after each epoch, and journals before each
step.
"""

import os
from typing import Any

from ..config import Config
from ..determinism.digests import digest
from ..determinism.flags import WORKSPACE_CURE
from ..errors import ReprotrainError
from ..processes.group import Group
from ..program.user_calls import TrainerProtocol
from ..rebuild.blueprint import header_of
from ..storage.differences import changes_between, listed
from ..storage.snapshot import Snapshot
from .identity import Description


def purpose_of(trainer: TrainerProtocol) -> str:
    """Digest what a process is about to train, as far as can be told without reading its data."""
    header = header_of(trainer)
    del header["config"]["run"]["device"]
    del header["trainer"]["sources"], header["trainer"]["program"]
    return digest([header, os.getcwd()])


def check_same_run(group: Group, config: Config, description: Description) -> None:
    mine = vars(description.identity) | {
        "trainer": {"epochs": config.trainer.epochs, "max_steps": config.trainer.max_steps}
    }
    if not config.run.allow_drift:
        environment = description.environment
        # GPUs may sit in unlike hosts. If that changes the initial weights, the states show it.
        hardware = {key: value for key, value in environment.hardware.items() if key != "host"}
        mine |= {"hardware": hardware, "packages": environment.packages}
    _check(group, mine)


def check_same_state(group: Group, snapshot: Snapshot) -> None:
    _check(group, {"state": snapshot.digests()})


def _check(group: Group, mine: dict[str, Any]) -> None:
    first, *others = group.gather(mine)
    for rank, theirs in enumerate(others, 1):
        # A process that was started afresh has imported fewer packages.
        changes = changes_between(first, theirs)
        shared = first.get("packages", {}).keys() & theirs.get("packages", {}).keys()
        if changes := [c for c in changes if c.key[:9] != "packages." or c.key[9:] in shared]:
            cure = "All processes need the same config, data and code, and the same hooks."
            cure = WORKSPACE_CURE if changes[0].key == "hardware.cublas" else cure
            raise ReprotrainError(
                f"Process {rank} disagrees with process 0 (theirs on the right):\n"
                f"{listed(changes)}\n{cure}"
            )
