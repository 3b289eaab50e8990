"""Processes on one host exchange tensors through shared memory.

Over loopback every byte goes into the kernel and out again, and each message wakes one of gloo's
threads. Here each pair of processes has a little common memory, and a socket on which a single byte
says that a piece is ready. The socket also closes when its process dies.

A small model's step takes 8 to 10% longer over gloo. The bytes, and so the bits, are the same.
"""

import contextlib
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Sequence

from .channel import Channel, Transfer, Unreachable, bytes_in

_ROUND_BYTES = 1 << 21  # what a process hands to all others in one round; it stays in the cache
_NOTHING = memoryview(bytearray())


class _Pair:
    """Holds one end of a link. In each round, both ends `put` and then `take`.

    Each end writes to two slots in turn. The other's byte of one round shows that it has read the
    round before, so the slot of that one is free.
    """

    def __init__(self, link: socket.socket, descriptor: int, is_first: bool) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0))
        os.close(descriptor)
        self.link, self.turn, self.slot_size = link, 0, len(memory) // 4
        link.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        slots = [memory[n * self.slot_size : (n + 1) * self.slot_size] for n in range(4)]
        self.own, self.theirs = (slots[:2], slots[2:]) if is_first else (slots[2:], slots[:2])

    def put(self, piece: memoryview) -> None:
        self.own[self.turn][: len(piece)] = piece
        self.link.send(b".", socket.MSG_NOSIGNAL)

    def take(self, piece: memoryview) -> None:
        if not self.link.recv(1):
            raise ConnectionResetError("Connection closed by peer")
        piece[:] = self.theirs[self.turn][: len(piece)]
        self.turn = 1 - self.turn


class SharedMemory(Channel):
    def __init__(self, channel: Channel, pairs: dict[int, _Pair]) -> None:
        super().__init__(channel.process_group, channel.rank, len(pairs) + 1)
        self.pairs = pairs

    def transfer(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        outgoing, incoming, peer = self._pieces(sends), self._pieces(receives), None
        try:
            while busy := [each for each in self.peers if outgoing[each] or incoming[each]]:
                for peer in busy:
                    self.pairs[peer].put(outgoing[peer].pop() if outgoing[peer] else _NOTHING)
                for peer in busy:
                    self.pairs[peer].take(incoming[peer].pop() if incoming[peer] else _NOTHING)
        except BaseException as error:
            self._disconnect()  # half a round is out of step with the others for good
            if isinstance(error, OSError):
                raise Unreachable(peer, error) from error
            raise

    def close(self, together: bool) -> None:
        self._disconnect()
        super().close(together)

    def _pieces(self, transfers: Sequence[Transfer]) -> dict[int, list[memoryview]]:
        """Cut each peer's tensors into pieces that fit a slot, listed last first."""
        pieces: dict[int, list[memoryview]] = {peer: [] for peer in self.peers}
        for tensor, peer in reversed(transfers):
            if tensor.numel():
                data, size = bytes_in(tensor).data, self.pairs[peer].slot_size
                pieces[peer] += [data[at : at + size] for at in range(0, len(data), size)][::-1]
        return pieces

    def _disconnect(self) -> None:
        for pair in self.pairs.values():
            pair.link.close()


def if_on_one_host(channel: Channel) -> Channel:
    """Return a shared-memory channel if all ranks are on one host, and else the given one."""
    with contextlib.ExitStack() as stack:
        address, pairs = None, dict[int, _Pair]()
        with contextlib.suppress(OSError):
            if sys.platform == "linux":  # the folder is closed to other users
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "sock")
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(path)
                listener.listen(len(channel.peers))
                address = path
        addresses = channel.all_gather(address)
        if not all(addresses) or not channel.peers:
            return channel
        with contextlib.suppress(OSError):
            for peer in range(channel.rank):
                pairs[peer] = _connect(addresses[peer], channel.rank, len(addresses))
        if not all(channel.all_gather(len(pairs) == channel.rank)):
            for pair in pairs.values():
                pair.link.close()
            return channel
        while len(pairs) < len(channel.peers):  # their connections are waiting by now
            link, _ = listener.accept()
            rank, [descriptor], _, _ = socket.recv_fds(link, 4, 1)
            pairs[int.from_bytes(rank)] = _Pair(link, descriptor, is_first=True)
        return SharedMemory(channel, pairs)


def _connect(address: str, rank: int, size: int) -> _Pair:
    """Connect to a lower rank, and send it the memory to share.

    The memory has no name, so a kill leaves none behind, and a small /dev/shm is no limit.
    """
    with contextlib.ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        link.connect(address)
        descriptor = os.memfd_create("reprotrain")
        on_failure.callback(os.close, descriptor)
        os.ftruncate(descriptor, 4 * (_ROUND_BYTES // size))
        socket.send_fds(link, [rank.to_bytes(4)], [descriptor])
        on_failure.pop_all()
    return _Pair(link, descriptor, is_first=False)
