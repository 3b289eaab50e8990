"""A group holds the processes of one run, which talk over `torch.distributed`.

When one process fails or is signalled, the others usually wait for it forever, or stop at different
steps. Here signals and exceptions travel with the ordinary messages, so that all processes learn of
them at the same point. That needs one rule: every process makes the same calls in the same order.
Only an *errand* is free of it: any process may `ask` for one, and the others run it as they wait.
"""

import contextlib
import datetime
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import Interrupted, ProcessLost, ReprotrainError
from ..torch_private import count_process_groups_anew, set_default_process_group
from . import heartbeat
from .channel import Channel, Transfer, Unreachable
from .heartbeat import Heartbeat, connecting, lost, patience
from .shared_memory import if_on_one_host
from .signals import StopRequest

T = TypeVar("T")
_ENDLESS = datetime.timedelta(days=30)  # the heartbeat tells a busy peer from a lost one


class _Links(NamedTuple):
    """Keeps separate connections, so that no message can be taken for a gradient."""

    messages: Channel
    tensors: Channel
    heartbeat: Heartbeat


class _Failure:
    """Carries an exception to the other ranks."""

    def __init__(self, error: BaseException, rank: int) -> None:
        text = "".join(traceback.format_exception(error))
        try:
            self.error: BaseException = pickle.loads(pickle.dumps(error))
        except Exception:
            self.error = ReprotrainError(f"{type(error).__name__}: {error}")
        if not isinstance(error, Exception):
            self.error = ProcessLost(f"Process {rank} was stopped. Run the same command again.")
        elif not isinstance(error, ReprotrainError):
            self.error.add_note(f"Raised in process {rank}:\n{text}")


