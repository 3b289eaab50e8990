"""A folder has one writer, which holds a lock that does not outlive its process.

A lock that survives a kill keeps a requeued job out of its own run. The system's `flock` ends with
the process. Where a file system has none, as Lustre may not, the holder renews a *lease* instead,
and the next process takes over one that it has seen unrenewed for half a minute.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ..errors import ProcessLost
from ..log import log
from .files import writing

LEASE = 30.0  # seconds
_AFTER_A_REQUEUE = 120.0  # NFS keeps the lock of a host that has died for some 90 seconds
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(folder: Path, patience: float) -> Callable[[], None] | None:
    """Take the lock, and return the function that releases it.

    Return None if another process keeps it for over `patience` seconds. A negative one is endless.
    """
    import filelock

    if patience >= 0 and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        patience = max(patience, _AFTER_A_REQUEUE)
    path = folder / ".reprotrain.lock"
    with writing(folder), contextlib.suppress(filelock.Timeout):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
            lock.acquire(timeout=patience)
            return lock.release
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
        path = path.with_suffix(".lease")
        lease = filelock.SoftFileLease(
            path, lease_duration=LEASE, on_compromise=_leave, thread_local=False
        )
        try:
            lease.acquire(timeout=0)
        except filelock.Timeout:
            log.info(f"Waiting to see whether the process that had {folder} is still alive.")
            lease.acquire(timeout=patience if patience < 0 else max(patience, 1.5 * LEASE))
        return lease.release
    return None


def _leave(_: object) -> None:
    """Exit at once. This process was frozen until another took over, and two must not write."""
    print("error: This process has lost its run folder's lock.", file=sys.stderr, flush=True)
    os._exit(ProcessLost.exit_code)
