"""A channel between processes on one host, through memory that they share.

Over loopback every byte goes into the kernel and out again, and each message wakes one of gloo's
threads. Here each pair of processes has a little common memory, and a socket on which a single byte
says that a piece lies ready. The socket also closes when its process dies.

The bytes are the same by either way, so the choice changes no bit.
"""

import contextlib
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Sequence

from .channel import Channel, Transfer, Unreachable, bytes_in

_ROOM = 1 << 21  # bytes that a process hands to all others in one round; they stay in the cache
_NOTHING = memoryview(bytearray())


class _Pair:
    """One end of a link. In each round, both ends `put` and then `take`.

    Each end writes to two slots in turn. The other's byte of one round shows that it has read the
    round before, so the slot of that one is free.
    """

    def __init__(self, bell: socket.socket, descriptor: int, is_first: bool) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0))
        os.close(descriptor)
        self.bell, self.turn, self.room = bell, 0, len(memory) // 4
        bell.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        slots = [memory[n * self.room : (n + 1) * self.room] for n in range(4)]
        self.own, self.theirs = (slots[:2], slots[2:]) if is_first else (slots[2:], slots[:2])

    def put(self, piece: memoryview) -> None:
        self.own[self.turn][: len(piece)] = piece
        self.bell.send(b".", socket.MSG_NOSIGNAL)

    def take(self, piece: memoryview) -> None:
        if not self.bell.recv(1):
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
            self._hang_up()  # half a round is out of step with the others for good
            if isinstance(error, OSError):
                raise Unreachable(peer, error) from error
            raise

    def close(self, together: bool) -> None:
        self._hang_up()
        super().close(together)

    def _pieces(self, transfers: Sequence[Transfer]) -> dict[int, list[memoryview]]:
        """For each peer, the last first."""
        pieces: dict[int, list[memoryview]] = {peer: [] for peer in self.peers}
        for tensor, peer in reversed(transfers):
            if tensor.numel():
                data, room = bytes_in(tensor).data, self._room
                pieces[peer] += [data[at : at + room] for at in range(0, len(data), room)][::-1]
        return pieces

    @property
    def _room(self) -> int:
        return self.pairs[self.peers[0]].room

    def _hang_up(self) -> None:
        for pair in self.pairs.values():
            pair.bell.close()


def if_on_one_host(channel: Channel) -> Channel:
    """The quicker channel if all processes can reach one another's sockets, and else this one."""
    with contextlib.ExitStack() as stack:
        address, pairs = None, dict[int, _Pair]()
        with contextlib.suppress(OSError):
            if sys.platform == "linux":  # the folder is closed to other users
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "door")
                door = stack.enter_context(socket.socket(socket.AF_UNIX))
                door.bind(path)
                door.listen(len(channel.peers))
                address = path
        addresses = channel.swap(address)
        if not all(addresses) or not channel.peers:
            return channel
        with contextlib.suppress(OSError):
            for peer in range(channel.rank):
                pairs[peer] = _call(addresses[peer], channel.rank, len(addresses))
        if not all(channel.swap(len(pairs) == channel.rank)):
            for pair in pairs.values():
                pair.bell.close()
            return channel
        while len(pairs) < len(channel.peers):  # their calls are waiting by now
            bell, _ = door.accept()
            rank, [descriptor], _, _ = socket.recv_fds(bell, 4, 1)
            pairs[int.from_bytes(rank)] = _Pair(bell, descriptor, is_first=True)
        return SharedMemory(channel, pairs)


def _call(address: str, rank: int, size: int) -> _Pair:
    """The memory has no name, so a kill leaves none behind, and a small /dev/shm is no limit."""
    with contextlib.ExitStack() as on_failure:
        bell = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        bell.connect(address)
        descriptor = os.memfd_create("reprotrain")
        on_failure.callback(os.close, descriptor)
        os.ftruncate(descriptor, 4 * (_ROOM // size))
        socket.send_fds(bell, [rank.to_bytes(4)], [descriptor])
        on_failure.pop_all()
    return _Pair(bell, descriptor, is_first=False)
