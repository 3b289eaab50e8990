"""Large products take all cores, and have the same bits on any number of them."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
from cut_products import on_cores, operands_of
from hypothesis import given
from hypothesis import strategies as st
from processes import Child
from torch import nn
from torch.utils.data import TensorDataset
from toys import Toy, fit_until, journal_of, outcome

import reprotrain
from reprotrain.determinism import products

CORES = 1, 2, 3, 8
SHAPE = 520, 300, 530  # in two pieces


@pytest.fixture
def cut(monkeypatch):
    """The shape of each product that is cut."""
    seen, pieces_of = [], products.pieces_of
    monkeypatch.setattr(
        products, "pieces_of", lambda *shape: seen.append(shape) or pieces_of(*shape)
    )
    return seen


@given(*[st.integers(1, 20_000)] * 3)
def test_the_pieces_cover_a_result_once(rows, depth, columns):
    pieces = products.pieces_of(rows, depth, columns)
    down, across = (sorted({(s.start, s.stop) for s in side}) for side in zip(*pieces, strict=True))
    assert len(pieces) == len(down) * len(across) <= 64
    for stretches, length in ((down, rows), (across, columns)):
        assert [index for each in stretches for index in range(*each)] == [*range(length)]


@given(
    st.integers(256, 1100),
    st.integers(256, 1100),
    st.integers(1, 3),
    st.sampled_from(["nn", "nt", "tn", "tt"]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_a_product_is_numpys_and_has_the_same_bits_on_any_cores(rows, columns, size, layout, dtype):
    shape = rows, size * (1 << 26) // (rows * columns) + 1, columns
    assert len(products.pieces_of(*shape)) > 1
    a, b = operands_of(shape, layout, dtype)
    first, *others = (on_cores(cores, torch.mm, a, b) for cores in CORES)
    assert all(torch.equal(first, other) for other in others)
    exact = a.double().numpy() @ b.double().numpy()
    np.testing.assert_allclose(first.numpy(), exact, rtol=0, atol=5e3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("added", [(), (530,), (520, 1), (520, 530)])
def test_what_is_added_is_broadcast_and_scaled(added, cut):
    (a, b), c = operands_of(SHAPE, dtype=torch.float64), torch.randn(added, dtype=torch.float64)
    found = on_cores(2, lambda: torch.addmm(c, a, b, beta=0.5, alpha=-2))
    np.testing.assert_allclose(found, 0.5 * c.numpy() - 2 * a.numpy() @ b.numpy(), atol=1e-11)
    assert cut == [SHAPE]


def test_a_conjugate_and_a_strided_view_are_read_as_such(cut):
    a, b = operands_of((520, 300, 1060), "tn", torch.complex128)
    found = on_cores(3, torch.mm, a.conj(), b[:, ::2])
    np.testing.assert_allclose(found, a.numpy().conj() @ b.numpy()[:, ::2], atol=1e-11)
    assert cut == [SHAPE]


def test_first_and_second_derivatives_are_torchs(cut):
    def derivatives():
        a, b = (t.requires_grad_() for t in operands_of(SHAPE, dtype=torch.float64))
        first = torch.autograd.grad((a @ b).sin().sum(), (a, b), create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), (a, b))

    plain = derivatives()
    torch.testing.assert_close(on_cores(3, derivatives), plain)
    assert len(cut) == 9


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_a_layer_follows_its_callers_mode(mode, cut):
    layer, x = nn.Linear(300, 530), torch.randn(4, 130, 300)

    def call():
        with mode():
            return layer(x)

    plain, alone, shared = call(), on_cores(1, call), on_cores(8, call)
    assert torch.equal(alone, shared) and cut == [SHAPE] * 2
    assert (shared.requires_grad, shared.is_inference()) == (
        plain.requires_grad,
        plain.is_inference(),
    )
    torch.testing.assert_close(shared, plain, atol=1e-5, rtol=2e-2)


def test_every_thread_flushes_denormals_only_if_the_caller_does():
    a, b = torch.full((1024, 512), 1e-22), torch.full((512, 1024), 1e-22)

    def product(flushes):
        torch.set_flush_denormal(flushes)
        try:
            return a @ b
        finally:
            torch.set_flush_denormal(False)

    for flushes in (False, True, False):
        assert on_cores(8, product, flushes).ne(0).unique().tolist() == [not flushes]


def test_shapes_that_do_not_fit_get_torchs_message():
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(600x500 and 400x600\)"):
        on_cores(2, torch.mm, torch.ones(600, 500), torch.ones(400, 600))


class Wide(Toy):
    """In float64, where a cut shows in the bits on more CPUs than in float32."""

    def __init__(self, run_dir="run", **settings):
        usual = {"epochs": 2, "batch_size": 520, "lr": 1e-3, "precision": "fp64"}
        super().__init__(run_dir, **usual | settings)

    def build_model(self):
        layers = nn.Linear(300, 530), nn.LayerNorm(530), nn.Sigmoid(), nn.Dropout(0.1)
        return nn.Sequential(*layers, nn.Linear(530, 1))

    def train_data(self):
        return TensorDataset(torch.randn(1500, 300), torch.randn(1500, 1))

    def eval_data(self, split):
        return self.train_data()


def test_a_run_has_the_same_bits_on_any_cores_with_workers_and_across_a_kill():
    def fit(cores, run, kill_at=None, **settings):
        torch.set_num_threads(cores)
        trainer = Wide(run, checkpoint_every=1, **settings)
        fit_until(trainer, kill_at) if kill_at else trainer.fit()
        assert any("products" in each.name for each in threading.enumerate()) == (cores > 1)

    Child(fit, 1, "one").ok()
    Child(lambda: fit(3, "three", workers=2)).ok()
    assert Child(fit, 8, "killed", 5).wait().code == -signal.SIGKILL
    Child(fit, 2, "killed").ok()
    assert outcome("one") == outcome("three") == outcome("killed")


def test_it_agrees_with_one_that_cuts_nothing(cut, monkeypatch):
    Wide("cut").fit()
    assert {SHAPE, (530, 520, 300)} <= {*cut}
    monkeypatch.setattr(products, "may_cut", lambda *_: False)
    Wide("whole").fit()
    losses = [[line["loss"] for line in journal_of(run)] for run in ("cut", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)


def test_a_loaded_run_scores_as_it_did_in_training(cut):
    recorded = Wide().fit()["metrics"]["test"]
    cut.clear()
    assert reprotrain.load("run").evaluate("test") == recorded and cut


def test_only_steps_and_evaluations_are_cut_whatever_came_before(cut):
    class WithAHook(Wide):
        def on_step_end(self, model, metrics):
            torch.mm(*operands_of((600, 300, 600)))

    WithAHook().fit()
    assert cut and (600, 300, 600) not in cut


def test_a_loss_that_calls_a_loaded_run_is_cut_on_any_cores(cut):
    Toy("teacher", epochs=1).fit()
    teacher = reprotrain.load("teacher")

    class Student(Wide):
        def loss(self, model, batch):
            teacher.evaluate("test")
            return super().loss(model, batch)

    for cores in (1, 2):
        cut.clear()
        torch.set_num_threads(cores)
        try:
            Student(str(cores), max_steps=2).fit()
        finally:
            torch.set_num_threads(1)
        assert (530, 520, 300) in cut  # of the backward pass
    assert outcome("1") == outcome("2")


def test_a_loaded_run_of_several_shards_is_not_cut_within_a_loss(cut):
    Wide(shards=2, max_steps=1).fit()
    teacher = reprotrain.load("run")
    assert on_cores(2, teacher.evaluate, "test") == teacher.evaluate("test") and not cut


def test_a_model_that_a_hook_widens_is_cut_as_after_a_resume(cut):
    class Growing(Wide):
        def build_model(self):
            return nn.Sequential(nn.Linear(300, 50), nn.Sigmoid(), nn.Linear(50, 1))

        def build_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.01)

        def on_step_end(self, model, metrics):
            wider = (530, 300), (530,), (1, 530), (1,)
            for parameter, shape in zip(model.parameters(), wider, strict=True):
                if parameter.shape != shape:
                    parameter.data, parameter.grad = torch.randn(shape) / 20, None

    Growing("whole", epochs=1).fit()
    assert (530, 520, 300) in cut  # of the second step's backward pass
    killed = Child(fit_until, Growing("resumed", epochs=1, checkpoint_every=1), 2).wait()
    assert killed.code == -signal.SIGKILL
    Growing("resumed", epochs=1).fit()
    assert outcome("whole") == outcome("resumed")


def test_a_model_of_small_products_is_not_watched_for_its_embeddings():
    model = nn.ModuleList([nn.Embedding(10**5, 64), nn.LSTMCell(64, 64), nn.Conv1d(9, 9, 9)])
    assert products.typical_size(model) == 4 * 64 * 64


def test_torch_has_its_own_kernels_in_a_small_step_and_after_a_run():
    def is_replaced():
        table = torch._C._dispatch_dump("aten::mm").splitlines()
        return any(line.startswith("CPU (inactive)") for line in table)

    def loss(self, model, batch):
        self.log("replaced", is_replaced())
        return Toy.loss(self, model, batch)

    for base, expected in ((Wide, 1), (Toy, 0)):
        type("Looking", (base,), {"loss": loss})(base.__name__).fit()
        assert {line["metrics"]["replaced"] for line in journal_of(base.__name__)} == {expected}
        assert not is_replaced()


def test_a_run_says_which_setting_would_use_the_other_cores():
    def fit(run, shards):
        os.sched_getaffinity = lambda _: range(2)
        torch.set_num_threads(2)
        Toy(run, shards=shards, epochs=1).fit()

    assert "at most large products use: see trainer.shards=2" in Child(fit, "a", 1).ok().err
    assert "with the same result: run.procs=auto" in Child(fit, "b", 2).ok().err
