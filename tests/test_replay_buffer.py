"""A replay buffer gives back what went in, and is state like any other."""

import collections
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import Child
from safetensors.torch import load_file
from torch.utils.data import default_collate
from toys import Toy, fit_until, outcome, result_of

import reprotrain
from reprotrain import ReplayBuffer, ReprotrainError
from reprotrain.program.values import content_digest
from reprotrain.storage.snapshot import Encoded

Pair = collections.namedtuple("Pair", "left right")
_LEAVES = [
    lambda n: n,
    lambda n: n / 4,
    lambda n: n % 2 == 0,
    lambda n: torch.full([2], n, dtype=torch.bfloat16),
    lambda n: torch.arange(n % 3),
    lambda n: np.full((2, 1), n, np.float32),
    lambda n: np.int16(n),
    lambda n: np.array(n),
    lambda n: np.full(2, n, np.uint16),
    lambda n: str(n),
    lambda n: [n] * (n % 3),
    lambda n: n if n % 5 else 2.5,
    lambda n: n << (n % 2 * 70),
    lambda n: {"lives": n} if n % 4 else {},
    lambda n: None,
]
makers = st.recursive(
    st.sampled_from(_LEAVES),
    lambda inner: st.tuples(inner, inner).flatmap(
        lambda two: st.sampled_from(
            [
                lambda n: (two[0](n), two[1](n)),
                lambda n: Pair(two[0](n), two[1](n)),
                lambda n: {"a": two[0](n), 7: two[1](n)},
            ]
        )
    ),
    max_leaves=4,
)


def described(value):
    encoded = Encoded.of(value, "")  # which tells 1 from 1.0, and NumPy's numbers from Python's
    return encoded.tree, encoded.digest()


@settings(max_examples=150, derandomize=True, deadline=None)
@given(makers, st.integers(1, 7), st.lists(st.integers(0, 9), max_size=6))
def test_the_newest_are_those_of_a_deque_also_after_a_save(make, capacity, sizes):
    buffer, oracle, count = ReplayBuffer(capacity), collections.deque(maxlen=capacity), 0
    for size in sizes:
        new, count = [make(count + n) for n in range(size)], count + size
        buffer.extend(new)
        oracle.extend(new)
        stored, buffer = Encoded.of(buffer.state_dict(), "replay"), ReplayBuffer(capacity)
        buffer.load_state_dict(stored.decoded_copy())
        assert described([*buffer]) == described([*oracle])


def test_a_batch_is_what_torch_collates():
    def make(n):
        return {"a": Pair(np.full(2, n, "f4"), n), "b": (torch.tensor(n), n / 2, n > 2, str(n))}

    buffer = ReplayBuffer(4)
    buffer.extend(map(make, range(6)))
    assert content_digest(buffer.batch([3, 0])) == content_digest(
        default_collate([make(5), make(2)])
    )
    assert sorted(buffer.sample(99)["a"].right.tolist()) == [2, 3, 4, 5]


def test_nothing_that_it_was_given_or_has_given_changes_it():
    buffer, weight = ReplayBuffer(3), torch.ones(2, requires_grad=True)
    example = weight * 2, np.ones(2), [1]
    buffer.add(example)
    for each in (example, buffer[0]):
        each[0].data.zero_(), each[1].fill(0), each[2].clear()
    buffer.sample(1)[0].zero_()
    assert described(buffer[0]) == described((torch.full([2], 2.0), np.ones(2), [1]))
    assert not buffer[0][0].requires_grad


def test_values_of_mixed_types_and_lengths_are_saved_as_few_tensors():
    buffer = ReplayBuffer(300)
    buffer.extend((torch.ones(n % 3), np.bool_(True) if n % 2 else False) for n in range(300))
    assert len(Encoded.of(buffer.state_dict(), "replay").tensors) == 2 * (3 + 2)


def test_another_buffers_state_is_copied_and_fitted():
    first, same, smaller = ReplayBuffer(4), ReplayBuffer(4), ReplayBuffer(2)
    first.extend(range(6))
    for each in (same, smaller):
        each.load_state_dict(first.state_dict())
    first.add(6)
    assert [*same] == [2, 3, 4, 5] and [*smaller] == [4, 5]


def test_a_reservoir_keeps_each_example_equally_often():
    random.seed(0)
    counts = collections.Counter()
    for _ in range(600):
        buffer = ReplayBuffer(5, keep="reservoir")
        buffer.extend(range(13))
        buffer.extend(range(13, 20))
        assert len({*buffer}) == 5
        counts.update(buffer)
    assert scipy.stats.chisquare([counts[n] for n in range(20)]).pvalue > 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayBuffer(0), "1 or more"),
        (lambda: ReplayBuffer(1e5), "whole number"),
        (lambda: ReplayBuffer(3, keep="oldest"), "'newest' or 'reservoir'"),
        (lambda: ReplayBuffer(3).sample(2), "if len"),
        (lambda: ReplayBuffer(3).add((1, object())), "cannot hold"),
        (lambda: type("Prioritized", (ReplayBuffer,), {}), "Keep a plain one"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ReprotrainError, match=message):
        call()


class Remembering(Toy):
    """Its loss adds to the buffer, also in validation, and samples from it."""

    def __init__(self, run_dir="run", keep="reservoir", **settings):
        super().__init__(run_dir, **settings)
        self.buffer = ReplayBuffer(9, keep)

    def loss(self, model, batch):
        self.buffer.extend(zip(*batch, strict=True))
        return super().loss(model, batch) + super().loss(model, self.buffer.sample(3))


