"""An `Interpreter` runs jobs in new processes, under a chosen hash seed.

Importing torch takes seconds, so one new interpreter does that and then forks for each
job. The user's code is loaded only after the fork. macOS ends a fork that touches its libraries,
so there each job has a new interpreter.
"""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle

from ...errors import ProcessLost, ReprotrainError
from ...log import log
from ...processes.local import run_fresh
from ...processes.signals import die_with
from ...rebuild import provenance
from ...torch_private import COMPILER_MODULE

T = TypeVar("T")


class JobFailed(ReprotrainError):
    """The job raised an exception."""


class Interpreter:
    def __init__(self, hash_seed: int) -> None:
        self.hash_seed, self.forks = hash_seed, sys.platform == "linux"
        self._start()

    def _start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = run_fresh(
                _serve,
                theirs.fileno(),
                os.getpid(),
                self.forks,
                environment={"PYTHONHASHSEED": str(self.hash_seed)},
                descriptors=[theirs.fileno()],
            )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the function's result. Raise ProcessLost if the job is killed."""
        try:
            job = cloudpickle.dumps((function, arguments))
        except (pickle.PicklingError, TypeError) as error:
            raise ReprotrainError(
                f"The trainer cannot be sent to another process: {error}. Pass a factory."
            ) from error
        answer = None
        with contextlib.suppress(EOFError, OSError):
            self.connection.send_bytes(job)
            for message in iter(self.connection.recv, None):  # None: the job's process is gone
                answer = message
        if not self.forks:
            self.close()
            self._start()
        if answer is None:
            raise ProcessLost("The process that verify started has died.")
        fault, result = answer
        if fault:
            raise JobFailed(fault)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _serve(descriptor: int, parent: int, forks: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.setLevel(logging.ERROR)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    die_with(parent)
    # Done once here, so that no job has to.
    for slow_module in ("filelock", COMPILER_MODULE):
        importlib.import_module(slow_module)
    provenance.packages()
    gc.freeze()  # else each job's first collection copies every page
    connection, server = Connection(descriptor), os.getpid()
    with contextlib.suppress(EOFError):
        if not forks:
            connection.send(_answer(connection.recv_bytes()))
            connection.send(None)
        while forks:
            job = connection.recv_bytes()
            if not (child := os.fork()):
                with contextlib.suppress(BaseException):
                    die_with(server)
                    connection.send(_answer(job))
                os._exit(0)
            os.waitpid(child, 0)
            connection.send(None)


def _answer(job: bytes) -> tuple[str | None, Any]:
    """Return a fault, or else the result."""
    try:
        function, arguments = pickle.loads(job)
        return None, function(*arguments)
    except ReprotrainError as error:
        return str(error), None
    except BaseException:
        return f"The trainer raised an exception:\n{traceback.format_exc()}", None
