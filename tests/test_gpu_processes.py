"""Runs on two processes that talk over NCCL. With one GPU they share it: see two_gpus.py."""

import os
import signal

import pytest
import torch
from processes import Child
from sliced_programs import KEPT
from test_gpu import SETTINGS, Recurrent
from test_gpu_hosts import Joined, pictures
from test_processes import launched
from toys import Toy, fit_until, outcome, rank, sliced_outcome
from two_gpus import install, spread

pytestmark = pytest.mark.gpu
GPU = "cuda"


PROGRAMS = {
    "recurrent": lambda run, **more: Recurrent(run, device=GPU, shards=3, **SETTINGS, **more),
    "pictures": lambda run, **more: pictures(run, precision="bf16", **more),
    "joined": lambda run, **more: Joined(run, device=GPU, shards=2, clip_norm=1.0, **more),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_two_processes_give_the_bits_of_one(name):
    alone = Child(lambda: PROGRAMS[name]("one", procs=1).fit())
    assert "processes: 2" in Child(spread, lambda: PROGRAMS[name]("two", procs=2).fit()).ok().err
    alone.ok()
    assert outcome("one") == outcome("two")


@pytest.mark.parametrize("name", KEPT)
def test_a_sliced_run_gives_the_bits_of_one_across_a_signal(name):
    program, settings = KEPT[name]
    settings = settings | {"device": GPU}
    sliced = settings | {"procs": 2, "fsdp": True}
    alone = Child(lambda: program("one", **settings).fit())
    stopped = Child(spread, lambda: fit_until(program(**sliced), 2, signal.SIGTERM)).wait(120)
    assert stopped.code == 128 + signal.SIGTERM, stopped.err
    Child(spread, lambda: program(**sliced).fit()).ok()
    alone.ok()
    assert sliced_outcome("run") == sliced_outcome("one")


def toy(run="run", cls=Toy, **settings):
    return cls(run, device=GPU, shards=2, **settings)


def test_a_script_may_ask_about_the_gpu_first(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    Child(spread, lambda: (torch.cuda.get_device_name(), toy(procs=2).fit())).ok()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_both_and_the_run_goes_on_to_the_same_bits(number):
    """Each wait has a limit, which is shorter than NCCL's five minutes."""
    alone = Child(lambda: toy("one", procs=1).fit())
    stopped = Child(spread, lambda: fit_until(toy(procs=2, checkpoint_every=1), 6, number))
    assert stopped.wait(120).code in (-number, 128 + number), stopped.err
    assert "Resuming from step" in Child(spread, lambda: toy(procs=2).fit()).ok().err
    alone.ok()
    assert outcome("run") == outcome("one")


@pytest.mark.parametrize(("how", "said"), [("raises", "a mistake"), ("dies", "SIGKILL")])
def test_the_other_process_fails_and_the_first_says_so(how, said):
    class Fails(Toy):
        def loss(self, model, batch):
            if rank() == 1 and self.step == 5:
                if how == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ValueError("a mistake")
            return super().loss(model, batch)

    failed = Child(spread, lambda: toy(cls=Fails, procs=2).fit()).wait(120)
    assert failed.code == 1 and said in failed.err, failed.err


def test_a_launchers_processes_give_the_bits_of_one():
    def work(rank):
        install()
        toy().fit()

    Child(lambda: toy("one", procs=1).fit()).ok()
    for child in launched(work):
        child.ok()
    assert outcome("run") == outcome("one")
