"""A heartbeat detects a process that has stopped without dying.

One that is frozen, or whose host has lost power, closes no socket. A time limit on each exchange
cannot tell it from one that is in a long validation. So a thread in each process sends the others
a heartbeat every second, whatever its main thread does.
"""

import contextlib
import datetime
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from ..errors import ProcessLost, ReprotrainError
from .channel import Channel, Unreachable

_INTERVAL = 1.0  # seconds between two heartbeats
_CLOSING = "closing"


class Clock:
    """Measures how long a peer has been waited for. A test may replace `clock` with its own."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, seconds: float, until: threading.Event | None = None) -> bool:
        """Sleep, and return whether the event has cut that short."""
        return (until or threading.Event()).wait(seconds)

    def timeout(self, seconds: float) -> datetime.timedelta:
        """Convert a time limit for torch, which waits by the real clock."""
        return datetime.timedelta(seconds=seconds)


clock = Clock()


def patience() -> float:
    """Return the seconds for which a process may send no heartbeat."""
    text = os.environ.get("REPROTRAIN_PATIENCE", "300")
    if not text.isdecimal() or not int(text):
        raise ReprotrainError(f"REPROTRAIN_PATIENCE must be a number of seconds, not '{text}'.")
    return float(text)


class Heartbeat:
    def __init__(self, channel: Channel, unblock: Callable[[], None]) -> None:
        self.channel = channel
        self.own_failure: BaseException | None = None  # to be sent with the next heartbeat
        self.failure: BaseException | None = None  # the first that is known, of any process
        self.waiting_since: float | None = None  # while the main thread is in an exchange
        self.unblock = unblock  # what may end that wait
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def start_waiting(self) -> None:
        self.waiting_since = clock.now()

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join(5 * _INTERVAL)

    def _run(self) -> None:
        while self.failure is None:
            message = _CLOSING if clock.wait(_INTERVAL, self._is_closing) else self.own_failure
            began = clock.now()
            try:
                heard = self.channel.all_gather(message)
            except Unreachable as error:
                is_silent = clock.now() - began > 0.9 * patience()
                self.failure = silence(error.who) if is_silent else lost(error)
            else:
                if _CLOSING in heard:
                    return
                self.failure = next(filter(None, heard), None)
        if self._stays_stuck():
            self.unblock()
        if self._stays_stuck():
            _exit(self.failure)

    def _stays_stuck(self) -> bool:
        """Wait until the main thread has been in one exchange for too long, or has closed."""
        began, grace = clock.now(), max(2 * _INTERVAL, patience() / 10)
        while not clock.wait(_INTERVAL / 4, self._is_closing):
            since = self.waiting_since
            if since is not None and clock.now() - max(since, began) > grace:
                return True
        return False


@contextlib.contextmanager
def connecting(has_lost_one: Callable[[], bool], unblock: Callable[[], None]) -> Iterator[None]:
    """Exit if a peer is lost before the heartbeat starts. All processes must be about to connect.

    Torch waits without end for a process that dies before it has a connection to close.
    """
    is_over, limit = threading.Event(), patience()

    def watch() -> None:
        waited = 0.0  # counted, since the clock goes on while a whole job is suspended
        while not clock.wait(2 * _INTERVAL, is_over):
            waited += 2 * _INTERVAL
            if (is_lost := has_lost_one()) or waited > limit:
                unblock()
                _exit(lost_at_start() if is_lost else silence("Another process"))

    watcher = threading.Thread(target=watch, name="connecting", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def _exit(failure: BaseException) -> NoReturn:
    """Print the failure and exit at once, since no exception reaches a thread waiting in torch."""
    text = "".join(traceback.format_exception_only(failure))
    text = f"error: {failure}" if isinstance(failure, ReprotrainError) else text

    def say() -> None:
        with contextlib.suppress(OSError, ValueError):
            print(text, file=sys.stderr, flush=True)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()

    speaker = threading.Thread(target=say, daemon=True)  # a full pipe would hold this thread
    try:
        speaker.start()
        speaker.join(2 * _INTERVAL)
    finally:
        os._exit(ProcessLost.exit_code)


def lost_at_start() -> ProcessLost:
    return ProcessLost(
        "A process of this run ended while it was starting. "
        "The same command goes on from the newest checkpoint."
    )


def lost(error: Unreachable) -> ProcessLost:
    return ProcessLost(
        f"{error.who} of this run died or cannot be reached. "
        f"The same command goes on from the newest checkpoint.\nThe connection says: {error}"
    )


def silence(who: str) -> ProcessLost:
    return ProcessLost(
        f"{who} of this run has given no sign of life for {patience():.0f} seconds: it is "
        "stopped, or its host is down. The same command goes on from the newest checkpoint. "
        "If it was only busy, raise REPROTRAIN_PATIENCE."
    )
