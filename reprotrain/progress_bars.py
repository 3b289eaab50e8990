"""Showing how far long work has come, other than training: a validation, a replay, a recheck.

Such work lies deep in code that prints nothing, and a recheck even silences the user's prints. So
the work only counts, and whoever has started it decides whether that is shown, and on what stream.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TextIO

_BAR_AFTER, LINE_SECONDS = 1.0, 10.0
_stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)


@contextlib.contextmanager
def showing_progress(wanted: bool = True) -> Iterator[None]:
    before = _stream.get()
    _stream.set((before or sys.stderr) if wanted else None)
    try:
        yield
    finally:
        _stream.set(before)


@contextlib.contextmanager
def counting(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many are done. Quick work shows nothing."""
    stream = _stream.get()
    if stream is None:
        yield lambda done: None
    elif stream.isatty():
        with bar(desc=title, total=total, file=stream, delay=_BAR_AFTER) as shown:
            yield lambda done: shown.update(done - shown.n)
    else:
        spoke = time.monotonic()

        def line(done: int) -> None:
            nonlocal spoke
            if time.monotonic() - spoke >= LINE_SECONDS:
                spoke = time.monotonic()
                with contextlib.suppress(OSError):
                    print(f"{title}: {done:,} of {total:,} {unit}", file=stream, flush=True)

        yield line


def bar(**options: Any) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no thread of its own: this process forks

    layout = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{remaining} left{postfix}]"
    if options["total"] is None:
        layout = "{desc} {n} steps [{elapsed}{postfix}]"
    return Bar(bar_format=layout, dynamic_ncols=True, leave=False, **options)
