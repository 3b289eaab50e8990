"""Peers that stop, the tasks of an `srun`, and the file systems that clusters have.

Two cases wait for the heartbeat by the real clock: a stopped process, and one that is only busy.
"""

import datetime
import errno
import fcntl
import gc
import json
import os
import signal
import socket
import stat
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import toys
from processes import Child, steps_made, wait_for
from test_processes import _launched, free_port, launched
from toys import Toy, fit_until, outcome, result_of

from reprotrain import ReprotrainError
from reprotrain.determinism import tree_sum
from reprotrain.processes import heartbeat, launcher, local, slurm
from reprotrain.storage import files, lock, saver


class SharedClock(heartbeat.Clock):
    """A heartbeat clock that any process of a test can set, through a file."""

    def install(self):
        heartbeat.clock = self

    def set(self, speed=1, ahead=0):
        draft = Path(f"clock {os.getpid()}")
        draft.write_text(json.dumps([time.monotonic(), self.now() + ahead, speed]))
        draft.replace("clock")

    def pass_quickly(self, seconds):
        self.set(speed=20)
        self.wait(seconds)
        self.set(speed=1)

    def now(self):
        set_at, reading, speed = self._setting()
        return reading + (time.monotonic() - set_at) * speed

    def wait(self, seconds, until=None):
        until, end = until or threading.Event(), self.now() + seconds
        while not until.is_set() and (left := end - self.now()) > 0:
            until.wait(min(0.01, left / self._setting()[2]))
        return until.is_set()

    def timeout(self, seconds):
        return super().timeout(seconds / self._setting()[2])

    def _setting(self):
        return json.loads(Path("clock").read_text()) if Path("clock").exists() else (0, 0, 1)


clock = SharedClock()


def on_the_clock(function, *arguments):
    """Start a child whose heartbeat, and its forks', goes by `clock`."""
    return Child(lambda: clock.install() or function(*arguments))


class StopsOnce(Toy):
    """The process that finds the file named after it stops itself at step 6."""

    def on_step_end(self, model, metrics):
        if self.step == 6 and Path(f"stop {toys.rank()}").exists():
            os.kill(os.getpid(), int(Path(f"stop {toys.rank()}").read_text()))


def goes_on_to_the_same_bits():
    for file in Path().glob("stop *"):
        file.unlink()
    assert "Resuming from step 4" in Child(lambda: StopsOnce(shards=3).fit()).ok().err
    StopsOnce("reference", shards=3).fit()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize(
    ("number", "said"),
    [
        (signal.SIGSTOP, "Process 2 of this run has given no sign of life"),
        (signal.SIGKILL, "Process 2 was ended by SIGKILL, as when memory runs out"),
    ],
)
def test_a_stopped_or_dead_process_ends_the_run_by_name_and_nothing_is_lost(
    number, said, monkeypatch
):
    monkeypatch.setenv("REPROTRAIN_PATIENCE", "3")
    Path("stop 2").write_text(str(int(number)))
    child = Child(lambda: StopsOnce(shards=3, procs=3).fit()).wait(60)
    assert child.code != 0 and said in child.err
    wait_for(lambda: not child.group())
    goes_on_to_the_same_bits()


def test_a_process_that_takes_time_to_die_is_named_too():
    class DiesSlowly(Toy):
        """As one does that has a GPU's memory to give back."""

        def on_step_end(self, model, metrics):
            if toys.rank() == 1:
                for each in gc.get_objects():
                    if type(each) is socket.socket:
                        each.close()
                time.sleep(0.7)
                os.kill(os.getpid(), signal.SIGKILL)

    child = Child(lambda: DiesSlowly(shards=2, procs=2).fit()).wait(60)
    assert child.code != 0 and "Process 1 was ended by SIGKILL" in child.err