@pytest.mark.parametrize("keep", ["newest", "reservoir"])
def test_what_a_loss_adds_keeps_its_bits_across_processes_and_a_kill(keep):
    usual = {"keep": keep, "shards": 3, "tasks": ["a", "b"], "epochs": 2}
    Child(lambda: Remembering("reference", **usual).fit()).ok()
    killed = Child(lambda: fit_until(Remembering(procs=3, checkpoint_every=1, **usual), 11))
    assert killed.wait().code == -signal.SIGKILL, killed.err
    said = Child(lambda: Remembering(procs=2, **usual).fit()).ok().err
    assert "warning" not in said and "replayed" not in said
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("shards", [1, 2])
def test_it_has_each_trained_example_in_order_and_none_of_a_validation(shards):
    class Counting(Remembering):
        def train_data(self):
            return [(torch.full([4], float(n)), torch.zeros(1)) for n in range(12)]

        def batches(self, data, epoch):
            return [range(6), range(6, 12)]

    trainer = Counting(keep="newest", shards=shards, epochs=1, lr=0.0)
    trainer.fit()
    assert [int(x[0]) for x, _ in trainer.buffer] == [*range(3, 12)] and trainer.buffer.seen == 12
    loaded = reprotrain.load("run", factory=lambda: Counting(keep="newest"))
    assert [int(x[0]) for x, _ in loaded.trainer.buffer] == [*range(3, 12)]


class InADict(Toy):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, lr=0.3, epochs=4, **settings)
        self.buffers = {"main": ReplayBuffer(5)}

    def on_epoch_start(self, model):
        self.buffers["main"].clear()
        self.buffers["main"].add((torch.rand(4), torch.rand(1)))

    def on_step_end(self, model, metrics):
        self.buffers["main"].add((torch.rand(4), torch.rand(1)))

    def loss(self, model, batch):
        return super().loss(model, batch) + super().loss(model, self.buffers["main"].sample(2))


def test_one_that_is_not_registered_is_saved_too():
    result = InADict("reference").fit()
    Child(lambda: fit_until(InADict(checkpoint_every=1), 7)).wait()
    said = Child(lambda: InADict().fit()).ok().err
    assert "Resuming from step 6" in said and "warning" not in said and "replayed" not in said
    assert outcome("run") == outcome("reference") and result["best"]["epoch"] < 4
    assert reprotrain.load("run", factory=InADict).evaluate("test") == result["metrics"]["test"]


def test_a_buffer_is_not_replaced_in_training():
    class Replacing(Remembering):
        def on_epoch_start(self, model):
            self.buffer = ReplayBuffer(9)

    with pytest.raises(ReprotrainError, match="empty it by clear"):
        Replacing().fit()


def test_the_fisher_of_a_loss_that_adds_leaves_the_buffer_as_it_is():
    trainer = Remembering(tasks=["a", "b"], epochs=1, ewc_lambda=1.0)
    trainer.fit()
    assert trainer.buffer.seen == 44 and outcome("run")[1][-1]["metrics"]["ewc"] > 0


def test_one_that_a_hook_makes_is_replayed_also_for_the_final_test():
    class Lazy(InADict):
        def prepare(self):
            self.buffers = {}

        def on_epoch_start(self, model):
            self.buffers.setdefault("main", ReplayBuffer(5)).add((torch.rand(4), torch.rand(1)))

    Child(lambda: Lazy("reference").fit()).ok()
    Child(lambda: fit_until(Lazy(checkpoint_every=1), 7)).wait()
    assert "replayed" in Child(lambda: Lazy().fit()).ok().err
    assert outcome("run") == outcome("reference")


def test_its_examples_are_in_the_fingerprint():
    class Noting(Toy):
        def build_model(self):
            self.buffer = ReplayBuffer(9)
            return super().build_model()

        def on_step_end(self, model, metrics):
            self.buffer.add(self.config.validation.min_delta)

    results = [Noting(f"run{n}", **{"validation.min_delta": n}).fit() for n in (0, 1)]
    assert outcome("run0")[2] == outcome("run1")[2]
    assert results[0]["fingerprint"] != results[1]["fingerprint"]


def test_a_step_reads_none_of_a_large_buffer_and_a_save_has_few_tensors(monkeypatch):
    class Large(Remembering):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.buffer = ReplayBuffer(50_000)
            self.buffer.extend([(torch.zeros(4), torch.zeros(1))] * 50_000)

        def on_step_end(self, model, metrics):
            counts.append(len(reads))

    counts, reads, read = [], [], ReplayBuffer.state_dict
    monkeypatch.setattr(ReplayBuffer, "state_dict", lambda self: reads.append(0) or read(self))
    trainer = Large(shards=2, epochs=1)
    trainer.ignore("reads")
    trainer.fit()
    assert len(counts) == 4 and len({*counts}) == 1
    assert len(load_file(Path("run", result_of("run")["checkpoint"], "replay.safetensors"))) == 2


def test_a_child_run_inherits_it():
    Remembering("parent", epochs=1).fit()
    child = Remembering("child", epochs=1, init_from="parent")
    child.fit()
    assert child.buffer.seen == 44


def test_an_export_has_it_only_if_scoring_names_it():
    class Apart(Toy):
        def __init__(self, run_dir="run"):
            super().__init__(run_dir)
            self.memory = ReplayBuffer(9)

        def on_step_end(self, model, metrics):
            self.memory.add(torch.ones(3))

    for cls in (Apart, Remembering):
        cls(cls.__name__).fit()
        out = reprotrain.export(cls.__name__, f"{cls.__name__}-out")
        assert (out / "replay.safetensors").exists() == (cls is Remembering)
        loaded = reprotrain.load(out, factory=cls)
        assert loaded.evaluate("test") == result_of(cls.__name__)["metrics"]["test"]
