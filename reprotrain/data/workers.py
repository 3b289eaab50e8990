"""The loader calls one function in forked workers.

Torch's `DataLoader` cannot stand in for them. In its workers `get_worker_info()` answers, so a data
set that seeds itself by it, as many do, would give other bits with workers than without. And it
reports a dead worker from a signal handler, which may strike in the middle of an update.
"""

import contextlib
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, NoReturn, TypeVar

import cloudpickle
import torch

from ..errors import ProcessLost
from ..processes import signals
from ..processes.local import reopen_files

T = TypeVar("T")
_function: Callable[..., Any]  # in a worker. It comes with the fork, so it need not be picklable


class Workers(Generic[T]):
    def __init__(self, count: int, function: Callable[..., T]) -> None:
        fork = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, fork, _start, (function, os.getpid()))
        others = set(multiprocessing.active_children())
        with signals.blocked(), _without_collecting():  # the workers leave signals to us
            self._pool.submit(int)  # the first job forks them
        self._processes = set(multiprocessing.active_children()) - others

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def submit(self, *arguments: Any) -> Callable[[], T]:
        """Start a call. Return a function that waits for its result."""
        try:
            future = self._pool.submit(_call, *arguments)
        except BrokenProcessPool:
            self._give_up()
        return lambda: self._result(future)

    def _result(self, future: Future[bytes]) -> T:
        try:
            result: T = cloudpickle.loads(future.result())
        except BrokenProcessPool:
            self._give_up()
        return result

    def _give_up(self) -> NoReturn:
        for process in self._processes:  # which are deaf to the pool's own SIGTERM
            process.kill()
        raise ProcessLost(
            "A loader worker died, perhaps for lack of memory. "
            "The same command goes on from the newest checkpoint."
        ) from None


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, so that it does not run in a fork before `_start`."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start(function: Callable[..., Any], parent: int) -> None:
    global _function
    _function = function
    gc.freeze()  # the parent's garbage may hold a GPU's tensors, and freeing one aborts a fork
    gc.enable()
    reopen_files()
    signals.die_with(parent)
    torch.set_num_threads(1)


def _call(*arguments: Any) -> bytes:
    return bytes(cloudpickle.dumps(_function(*arguments)))
