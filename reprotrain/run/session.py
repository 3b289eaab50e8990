"""One use of a run: its processes, its lock and its signals, from opening to closing.

Every process of a run makes the same calls, and process 0 alone writes. If one of them skipped an
exchange, the others would wait for it forever. So those outside the loop are all in `open`, in the
order of its numbered stages, and in `all_go_on` and `close`.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .. import order
from ..determinism import portable
from ..determinism.flags import choose_device, deterministic_mode
from ..errors import ProcessLost, ReprotrainError
from ..installation import SYSTEMS
from ..log import log, log_level
from ..parallel.group import Group
from ..parallel.launcher import join_launched, launched_size, place_among_neighbours
from ..parallel.local import LocalProcesses, can_fork, process_count
from ..training import door
from ..training.data import Data
from ..training.protocol import TrainerProtocol, scope_of
from ..training.stages import Stages
from ..waiting import showing_progress
from .advice import advice
from .agreement import check_same_run, check_same_state, purpose_of
from .driver import Driver
from .identity import Description
from .importing import stop_if_only_importing
from .listeners.console import introduce
from .older_data import describe_in_its_edition
from .opening import Run, Stored, follow_run, note_start, open_run
from .origin import note_end_of_training
from .rebuild import Factory, factory_of
from .spread import Spread, safe_spread, usable_workers
from .understood import tell_what_was_read


class Session:
    """Call `open` inside `own_flags()`, train inside `working()`, and `close` in any case."""

    def __init__(
        self,
        trainer: TrainerProtocol,
        read_only: bool = False,
        group: Group | None = None,
        most_eval_batches: int | None = None,
    ) -> None:
        stop_if_only_importing()
        if sys.platform == "win32":
            raise ReprotrainError(SYSTEMS)
        if "config" not in vars(trainer):
            raise ReprotrainError(
                f"{type(trainer).__name__}.__init__ must call super().__init__(**settings)."
            )
        self.trainer, self.read_only, self.group = trainer, read_only, group or Group()
        self.data = Data(trainer, most_eval_batches)
        self.callers_dtype = torch.get_default_dtype()
        self.local_processes = LocalProcesses()
        self.resources = contextlib.ExitStack()
        self.resources.callback(order.forget)
        self.driver: Driver | None = None  # once the run is open, unless it is read only
        # Under a launcher each process runs the user's loop, and must tell the others if it leaves.
        self.in_the_users_loop = False
        self.has_own_flags = False
        self.spread = Spread(1, usable_workers(trainer.config))

    def open(self) -> Run:
        """Find the run, and bring every process to its state."""
        trainer, group = self.trainer, self.group
        with self.working():  # 1. Meet the processes that a launcher has started.
            portable.check_kernels(trainer.config.trainer, trainer.device)
            if launched_size() > group.size:
                self._join_launched()
            procs = process_count(trainer.config, trainer.device, group.size)
        with self.working():  # 2. Agree on which run this is. Process 0 opens it.
            description = self._describe()
            check_same_run(group, trainer.config, description)
            lock = None if self.read_only else self.resources
            run = open_run(trainer, self.data, description, lock) if group.is_main else None
        with self.working(defer_signals=not self.read_only):
            if run is not None and self._will_train(run):  # 3. Start the missing processes.
                self._stages(run).check()
                wanted = Spread(procs, self.spread.workers)
                self.spread = safe_spread(run.state, run.data, wanted, group.size > 1)
                procs = self.spread.procs
                note_start(run, procs)
                introduce(run, procs)
                if not run.state.progress.step:
                    tell_what_was_read(run.data)
                for warning in advice(run.state, run.data, self.callers_dtype):
                    log.warning(warning)
                if procs > group.size:
                    self._start_local_processes(run, description, procs)
            return self._join_in(run, description)  # 4. The others follow process 0.

    @contextlib.contextmanager
    def working(self, defer_signals: bool = False) -> Iterator[None]:
        """Work under our own flags and signal handlers, and give the caller's back.

        While there is a driver, there is something to save, so a signal waits for a safe point.
        """
        with self.own_flags(), contextlib.ExitStack() as stack:
            stack.enter_context(log_level(self._least_log_level()))
            stack.enter_context(showing_progress(self._least_log_level() < logging.WARNING))
            if defer_signals or self.driver is not None:
                stack.enter_context(self.group.request.listening())
            if self.group.is_main and self.local_processes:
                stack.enter_context(self.group.request.unblocking(self.local_processes.kill))
            try:
                yield
            except BaseException as error:
                self.in_the_users_loop = False
                if isinstance(error, ProcessLost):
                    for death in self.local_processes.deaths():
                        error.add_note(death)
                if self.driver is None:
                    self.group.fail(error)
                else:
                    self.driver.on_error(error)
                raise
            finally:
                if self.driver is not None:
                    door.show(self.trainer, self.driver.state.progress.counters())

    @contextlib.contextmanager
    def own_flags(self) -> Iterator[None]:
        """Only the outermost use sets them, so one that `build_model` sets lasts through `fit`."""
        if self.has_own_flags:
            yield
            return
        with deterministic_mode(self.trainer.config.trainer, self.trainer.device):
            self.has_own_flags = True
            try:
                yield
            finally:
                self.has_own_flags = False

    def fit(self) -> dict[str, Any]:
        with self.own_flags():
            self.open()
            return self.train_to_the_end()

    def train_to_the_end(self) -> dict[str, Any]:
        assert self.driver is not None
        with self.working():
            while not self.driver.run.finished:
                self.driver.train_epoch()
            self.in_the_users_loop = False
            return self.driver.finish()

    def all_go_on(self) -> bool:
        """After the body of the user's loop: whether every process is still in that loop."""
        if not self.in_the_users_loop:
            return True
        self.in_the_users_loop = False  # if the exchange fails, `close` must not try another
        self.in_the_users_loop = all(self.group.gather(True))
        return self.in_the_users_loop

    def close(self) -> None:
        with self.resources:
            if self.in_the_users_loop:  # the others are waiting in `all_go_on`
                with contextlib.suppress(ReprotrainError):
                    self.group.gather(False)
            if self.group.ends_together:  # the others are closing too, and NCCL waits for all
                self.group.close()
            self.local_processes.stop()
            self.group.close()

    def _join_launched(self) -> None:
        trainer, group, name = self.trainer, self.group, self.trainer.config.run.device
        join_launched(group, trainer.device, lambda: purpose_of(trainer))
        self.in_the_users_loop = group.size > 1
        if trainer.device.type == "cuda":
            scope_of(trainer).device = choose_device(name, place_among_neighbours(group, name))
            torch.cuda.set_device(trainer.device)

    def _describe(self) -> Description:
        registry = scope_of(self.trainer).registry
        registry.reset()
        self.resources.callback(registry.unseal)
        self.resources.callback(note_end_of_training, self.trainer)
        return describe_in_its_edition(self.trainer, self.data)

    def _will_train(self, run: Run) -> bool:
        return not self.read_only and not run.finished

    def _stages(self, run: Run) -> Stages:
        return Stages(
            run.state,
            run.data,
            self.group,
            run.manifest.plan,
            run.history.state_at,
            self.spread.workers,
        )

    def _start_local_processes(self, run: Run, description: Description, procs: int) -> None:
        config, group = self.trainer.config, self.group
        devices = [choose_device(config.run.device, rank) for rank in range(procs)]
        if can_fork(config) and not self.data.streams():  # which may hold threads and sockets
            self.local_processes.fork(group, devices, lambda: self._serve_forked(run, description))
        else:
            serve = functools.partial(_serve, factory_of(self.trainer), self.data.most_eval_batches)
            self.local_processes.spawn(group, devices, serve)
            check_same_run(group, config, description)  # they have come to stage 2

    def _serve_forked(self, run: Run, description: Description) -> None:
        """A fork has process 0's state already, so it enters at stage 4."""
        with self.working():
            self._join_in(run, description)
        self.train_to_the_end()

    def _join_in(self, run: Run | None, description: Description) -> Run:
        stored: Stored = self.group.from_main(None if run is None else run.stored)
        if run is None:
            self.data.own_shards = self.group.share(self.trainer.config.trainer.shards)
            run = follow_run(self.trainer, self.data, description, stored)
            self.data.own_shards = None
        if self.group.size > 1 and self._will_train(run):
            check_same_state(self.group, run.state.capture())
        if not self.read_only:
            self.driver = Driver(run, self._stages(run), self.resources)
        return run

    def _least_log_level(self) -> int:
        if not self.group.is_main:
            return logging.ERROR
        return logging.WARNING if self.trainer.config.run.quiet else logging.NOTSET


@contextlib.contextmanager
def driving(trainer: TrainerProtocol, most_eval_batches: int | None = None) -> Iterator[Driver]:
    """Open a run for a caller that wants to see each event, as `verify` does."""
    with (
        contextlib.closing(Session(trainer, most_eval_batches=most_eval_batches)) as session,
        session.own_flags(),
    ):
        session.open()
        assert session.driver is not None
        with session.working():
            yield session.driver


def _serve(
    factory: Factory, most_eval_batches: int | None, group: Group, device: torch.device
) -> None:
    """The whole life of a process that was started afresh."""
    trainer = factory()
    scope_of(trainer).device = device
    Session(trainer, group=group, most_eval_batches=most_eval_batches).fit()
