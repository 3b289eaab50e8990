import os
import signal
import socket
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Child, steps_made, wait_for
from test_checkpoints import Held
from torch import nn
from toys import Toy, fit_until, outcome, result_of

from reprotrain import ReprotrainError
from reprotrain.determinism import portable
from reprotrain.determinism.tree_sum import Gradients, TreeSum
from reprotrain.processes import shared_memory
from reprotrain.processes.group import Group
from reprotrain.processes.shared_memory import SharedMemory


class Patchy(nn.Module):
    """BatchNorm, a sparse table, a large matrix, and a branch that only some shards take."""

    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.BatchNorm1d(1), nn.Embedding(50, 4, sparse=True)
        self.large, self.rare = nn.Linear(4, 70_001, bias=False), nn.Linear(4, 4)

    def forward(self, x):
        x = self.norm(x[:, None])[:, 0] + self.table((x[:, 0] * 7).long() % 50)
        return self.large(self.rare(x) if x[0, 0] > 0.5 else x).mean(1, keepdim=True)


class Mixed(Toy):
    def build_model(self):
        return Patchy()


def test_any_count_of_processes_gives_the_same_bits():
    settings = {"shards": 5, "epochs": 2, "eval_batch_size": 2}
    Mixed("reference", **settings).fit()
    for procs in (2, 3, 5):
        Child(lambda n: Mixed(f"run{n}", procs=n, **settings).fit(), procs).ok()
        assert outcome(f"run{procs}") == outcome("reference")
    Child(lambda: fit_until(Mixed(procs=3, checkpoint_every=1, **settings), 3)).wait()
    Child(lambda: Mixed(procs=2, **settings).fit()).ok()
    assert outcome("run") == outcome("reference")
    assert (
        Mixed("other", **settings | {"shards": 4}).fit()["fingerprint"]
        != result_of("run")["fingerprint"]
    )


def test_each_validation_example_counts_once_even_with_an_idle_process():
    class Counting(Toy):
        def eval_data(self, split):
            return list(range(5))

        def eval_step(self, model, batch):
            return batch.tolist()

        def score(self, outputs):
            return {"loss": int("1" + "".join(str(n) for output in outputs for n in output))}

    Child(lambda: Counting(epochs=1, shards=3, procs=3, eval_batch_size=3).fit()).ok()
    assert result_of("run")["metrics"]["valid"]["loss"] == 101234


def test_a_process_holds_few_gradient_buffers():
    alive, most = weakref.WeakValueDictionary(), []

    def leaf(number):
        alive[number] = gradient = torch.ones(1)
        most.append(len(alive))
        return Gradients({0: gradient})

    tree = TreeSum(Group(), 256, [torch.ones(1)])
    tree.compute(leaf, None)
    assert tree.finish().get(0) == 256 and max(most) <= 9


def test_traffic_stays_near_an_all_reduces():
    def train():
        transfer, sent = Group.transfer, []

        def counting(self, sends, receives):
            sent.extend(tensor.nbytes for tensor, _ in sends)
            transfer(self, sends, receives)

        Group.transfer = counting
        Mixed(shards=16, procs=4, batch_size=22, epochs=2).fit()  # the others join for step 2
        print(sum(sent))

    all_reduce = 2 * (3 / 4) * 4 * 4 * 70_001
    assert all_reduce < int(Child(train).ok().out) < 1.3 * all_reduce


@pytest.mark.parametrize("has_socket", [True, False])
def test_one_host_shares_memory_if_it_can_and_the_bits_are_the_same(has_socket):
    def train():
        transfer, largest = SharedMemory.transfer, [0]

        def counting(self, sends, receives):
            largest.extend(tensor.nbytes for tensor, _ in sends)
            transfer(self, sends, receives)

        SharedMemory.transfer = counting
        shared_memory._ROUND_BYTES = 3 * 50_001  # many rounds, which end within a number
        if not has_socket:  # its path would be too long
            tempfile.tempdir = tempfile.mkdtemp(prefix="long" * 30, dir=Path.cwd())
        Mixed(shards=3, procs=3, epochs=1).fit()
        print(max(largest))

    largest = int(Child(train).ok().out)
    assert largest > 50_001 if has_socket else largest == 0
    Mixed("reference", shards=3, epochs=1).fit()
    assert outcome("run") == outcome("reference")


