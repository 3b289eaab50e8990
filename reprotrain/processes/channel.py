"""A channel sends tensors and Python values between ranks, over one torch process group."""

import collections
import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ..gpu.transfers import on_host, raw_bytes, sent

Transfer = tuple[Tensor, int]  # what to send or fill, and the other rank
_ENVELOPE = 4096  # bytes; a message that fits needs one round, a longer one two


class Unreachable(Exception):
    def __init__(self, peer: int | None, cause: Exception) -> None:
        super().__init__(str(cause))
        self.who = "Another process" if peer is None else f"Process {peer}"


class Channel:
    def __init__(self, process_group: Any, rank: int, size: int) -> None:
        self.process_group, self.rank = process_group, rank
        self.peers = [peer for peer in range(size) if peer != rank]

    def transfer(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Move tensors between pairs. Both sides list theirs in the same order."""
        operations, peer = [], None
        for call, transfers in ((dist.irecv, receives), (dist.isend, sends)):
            tags = collections.Counter[int]()
            for tensor, other in transfers:
                if tensor.numel():
                    tags[other] += 1
                    operations.append(
                        dist.P2POp(call, tensor, other, self.process_group, tags[other])
                    )
        try:
            works = dist.batch_isend_irecv(operations) if operations else []
            for work, operation in zip(works, operations, strict=False):
                peer = operation.peer if len(works) == len(operations) else None  # NCCL gives one
                work.wait()
        except RuntimeError as error:
            raise Unreachable(self.peers[0] if len(self.peers) == 1 else peer, error) from error

    def all_gather(self, value: Any) -> list[Any]:
        """Return every process's value, by rank.

        `all_gather_object` always takes two rounds, the first for the sizes. Here the size leads
        an envelope that most messages fit in.
        """
        stream = io.BytesIO()
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
        framed = stream.tell().to_bytes(8, "little") + stream.getvalue()
        mine = torch.frombuffer(bytearray(framed.ljust(_ENVELOPE)), dtype=torch.uint8)
        heads = [(torch.empty(_ENVELOPE, dtype=torch.uint8), peer) for peer in self.peers]
        self.transfer([(mine[:_ENVELOPE], peer) for peer in self.peers], heads)
        sizes = [8 + int(head.numpy()[:8].view("<i8")[0]) for head, _ in heads]
        tails = [
            (torch.empty(max(0, size - _ENVELOPE), dtype=torch.uint8), peer)
            for size, peer in zip(sizes, self.peers, strict=True)
        ]
        self.transfer([(mine[_ENVELOPE:], peer) for peer in self.peers], tails)
        values = [
            pickle.loads(np.concatenate([head.numpy()[8:], tail.numpy()]).data)
            for (head, _), (tail, _) in zip(heads, tails, strict=True)
        ]
        values.insert(self.rank, value)
        return values

    def close(self, together: bool) -> None:
        """Destroy the process group. NCCL's shutdown waits for all ranks, so abort it if alone."""
        with contextlib.suppress(RuntimeError, ValueError, AssertionError):
            if not together:
                self.process_group.abort()
            dist.destroy_process_group(self.process_group)


def bytes_in(tensor: Tensor) -> NDArray[np.uint8]:
    """Return a contiguous tensor's memory as bytes. A single element may have any stride."""
    assert tensor.is_contiguous()
    flat = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
    return cast(NDArray[np.uint8], raw_bytes(flat))


class _Pickler(pickle.Pickler):
    """Sends a tensor's own values, not its whole storage or its device's number."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout is torch.strided:
            data = bytes_in(on_host(value).contiguous())
            return _tensor, (data, value.dtype, value.shape, value.device.type)
        return NotImplemented


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, device: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    bytes_in(tensor)[:] = data
    return sent(tensor, torch.device(device))
