"""The code for CUDA, under a stand-in that is not a GPU.

The stand-in computes with the CPU's kernels, so a run under it must have a CPU run's bits.
"""

import gc
import gzip
import os
import random
import signal
import sys
import weakref
from pathlib import Path

import cuda_stand_in
import pytest
import torch
import torch.distributed as dist
from processes import Child
from sliced_programs import KEPT
from test_examples import example
from test_gpu_hosts import Joined, Remembers, Trees
from test_processes import launched
from tiny_models import FAMILIES, pretrained, save_model
from tiny_recipes import RECIPES, tiny
from torch import nn
from toys import (
    Toy,
    as_if_long,
    fit_until,
    journal_of,
    manifest_of,
    outcome,
    result_of,
    stored_tensors,
)

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose
from reprotrain.run.session import driving
from reprotrain.slices.sums import SlicedSums
from reprotrain.storage import saver
from reprotrain.storage.snapshot import Snapshot
from reprotrain.training.loop_events import StepBegins, Stepped

CORE = str(Path(reprotrain.__file__).parent)


def on_a_gpu(work, count=1):
    """Call `work(gpu)` in a process that has the stand-in."""
    return Child(lambda: work(cuda_stand_in.install(count)))


def watched(gpu, trainer):
    """Fit. Return each step's waits by their kinds, ours and the program's, and its peak."""
    ours, theirs, peaks, outside = [], [], [], 0
    with driving(trainer) as driver:
        for event in driver.all_events():
            if isinstance(event, StepBegins):
                outside, gpu.peak = max(outside, gpu.peak), gpu.bytes
                gpu.waits.clear()
            elif isinstance(event, Stepped):
                waits = [(file.startswith(CORE), *rest) for file, *rest in gpu.waits.elements()]
                ours.append([rest for is_ours, *rest in waits if is_ours])
                theirs.append([rest for is_ours, *rest in waits if not is_ours])
                peaks.append(gpu.peak)
        driver.finish()
    return ours, theirs, max(peaks), max(outside, gpu.peak)


def dense(waits):
    return [wait for wait in waits if wait[1] != "a sparse gradient"]


def has_a_cpus_bits(make, most=3, own=0, compares=True):
    """The first step of an epoch sets things up, so the second is counted."""

    def train(gpu):
        ours, theirs, *_ = watched(gpu, make("gpu", "cuda"))
        assert 0 < len(dense(ours[1])) <= most, ours[1]
        assert own is None or len(theirs[1]) == own, theirs[1]

    child = on_a_gpu(train)
    if compares:
        Child(lambda: make("cpu", "cpu").fit()).ok()
    child.ok()
    assert result_of("gpu")["status"] == "finished"
    if compares:
        assert journal_of("gpu") == journal_of("cpu")
        assert result_of("gpu")["metrics"] == result_of("cpu")["metrics"]


def recipe(overrides):
    return lambda run, device: compose(
        [*overrides, f"run.dir={run}", f"run.device={device}"]
    ).trainer()


def test_the_stand_in_keeps_cudas_rules():
    def check(gpu):
        x = torch.ones(4, device="cuda")
        assert x[:2].device == torch.device("cuda", 0) and gpu.bytes == 16
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.arange(4)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
        assert not gpu.waits
        x.sum().item(), x[x > 0], x.cpu(), torch.ones(1).to("cuda")
        assert gpu.waits.total() == 4
        with torch.cuda.stream(torch.cuda.Stream()):
            y = torch.ones(4).to("cuda")
        with pytest.raises(RuntimeError, match="still copying"):
            x + y

    on_a_gpu(check).ok()


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_a_cpus_bits_and_no_wait_of_its_own(name):
    has_a_cpus_bits(recipe(tiny(name)))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_pretrained_recipe_trains(name):
    """A CPU has dropout of its own, and `transformers` has waits."""
    folder = save_model(Path("base").absolute(), FAMILIES[name])
    has_a_cpus_bits(recipe(pretrained(name, folder)), own=None, compares=False)


def write_digits():
    for prefix, count in (("train", 5040), ("t10k", 20)):
        pixels = bytes(n % 251 for n in range(784 * count))
        Path(f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels, 1))
        Path(f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8 + count)))


