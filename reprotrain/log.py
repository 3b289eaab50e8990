"""The logger. An application's own handlers hear it, and it prints on stderr unless they do."""

import contextlib
import logging
import sys
from collections.abc import Iterator


class _Console(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if _printed_by_the_application(record):
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # A closed terminal or pipe is no reason to lose a run.
        with contextlib.suppress(OSError), tqdm.external_write_mode(file=sys.stderr, nolock=True):
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _printed_by_the_application(record: logging.LogRecord) -> bool:
    return log.propagate and any(
        isinstance(handler, logging.StreamHandler)
        and handler.stream in (sys.stderr, sys.stdout)
        and record.levelno >= handler.level
        for handler in logging.root.handlers
    )


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data file cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


@contextlib.contextmanager
def log_level(level: int) -> Iterator[None]:
    """Drop what is below a level, for a while."""
    before = log.level
    log.setLevel(max(level, before))
    try:
        yield
    finally:
        log.setLevel(before)


def warn_once(message: str) -> None:
    """Warn once in a process, of something that is found each time that a file is read."""
    for found in _gatherers:
        found.add(message)
    if message not in _warned and log.isEnabledFor(logging.WARNING):
        _warned.add(message)
        log.warning(message)


@contextlib.contextmanager
def gathering_warnings() -> Iterator[set[str]]:
    """Collect what `warn_once` is given, so that it can be said again when a cache is used."""
    _gatherers.append(found := set[str]())
    try:
        yield found
    finally:
        _gatherers[:] = [other for other in _gatherers if other is not found]


_warned: set[str] = set()
_gatherers: list[set[str]] = []
log = logging.getLogger("reprotrain")
log.addFilter(_make_printable)
log.addHandler(_Console())
if log.level == logging.NOTSET:  # else the application has chosen one
    log.setLevel(logging.INFO)
