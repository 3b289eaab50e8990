"""An order of batches that reads the state is the same after a resume."""

import gc
import weakref

import pytest
import torch
from processes import Child
from torch.utils.data import BatchSampler
from toys import Toy, fit_until, outcome

from reprotrain import order


class ByTheStep(Toy):
    def batches(self, data, epoch):
        return order.shuffled(len(data), 3 + self.step // 4, 0, epoch)


class HardestFirst(Toy):
    def build_model(self):
        self.hardness = self.register("hardness", torch.zeros(22))
        return super().build_model()

    def on_step_end(self, model, metrics):
        self.hardness += torch.rand(22) * metrics["loss"]

    def batches(self, data, epoch):
        return self.hardness.argsort(stable=True).split(4)


class BySampler(HardestFirst):
    def batches(self, data, epoch):
        return BatchSampler(self.hardness.argsort(stable=True), 4, drop_last=False)


class AsIterators(HardestFirst):
    def batches(self, data, epoch):
        return [map(int, batch) for batch in super().batches(data, epoch)]


@pytest.mark.parametrize("cls", [ByTheStep, HardestFirst, BySampler, AsIterators])
@pytest.mark.parametrize("settings", [{}, {"steps_per_epoch": 4}, {"steps_per_epoch": 9}])
def test_an_order_that_reads_the_state_resumes_as_it_was(cls, settings):
    cls("reference", **settings).fit()
    for step in (3, 5, 10):
        Child(lambda n: fit_until(cls(checkpoint_every=1, **settings), n), step).wait()
    cls(**settings).fit()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("cls", [ByTheStep, HardestFirst])
@pytest.mark.parametrize(("cut", "steps"), [(9, None), (2, 20), (9, 7), (5, 4)])
def test_and_so_it_does_when_a_run_is_extended_within_an_epoch(cls, cut, steps):
    cls("reference", steps_per_epoch=steps).fit()
    cls(max_steps=cut, steps_per_epoch=steps).fit()
    cls(steps_per_epoch=steps).fit()
    assert outcome("run") == outcome("reference")


def test_indices_that_are_no_plain_numbers_keep_their_shape_across_a_resume():
    class ByRows(Toy):
        def train_data(self):
            return torch.randn(20, 4)

        def eval_data(self, split):
            return None

        def batches(self, data, epoch):
            return [list(rows) for rows in torch.arange(20)[:, None].split(4)]

        def loss(self, model, batch):
            assert batch.shape == (4, 1, 4)
            return model(batch).square().mean()

    ByRows("reference").fit()
    ByRows(max_steps=3).fit()
    ByRows().fit()
    assert outcome("run") == outcome("reference")


def test_a_resume_makes_its_order_once_and_does_not_keep_it(monkeypatch):
    made, permutation = [], order.permutation

    def noted(size, *key):
        table = permutation(size, *key)
        made.append((key, weakref.ref(table)))
        return table

    assert Child(lambda: fit_until(Toy(), 6)).wait().code == -9
    monkeypatch.setattr(order, "permutation", noted)
    Toy().fit()
    gc.collect()
    keys = [key for key, _ in made]
    assert keys and len(set(keys)) == len(keys)
    assert all(table() is None for _, table in made)


def test_the_kept_order_is_only_given_for_the_same_arguments():
    for size, seed, epoch in [(9, 0, 1), (9, 0, 1), (9, 0, 2), (9, 1, 2), (8, 1, 2), (8, 1.0, 2)]:
        [batch] = order.shuffled(size, 9, seed, epoch)
        assert batch == order.permutation(size, "order", seed, epoch).tolist()


def test_a_shuffled_order_needs_no_table_above_the_limit(monkeypatch):
    size = 2**27 + 1
    assert order.shuffled(size, 4, 0, 1)[-1] == order.scattered(size, 4, 0, 1)[-1]
    monkeypatch.setattr(order, "LONGEST_TABLE", 9)
    assert list(order.shuffled(9, 9, 0, 1)) == [order.permutation(9, "order", 0, 1).tolist()]
    assert list(order.shuffled(10, 4, 0, 1)) == list(order.scattered(10, 4, 0, 1))