@pytest.mark.parametrize(
    ("module", "name", "settings", "most"),
    [
        ("spirals", "Spirals", {"shards": 2, "batch_size": 500}, 3),
        ("gan", "Gan", {"eval_batch_size": 2000}, 4),  # one for each of its phases, and one more
        ("two_towers", "TwoTowers", {}, 3),
        ("lora", "Lora", {"base": "base"}, 3),
        ("permuted_mnist", "PermutedMnist", {"folder": ".", "width": 8, "tasks": ["a", "b"]}, 3),
    ],
)
def test_each_example(module, name, settings, most):
    if module == "lora":
        rows = (f"word {'more ' * (n % 5)},label {n % 2}" for n in range(70))
        Path("train.csv").write_text("\n".join(["text,label", *rows]))
        save_model(Path("base"), "bert")
    if module == "permuted_mnist":
        write_digits()
        settings = settings | {"ewc_lambda": 1.0, "ewc_examples": 8, "eval_batch_size": 5000}
    settings = settings | {"epochs": 1, "steps_per_epoch": 3}
    has_a_cpus_bits(
        lambda run, device: example(module, name, run, device=device, **settings),
        most,
        own=None if module == "lora" else 0,
        compares=module != "lora",  # on a CPU its weights stay unaligned in their file's mapping
    )


class Normed(Toy):
    """Many buffers, of which one is expanded, and a registered list with a trained parameter."""

    def build_model(self):
        model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(10)), nn.Linear(4, 1))
        model.register_buffer("ones", torch.ones(1, device=self.device).expand(3), persistent=False)
        self.gains = self.register("gains", [model[0].weight])
        return model

    def loss(self, model, batch):
        assert not model.training or self.gains[0] is model[0].weight
        self.log("mean", batch[0].mean(), (batch[1] > 0).sum())
        return super().loss(model, batch)


def normed(run, device, **settings):
    return Normed(run, device=device, **{"batch_size": 11, "epochs": 2} | settings)


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_waits_do_not_grow_with_buffers_and_shards(shards):
    has_a_cpus_bits(lambda *args: normed(*args, shards=shards, ema_decay=0.9, clip_norm=0.1))


def test_a_large_state_costs_a_wait_for_each_shard():
    class Masked(Normed):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("mask", torch.zeros(3000, 1000), persistent=False)
            return model

    has_a_cpus_bits(lambda run, device: Masked(run, device=device, shards=2, batch_size=11), 5)


def test_with_workers_a_batch_is_copied_during_the_step_before():
    def train(gpu):
        with driving(Toy("gpu", device="cuda", workers=1, epochs=1, batch_size=3)) as driver:
            uploads = [gpu.uploads for e in driver.events() if isinstance(e, StepBegins | Stepped)]
            driver.finish()
        in_steps = [
            after - before for before, after in zip(uploads[::2], uploads[1::2], strict=True)
        ]
        assert in_steps[0] == 2 and in_steps[3:] == [0] * 5, in_steps  # workers start after step 1

    on_a_gpu(train).ok()
    Toy("cpu", epochs=1, batch_size=3).fit()
    assert outcome("gpu") == outcome("cpu")


TASKS = {"tasks": ["a", "b"], "epochs": 2, "ewc_lambda": 1.0, "keep_optimizer": True, "shards": 2}


def test_two_tasks_and_a_resume_keep_the_bits_and_registered_tensors_their_devices():
    Remembers("cpu", **TASKS).fit()
    first = on_a_gpu(lambda _: fit_until(Remembers(device="cuda", checkpoint_every=1, **TASKS), 11))
    assert first.wait().code == -signal.SIGKILL, first.err

    def resume(gpu):
        ours, *_ = watched(gpu, Remembers(device="cuda", **TASKS))
        assert len(ours[-1]) <= 3, ours

    assert "Resuming from step 10" in on_a_gpu(resume).ok().err
    assert outcome("run") == outcome("cpu")


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_moves_between_devices(first, second):
    Remembers("cpu", **TASKS).fit()
    on_a_gpu(lambda _: fit_until(Remembers(device=first, **TASKS), 13)).wait()
    as_if_long("run")  # or it would be trained again from the seed
    said = on_a_gpu(lambda _: Remembers(device=second, **TASKS).fit()).ok().err
    assert "Resuming from step 12" in said and "a stand-in" in str(manifest_of("run")["accepted"])
    assert journal_of("run") == journal_of("cpu")


def test_a_run_that_auto_put_on_the_cpu_is_replayed_there():
    Child(lambda: Toy(device="auto").fit()).ok()

    def replay(gpu):
        torch.cuda.is_available = lambda: True
        assert reprotrain.replay("run", 3).record["step"] == 3 and not gpu.peak

    if not torch.cuda.is_available():
        on_a_gpu(replay).ok()


