"""Users' own programs on a host that has a GPU."""

import gc
import itertools
import os
import signal
import time

import pytest
import torch
from processes import Child, cli
from torch import nn
from torch.utils.data import TensorDataset
from toys import Toy, fit_until, outcome, result_of

import reprotrain

pytestmark = pytest.mark.gpu
GPU = "cuda"


def same_across_a_kill(make, step=6):
    Child(lambda: make("reference").fit()).ok()
    killed = Child(lambda: fit_until(make("run", checkpoint_every=1), step)).wait()
    assert killed.code == -signal.SIGKILL, killed.err
    Child(lambda: make("run").fit()).ok()
    assert outcome("run") == outcome("reference")


def test_one_program_trains_twice_on_several_cpu_processes():
    def twice():
        for run in "ab":
            Toy(run, shards=2, procs=2).fit()

    Child(twice).ok()
    assert outcome("a") == outcome("b")


class Pictures(Toy):
    """Convolutions, BatchNorm, attention with dropout, and an embedding with repeated rows."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)
            )
            self.words = nn.Embedding(5, 64)
            self.attend = nn.TransformerEncoderLayer(64, 2, 128, 0.1, batch_first=True)
            self.out = nn.Linear(64, 4)

        def forward(self, pictures, words):
            patches = self.layers(pictures).flatten(2).mT + self.words(words)
            return self.out(self.attend(patches).mean(1))

    def build_model(self):
        return self.Model()

    def train_data(self):
        words = torch.randint(5, (128, 256))
        return TensorDataset(torch.randn(128, 3, 32, 32), words, torch.randint(4, (128,)))

    def eval_data(self, split):
        return self.train_data()

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(*batch[:2]), batch[2])


def pictures(run, cls=Pictures, **settings):
    return cls(run, device=GPU, batch_size=32, shards=2, lr=1e-3, **settings)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_convolutions_and_attention_across_a_kill(precision):
    same_across_a_kill(lambda run, **more: pictures(run, precision=precision, **more))


def fit_after_other_work(precision):
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    matmul.allow_bf16_reduced_precision_reduction = False
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_fp16_accumulation = True
    torch.backends.cuda.preferred_blas_library("cublaslt")
    words = torch.zeros(16, 256, dtype=torch.int64, device=GPU)
    Pictures.Model().to(GPU)(torch.randn(16, 3, 32, 32, device=GPU), words).sum().backward()
    pictures("after", precision=precision).fit()
    assert matmul.allow_tf32 and matmul.allow_fp16_accumulation


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_what_the_program_did_on_the_gpu_before_changes_nothing(precision):
    Child(lambda: pictures("alone", precision=precision).fit()).ok()
    Child(fit_after_other_work, precision).ok()
    assert outcome("after") == outcome("alone")


class Compiled(Toy):
    def build_model(self):
        return torch.compile(super().build_model(), dynamic=False)


def test_a_compiled_model_trains_with_tf32():
    Child(lambda: Compiled(device=GPU, tf32=True, epochs=1).fit()).ok()
    assert result_of("run")["step"] == 4


def test_a_compiled_run_has_its_bits_with_kernels_that_were_compiled_anew(monkeypatch, tmp_path):
    """A compiler that chose among kernels by timing them would choose anew in each process."""

    def start(name, work):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / f"kernels of {name}"))
        return Child(work)

    def make(run):
        return pictures(run, compile=True, precision="bf16", checkpoint_every=1)

    reference = start("reference", lambda: make("reference").fit())
    killed = start("killed", lambda: fit_until(make("run"), 6)).wait(600)
    assert killed.code == -signal.SIGKILL, killed.err
    reference.wait(600).ok()
    said = start("reference", lambda: make("run").fit()).wait(600).ok().err
    assert "Resuming from step 5" in said and outcome("run") == outcome("reference")


class Joined(Toy):
    """Autograd gives `rest` a view for a gradient, which begins 4 bytes into its memory."""

    def build_model(self):
        return nn.ParameterDict({"first": torch.randn(1), "rest": torch.randn(4096)})

    def train_data(self):
        return TensorDataset(torch.randn(36, 4097))

    def eval_data(self, split):
        return self.train_data()

    def loss(self, model, batch):
        return (batch[0] @ torch.cat([model["first"], model["rest"]])).square().mean()


class Trees(Toy):
    """Its loss leaves each batch in a cycle, and its loading makes the collector run."""

    def collate(self, examples):
        if os.getpid() != os.getpgrp():  # in a worker
            gc.collect()
        return super().collate(examples)

    def loss(self, model, batch):
        def encode(depth):
            return encode(depth - 1).tanh() if depth else model(batch[0])

        return encode(2).square().mean()


def test_a_worker_leaves_the_garbage_of_the_training_process_alone():
    def train():
        gc.disable()
        Trees(device=GPU, workers=1).fit()

    Child(train).ok()


class Remembers(Toy):
    def build_model(self):
        held = {
            "mean": torch.zeros(4, device=self.device),
            "seen": torch.zeros(4, dtype=torch.uint8, device=self.device),
            "generator": torch.Generator().get_state(),
        }
        self.held = self.register("held", held)
        return super().build_model()

    def loss(self, model, batch):
        assert self.held["generator"].is_cpu
        return super().loss(model, [batch[0] - self.held["mean"] * self.held["seen"], batch[1]])

    def on_step_end(self, model, metrics):
        self.held["mean"] += 0.01
        self.held["seen"] += 1


@pytest.mark.parametrize("tasks", [["a"], ["a", "b"]])
def test_registered_tensors_stay_on_their_devices(tasks):
    same_across_a_kill(lambda run, **more: Remembers(run, device=GPU, tasks=tasks, **more))


class Segments(Toy):
    def loss(self, model, batch):
        logits = model(batch[0])[:, :, None].expand(-1, 3, 5) * batch[0][:, :3, None]
        return nn.functional.cross_entropy(logits, batch[0].new_zeros(len(logits), 5).long())


def test_an_operation_without_a_deterministic_kernel_is_refused_with_its_rewrite():
    def refused():
        with pytest.raises(RuntimeError, match="nll_loss2d") as caught:
            Segments(device=GPU).fit()
        assert "flatten" in "\n".join(caught.value.__notes__)

    Child(refused).ok()


class ReadsTheClock(Pictures):
    def build_model(self):
        model = super().build_model()
        model.attend.self_attn.dropout = 0.0
        return model

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + time.time() % 1)


def test_verify_names_the_cause_and_not_the_attention_before_it():
    def verify():
        verdict = reprotrain.verify(lambda: pictures("run", ReadsTheClock), steps=2)
        assert "time.time()" in verdict.culprits[0], verdict

    Child(verify).wait(400).ok()


def test_a_run_that_auto_put_on_the_cpu_is_verified_there(monkeypatch):
    with monkeypatch.context() as without_gpu:
        without_gpu.setenv("CUDA_VISIBLE_DEVICES", "")
        Child(lambda: Toy(device="auto").fit()).ok()
    cli("verify", "run").ok()
    cli("replay", "run", "--step=3").ok()


def test_the_loop_body_keeps_its_own_gpu_generator():
    def draw_between_epochs():
        torch.cuda.manual_seed(5)
        wanted = [torch.rand(1, device=GPU).item() for _ in range(2)]
        torch.cuda.manual_seed(5)
        epochs = itertools.islice(Toy(device=GPU), 2)
        assert [torch.rand(1, device=GPU).item() for _ in epochs] == wanted

    Child(draw_between_epochs).ok()