def test_under_a_launcher_a_process_leaves_a_stopped_peer(monkeypatch):
    monkeypatch.setenv("REPROTRAIN_PATIENCE", "6")
    Path("stop 1").write_text(str(int(signal.SIGSTOP)))
    clock.set(speed=3)
    port, work = free_port(), lambda _: StopsOnce(shards=3).fit()
    first, second = (on_the_clock(_launched, rank, port, work) for rank in (0, 1))
    try:
        assert first.wait(60).code == 3, first.err
        assert "Process 1 of this run has given no sign" in first.err
    finally:
        os.kill(second.pid, signal.SIGKILL)
    goes_on_to_the_same_bits()


def signalled_while_connecting(number, call):
    """Process 1 signals itself just before torch's `call`. From then on the clock runs fast."""
    original = getattr(dist, call)

    def connect(*arguments, **options):
        if (dist.get_rank() if dist.is_initialized() else arguments[4]) == 1:
            clock.set(speed=20)
            os.kill(os.getpid(), number)
        return original(*arguments, **options)

    setattr(dist, call, connect)
    Toy(shards=2, procs=2).fit()


@pytest.mark.parametrize(
    ("number", "call", "patience", "said"),
    [
        (signal.SIGKILL, "init_process_group", "300", "ended while it was starting"),
        (signal.SIGKILL, "new_group", "300", "ended while it was starting"),
        (signal.SIGSTOP, "new_group", "2", "has given no sign of life"),
    ],
)
def test_a_process_that_is_lost_while_connecting_ends_the_run(
    number, call, patience, said, monkeypatch
):
    monkeypatch.setenv("REPROTRAIN_PATIENCE", patience)
    child = on_the_clock(signalled_while_connecting, number, call).wait(60)
    assert child.code == 3 and said in child.err
    wait_for(lambda: not child.group())


def test_under_a_launcher_a_process_leaves_a_peer_that_died_while_connecting(monkeypatch):
    def work(rank):
        signalled_while_connecting(signal.SIGKILL, "new_group")

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "2")
    port = free_port()
    first, second = (on_the_clock(_launched, rank, port, work) for rank in (0, 1))
    assert first.wait(60).code == 3 and "has given no sign of life" in first.err
    assert second.wait().code == -signal.SIGKILL


def test_a_fork_that_is_stopped_before_it_connects_ends_the_run(monkeypatch):
    def train():
        local.reopen_files = lambda: os.kill(os.getpid(), signal.SIGSTOP)
        Toy(shards=2, procs=2).fit()

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "1")
    clock.set(speed=20)
    child = on_the_clock(train).wait(60)
    assert child.code != 0 and "has given no sign of life" in child.err
    wait_for(lambda: not child.group())


def test_a_process_leaves_a_lost_peer_though_nobody_reads_its_errors():
    def train():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        signalled_while_connecting(signal.SIGKILL, "new_group")

    assert on_the_clock(train).wait(60).code == 3


def test_a_process_leaves_a_lost_peer_though_its_output_is_a_full_pipe():
    def wait():
        _, writer = os.pipe()
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        sys.stdout = open(writer, "w")  # noqa: SIM115
        print("buffered")
        with heartbeat.connecting(has_lost_one=lambda: True, unblock=lambda: None):
            time.sleep(60)

    clock.set(speed=20)
    child = on_the_clock(wait).wait(30)
    assert child.code == 3 and "ended while it was starting" in child.err


def test_a_process_leaves_a_lost_peer_though_it_can_start_no_more_threads():
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def wait():
        with heartbeat.connecting(has_lost_one=lambda: True, unblock=lambda: None):
            threading.Thread.start = refuse
            clock.set(speed=20)
            time.sleep(60)

    assert on_the_clock(wait).wait(30).code == 3


