"""The errors that reprotrain raises."""

import difflib
import signal
from collections.abc import Iterable

# Windows lacks the last, and must get far enough to say that it is not supported.
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGUSR1")]


class ReprotrainError(Exception):
    """A fault that reprotrain detected. The message says what, where, and what to do."""

    exit_code = 2


class ProcessLost(ReprotrainError):
    """Another process of the run died."""

    exit_code = 3


class Interrupted(SystemExit):
    """A signal stopped the run. Uncaught, it ends the program with 128 + the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def nearest(word: str, known: Iterable[str], likeness: float = 0.5) -> str | None:
    """Return the known word that a mistyped one most likely stands for."""
    matches = difflib.get_close_matches(word, sorted(known), n=1, cutoff=likeness)
    return matches[0] if matches else None


def suggestion(word: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """Return a sentence that offers the known word nearest to a mistyped one."""
    options = sorted(known)
    if (match := nearest(word, options, likeness)) is not None:
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(options)}."
