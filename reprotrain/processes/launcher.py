"""This module joins the processes that torchrun, srun or the user's script has started.

A launcher's store outlives a restart, with the addresses of dead processes in it. A restarted run
that read them would hang, so each attempt meets under a name that no earlier one has used.
"""

import contextlib
import functools
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ..errors import ProcessLost
from . import slurm
from .group import Group


def launched_size() -> int:
    """Return the launcher's world size, or 1 if there is no launcher."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else slurm.task_count()


def local_rank() -> int:
    """Return this process's rank on its host, as far as its launcher says."""
    number = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0
    return int(number) if launched_size() > 1 else 0


def join_launched(group: Group, device: torch.device, purpose: Callable[[], str]) -> None:
    """Connect the group. The tasks of an `srun` join only if their `purpose` is the same."""
    if dist.is_initialized():
        group.connect(None, dist.get_rank(), dist.get_world_size(), device)
    elif "RANK" in os.environ:
        try:
            store, rank, size = _launcher_store()
            prefix = _fresh_prefix(store, rank, size)
        except dist.DistError as error:
            raise ProcessLost(f"The processes of this run could not meet: {error}") from error
        group.connect(dist.PrefixStore(prefix, store), rank, size, device)
    elif met := slurm.meet(purpose()):
        with on_loopback() if slurm.is_on_one_host() else contextlib.nullcontext():
            group.connect(*met, device)


def place_among_neighbours(group: Group, name: str) -> int:
    """Return this rank's offset from the GPU that `run.device` names.

    It is 0 if the ranks that see the same GPUs each name their own.
    """
    everyone = group.gather((str(torch.cuda.get_device_properties(0).uuid), name))
    gpus = everyone[group.rank][0]
    if len({theirs for seen, theirs in everyone if seen == gpus}) > 1:
        return 0
    return sum(seen == gpus for seen, _ in everyone[: group.rank])


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Make gloo use loopback, so that processes on one host open no port to the network."""
    name = "GLOO_SOCKET_IFNAME"
    before = os.environ.get(name)
    os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@functools.cache
def _launcher_store() -> tuple[Any, int, int]:
    return next(rendezvous("env://"))  # type: ignore[no-any-return]


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a new name. Agents on different hosts do not count restarts alike, so it is random.

    Each process posts a token of its own, and process 0 answers every token that it finds, stale
    ones too, until all have heard. None returns before that, so all are then about to connect.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"reprotrain/hello/{rank}", token)
        prefix: str = store.get(f"reprotrain/answer/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        store.wait([f"{prefix}/all have heard"])
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()  # as for one with no stale token
    while waiting := [r for r in range(1, size) if not store.check([f"{token}/heard/{r}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"process {waiting[0]} has not come.")
        for peer in waiting:
            theirs = store.get(f"reprotrain/hello/{peer}").decode()
            store.set(f"reprotrain/answer/{theirs}", token)
        time.sleep(0.01)
    store.set(f"{token}/all have heard", "")
    return token
