"""The logger. It writes to stderr, above any progress bar."""

import contextlib
import logging
import sys
from collections.abc import Iterator


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            with tqdm.external_write_mode(file=sys.stderr, nolock=True):
                print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:  # a closed terminal or pipe is no reason to lose a run
            pass


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data file cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


@contextlib.contextmanager
def log_level(level: int) -> Iterator[None]:
    before = log.level
    log.setLevel(max(level, before))
    try:
        yield
    finally:
        log.setLevel(before)


log = logging.getLogger("reprotrain")
log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False
