"""Noticing a process that has stopped without dying.

One that is frozen, or whose host has lost power, closes no socket. A time limit on each exchange
cannot tell it from one that is in a long validation. So a thread in each process sends the others
a sign of life every second, whatever its main thread does.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from ..errors import ProcessLost, ReprotrainError
from .channel import Channel, Unreachable

_BEAT = 1.0  # seconds
_CLOSING = "closing"


def patience() -> float:
    """The seconds for which a process may give no sign of life."""
    text = os.environ.get("REPROTRAIN_PATIENCE", "300")
    if not text.isdecimal() or not int(text):
        raise ReprotrainError(f"REPROTRAIN_PATIENCE must be a number of seconds, not '{text}'.")
    return float(text)


class Pulse:
    def __init__(self, channel: Channel, unblock: Callable[[], None]) -> None:
        self.channel = channel
        self.news: BaseException | None = None  # this process's own failure, to be passed on
        self.trouble: BaseException | None = None  # the first that is known, of any process
        self.waiting_since: float | None = None  # while the main thread is in an exchange
        self.unblock = unblock  # what may end that wait
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pulse", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join(5 * _BEAT)

    def _run(self) -> None:
        while self.trouble is None:
            news = _CLOSING if self._is_closing.wait(_BEAT) else self.news
            began = time.monotonic()
            try:
                heard = self.channel.swap(news)
            except Unreachable as error:
                is_silent = time.monotonic() - began > 0.9 * patience()
                self.trouble = silence(error.who) if is_silent else lost(error)
            else:
                if _CLOSING in heard:
                    return
                self.trouble = next(filter(None, heard), None)
        if self._stays_stuck():
            self.unblock()
        if self._stays_stuck():
            _leave(self.trouble)

    def _stays_stuck(self) -> bool:
        """Wait until the main thread has been in one exchange for too long, or has closed."""
        began, grace = time.monotonic(), max(2 * _BEAT, patience() / 10)
        while not self._is_closing.wait(_BEAT / 4):
            since = self.waiting_since
            if since is not None and time.monotonic() - max(since, began) > grace:
                return True
        return False


@contextlib.contextmanager
def connecting(has_lost_one: Callable[[], bool], unblock: Callable[[], None]) -> Iterator[None]:
    """Keep watch while there is no pulse yet. All processes must be about to connect.

    Torch waits without end for a process that dies before it has a connection to close.
    """
    is_over, limit = threading.Event(), patience()

    def watch() -> None:
        waited = 0.0  # not by the clock, which goes on while a whole job is suspended
        while not is_over.wait(2 * _BEAT):
            waited += 2 * _BEAT
            if (is_lost := has_lost_one()) or waited > limit:
                unblock()
                _leave(lost_at_start() if is_lost else silence("Another process"))

    watcher = threading.Thread(target=watch, name="connecting", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def _leave(trouble: BaseException) -> NoReturn:
    """No exception can reach a thread that waits in torch. A run survives any sudden end."""
    text = "".join(traceback.format_exception_only(trouble))
    text = f"error: {trouble}" if isinstance(trouble, ReprotrainError) else text

    def say() -> None:
        with contextlib.suppress(OSError, ValueError):
            print(text, file=sys.stderr, flush=True)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()

    speaker = threading.Thread(target=say, daemon=True)  # a full pipe would hold this thread
    try:
        speaker.start()
        speaker.join(2 * _BEAT)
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
