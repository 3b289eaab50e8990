"""State that nobody registered: it is saved, replayed or refused, and a witness leaves it alone."""

import copy
import datetime
import itertools
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Child
from torch import nn
from torch.nn.utils import prune
from toys import Noisy, Toy, fit_until, journal_of, outcome, result_of

import reprotrain
from reprotrain.run import checkpointer, recheck, resuming
from reprotrain.training import surroundings


class Annealed(Toy):
    def on_step_end(self, model, metrics):
        model[2].p *= 0.8


class Counting(Toy):
    calls = 0

    def loss(self, model, batch):
        self.calls += model.training
        return super().loss(model, batch) * (1 + self.calls / 10)


class OwnGenerator(Toy):
    def build_model(self):
        self.generators = {"noise": np.random.default_rng(0)}
        return super().build_model()

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + self.generators["noise"].random())


class ByHistory(Toy):
    """No witness sees this list, which only the epoch's end reads."""

    def prepare(self):
        self._losses = []

    def on_step_end(self, model, metrics):
        self._losses.append(metrics["loss"])

    def on_epoch_end(self, model, metrics):
        model[2].p = 0.5 / (1 + sum(self._losses))


class Pruned(Toy):
    def on_step_end(self, model, metrics):
        if self.step in (2, 7):
            prune.l1_unstructured(model[0], "weight", 0.3)


class Queue(Toy):
    """A tensor too large to be copied unasked."""

    def build_model(self):
        self.queue = torch.zeros(1 << 21)
        return super().build_model()

    def loss(self, model, batch):
        self.queue[:4] += batch[0].mean(0) * model.training
        return super().loss(model, (batch[0] + self.queue[:4], batch[1]))


class SecondOptimizer(Toy):
    def build_model(self):
        self.centre = nn.Linear(1, 1)
        self.centre_optimizer = torch.optim.Adam(self.centre.parameters(), 0.1)
        return super().build_model()

    def loss(self, model, batch):
        return nn.functional.mse_loss(self.centre(model(batch[0])), batch[1])

    def update(self, model, optimizer):
        optimizer.step()
        self.centre_optimizer.step()
        self.centre_optimizer.zero_grad()


class Clamping(Toy):
    def loss(self, model, batch):
        if model.training:
            model[0].weight.data.mul_(0.9)
        return super().loss(model, batch)


class Teacher(Toy):
    def on_epoch_start(self, model):
        self.teacher = copy.deepcopy(model).eval()

    def loss(self, model, batch):
        return super().loss(model, (batch[0], batch[1] + self.teacher(batch[0]).detach()))


class Cycling(Toy):
    def build_model(self):
        self.weights = itertools.cycle([1.0, 2.0, 3.0, 4.0, 5.0])
        return super().build_model()

    def loss(self, model, batch):
        return super().loss(model, batch) * (next(self.weights) if model.training else 1)


CALLS = 0


class GlobalCounter(Toy):
    def loss(self, model, batch):
        global CALLS
        CALLS += model.training
        return super().loss(model, batch) * (1 + CALLS / 10)


class LateBank(Queue):
    """The witness of the first epoch's checkpoint is the first to write it."""

    def loss(self, model, batch):
        return (Queue if self.step >= 4 and model.training else Toy).loss(self, model, batch)


class LargeArray(Toy):
    def prepare(self):
        self.weights = np.ones(1 << 20)

    def on_epoch_end(self, model, metrics):
        model[2].p /= self.weights[1]
        self.weights[1] += 1