def test_a_gradient_of_one_element_may_have_any_stride():
    class Stacked(Toy):
        def build_model(self):
            model = nn.Linear(4, 1)
            model.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
            return model

        def loss(self, model, batch):
            pair = torch.stack([model.gain, torch.ones_like(model.gain)], 1)
            return (model(batch[0]) * pair).square().mean()

    Child(lambda: Stacked(shards=2, procs=2, epochs=1).fit()).ok()
    Stacked("reference", shards=2, epochs=1).fit()
    assert outcome("run") == outcome("reference")


class Buffered(Toy):
    def __init__(self, change, **settings):
        super().__init__(shards=2, batch_size=3, max_steps=1, **settings)
        self.change = change

    def build_model(self):
        model = nn.Linear(1, 1)
        model.register_buffer("mean", torch.ones(()))
        model.register_buffer("count", torch.zeros((), dtype=torch.int64))
        return model

    def train_data(self):
        return torch.tensor([[1.0], [2.0], [6.0]])

    def eval_data(self, split):
        return None

    def loss(self, model, batch):
        self.change(self, model, batch)
        return model(batch).mean()


def test_a_moving_average_takes_the_mean_weighted_by_examples():
    (epoch,) = Buffered(
        lambda self, model, batch: (model.mean.lerp_(batch.mean(), 0.5), model.count.add_(1))
    )
    assert (epoch.model().mean.item(), epoch.model().count.item()) == (2.0, 1)


def test_other_state_must_agree_or_bring_a_merge():
    with pytest.raises(ReprotrainError, match=r"buffer model\.count"):
        Buffered(lambda self, model, batch: model.count.add_(len(batch))).fit()

    def note(self, model, batch):
        self.sizes.append(len(batch))

    trainer = Buffered(note)
    trainer.sizes = trainer.register("sizes", [])
    with pytest.raises(ReprotrainError, match="state 'sizes'"):
        trainer.fit()
    trainer.register(
        "sizes", trainer.sizes, merge=lambda start, states: [n for s in states for n in s]
    )
    trainer.fit()
    assert trainer.sizes == [2, 1]


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_all_end(victim):
    Path("hold").touch()
    child = Child(lambda: Held(shards=3, procs=3).fit())
    wait_for(lambda: steps_made("run") == 5)
    os.kill([child.pid, max(set(child.group()) - {child.pid})][victim], signal.SIGKILL)
    Path("hold").unlink()
    assert child.wait().code != 0 and (not victim or "died" in child.err)
    wait_for(lambda: not child.group())


def test_processes_whose_weights_disagree_are_named():
    class Straying(Toy):
        def on_step_end(self, model, metrics):
            model[0].bias.data += os.getpid() % 1000 * 1e-3

    assert "on process 1 differ" in Child(lambda: Straying(shards=2, procs=2).fit()).wait().err


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _launched(rank, port, work):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    work(rank)


def launched(work):
    port = free_port()
    return [child.wait() for child in [Child(_launched, rank, port, work) for rank in (0, 1)]]


def test_processes_whose_config_disagrees_are_named():
    for child in launched(lambda rank: Toy(shards=2, seed=rank).fit()):
        assert "Process 1 disagrees" in child.err and "seed: 0 -> 1" in child.err


def test_when_one_process_leaves_the_loop_all_stop():
    def work(rank):
        for epoch in Toy(shards=2):
            print(epoch.index, epoch.is_main, epoch.fingerprint)
            if rank:
                break

    first, second = (child.ok().out.split() for child in launched(work))
    assert first == ["1", "True", second[2]] and second[:2] == ["1", "False"]