def test_a_run_that_is_suspended_while_it_starts_goes_on(monkeypatch):
    def train():
        def suspend():
            os.kill(os.getppid(), signal.SIGSTOP)
            Path("fork").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)

        local.reopen_files = suspend
        Toy(shards=2, procs=2).fit()

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "3")
    child = on_the_clock(train)
    wait_for(Path("fork").exists)
    time.sleep(0.1)  # until the fork has stopped too
    clock.set(ahead=3600)
    os.kill(child.pid, signal.SIGCONT)
    time.sleep(0.1)
    os.killpg(child.pid, signal.SIGCONT)
    child.ok()
    assert result_of("run")["status"] == "finished"


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_launched_process_that_leaves_between_two_runs_is_missed(leaving):
    def work(rank):
        Toy("first", shards=2).fit()
        if rank != leaving:
            launcher._launcher_store()[0].set_timeout(datetime.timedelta(seconds=0.5))
            with pytest.raises(ReprotrainError, match="could not meet") as caught:
                Toy("second", shards=2).fit()
            assert caught.value.exit_code == 3

    for child in launched(work):
        assert child.code == 0, child.err


def test_of_three_launched_processes_one_may_come_late(monkeypatch):
    def train(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="3", TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if rank == 2:
            wait_for(lambda: Path("waits 0").exists() and Path("waits 1").exists())
            clock.pass_quickly(8)
        prefix = launcher._fresh_prefix
        launcher._fresh_prefix = lambda *given: Path(f"waits {rank}").touch() or prefix(*given)
        Toy(shards=3).fit()

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "3")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # As torchrun's, which waits for no process.
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for child in [on_the_clock(train, rank) for rank in range(3)]:
        child.ok()
    del store
    assert result_of("run")["status"] == "finished"


def test_of_three_local_processes_one_may_start_slowly(monkeypatch):
    def train():
        serve = local._serve

        def slowly(work, group, place):
            if place.rank == 2:
                clock.pass_quickly(8)
            serve(work, group, place)

        local._serve = slowly
        Toy(shards=3, procs=3).fit()

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "3")
    on_the_clock(train).ok()
    assert result_of("run")["status"] == "finished"


@pytest.mark.parametrize(
    ("where", "error", "threads"),
    [
        ("torch.distributed.new_group", RuntimeError, 1),
        ("torch.distributed.new_group", OSError, 1),
        ("torch.distributed.distributed_c10d._new_process_group_helper", RuntimeError, 2),
    ],
)
def test_after_a_failure_to_connect_the_same_program_can_try_again(where, error, threads):
    def train():
        def refuse(*arguments, **options):
            raise error("Connection refused")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(where, refuse)
            with pytest.raises((ReprotrainError, OSError), match="refused"):
                Toy(shards=2, procs=2, threads=threads).fit()
        Toy(shards=2, procs=2, threads=threads).fit()

    assert Child(train).wait(90).code == 0
    assert result_of("run")["status"] == "finished"


def test_a_process_that_is_only_busy_is_waited_for(monkeypatch):
    def train():
        for epoch in Toy(shards=2, procs=2):
            time.sleep(5 * (epoch.index == 1))

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "3")
    Child(train).ok()
    assert result_of("run")["status"] == "finished"


def test_a_failure_in_the_midst_of_the_gradients_exchange_is_reported(monkeypatch):
    def train():
        finish = tree_sum.TreeSum.finish

        def failing(tree):
            if tree.group.rank == 1:
                clock.set(speed=20)
                raise torch.OutOfMemoryError("no room for the sum")
            return finish(tree)

        tree_sum.TreeSum.finish = failing
        Toy(shards=2, procs=2).fit()

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "20")
    child = on_the_clock(train).wait(60)
    assert "OutOfMemoryError: no room for the sum" in child.err
    assert steps_made("run") <= 1  # the first is made before the others start


def as_a_task(rank, port, work):
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), MASTER_PORT=str(port))
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="1")
    os.environ.update(SLURM_STEP_NODELIST="localhost")
    work(rank)


def srun(work, ranks=(0, 1)):
    port = free_port()
    return [child.ok() for child in [Child(as_a_task, rank, port, work) for rank in ranks]]


def test_sruns_tasks_form_one_run_each_time():
    first, _ = srun(lambda rank: [Toy(run, shards=2).fit() for run in "ab"])
    assert first.err.count("processes: 2") == 2
    Toy("alone", shards=2).fit()
    assert outcome("a") == outcome("b") == outcome("alone")