class Wrapper(torch.optim.Optimizer):
    """It counts in a plain attribute, and shares its groups with another optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.inner, self.count = torch.optim.Adam(self.param_groups), 0
        self.param_groups = self.inner.param_groups

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.02 / self.count
        self.inner.step()


class OwnOptimizer(Toy):
    def build_optimizer(self, model):
        return Wrapper(model.parameters())


class OnTheParameter(Toy):
    def update(self, model, optimizer):
        for parameter in model.parameters():
            parameter.mean_gradient = 0.9 * getattr(parameter, "mean_gradient", 0) + parameter.grad
            parameter.grad += parameter.mean_gradient
        optimizer.step()


class ManyTensors(Toy):
    def prepare(self):
        self.slow = {f"copy {n}": torch.zeros(8) for n in range(300)}

    def on_epoch_end(self, model, metrics):
        model[0].bias.data += self.slow["copy 299"].lerp_(model[0].bias.data, 0.5)


class Relabelled(Toy):
    def prepare(self):
        self.rows = [{"weight": 1.0} for _ in range(300)]

    def on_epoch_end(self, model, metrics):
        self.rows[299]["weight"] /= 2
        model[2].p *= self.rows[299]["weight"]


class LibrarysObject(Toy):
    noise = None

    def on_epoch_end(self, model, metrics):
        if self.noise is not None:
            model[0].bias.data += self.noise.sample([8])
        self.noise = torch.distributions.Normal(0.0, 0.1)


VELOCITY, SEEN = {}, []


class GlobalInUpdate(Toy):
    def update(self, model, optimizer):
        for name, parameter in model.named_parameters():
            VELOCITY[name] = 0.9 * VELOCITY.get(name, 0) + parameter.grad
            parameter.data -= 0.01 * VELOCITY[name]


class OnlyTelling(Toy):
    def on_epoch_start(self, model):
        self.began = datetime.datetime.now()

    def on_step_end(self, model, metrics):
        SEEN.append(datetime.datetime.now() - self.began)


SAVED = [
    *(Annealed, Counting, OwnGenerator, ByHistory, Pruned, Queue, SecondOptimizer, Clamping),
    *(LateBank, LargeArray, OwnOptimizer, OnTheParameter, ManyTensors),
]
REPLAYED = [Teacher, Cycling, GlobalCounter, Relabelled, LibrarysObject, GlobalInUpdate]


def fit(cls, run_dir="run", patience=resuming.QUICK, **settings):
    def train():
        resuming.QUICK = patience
        if not patience:
            recheck._WARM_UP = 0
        cls(run_dir, **settings).fit()

    return Child(train).wait()


def killed(cls, step=7, **settings):
    child = Child(lambda: fit_until(cls(checkpoint_every=1, **settings), step)).wait()
    assert child.code == -signal.SIGKILL, child.err


def never_witnessed(cls, **settings):
    def train():
        checkpointer.witness_of = lambda state, data: ({}, False)
        cls("reference", **settings).fit()

    Child(train).ok()
    return outcome("reference")


@pytest.mark.parametrize("cls", SAVED + REPLAYED)
def test_it_resumes_to_the_bits_of_a_run_that_was_never_saved_or_witnessed(cls):
    killed(cls)
    said = fit(cls).ok().err
    assert outcome("run") == never_witnessed(cls)
    assert ("were replayed" in said) == (cls in REPLAYED) and "warning" not in said


def test_what_only_tells_is_no_alarm_and_is_there_again_within_its_epoch():
    killed(OnlyTelling)
    said = fit(OnlyTelling, patience=0).ok().err
    assert "self.began. Steps 5 to 6 were replayed" in said and "warning" not in said
    assert "replayed" not in fit(OnlyTelling).ok().err


def test_a_tensor_too_large_to_be_guarded_is_refused_before_the_witness_spoils_it(monkeypatch):
    monkeypatch.setattr(surroundings, "_MOST_COPIED", 0)
    with pytest.raises(reprotrain.ReprotrainError, match=r"about to change self\.queue"):
        LateBank().fit()


def test_an_attribute_outlives_its_task():
    settings = {"tasks": ["a", "b"], "epochs": 1}
    killed(Counting, **settings)
    assert "replayed" not in fit(Counting, **settings).ok().err
    assert outcome("run") == never_witnessed(Counting, **settings)


def test_a_long_run_replays_only_its_epoch_for_what_a_hook_makes():
    killed(Teacher)
    assert "self.teacher. Steps 5 to 6 were replayed" in fit(Teacher, patience=0).ok().err
    assert outcome("run") == never_witnessed(Teacher)


@pytest.mark.parametrize(("cls", "name"), [(GlobalCounter, ".CALLS"), (Cycling, "self.weights")])
def test_a_long_run_that_has_lost_state_is_refused_by_name_until_all_is_rechecked(cls, name):
    killed(cls)
    refused = fit(cls, patience=0)
    assert refused.code and f"{name}, which no checkpoint holds" in refused.err
    assert "run.recheck=all" in refused.err
    fit(cls, patience=0, recheck="all").ok()
    assert outcome("run") == never_witnessed(cls)


def test_a_long_list_that_the_next_step_does_not_read_is_named():
    class Collecting(Toy):
        def prepare(self):
            self._seen = []

        def on_step_end(self, model, metrics):
            self._seen += [0] * 500

    killed(Collecting)
    assert "warning: No checkpoint can hold self._seen" in fit(Collecting, patience=0).ok().err


def test_processes_that_start_afresh_replay_too():
    settings = {"shards": 2, "threads": 2}
    killed(Teacher, **settings)
    assert "processes: 2" in fit(Teacher, procs=2, **settings).ok().err
    assert outcome("run") == never_witnessed(Teacher, **settings)


def test_a_stored_model_has_its_own_attributes_and_masks():
    epochs = list(Annealed())
    assert [e.model()[2].p for e in epochs] == pytest.approx([0.2 * 0.8**n for n in (4, 8, 12)])
    Pruned("pruned", validation={"every_epochs": 0}).fit()
    assert (reprotrain.load("pruned").model[0].weight_mask == 0).sum() == 17


def test_a_pruned_epoch_is_replayed_beside_training_without_touching_it():
    trainer = ByHistory(keep_checkpoints=1, validation={"every_epochs": 0})
    epochs = []
    for epoch in trainer:
        epochs.append(epoch)
        assert epochs[0].model(replay=True)[2].p == pytest.approx(
            0.5 / (1 + sum(record["loss"] for record in journal_of("run")[:4]))
        )
    assert outcome("run") == never_witnessed(ByHistory, validation={"every_epochs": 0})


def test_a_new_run_never_begins_with_an_iterator_that_a_recheck_has_used():
    class Ticketed(Toy):
        def __init__(self, run_dir, delta):
            super().__init__(run_dir, epochs=1)
            self.criterion, self.tickets = nn.HuberLoss(delta=delta), itertools.count()

        def loss(self, model, batch):
            return self.criterion(model(batch[0]), batch[1]) * (1 + next(self.tickets))

    class Remade(Ticketed):
        def __init__(self, run_dir, delta):
            super().__init__(run_dir, delta)
            del self.tickets

        def build_model(self):
            self.tickets = itertools.count()
            return super().build_model()

    for kind in (Ticketed, Remade):
        kind(None, 0.1).fit()
    with pytest.raises(reprotrain.ReprotrainError, match=r"self\.tickets was used"):
        Ticketed(None, 0.2).fit()
    fresh = Ticketed("fresh", 0.2).fit()["fingerprint"]
    assert Remade(None, 0.2).fit()["fingerprint"] == fresh


def test_one_object_can_leave_its_run_and_open_it_again():
    trainer = Counting()
    next(iter(trainer))
    trainer.fit()
    trainer.fit()
    assert trainer.calls == 12 and outcome("run") == never_witnessed(Counting)


def test_what_the_users_loop_changes_is_changed_once():
    class Steered(Toy):
        def prepare(self):
            self._weight = 1.0

        def loss(self, model, batch):
            return super().loss(model, batch) * self._weight

    def loop(run_dir, last):
        trainer = Steered(run_dir)
        for epoch in trainer:
            trainer._weight *= 2
            if epoch.index == last:
                break

    loop("run", 2)
    loop("run", None)
    loop("reference", None)
    assert outcome("run") == outcome("reference")


def test_a_witness_leaves_examples_and_gradients_and_prints_nothing(capsys):
    class Meddling(Toy):
        def train_data(self):
            return [(torch.full((4,), n / 22), torch.ones(1)) for n in range(22)]

        def collate(self, examples):
            examples[0][0].mul_(0.5)
            print("collated")
            return super().collate(examples)

        def on_epoch_start(self, model):
            if model[0].bias.grad is not None:
                model[0].bias.data -= model[0].bias.grad

    Meddling(checkpoint_every=1).fit()
    assert capsys.readouterr().out.count("collated") == 12 + 3 + 1
    assert outcome("run") == never_witnessed(Meddling)


def test_a_score_that_writes_a_file_is_left_out_of_the_witness():
    class Writing(Toy):
        def score(self, outputs):
            Path("batches").write_text(str(len(outputs)))
            return super().score(outputs)

    for _ in Writing(eval_batch_size=2):
        assert Path("batches").read_text() == "3"
    witness = json.loads(Path("run", result_of("run")["checkpoint"], "state.json").read_text())
    assert list(witness["witness"]) == [
        "next batch",
        "next loss",
        "next gradient",
        "validation's outputs",
    ]


class Drawing(Noisy):
    def __init__(self):
        super().__init__(22)
        self.generator = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        return self.x[index] + torch.rand(4, generator=self.generator), self.x[index, :1]


class DrawnData(Toy):
    def train_data(self):
        return Drawing()


class LoadedLevel(Toy):
    def build_model(self):
        self.level = self.register("level", {"scale": 1.0})
        return super().build_model()

    def on_step_end(self, model, metrics):
        self.level["scale"] *= 0.9

    def collate(self, examples):
        x, y = super().collate(examples)
        return x * self.level["scale"], y


@pytest.mark.parametrize(
    ("cls", "spread", "said"),
    [
        (Counting, {"procs": 2}, "reads self.calls. To keep the bits, it trains on one process."),
        (DrawnData, {"workers": 2}, "train_data().generator. To keep the bits"),
        (LoadedLevel, {"workers": 2}, "may read self.level['scale']"),
    ],
)
def test_it_is_not_spread_over_copies(cls, spread, said):
    assert said in fit(cls, shards=2, **spread).ok().err
    assert outcome("run") == never_witnessed(cls, shards=2)


def test_state_that_loading_does_not_read_leaves_the_workers_at_work():
    class Plain(Toy):
        def prepare(self):
            self.level = self.register("level", {"scale": 1.0})

        def on_step_end(self, model, metrics):
            self.level["scale"] *= 0.9

    assert "Workers" not in fit(Plain, workers=1).ok().err


def test_state_that_begins_to_feed_back_later_is_refused_before_it_is_saved():
    class Late(Counting):
        def loss(self, model, batch):
            return (super() if self.step > 5 else super(Counting, self)).loss(model, batch)

    refused = fit(Late, shards=2, procs=2)
    assert refused.code and "changes and reads self.calls" in refused.err
    fit(Late, shards=2).ok()
    assert outcome("run") == never_witnessed(Late, shards=2)
