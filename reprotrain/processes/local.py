"""This module starts the other processes of a run on this host.

Torch's own launchers make the caller a bystander, so `for epoch in trainer` could not run in it.
Here the caller is process 0. The others end as soon as it is gone, however that went, so that a
kill leaves no orphan.
"""

import contextlib
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import torch
import torch.distributed as dist

from ..config import Config
from ..errors import Interrupted, ReprotrainError
from ..installation import PACKAGE
from . import heartbeat, signals, slurm
from .group import Group
from .heartbeat import lost_at_start, patience, silence
from .launcher import on_loopback

Serve = Callable[[Group, torch.device], object]
_FEWEST_STEPS = 10  # steps below which starting processes costs more than it saves
_POLL_SECONDS = 0.005  # seconds between two looks at the processes that are starting
_SECONDS_TO_DIE = 5  # a process's sockets close before it ends, and with a GPU long before
_BOOTSTRAP = """
import pickle, sys
sys.path[:], sys.argv[:] = pickle.load(sys.stdin.buffer)
function, arguments = pickle.load(sys.stdin.buffer)
function(*arguments)
"""


def process_count(config: Config, device: torch.device, launched: int, items: int = 0) -> int:
    """Return the number of processes to train on. `launched` of them exist already.

    They share the shards of a step, and the `items` of any rollouts.
    """
    shards = config.trainer.shards
    wanted = launched if launched > 1 else config.run.procs
    if wanted == "auto":
        if (config.trainer.max_steps or _FEWEST_STEPS) < _FEWEST_STEPS:
            return 1
        pieces = max(shards, items)
        on_the_busiest = math.ceil(pieces / max(1, capacity(config, device)))
        return math.ceil(pieces / on_the_busiest)  # more processes would only wait for that one
    if wanted > shards and not items:
        raise ReprotrainError(
            f"{wanted} processes cannot share trainer.shards={shards}. Use at most {shards}, "
            f"or set trainer.shards={wanted}. "
            "That makes another run, since the shards decide the bits."
        )
    return int(wanted)


def capacity(config: Config, device: torch.device) -> int:
    """Return how many processes this host could keep busy."""
    if device.type == "cuda":
        return torch.cuda.device_count() - device.index
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores // config.trainer.threads


def can_fork(config: Config) -> bool:
    """Tell whether the other ranks can be forks, which have the data and imports already.

    A fork has no threads. That rules out OpenMP, and any host with a GPU: autograd starts a thread
    for each GPU, used or not, and then refuses to run in a fork.
    """
    on_one_thread = config.trainer.threads == 1 and torch.cuda.device_count() == 0
    return sys.platform == "linux" and on_one_thread


class _Rendezvous(NamedTuple):
    """Tells one rank where to meet the others."""

    folder: Path
    rank: int
    size: int
    device: torch.device
    first_pid: int  # of process 0

    @property
    def ready(self) -> Path:
        return self.folder / str(self.rank)

    @property
    def all_are_ready(self) -> Path:
        return self.folder / "all"

    def connect(self, group: Group, **watch: Callable[[], Any]) -> None:
        with on_loopback():
            store = dist.FileStore(str(self.folder / "store"), -1)
            group.connect(store, self.rank, self.size, self.device, **watch)
        group.wait_for_all()