def test_sruns_tasks_with_settings_of_their_own_stay_apart():
    for child in srun(lambda rank: Toy(f"seed {rank}", seed=rank).fit()):
        assert "a run of its own" in child.err
    assert outcome("seed 0") != outcome("seed 1")


def test_a_task_whose_peers_never_train_goes_on_alone(monkeypatch):
    monkeypatch.setenv("REPROTRAIN_PATIENCE", "1")
    [child] = srun(lambda rank: Toy().fit(), ranks=[0])
    assert "goes on alone" in child.err and result_of("run")["status"] == "finished"


def test_a_late_task_does_not_join_one_that_has_given_up(monkeypatch):
    def work(rank):
        while rank and not Path("0/journal.jsonl").exists():
            time.sleep(0.05)
        Toy(str(rank), shards=2, procs=1).fit()

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "1")
    assert all("goes on alone" in child.err for child in srun(work))
    assert outcome("0") == outcome("1")


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("n1", "n1"), ("a,b[1-2]", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("r[1-2]n[03,5]", "r1n03")],
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert slurm.first_host(hosts) == first


def without_flock(host):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, socket.gethostname, lock.LEASE = missing, lambda: host, 2.0


def test_without_flock_a_killed_run_goes_on_from_another_host():
    def killed():
        without_flock("first")
        fit_until(Toy(), 6)

    assert Child(killed).wait().code == -signal.SIGKILL
    said = Child(lambda: (without_flock("second"), Toy().fit())).ok().err
    assert "is still alive" in said and "Resuming from step 4" in said


def test_without_flock_a_living_run_keeps_its_folder():
    holder = Child(lambda: (without_flock("first"), [time.sleep(60) for _ in Toy()]))
    wait_for(lambda: steps_made("run") == 4)
    try:
        assert "is in use" in Child(lambda: (without_flock("second"), Toy().fit())).wait().err
    finally:
        os.kill(holder.pid, signal.SIGKILL)


def test_a_requeued_job_waits_for_the_lock_of_its_last_start(monkeypatch):
    holder = Child(lambda: [(time.sleep(3), os._exit(0)) for _ in Toy()])
    wait_for(lambda: steps_made("run") == 4)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert Toy().fit()["status"] == "finished"
    holder.ok()


def test_a_file_system_that_cannot_sync_a_folder_will_do(monkeypatch):
    def only_files(descriptor, sync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", only_files)
    assert Toy().fit()["status"] == "finished"


def test_a_checkpoint_that_another_host_sees_late_is_waited_for_and_not_trained_again():
    class Worsens(Toy):
        def score(self, outputs):
            return {"loss": self.step}

        def loss(self, model, batch):
            print("x" * model.training * toys.rank(), end="", flush=True)
            return super().loss(model, batch)

    def work(rank):
        misses = iter([False] * 3 * rank)
        exists = Path.exists
        Path.exists = lambda p: exists(p) and (p.name[:5] != "step-" or next(misses, True))
        Worsens(shards=2).fit()
        assert next(misses, None) is None

    port = free_port()
    _, second = (child.ok() for child in [Child(_launched, rank, port, work) for rank in (0, 1)])
    assert second.out == "x" * 12
    with pytest.raises(ReprotrainError, match="must share"):
        files.wait_until_seen(Path("elsewhere"), seconds=0)


def test_a_checkpoint_that_no_reader_would_open_is_not_written(monkeypatch):
    class Hoards(Toy):
        def build_model(self):
            self.seen = self.register("seen", [])
            return super().build_model()

        def on_step_end(self, model, metrics):
            self.seen += [torch.zeros(1) for _ in range(20 * (self.step > 4))]

    monkeypatch.setattr(saver, "MOST_IN_A_HEADER", 3000)
    with pytest.raises(ReprotrainError, match="too many for a checkpoint"):
        Hoards().fit()
    assert result_of("run")["step"] == 4 and Path("run", result_of("run")["checkpoint"]).exists()
