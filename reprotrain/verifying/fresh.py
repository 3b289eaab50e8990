"""Running jobs in new processes, under a chosen hash seed.

Importing torch takes seconds, so one new interpreter does that and then forks for each
job. The user's code is loaded only after the fork.
"""

import contextlib
import gc
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ..errors import ProcessLost, ReprotrainError
from ..log import log
from ..parts.signals import die_with
from ..storage import provenance
from ..training.helpers import run_fresh

T = TypeVar("T")


class JobFailed(ReprotrainError):
    """The job raised an exception."""


class Interpreter:
    def __init__(self, folder: Path, hash_seed: int) -> None:
        self.folder = folder / f"jobs-{hash_seed}"
        self.folder.mkdir()
        self.process = run_fresh(_serve, self.folder, os.getpid(), PYTHONHASHSEED=str(hash_seed))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the function's result. Raises ProcessLost if the job is killed."""
        job, answer, done = (self.folder / name for name in ("job", "answer", "done"))
        answer.unlink(missing_ok=True)
        try:
            job.with_suffix(".new").write_bytes(cloudpickle.dumps((function, arguments)))
        except (pickle.PicklingError, TypeError) as error:
            raise ReprotrainError(
                f"The trainer cannot be sent to another process: {error}. Pass a factory."
            ) from error
        job.with_suffix(".new").rename(job)
        while not done.exists() and self.process.poll() is None:
            time.sleep(0.01)
        done.unlink(missing_ok=True)
        if not answer.exists():
            raise ProcessLost("The process that verify started has died.")
        fault, result = pickle.loads(answer.read_bytes())
        if fault:
            raise JobFailed(fault)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def _serve(folder: Path, parent: int) -> None:
    import filelock  # noqa: F401
    import torch._dynamo  # noqa: F401  (every optimizer imports it, slowly)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.setLevel(logging.ERROR)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    die_with(parent)
    provenance.packages(), provenance.other_code()  # cached, for all jobs
    gc.freeze()  # else each job's first collection copies every page
    while True:
        while not (folder / "job").exists():
            time.sleep(0.01)
        job, server = (folder / "job").read_bytes(), os.getpid()
        (folder / "job").unlink()
        if not (child := os.fork()):
            with contextlib.suppress(BaseException):
                die_with(server)
                (folder / "answer").write_bytes(pickle.dumps(_answer(job)))
            os._exit(0)
        os.waitpid(child, 0)
        (folder / "done").touch()


def _answer(job: bytes) -> tuple[str | None, Any]:
    try:
        function, arguments = pickle.loads(job)
        return None, function(*arguments)
    except ReprotrainError as error:
        return str(error), None
    except BaseException:
        return f"The trainer raised an exception:\n{traceback.format_exc()}", None