class Fills(Toy):
    """Nearly all frozen, so a step needs little more than the model. Its first epoch is best."""

    def build_model(self):
        self.model = nn.Sequential(super().build_model(), nn.Linear(1, 1))
        self.model.frozen = nn.Identity()
        for name in "abcdefgh":
            table = nn.Parameter(torch.zeros(100_000), requires_grad=False)
            self.model.frozen.register_parameter(name, table)
        return self.model

    def score(self, outputs):
        return {"loss": self.step}


@pytest.mark.parametrize("tasks", [["a"], ["a", "b"]])
def test_nothing_needs_more_of_the_gpu_than_a_step(tasks):
    def make(**more):
        return Fills(device="cuda", tasks=tasks, ema_decay=0.9, **more)

    def resume(gpu):
        trainer = make(recheck="all" if len(tasks) > 1 else "auto")
        *_, step, otherwise = watched(gpu, trainer)
        assert 3_200_000 < step < 4_500_000 and otherwise < 1.01 * step, (step, otherwise)
        assert all(parameter.is_cuda for parameter in trainer.model.parameters())

    on_a_gpu(lambda _: fit_until(make(), 6)).wait()
    on_a_gpu(resume).ok()
    assert result_of("run")["best"]["step"] < result_of("run")["step"]


def test_two_gpus_have_the_bits_of_a_cpu_in_three_waits_and_close_together():
    class Closing(Normed):
        def on_epoch_end(self, model, metrics):
            if self.epoch == 1:
                destroy = dist.destroy_process_group
                mark = Path(f"closed {self.device}")
                dist.destroy_process_group = lambda group: (mark.touch(), destroy(group))

    def train(gpu):
        ours, *_ = watched(gpu, Closing("gpu", device="cuda", shards=4, procs=2, batch_size=11))
        assert len(ours[1]) == 3, ours[1]

    child = on_a_gpu(train, count=2)
    Normed("cpu", shards=4, batch_size=11).fit()
    child.ok()
    assert outcome("gpu")[1:] == outcome("cpu")[1:]
    assert Path("closed cuda:0").exists() and Path("closed cuda:1").exists()


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["cuda", "cuda"], [0, 1]),
        (["cuda:0", "cuda:1"], [0, 1]),
        (["cuda:1", "cuda:1"], [1, 2]),
        (["cuda:2", "cuda:3"], [2, 3]),
    ],
)
def test_a_launchers_processes_each_get_one_gpu(names, wanted):
    def work(rank):
        cuda_stand_in.install(4)
        if names[0] == "cuda":  # a script that joins them itself may have no LOCAL_RANK
            dist.init_process_group("gloo")
        else:
            os.environ["LOCAL_RANK"] = str(rank)
        trainer = Toy(device=names[rank], shards=2, epochs=1)
        trainer.fit()
        print(trainer.device.index)

    assert [int(child.ok().out) for child in launched(work)] == wanted


def test_a_whole_batch_that_changes_between_its_passes_is_refused_before_the_update():
    class Drifting(Toy):
        def loss(self, model, batch):
            noise = random.SystemRandom().random() * (self.step == 2)
            return reprotrain.WholeBatch(torch.mean, model(batch[0]) + noise)

    def train(_):
        with pytest.raises(ReprotrainError, match="Computed twice"):
            Drifting(device="cuda", shards=2).fit()

    on_a_gpu(train).ok()
    assert len(journal_of("run")) == 2


