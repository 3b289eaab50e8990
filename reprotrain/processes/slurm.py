"""This module finds the other tasks that `srun` has started.

Tasks that run the same command are one run. But `srun` is also used for a run in each task, as with
`seed=$SLURM_PROCID`, and a script may train in one task only. So the tasks first compare what they
are about to train. Unless all come, and all agree, each goes on alone.
"""

import functools
import os
import re
import socket
from typing import Any

import torch.distributed as dist
import xxhash

from ..log import log
from . import heartbeat

SIZE = "SLURM_STEP_NUM_TASKS"  # unlike SLURM_NTASKS, it is not set in the batch script itself


def task_count() -> int:
    """Return the number of tasks that `srun` has started with this one, or 1 outside `srun`."""
    is_task = "SLURM_PROCID" in os.environ and "SLURM_PTY_PORT" not in os.environ
    return int(os.environ.get(SIZE, 1)) if is_task else 1


def is_on_one_host() -> bool:
    return os.environ.get("SLURM_STEP_NUM_NODES") == "1"


def first_host(hosts: str) -> str:
    """Return the first host of a list such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def meet(purpose: str) -> tuple[Any, int, int] | None:
    """Return a new store, the rank and the world size; or None, to be alone from now on."""
    rank, size = int(os.environ["SLURM_PROCID"]), task_count()
    try:
        shared = _store(rank)
        store = dist.PrefixStore(f"meeting {shared.add(f'meetings of {rank}', 1)}", shared)
        store.set(f"purpose {rank}", purpose)
        if (verdict := _verdict(store, size)) == "together":
            store.set(f"alive {rank}", "")  # one may have died while it waited for the last
            store.wait([f"alive {other}" for other in range(size)])
            return store, rank, size
        if verdict == "late":
            raise TimeoutError("one has waited for longer than REPROTRAIN_PATIENCE")
        log.info("The tasks of this srun have different settings, so each is a run of its own.")
    except (RuntimeError, OSError) as error:
        log.warning(f"Not all tasks of this srun have come, so this one goes on alone: {error}")
    del os.environ[SIZE]  # for the processes that this one starts too
    return None


def _verdict(store: Any, size: int) -> str:
    """Agree whether to train together. The first verdict holds, so none joins one that gave up."""
    keys = [f"purpose {other}" for other in range(size)]
    try:
        store.wait(keys)
        own = "together" if len(set(store.multi_get(keys))) == 1 else "apart"
    except dist.DistStoreError:
        own = "late"
    verdict: bytes = store.compare_set("verdict", "", own)
    return verdict.decode()


@functools.cache
def _store(rank: int) -> Any:
    """Connect to the store that task 0 keeps, on a port that follows from the job's number."""
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    key = xxhash.xxh32_intdigest(" ".join(os.environ.get(name, "") for name in names).encode())
    port = int(os.environ.get("MASTER_PORT", 10_000 + key % 20_000))
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"])
    host, listener = "127.0.0.1" if is_on_one_host() else host, None
    if rank == 0 and is_on_one_host():  # torch would listen on every interface
        listener = socket.create_server((host, port)).detach()
    timeout = heartbeat.clock.timeout(heartbeat.patience())
    return dist.TCPStore(
        host, port, None, rank == 0, timeout, wait_for_workers=False, master_listen_fd=listener
    )
