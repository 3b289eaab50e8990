"""Telling a pipe that stands for a file from one whose writer waits for answers."""

import contextlib
import os
import select
import stat
import sys
import tempfile
import threading
import time
from pathlib import Path

_PATIENCE = 0.5  # seconds, from its first bytes, in which a pipe may end
_MOST_HELD = 64 << 20
_BLOCK = 1 << 16


def is_open_pipe(path: Path) -> bool:
    """Tell whether the path is stdin, and more may still be written to that, or typed."""
    if str(path) not in ("-", "/dev/stdin"):
        return False
    try:
        return not stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    except (OSError, ValueError):  # a stand-in for it, which holds all that it ever will
        return False


def wait_for_stdin() -> None:
    """Turn stdin into a file, however long it takes to end."""
    _replace_stdin(sys.stdin.buffer.read())


def settle_stdin() -> None:
    """Turn stdin into a file if it ends soon, as after `cat`. Else leave it a pipe, as it was."""
    stdin = sys.stdin.fileno()
    if os.isatty(stdin):
        return
    held = bytearray(block := os.read(stdin, _BLOCK))
    deadline = time.monotonic() + _PATIENCE
    while block and len(held) < _MOST_HELD and (left := deadline - time.monotonic()) > 0:
        if select.select([stdin], [], [], left)[0]:
            held += (block := os.read(stdin, _BLOCK))
    if block:
        reading, writing = os.pipe()
        threading.Thread(target=_pass_on, args=(held, os.dup(stdin), writing), daemon=True).start()
        os.dup2(reading, stdin)
        os.close(reading)
    else:
        _replace_stdin(held)


def _replace_stdin(content: bytes | bytearray) -> None:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        os.dup2(file.fileno(), sys.stdin.fileno())


def _pass_on(block: bytes, source: int, target: int) -> None:
    with contextlib.suppress(OSError), open(target, "wb") as pipe:
        while block:
            pipe.write(block)
            pipe.flush()
            block = os.read(source, _BLOCK)