def test_a_gpus_run_records_its_host_and_its_workspace(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    on_a_gpu(lambda _: Toy(device="cuda", epochs=1).fit()).ok()
    manifest = Path("run/manifest.json").read_text()
    assert '"cublas": ":16:8"' in manifest and '"host": "' in manifest


@pytest.mark.parametrize(("held", "recorded"), [(0, ":4096:8"), (512, "unknown")])
def test_creating_a_trainer_fixes_the_workspace_unless_the_gpu_has_computed(held, recorded):
    def train(_):
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        vars(torch.cuda).update(is_initialized=lambda: True, memory_allocated=lambda _: held)
        trainer = Toy(device="cuda", epochs=1)
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        trainer.fit()

    on_a_gpu(train).ok()
    assert f'"cublas": "{recorded}' in Path("run/manifest.json").read_text()


def test_two_gpus_whose_workspaces_may_differ_are_refused_with_the_cure():
    def train(_):
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        vars(torch.cuda).update(is_initialized=lambda: True, memory_allocated=lambda _: 512)
        with pytest.raises(ReprotrainError, match="create the trainer first"):
            Toy(device="cuda", shards=2, procs=2).fit()

    on_a_gpu(train, count=2).ok()


def test_a_large_state_is_saved_from_the_gpu_with_no_pinned_copy():
    def train(_):
        saver._MOST_COPIED = 1_000_000
        del Snapshot.detach
        Fills(device="cuda", checkpoint_every=1).fit()

    on_a_gpu(train).ok()
    Fills("cpu").fit()
    assert outcome("run") == outcome("cpu")


def test_nccls_store_outlives_its_groups_after_a_signal():
    """NCCL asks the store each second until its group is closed, and waits minutes for a file."""

    def train(_):
        stores, make, destroy = [], dist.FileStore, dist.destroy_process_group
        dist.FileStore = lambda *arguments: stores.append(make(*arguments)) or stores[0]
        dist.destroy_process_group = lambda g: (print(Path(stores[0].path).exists()), destroy(g))
        with pytest.raises(SystemExit):
            fit_until(Toy(device="cuda", shards=2, procs=2), 3, signal.SIGTERM)
        assert not Path(stores[0].path).parent.exists()

    assert set(on_a_gpu(train, count=2).ok().out.split()) == {"True"}


def test_a_gradient_begins_its_own_memory_on_one_process_as_on_several():
    class Aligned(Joined):
        def update(self, model, optimizer):
            assert model["rest"].grad.data_ptr() % 16 == 0
            optimizer.step()

    assert Aligned(shards=2, procs=1, epochs=1).fit()["step"] == 6


def test_a_worker_frees_no_batch_of_the_training_process():
    class Watched(Trees):
        def loss(self, model, batch):
            weakref.finalize(batch[0], lambda: print(os.getpid())).atexit = False
            return super().loss(model, batch)

    def train():
        sys.stdout.reconfigure(line_buffering=True)
        gc.disable()
        Watched(workers=1).fit()
        gc.collect()

    child = Child(train).ok()
    assert set(child.out.split()) == {str(child.pid)}


def test_a_sliced_run_sends_gradients_on_the_stream_that_has_computed_them():
    def train():
        add, streams = SlicedSums.add, set()
        SlicedSums.add = lambda *given: (streams.add(torch.cpu.current_stream()), add(*given))
        KEPT["as it is"][0](procs=2, fsdp=True).fit()
        assert streams == {torch.cpu.current_stream()}

    Child(train).ok()


class Weighted(Toy):
    """Torch lets a scalar that was left on the CPU take part in a GPU's arithmetic."""

    def build_model(self):
        self.weight = self.register("weight", nn.Parameter(torch.ones(())))
        return super().build_model()

    def build_optimizer(self, model):
        return torch.optim.SGD([*model.parameters(), self.weight], 0.01)

    def loss(self, model, batch):
        fit = super().loss(model, batch) * self.weight
        return {"fit": fit, "prior": (self.weight - 1).square()}


@pytest.mark.parametrize("procs", [1, 2])
def test_a_learned_scalar_may_stay_on_the_cpu(procs):
    settings = {"shards": 2, "clip_norm": 0.1, "tasks": ["a", "b"], "epochs": 1, "ewc_lambda": 1.0}
    on_a_gpu(lambda gpu: Weighted("gpu", device="cuda", procs=procs, **settings).fit(), 2).ok()
    Child(lambda: Weighted("cpu", **settings).fit()).ok()
    assert journal_of("gpu") == journal_of("cpu")


@pytest.mark.parametrize(
    "name", ["as it is", "averaged weights", "EWC", "EWC on a model that grows", "hooks"]
)
def test_a_sliced_run_on_two_gpus_has_a_cpus_bits_across_a_kill(name):
    """Processes that start afresh, as these do, have their sets in different orders."""
    program, settings = KEPT[name]
    sliced = settings | {"device": "cuda", "procs": 2, "fsdp": True, "checkpoint_every": 1}
    first = on_a_gpu(lambda gpu: fit_until(program("gpu", **sliced), 3), 2).wait()
    assert first.code == -signal.SIGKILL, first.err
    on_a_gpu(lambda gpu: program("gpu", **sliced).fit(), 2).ok()
    Child(lambda: program("cpu", **settings).fit()).ok()
    assert journal_of("gpu") == journal_of("cpu")
    assert stored_tensors("gpu") == stored_tensors("cpu")
