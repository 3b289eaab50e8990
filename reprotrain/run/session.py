"""A session holds a run's processes, its lock and its signals, from opening to closing.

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

from .. import order, slices
from ..config import Config, is_universal
from ..data.datasets import Data
from ..data.summary import what_was_read
from ..determinism import portable
from ..determinism.flags import choose_device, deterministic_mode
from ..errors import ProcessLost, ReprotrainError
from ..installation import SYSTEMS
from ..log import log, log_level
from ..processes.group import Group
from ..processes.launcher import join_launched, launched_size, place_among_neighbours
from ..processes.local import LocalProcesses, Serve, can_fork, process_count
from ..program import user_calls
from ..program.inputs import Recorder
from ..program.user_calls import TrainerProtocol, scope_of
from ..progress_bars import showing_progress
from ..rebuild.importing import stop_if_only_importing
from ..rebuild.origin import note_end_of_training, origin_of
from ..rebuild.trainers import Factory, factory_of
from ..reporting.console import introduce
from ..state.attributes import Attributes
from ..storage.checkpoint import Checkpoint
from ..storage.inputs import read_inputs
from ..storage.rows import differing
from ..training.held import widen_held
from ..training.stages import Stages
from .agreement import check_same_run, check_same_state, purpose_of
from .driver import Driver
from .history import lost_in
from .identity import Description, describe_run
from .naming import take_default_dtype, take_implied_settings
from .open_run import Run, Stored
from .opening import follow_run, open_run, take_part

_NOT_TRAINING = ("", "on_finish", "snapshot", "digest")  # purposes of calls


class Session:
    """Call `open` inside `own_flags()`, train inside `working()`, and `close` in any case."""

    def __init__(
        self,
        trainer: TrainerProtocol,
        read_only: bool = False,
        group: Group | None = None,
        most_eval_batches: int | None = None,
        is_looping: bool = False,
    ) -> None:
        stop_if_only_importing()
        if sys.platform == "win32":
            raise ReprotrainError(SYSTEMS)
        if "config" not in vars(trainer):
            raise ReprotrainError(
                f"{type(trainer).__name__}.__init__ must call super().__init__(**settings)."
            )
        take_default_dtype(trainer)
        self.trainer, self.read_only, self.group = trainer, read_only, group or Group()
        self.data = Data(trainer, most_eval_batches)
        self.local_processes = LocalProcesses()
        self.resources = contextlib.ExitStack()
        self.resources.callback(order.forget)
        self.driver: Driver | None = None  # once the run is open, unless it is read only
        # Under a launcher each process runs the user's loop, and must tell the others if it leaves.
        self.in_the_users_loop = False
        self.has_own_flags = False
        self.is_in_the_body = False  # of the user's loop
        self.records_inputs = False
        self.mesh: Any = None  # with run.fsdp on several processes
        scope = scope_of(trainer)
        scope.is_looping = is_looping
        scope.inputs = Recorder(lambda: scope.call.purpose not in _NOT_TRAINING)

    def open(self) -> Run:
        """Find the run, and bring every process to its state."""
        trainer, group = self.trainer, self.group
        with self.working():  # 1. Meet the processes that a launcher has started.
            portable.check_kernels(trainer.config.trainer, trainer.device)
            if launched_size() > group.size:
                self._join_launched()
            count = functools.partial(process_count, trainer.config, trainer.device, group.size)
            if trainer.config.run.fsdp and count() > 1 and not self.read_only:
                self._begin_slicing(count())
        with self.working():  # 2. Agree on which run this is. Process 0 opens it.
            description = self._describe()
            items = max(map(len, self.data.rollouts().values()), default=0)
            procs = count(0 if trainer.config.run.fsdp else items)
            if self.mesh:
                group.errands["open"] = functools.partial(take_part, description)
            check_same_run(group, trainer.config, description)
            self.records_inputs = description.has_code
        with self.working():
            run = open_run(description, self.read_only) if group.is_main else None
            if run is not None:
                self.resources.push(run.lock)
                self.resources.callback(self._leave, run)
        with self.working(defer_signals=not self.read_only):
            if run is not None and self._will_train(run):
                self._introduce(run, procs)
                if procs > group.size and not description.has_code:  # 3. Start missing processes.
                    self._add_processes(run, description, procs)
            return self._join_in(run, description, procs)  # 4. The others follow process 0.

    @contextlib.contextmanager
    def working(self, defer_signals: bool = False) -> Iterator[None]:
        """Work under our own flags and signal handlers, and give the caller's back.

        While there is a driver, there is something to save, so a signal waits for a safe point.
        """
        with self.own_flags(), contextlib.ExitStack() as stack:
            stack.enter_context(self.group.hidden())
            stack.enter_context(slices.using(self.mesh))
            stack.enter_context(log_level(self._least_log_level()))
            stack.enter_context(showing_progress(self._least_log_level() < logging.WARNING))
            if self.records_inputs:
                stack.enter_context(scope_of(self.trainer).inputs.recording())
            if defer_signals or self.driver is not None:
                stack.enter_context(self.group.request.listening())
            may_start_some = self.driver is not None and self.driver.spread_out is not None
            if self.group.is_main and (self.local_processes or may_start_some):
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
                    user_calls.show(self.trainer, self.driver.state.progress.counters())

    @contextlib.contextmanager
    def own_flags(self) -> Iterator[None]:
        """Set our flags, unless that is done: one that `build_model` sets lasts through `fit`."""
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
        """Tell, after the body of the user's loop, whether every process is still in that loop."""
        if not self.in_the_users_loop:
            return True
        self.in_the_users_loop = False  # if the exchange fails, `close` must not try another
        self.in_the_users_loop = all(self.group.gather(True))
        return self.in_the_users_loop

    def close(self) -> None:
        with self.resources:
            self.resources.callback(self.local_processes.remove_store)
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

    def _begin_slicing(self, procs: int) -> None:
        """Start all processes at once, since not one of them may build the model whole."""
        from ..slices.mesh import Mesh  # which no other run waits to import

        trainer, group, batches = self.trainer, self.group, self.data.most_eval_batches
        if (config := trainer.config.trainer).compile or is_universal(config):
            setting = "trainer.compile" if config.compile else "trainer.arithmetic=universal"
            raise ReprotrainError(f"run.fsdp cannot keep the bits of {setting}. Turn one off.")
        if group.size == 1:
            self._start_processes(procs, lambda *_: Session(trainer, False, group, batches).fit())
        self.mesh = Mesh(group, trainer.device)

    def _describe(self) -> Description:
        registry = scope_of(self.trainer).registry
        widen_held(self.trainer)  # before their untrained state is noted
        registry.reset()
        self.resources.callback(registry.unseal)
        self.resources.callback(note_end_of_training, self.trainer)
        take_implied_settings(self.trainer)
        description = describe_run(self.trainer, self.data)
        self.resources.callback(description.additions.forget_later)
        return description

    def _leave(self, run: Run) -> None:
        """Note what training has changed, so that the same trainer can open a run again."""
        if run.recheck is not None and self.group.is_main:
            run.recheck.discard()
        attributes, before = run.state.part(Attributes), scope_of(self.trainer).backup.digests
        with contextlib.suppress(Exception):  # after an error the state may be half built
            if not self.is_in_the_body:
                attributes.look(run.state, hurries=True)
            now = attributes.latest
            origin_of(self.trainer).trained_rows = {
                path: now.digests.get(path)
                for path in differing(before, now.digests, now.walk.unread)
            }

    def _will_train(self, run: Run) -> bool:
        return not self.read_only and not run.finished

    def _introduce(self, run: Run, procs: int) -> None:
        Stages(run.state, run.data, self.group, run.history().state_at).check()
        scope_of(self.trainer).inputs.own_files = run.home.own_files()
        run.note_start(procs)
        introduce(run, procs)
        if not run.state.progress.step:
            for line in what_was_read(run.data):
                log.info(line)

    def _share_the_work(self, driver: Driver, procs: int) -> None:
        """Start the workers. With the user's code, first make a step alone, to see its changes."""
        watch, stages = driver.shared_work, driver.stages
        workers = _usable_workers(self.trainer.config)
        if not driver.description.has_code:
            stages.workers = workers
            return
        if self.mesh and self.local_processes and _is_steered(driver.run):
            raise ReprotrainError(
                "Your loop's body changes what training reads, and run.fsdp's other processes do "
                "not run that body. Change it in on_epoch_end, or start them with torchrun."
            )
        if self.mesh:  # no process can make a step alone, but each can compute all shards
            stages.group = Group()
        watch.procs, stages.watch_loading = stages.group.size, watch.watch_loading
        if self.trainer.config.trainer.shards > 1 or workers:
            driver.state.sharing = watch.working
        if stages.group.size > 1:
            stages.workers = watch.workers = workers
        elif procs > 1 or workers:
            driver.spread_out = functools.partial(self._spread_out, driver, procs, workers)
            if driver.checkpointer is not None and procs > 1:
                driver.checkpointer.holds_next_line = True

    def _spread_out(self, driver: Driver, procs: int, workers: int) -> None:
        run, watch = driver.run, driver.shared_work
        procs, workers = watch.allowed(procs, workers)
        if procs > 1 and _is_steered(run):
            log.warning(
                "Your loop's body changes what training reads, so it trains on one process."
            )
            procs = 1
        driver.stages.workers = watch.workers = workers
        if procs > 1 and self.mesh:
            driver.stages.group, watch.procs = self.group, procs
        elif procs > 1:
            assert driver.checkpointer is not None
            if self._can_fork():
                driver.checkpointer.saver.wait()
            else:  # a process that starts afresh takes the state from a checkpoint
                driver.checkpointer.save_and_wait()
                newest = driver.checkpointer.newest
                run.newest = Checkpoint(newest) if newest else None
            self._add_processes(run, driver.description, procs)
            self._meet(run, driver.description)
            watch.procs = procs

    def _can_fork(self) -> bool:
        return can_fork(self.trainer.config) and not self.data.streams()  # which may hold threads

    def _start_processes(self, procs: int, serve: Serve) -> None:
        """Start forks that call `serve`, or else new interpreters that begin at stage 1."""
        devices = [choose_device(self.trainer.config.run.device, rank) for rank in range(procs)]
        if not self._can_fork():
            serve = functools.partial(_serve, factory_of(self.trainer), self.data.most_eval_batches)
        self.local_processes.start(self.group, devices, serve, self._can_fork())

    def _add_processes(self, run: Run, description: Description, procs: int) -> None:
        self._start_processes(procs, lambda *_: self._serve_forked(run, description))
        if not self._can_fork():  # they have come to stage 2
            check_same_run(self.group, self.trainer.config, description)

    def _serve_forked(self, run: Run, description: Description) -> None:
        """Train in a forked process. It has process 0's state already, so it enters at stage 4."""
        self.driver = None  # process 0's
        with self.working(defer_signals=True):
            self._join_in(run, description, self.group.size)
        self.train_to_the_end()

    def _join_in(self, run: Run | None, description: Description, procs: int) -> Run:
        run = self._meet(run, description)
        scope_of(self.trainer).run_dir = run.home.path
        if not self.read_only:
            driver = Driver(run, description, self.group)
            self.resources.callback(driver.close)
            driver.listen()
            self.driver = driver
            if not run.finished:
                self._share_the_work(driver, procs)
        return run

    def _meet(self, run: Run | None, description: Description) -> Run:
        """Bring a process that has no state yet to that of process 0."""
        stored: Stored = self.group.from_main(None if run is None else run.stored)
        if run is None:
            # A replay reads all lanes.
            is_whole = stored.newest is None or not lost_in(stored.newest, self.trainer)
            shards = self.group.own_shards(self.trainer.config.trainer.shards)
            self.data.own_shards = shards if is_whole else None
            run = follow_run(description, stored)
            self.data.own_shards = None
            self.resources.callback(self._leave, run)
        if self.group.size > 1 and self._will_train(run):
            check_same_state(self.group, run.state.capture())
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


def _is_steered(run: Run) -> bool:
    """Tell whether the body of the user's loop has changed anything that training reads."""
    return any(read_inputs(run.home.inputs)[1].values())


def _usable_workers(config: Config) -> int:
    """Count the loader workers. They are forks, which macOS ends if they touch its libraries."""
    if config.run.workers and sys.platform != "linux":
        log.info("run.workers needs Linux, so the batches are loaded in the training process.")
        return 0
    return config.run.workers


def _serve(
    factory: Factory, most_eval_batches: int | None, group: Group, device: torch.device
) -> None:
    """Train in a process that was started afresh."""
    trainer = factory()
    scope_of(trainer).device = device
    Session(trainer, group=group, most_eval_batches=most_eval_batches).fit()