def test_two_torchrun_agents_go_on_after_a_kill():
    Path("script.py").write_text(
        "import os, pathlib, signal, toys\n"
        "class Once(toys.Toy):\n"
        "    def on_step_end(self, model, metrics):\n"
        "        if self.step == 6 and os.environ['RANK'] == '1' and not "
        "os.path.exists('killed'):\n"
        "            pathlib.Path('killed').touch()\n"
        "            os.kill(os.getpid(), signal.SIGKILL)\n"
        "Once(shards=3).fit()\n"
    )
    options = (
        "--nnodes=2 --max-restarts=3 --rdzv-backend=c10d --local-addr=127.0.0.1 --rdzv-id=test"
    )
    arguments = [*options.split(), f"--rdzv-endpoint=127.0.0.1:{free_port()}", "script.py"]

    def torchrun():
        from torch.distributed.run import main

        main(arguments)

    agents = [Child(torchrun) for _ in range(2)]
    try:
        assert [agent.wait(300).code for agent in agents] == [0, 0], agents[0].err
    finally:
        for agent in agents:
            agent.process.terminate()
    Toy("reference", shards=3).fit()
    assert Path("killed").exists() and outcome("run") == outcome("reference")


def test_portable_refuses_where_it_cannot_take_effect():
    def too_late():
        torch.ones(99, 99) @ torch.ones(99, 99).exp()
        Toy(portable=True).fit()

    assert "trainer.portable" in Child(too_late).wait().err and not Path("run").exists()
    assert (
        "needs trainer.precision=fp32"
        in Child(lambda: Toy(portable=True, precision="bf16").fit()).wait().err
    )


def test_processes_with_several_threads_start_fresh_and_agree():
    for procs in (1, 2):
        Child(lambda n: Toy(f"run{n}", shards=2, threads=2, procs=n, epochs=1).fit(), procs).ok()
    assert outcome("run1") == outcome("run2")


def test_a_portable_run_says_so_and_agrees_across_processes():
    for procs in (1, 2):
        Child(lambda n: Toy(f"run{n}", shards=2, portable=True, procs=n).fit(), procs).ok()
    assert outcome("run1") == outcome("run2")
    assert "any x86-64 CPU" in Path("run1/manifest.json").read_text()


def test_the_portable_functions_are_torchs_to_rounding_and_the_root_is_exact():
    def results():
        found = []
        for dtype in (torch.float32, torch.float64):
            x = torch.linspace(0.01, 0.99, 999, dtype=dtype, requires_grad=True)
            for name in portable.REPLACED:
                y, plain = getattr(torch, name)(x), x.detach()
                found += [y, *torch.autograd.grad(y.sum(), x), getattr(plain.clone(), f"{name}_")()]
                found.append(getattr(torch, name)(plain, out=plain.new_empty(0)))
        return [*found, x**0.5, x**3, torch.arange(5).sqrt(), torch.tensor(2.0).sqrt()]

    def compare():
        before = results()
        portable._replace_kernels()
        torch.testing.assert_close(results(), before)
        x = torch.rand(99_999)
        assert x.sqrt().tolist() == (x**0.5).tolist() == np.sqrt(x.numpy()).tolist()

    Child(compare).ok()


def test_a_second_ctrl_c_ends_a_run_that_waits_for_a_stopped_peer():
    child = Child(lambda: Toy(shards=2, procs=2, steps_per_epoch=10**4).fit())
    wait_for(lambda: steps_made("run") > 1)  # the first is made before the others start
    os.kill(max(set(child.group()) - {child.pid}), signal.SIGSTOP)
    for pause in (0.5, 2.5):  # until it waits; and until another signal is no echo of the first
        time.sleep(pause)
        assert child.code is None
        os.kill(child.pid, signal.SIGINT)
    assert child.wait(30).code != 0 and "KeyboardInterrupt" in child.err
    wait_for(lambda: not child.group())