class Group:
    """Stands for all processes of a run. It has one, until `connect` joins it to others."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.request = StopRequest()
        self.is_done = False  # all processes have come to the run's end, and will close
        self._links: _Links | None = None
        self._agreed_signal = 0
        self._broken = False
        # What one process of a sliced run may ask of all. Each gets the arguments, by the askers.
        self.errands: dict[str, Callable[[dict[int, Any]], Any]] = {}
        self._errand_error: BaseException | None = None
        self._pid = 0
        self._default: Any = None  # torch's default process group, while we are connected

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def connect(
        self,
        store: Any,
        rank: int,
        size: int,
        device: torch.device,
        has_lost_one: Callable[[], bool] = lambda: False,
        unblock: Callable[[], None] = lambda: None,
    ) -> None:
        """Join the other ranks. `unblock` is called if this one waits for one that is lost."""
        on_gpu, brief = device.type == "cuda", heartbeat.clock.timeout(patience())
        hook = sys.excepthook  # torch would put the rank before each line of a traceback
        made: list[Channel] = []

        def channel(process_group: Any) -> Channel:
            made.append(Channel(process_group, rank, size))
            return made[-1]

        try:
            if dist.is_initialized():  # by the user's script, whose processes may come far apart
                messages = channel(dist.new_group(backend="gloo", timeout=_ENDLESS))
            with connecting(has_lost_one, unblock):
                if not made:
                    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
                    dist.init_process_group(backend, None, _ENDLESS, size, rank, store)
                    messages = channel(dist.group.WORLD)
                # All processes come to a transfer together, from a `gather`.
                kind, limit = ("nccl", 2 * brief) if on_gpu else ("gloo", _ENDLESS)
                tensors = channel(dist.new_group(backend=kind, timeout=limit))
                beats = channel(dist.new_group(backend="gloo", timeout=brief))
                messages = if_on_one_host(messages)
                tensors = tensors if on_gpu else if_on_one_host(tensors)
        except BaseException as error:
            for each in reversed(made):  # or the next run would take them for a launcher's
                each.close(together=False)
            if not dist.is_initialized():
                count_process_groups_anew()
            if isinstance(error, RuntimeError | Unreachable):
                raise lost(Unreachable(None, error)) from error
            raise
        finally:
            sys.excepthook = hook
        self._links = _Links(messages, tensors, Heartbeat(beats, unblock))
        self.rank, self.size, self._default, self._pid = rank, size, dist.group.WORLD, os.getpid()
        set_default_process_group(None)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Let the user's code take itself for one process. A script's own group shows afterwards.

        A metric or a layer that exchanges whenever `torch.distributed` is initialised would count
        each batch several times, or wait forever for a process that makes no such call.
        """
        is_shown = self._links is None or dist.is_initialized()
        if self._links is not None:
            set_default_process_group(None)
        try:
            yield
        finally:
            if is_shown and self._links and self._links.messages.process_group != self._default:
                set_default_process_group(self._default)

    @contextlib.contextmanager
    def shown(self) -> Iterator[Any]:
        """Undo `hidden` for torch's own code, and yield the process group that carries tensors."""
        assert self._links is not None
        set_default_process_group(self._default)
        try:
            yield self._links.tensors.process_group
        finally:
            set_default_process_group(None)

    @property
    def ends_together(self) -> bool:
        has_failed = self._broken or (self._links and self._links.heartbeat.failure)
        return self.is_done and not has_failed

    def close(self) -> None:
        if (links := self._links) is not None:
            links.heartbeat.close()
            together = self.ends_together
            self._links, self._broken = None, True
            set_default_process_group(self._default)
            for channel in (links.heartbeat.channel, links.tensors, links.messages):
                channel.close(together)

    def share(self, count: int, rank: int | None = None) -> range:
        """Return the consecutive pieces of work, out of `count`, that fall to a rank."""
        rank = self.rank if rank is None else rank
        return range(rank * count // self.size, (rank + 1) * count // self.size)

    def own_shards(self, count: int) -> range:
        """Return this process's shards. Those that share a model's slices take them in turn."""
        return range(self.rank, count, self.size) if self.errands else self.share(count)

    def check_signal(self) -> None:
        """Raise if a signal has come. Every rank raises at the same point."""
        number = self._agreed_signal if self.size > 1 else self.request.signal
        if number:
            raise Interrupted(number)

    def gather(self, value: T) -> list[T]:
        """Return every process's value, by rank. Signals and failures travel along."""
        if self.size == 1:
            return [value]
        while self.errands and self._run_errands(None):
            pass
        return self._exchange(value)

    def ask(self, errand: str, argument: Any = None) -> Any:
        """Have all processes run an errand: each at its own next `ask`, or within a `gather`."""
        if os.getpid() != self._pid or self._links is None:
            raise ReprotrainError(
                "With run.fsdp, the live model cannot be read after the run, nor by a loader "
                "worker. reprotrain.load and epoch.model() give a whole one."
            )
        return self._run_errands((errand, argument))[errand]

    def _run_errands(self, own: tuple[str, Any] | None) -> dict[str, Any]:
        """Run what is asked for. An error ends the run even if it is caught, as others may wait."""
        if self._errand_error is not None:
            raise self._errand_error
        asked: dict[str, dict[int, Any]] = {}
        try:
            for rank, each in enumerate(self._exchange(own)):
                if each is not None:
                    asked.setdefault(each[0], {})[rank] = each[1]
            return {errand: self.errands[errand](arguments) for errand, arguments in asked.items()}
        except BaseException as error:
            self._errand_error = error
            self.fail(error)
            raise

    def _exchange(self, value: T) -> list[T]:
        messages = self._all_gather(self.request.signal, value)
        self._agreed_signal = max(number for number, _ in messages)
        for _, item in messages:
            if isinstance(item, _Failure):
                self._broken = True
                raise item.error
        return [item for _, item in messages]

    def from_main(self, value: T | None) -> T:
        """Return process 0's value. What the others pass is not sent."""
        return cast(T, self.gather(value if self.is_main else None)[0])

    def wait_for_all(self) -> None:
        self.gather(None)

    def fail(self, error: BaseException) -> None:
        """Hand an exception to the others: at their next `gather`, or else by the heartbeat."""
        if self._links is not None and not self._broken:
            self._broken, failure = True, _Failure(error, self.rank)
            self._links.heartbeat.own_failure = failure.error
            with contextlib.suppress(Exception):
                self._all_gather(0, failure)

    def transfer(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Move tensors between pairs. Both sides list theirs in the same order."""
        with self._exchanging() as links:
            links.tensors.transfer(sends, receives)
        if any(tensor.is_cuda for tensor, _ in receives):
            # NCCL has only queued it. The host waits later, at some time before the next message.
            links.heartbeat.start_waiting()

    def _all_gather(self, number: int, value: Any) -> list[tuple[int, Any]]:
        with self._exchanging() as links:
            return links.messages.all_gather((number, value))

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[_Links]:
        if (links := self._links) is None:
            raise ProcessLost("The other processes of this run have ended.")
        links.heartbeat.start_waiting()
        try:
            yield links
        except Unreachable as error:
            self._broken = True
            if self.request.is_urgent:  # which is why the others are gone
                raise KeyboardInterrupt from None
            raise links.heartbeat.failure or lost(error) from error
        finally:
            links.heartbeat.waiting_since = None
