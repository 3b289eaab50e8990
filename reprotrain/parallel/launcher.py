"""Joining the processes that torchrun, or the user's script, has started.

A launcher's store outlives a restart, with the addresses of dead processes in it. A restarted run
that read them would hang, so each attempt meets under a name that no earlier one has used.
"""

import functools
import os
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from .group import Group


def launched_size() -> int:
    """The number of processes that were started for us; 1 if none were."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def local_rank() -> int:
    """This process's number among those that were started on its host."""
    return int(os.environ.get("LOCAL_RANK", 0)) if launched_size() > 1 else 0


def join_launched(group: Group, device: torch.device) -> None:
    if dist.is_initialized():
        group.connect(None, dist.get_rank(), dist.get_world_size(), device)
    else:
        store, rank, size = _launcher_store()
        group.connect(dist.PrefixStore(_fresh_prefix(store, rank, size), store), rank, size, device)


@functools.cache
def _launcher_store() -> tuple[Any, int, int]:
    return next(rendezvous("env://"))  # type: ignore[no-any-return]


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a new name. Agents on different hosts do not count restarts alike, so it is random.

    Each process posts a token of its own, and process 0 answers every token that it finds, stale
    ones too, until all have heard.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"reprotrain/hello/{rank}", token)
        prefix: str = store.get(f"reprotrain/answer/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    while waiting := [r for r in range(1, size) if not store.check([f"{token}/heard/{r}"])]:
        for peer in waiting:
            theirs = store.get(f"reprotrain/hello/{peer}").decode()
            store.set(f"reprotrain/answer/{theirs}", token)
        time.sleep(0.01)
    return token
