"""SIGTERM, SIGINT and SIGUSR1 become a request to stop at the next safe point.

An exception raised by a signal could strike between an update and the counters that record it,
and a save made then would hold half a step. So the handler only takes note.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from ..errors import STOP_SIGNALS

_ECHO_SECONDS = 2  # within which another SIGINT is only a launcher passing the first one on


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self.is_urgent = False  # a second Ctrl-C has come
        self._since = 0.0

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return handled_by(self._note)

    def _note(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif _is_second_ctrl_c(number, self._since):
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def unblocking(self, unblock: Callable[[], None]) -> Iterator[None]:
        """Call `unblock` at a second Ctrl-C, from another thread.

        Python runs a handler only between two of its own instructions, so not while the main thread
        waits for a peer that does not answer. But it writes each signal to a socket at once.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = socket.socketpair()

        def watch() -> None:
            since = None
            while number := reader.recv(1):
                if since is None and number[0] in STOP_SIGNALS:
                    since = time.monotonic()
                elif since is not None and _is_second_ctrl_c(number[0], since):
                    self.is_urgent = True
                    unblock()

        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        with reader, writer:
            try:
                yield
            finally:
                signal.set_wakeup_fd(before)
                writer.shutdown(socket.SHUT_WR)
                watcher.join()


@contextlib.contextmanager
def handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Set the handler of the stop signals, if this is the main thread. No other thread may."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _is_second_ctrl_c(number: int, first_signal_at: float) -> bool:
    return number == signal.SIGINT and time.monotonic() - first_signal_at > _ECHO_SECONDS


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Hold the signals back. A process forked meanwhile never receives them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with(parent: int) -> None:
    """End this process as soon as its parent is gone, however that went."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
