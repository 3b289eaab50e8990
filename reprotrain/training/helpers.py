"""Starting the other processes of a run on this host."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import cloudpickle
import torch
from torch._C._distributed_c10d import FileStore

from ..config import Config
from ..errors import Interrupted, ProcessLost, ReprotrainError
from ..parts import signals
from ..parts.determinism import choose_device
from ..parts.team import Team
from .blueprint import factory_of

if TYPE_CHECKING:
    from ..trainer import Trainer

_WORTH_IT = 10  # steps below which starting processes costs more than it saves


def process_count(config: Config, device: torch.device, launched: int) -> int:
    """The number of processes to train on. `launched` of them exist already."""
    shards, wanted = config.trainer.shards, launched if launched > 1 else config.run.procs
    if wanted == "auto":
        if (config.trainer.max_steps or _WORTH_IT) < _WORTH_IT:
            return 1
        turns = -(-shards // max(1, capacity(config, device)))  # shards on the busiest process
        return -(-shards // turns)  # more processes than this would only wait for it
    if wanted > shards:
        raise ReprotrainError(
            f"{wanted} processes cannot share trainer.shards={shards}. Use at most {shards}, "
            "or set "
            f"trainer.shards={wanted}. That makes another run, since the shards decide the bits."
        )
    return int(wanted)


def capacity(config: Config, device: torch.device) -> int:
    """How many processes this host could keep busy."""
    if device.type == "cuda":
        return torch.cuda.device_count() - device.index
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores // config.trainer.threads


class Helpers:
    """Processes 1 and up. The caller is process 0, and they do not outlive it."""

    def __init__(self) -> None:
        self.children: dict[int, subprocess.Popen[bytes] | None] = {}  # by pid
        self.meeting_place: str | None = None

    def start(self, trainer: "Trainer", team: Team, size: int, serve: Callable[[], None]) -> None:
        """Connect `team` to new processes. Forked ones call `serve`; fresh ones open the run."""
        self.meeting_place = place = tempfile.mkdtemp(prefix="reprotrain-")
        # A fork has the data and the imports already. CUDA and OpenMP's threads do not survive one.
        forks = (
            sys.platform == "linux"
            and trainer.config.trainer.threads == 1
            and trainer.device.type == "cpu"
        )
        parent = os.getpid()
        sys.stdout.flush()
        for rank in range(1, size):
            if not forks:
                child = run_fresh(_serve_fresh, factory_of(trainer), place, rank, size, parent)
                self.children[child.pid] = child
            elif pid := os.fork():
                self.children[pid] = None
            else:
                _serve(serve, team, place, rank, size, parent, trainer.device)
        while not all(Path(place, str(rank)).exists() for rank in range(1, size)):
            if any(self._ended(pid) for pid in list(self.children)):
                raise ProcessLost("A process of this run ended while it was starting.")
            if team.request.signal:
                raise Interrupted(team.request.signal)
            time.sleep(0.005)
        _connect(team, place, 0, size, trainer.device)
        team.gather(None)
        shutil.rmtree(place, ignore_errors=True)

    def stop(self) -> None:
        """They hold nothing that is not stored, so they need no grace."""
        for pid in self.children:
            os.kill(pid, signal.SIGKILL)
        for pid, child in self.children.items():
            child.wait() if child else os.waitpid(pid, 0)
        self.children.clear()
        if self.meeting_place:
            shutil.rmtree(self.meeting_place, ignore_errors=True)

    def _ended(self, pid: int) -> bool:
        child = self.children[pid]
        ended = child.poll() is not None if child else os.waitpid(pid, os.WNOHANG)[0] == pid
        if ended:
            del self.children[pid]
        return ended


def run_fresh(
    function: Callable[..., object], *args: object, **env: str
) -> "subprocess.Popen[bytes]":
    """Call a function in a new interpreter that finds the same modules as this one."""
    code = (
        "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); f, "
        "a = pickle.load(sys.stdin.buffer); f(*a)"
    )
    with tempfile.TemporaryFile() as job:
        cloudpickle.dump([str(Path(__file__).parents[2]), *sys.path], job)
        try:
            cloudpickle.dump((function, args), job)
        except Exception as error:
            raise ReprotrainError(
                f"The trainer cannot be sent to another process: {error}"
            ) from error
        job.seek(0)
        return subprocess.Popen([sys.executable, "-c", code], stdin=job, env=os.environ | env)


def _connect(team: Team, place: str, rank: int, size: int, device: torch.device) -> None:
    name, before = "GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME")
    os.environ[name] = "lo" if sys.platform == "linux" else "lo0"  # no port is open to the network
    try:
        team.connect(FileStore(f"{place}/store", -1), rank, size, device)
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


def _serve(
    serve: Callable[[], object],
    team: Team,
    place: str,
    rank: int,
    size: int,
    parent: int,
    device: torch.device,
) -> NoReturn:
    try:
        signals.die_with(parent)
        with team.request.listening():
            Path(place, str(rank)).touch()
            _connect(team, place, rank, size, device)
            team.gather(None)
            serve()
    except BaseException:  # process 0 reports it, unless it could not be told
        if team.size == 1:
            traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(0)


def _serve_fresh(
    factory: Callable[[], "Trainer"], place: str, rank: int, size: int, parent: int
) -> None:
    from .session import Session

    trainer, team = factory(), Team()
    trainer._context.device = choose_device(trainer.config.run.device, rank)
    _serve(
        lambda: Session(trainer, team=team).run(), team, place, rank, size, parent, trainer.device
    )
