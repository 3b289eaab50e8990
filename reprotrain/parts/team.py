"""The processes of one run, and how they talk over `torch.distributed`."""

import contextlib
import datetime
import functools
import io
import os
import pickle
import sys
import time
import traceback
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from ..errors import Interrupted, ProcessLost, ReprotrainError
from .signals import StopRequest

T = TypeVar("T")
Transfer = tuple[Tensor, int]  # what to send or fill, and the other rank
# A dead process closes its sockets and is noticed at once, so this only bounds a silent one.
_PATIENCE = datetime.timedelta(hours=24)
_ENVELOPE = 4096  # bytes; a message that fits needs one round, a longer one two


class _Failure:
    """An exception on its way to the other processes."""

    def __init__(self, error: BaseException, rank: int) -> None:
        text = "".join(traceback.format_exception(error))
        try:
            self.error: BaseException = pickle.loads(pickle.dumps(error))
        except Exception:
            self.error = ReprotrainError(f"{type(error).__name__}: {error}")
        if not isinstance(error, Exception):
            self.error = ProcessLost(f"Process {rank} was stopped. Run the same command again.")
        elif not isinstance(error, ReprotrainError):
            self.error.add_note(f"Raised in process {rank}:\n{text}")


class Team:
    """One process, until `connect` joins it to others."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.request = StopRequest()
        self.group: Any = None
        self._agreed_signal = 0
        self._broken = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        hook = sys.excepthook
        with self._watching():
            if dist.is_initialized():  # by the user's script
                self.group = dist.new_group(backend=backend, timeout=_PATIENCE)
            else:
                dist.init_process_group(backend, None, _PATIENCE, size, rank, store)
                self.group = dist.group.WORLD
        sys.excepthook = hook
        self.rank, self.size = rank, size

    def close(self) -> None:
        if self.group is not None:
            group, self.group, self._broken = self.group, None, True
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(group)

    def share(self, count: int, rank: int | None = None) -> range:
        """The stretch of `count` pieces of work that falls to a process."""
        rank = self.rank if rank is None else rank
        return range(rank * count // self.size, (rank + 1) * count // self.size)

    def check_signal(self) -> None:
        """Raise if a signal has come: on every process at the same point."""
        if number := self._agreed_signal if self.size > 1 else self.request.signal:
            raise Interrupted(number)

    def gather(self, value: T) -> list[T]:
        """Return every process's value, by rank. Signals and failures travel along."""
        if self.size == 1:
            return [value]
        messages = self._swap(self.request.signal, value)
        self._agreed_signal = max(number for number, _ in messages)
        for _, item in messages:
            if isinstance(item, _Failure):
                self._broken = True
                raise item.error
        return [item for _, item in messages]

    def fail(self, error: BaseException) -> None:
        """Hand an exception to the others. Their next exchange is always a `gather`."""
        if self.size > 1 and not self._broken:
            self._broken = True
            with contextlib.suppress(ProcessLost):
                self._swap(0, _Failure(error, self.rank))

    def transfer(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Move tensors between pairs. Both sides list theirs in the same order."""
        operations = []
        for call, transfers in ((dist.irecv, receives), (dist.isend, sends)):
            tags = [0] * self.size
            for tensor, peer in transfers:
                if tensor.numel():
                    tags[peer] += 1
                    operations.append(dist.P2POp(call, tensor, peer, self.group, tags[peer]))
        if operations:
            with self._watching():
                for work in dist.batch_isend_irecv(operations):
                    work.wait()

    def _swap(self, number: int, value: Any) -> list[tuple[int, Any]]:
        data = _dumps((number, value))
        framed = len(data).to_bytes(8, "little") + data
        mine = torch.frombuffer(bytearray(framed.ljust(_ENVELOPE)), dtype=torch.uint8)
        peers = [rank for rank in range(self.size) if rank != self.rank]
        heads = [(torch.empty(_ENVELOPE, dtype=torch.uint8), peer) for peer in peers]
        self.transfer([(mine[:_ENVELOPE], peer) for peer in peers], heads)
        sizes = [8 + int(head.numpy()[:8].view("<i8")[0]) for head, _ in heads]
        tails = [
            (torch.empty(max(0, size - _ENVELOPE), dtype=torch.uint8), peer)
            for size, peer in zip(sizes, peers, strict=True)
        ]
        self.transfer([(mine[_ENVELOPE:], peer) for peer in peers], tails)
        messages = [
            pickle.loads(np.concatenate([head.numpy()[8:], tail.numpy()]).data)
            for (head, _), (tail, _) in zip(heads, tails, strict=True)
        ]
        messages.insert(self.rank, (number, value))
        return messages

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._broken = True
            raise ProcessLost(
                "Another process of this run died or cannot be reached. "
                "The same command goes on from the newest checkpoint."
            ) from error


class _Pickler(pickle.Pickler):
    """Sends a tensor's own values, not its whole storage or its device's number."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout is torch.strided:
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return _tensor, (data, value.dtype, value.shape, value.device.type)
        return NotImplemented


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, device: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor.to(device)


def _dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def launched_size() -> int:
    """The number of processes that torchrun, or the user's script, has started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def join_launched(team: Team, device: torch.device) -> None:
    if dist.is_initialized():
        team.connect(None, dist.get_rank(), dist.get_world_size(), device)
    else:
        store, rank, size = _launcher_store()
        team.connect(PrefixStore(_fresh_prefix(store, rank, size), store), rank, size, device)


@functools.cache
def _launcher_store() -> tuple[Any, int, int]:
    return next(rendezvous("env://"))  # type: ignore[no-any-return]


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a name that no earlier attempt has used.

    The launcher's store outlives a restart, with the addresses of dead processes in it,
    and agents on different hosts do not count restarts alike.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"reprotrain/hello/{rank}", token)
        prefix: str = store.get(f"reprotrain/answer/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    while waiting := [r for r in range(1, size) if not store.check([f"{token}/heard/{r}"])]:
        for peer in waiting:
            store.set(f"reprotrain/answer/{store.get(f'reprotrain/hello/{peer}').decode()}", token)
        time.sleep(0.01)
    return token
