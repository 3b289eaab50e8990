"""The processes of one run, and how they talk over `torch.distributed`.

When one process fails or is signalled, the others usually wait for it forever, or stop at different
steps. Here signals and exceptions travel with the ordinary messages, so that all processes learn of
them at the same point. That needs one rule: every process makes the same calls in the same order.
"""

import contextlib
import datetime
import io
import pickle
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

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


class Group:
    """One process, until `connect` joins it to others."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.request = StopRequest()
        self._process_group: Any = None
        self._agreed_signal = 0
        self._broken = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        hook = sys.excepthook  # torch would put the rank before each line of a traceback
        with self._watching():
            if dist.is_initialized():  # by the user's script
                self._process_group = dist.new_group(backend=backend, timeout=_PATIENCE)
            else:
                dist.init_process_group(backend, None, _PATIENCE, size, rank, store)
                self._process_group = dist.group.WORLD
        sys.excepthook = hook
        self.rank, self.size = rank, size

    def close(self) -> None:
        if self._process_group is not None:
            group = self._process_group
            self._process_group, self._broken = None, True
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(group)

    def share(self, count: int, rank: int | None = None) -> range:
        """The consecutive pieces of work, out of `count`, that fall to a process."""
        rank = self.rank if rank is None else rank
        return range(rank * count // self.size, (rank + 1) * count // self.size)

    def check_signal(self) -> None:
        """Raise if a signal has come: on every process at the same point."""
        number = self._agreed_signal if self.size > 1 else self.request.signal
        if number:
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

    def from_main(self, value: T | None) -> T:
        """Return process 0's value. What the others pass is not sent."""
        return cast(T, self.gather(value if self.is_main else None)[0])

    def wait_for_all(self) -> None:
        self.gather(None)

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
                    operations.append(
                        dist.P2POp(call, tensor, peer, self._process_group, tags[peer])
                    )
        if operations:
            with self._watching():
                for work in dist.batch_isend_irecv(operations):
                    work.wait()

    def _swap(self, number: int, value: Any) -> list[tuple[int, Any]]:
        """Exchange a signal's number and a value with every other process.

        `all_gather_object` always takes two rounds, the first for the sizes. Here the size leads
        an envelope that most messages fit in.
        """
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
            if self.request.is_urgent:  # which is why the others are gone
                raise KeyboardInterrupt from None
            raise ProcessLost(
                "Another process of this run died or cannot be reached. "
                f"The same command goes on from the newest checkpoint.\nTorch says: {error}"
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