class LocalProcesses:
    """Owns ranks 1 and up. Each has one of the devices, and calls `serve` once connected."""

    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes] | None] = {}  # by pid; None for a fork
        self._folder: Path | None = None
        self._were_killed = False

    def start(
        self, group: Group, devices: Sequence[torch.device], serve: Serve, forks: bool
    ) -> None:
        """Start forks, or else new interpreters, to which `serve` is sent by cloudpickle."""
        self._folder = folder = Path(tempfile.mkdtemp(prefix="reprotrain-"))
        size, own_pid = len(devices), os.getpid()
        own, *others = (_Rendezvous(folder, n, size, devices[n], own_pid) for n in range(size))
        if forks:
            sys.stdout.flush()  # or each would print what is buffered
        for place in others:
            if not forks:
                child = run_fresh(_serve, serve, Group(), place)
                self._children[child.pid] = child
            elif pid := os.fork():
                self._children[pid] = None
            else:
                reopen_files()
                _serve(serve, group, place)
        self._meet(group, own, others)

    def __len__(self) -> int:
        return len(self._children)

    def kill(self) -> None:
        """Kill the children at once. They hold nothing that is not stored."""
        self._were_killed = True
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)

    def deaths(self) -> Iterator[str]:
        """Describe each child that was ended by a signal which we did not send."""
        if self._were_killed or not hasattr(os, "waitid"):
            return
        deadline, flags = time.monotonic() + _SECONDS_TO_DIE, os.WEXITED | os.WNOHANG | os.WNOWAIT
        while True:
            ends = [os.waitid(os.P_PID, pid, flags) for pid in self._children]
            has_died = any(end and end.si_code != os.CLD_EXITED for end in ends)
            if has_died or all(ends) or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        for rank, end in enumerate(ends, 1):
            if end is not None and end.si_code != os.CLD_EXITED:
                hint = ", as when memory runs out" if end.si_status == signal.SIGKILL else ""
                yield f"Process {rank} was ended by {signal.Signals(end.si_status).name}{hint}."

    def stop(self) -> None:
        self.kill()
        for pid, child in self._children.items():
            if child is None:
                os.waitpid(pid, 0)
            else:
                child.wait()
        self._children.clear()

    def remove_store(self) -> None:
        """Call this once the group is closed. Till then NCCL asks the store, and would wait."""
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _meet(self, group: Group, own: _Rendezvous, others: list[_Rendezvous]) -> None:
        """Wait until all ranks are ready, and then connect, which cannot be interrupted."""
        stopped_for = 0.0  # counted, since the clock goes on while a whole job is suspended
        while not all(place.ready.exists() for place in others):
            if self._has_lost_one():
                raise lost_at_start()
            if group.request.signal:
                raise Interrupted(group.request.signal)
            stopped_for = stopped_for + _POLL_SECONDS if self._has_stopped_one() else 0
            if stopped_for > patience():
                raise silence("Another process")
            heartbeat.clock.wait(_POLL_SECONDS)
        own.all_are_ready.touch()
        own.connect(group, has_lost_one=self._has_lost_one, unblock=self.kill)

    def _has_lost_one(self) -> bool:
        for pid, child in self._children.items():
            if child.poll() is not None if child else os.waitpid(pid, os.WNOHANG)[0] == pid:
                del self._children[pid]
                return True
        return False

    def _has_stopped_one(self) -> bool:
        if not hasattr(os, "waitid"):
            return False
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        states = (os.waitid(os.P_PID, pid, flags) for pid in self._children)
        return any(state and state.si_code == os.CLD_STOPPED for state in states)


def run_fresh(
    function: Callable[..., object],
    *arguments: object,
    environment: dict[str, str] | None = None,
    descriptors: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Call a function in a new interpreter that has the same modules and arguments as this one."""
    with tempfile.TemporaryFile() as job:
        cloudpickle.dump(([str(PACKAGE.parent), *sys.path], sys.argv), job)
        try:
            cloudpickle.dump((function, arguments), job)
        except Exception as error:
            raise ReprotrainError(
                f"The trainer cannot be sent to another process: {error}"
            ) from error
        job.seek(0)
        return subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP],
            stdin=job,
            env=os.environ | {slurm.SIZE: "1"} | (environment or {}),
            pass_fds=descriptors,
        )


def _serve(serve: Serve, group: Group, place: _Rendezvous) -> NoReturn:
    try:
        signals.die_with(place.first_pid)
        with group.request.listening():
            place.ready.touch()
            while not place.all_are_ready.exists():
                time.sleep(_POLL_SECONDS)
            place.connect(group)
            serve(group, place.device)
            group.close()
    except BaseException as error:
        group.fail(error)  # process 0 reports it
        if group.size == 1:  # unless it cannot be told
            traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(0)  # a fork must not return into its parent's program


def reopen_files() -> None:
    """Give a new fork its own position in each file that is open only for reading.

    A fork shares its parent's position, so two processes that seek and read would get each other's
    examples. Opening a file on first use does not help, since the parent has used it by then.
    """
    import fcntl  # which Windows lacks

    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):  # such as the listing's own descriptor, closed by now
            number = int(link.name)
            only_reads = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if only_reads and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, inheritable=os.get_inheritable(number))
                os.close(own)
