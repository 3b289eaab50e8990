"""State that nobody registered: it is saved if it can be, and else a resume replays steps."""

import array
import collections
import copy
import datetime
import functools
import itertools
import random
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from processes import Child
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import Noisy, Toy, as_if_long, fit_until, journal_of, outcome

import reprotrain
from reprotrain.program.glance import Glance
from reprotrain.program.rows import Row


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
    """Only the epoch's end reads this list."""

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
    """A large tensor."""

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
    """The second epoch is the first to write it."""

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


Transition = collections.namedtuple("Transition", "state value")


class ReplayBuffer(Toy):
    def prepare(self):
        self.memory = collections.deque(maxlen=2000)

    def on_epoch_start(self, model):
        self.memory.extend(Transition(state, 1.0) for state in torch.randn(700, 4))

    def on_step_end(self, model, metrics):
        model[0].bias.data[:4] += random.choice(self.memory).state


class InAnArray(ByHistory):
    def prepare(self):
        self._losses = array.array("d")


class Sobol(Toy):
    def prepare(self):
        self.engine = torch.quasirandom.SobolEngine(8)

    def on_step_end(self, model, metrics):
        model[0].bias.data += self.engine.draw()[0]


class InAClosure(Toy):
    def prepare(self):
        count = 0

        def next_count():
            nonlocal count
            return (count := count + 1)

        self.next_count = next_count

    def on_step_end(self, model, metrics):
        model[2].p = 0.5 / self.next_count()


class PythonGenerator(Toy):
    def build_model(self):
        self.rates = (0.5 / n for n in itertools.count(1))
        return super().build_model()

    def on_step_end(self, model, metrics):
        model[2].p = next(self.rates)


SAVED = [
    *(Annealed, Counting, OwnGenerator, ByHistory, Pruned, Queue, SecondOptimizer, Clamping),
    *(LateBank, LargeArray, OwnOptimizer, OnTheParameter, ManyTensors, GlobalCounter, Relabelled),
    *(GlobalInUpdate, ReplayBuffer, InAnArray, Sobol, InAClosure, OnlyTelling),
]
REPLAYED = [Teacher, Cycling, LibrarysObject, PythonGenerator]


def fit(cls, run_dir="run", **settings):
    return Child(lambda: cls(run_dir, **settings).fit()).wait()


def killed(cls, step=7, **settings):
    """Leave a run that says it is long, and return what it printed."""
    child = Child(lambda: fit_until(cls(checkpoint_every=1, **settings), step)).wait()
    assert child.code == -signal.SIGKILL, child.err
    as_if_long()
    return child.err


def undisturbed(cls, **settings):
    fit(cls, "reference", **settings).ok()
    return outcome("reference")


@pytest.mark.parametrize("cls", SAVED + REPLAYED)
def test_a_long_run_resumes_to_the_undisturbed_bits(cls):
    warned = killed(cls)
    said = fit(cls).ok().err
    assert outcome("run") == undisturbed(cls)
    assert ("replayed" in said or "again" in said) == (cls in REPLAYED), said
    assert ("self.register(" in warned) == (cls in REPLAYED), warned


def test_an_attribute_outlives_its_task():
    settings = {"tasks": ["a", "b"], "epochs": 1}
    killed(Counting, **settings)
    assert "replayed" not in fit(Counting, **settings).ok().err
    assert outcome("run") == undisturbed(Counting, **settings)


def test_only_the_epoch_is_replayed_for_what_its_first_hook_makes():
    killed(Teacher)
    assert "Steps 5 to 6 are replayed" in fit(Teacher).ok().err


def test_state_that_a_pickle_hides_is_caught_by_the_steps_after_the_checkpoint():
    class Secretive:
        count = 0

        def __getstate__(self):
            return None

    class Hiding(Toy):
        def prepare(self):
            self.counter = Secretive()

        def loss(self, model, batch):
            self.counter.count += model.training
            return super().loss(model, batch) * self.counter.count

    Child(lambda: fit_until(Hiding(), 7)).wait()
    as_if_long()
    assert "parts from the record at step 5" in fit(Hiding).err
    fit(Hiding, recheck="all").ok()
    assert outcome("run") == undisturbed(Hiding)


def test_processes_that_start_afresh_replay_too():
    settings = {"shards": 2, "threads": 2}
    killed(Teacher, **settings)
    assert "processes: 2" in fit(Teacher, procs=2, **settings).ok().err
    assert outcome("run") == undisturbed(Teacher, **settings)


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
    assert outcome("run") == undisturbed(ByHistory, validation={"every_epochs": 0})


def test_a_recheck_that_has_used_an_iterator_goes_on_as_a_fresh_run():
    class Ticketed(Toy):
        def __init__(self, run_dir, delta):
            super().__init__(run_dir, epochs=1)
            self.criterion, self.tickets = nn.HuberLoss(delta=delta), itertools.count()

        def loss(self, model, batch):
            return self.criterion(model(batch[0]), batch[1]) * (1 + next(self.tickets))

    Ticketed(None, 0.1).fit()
    assert Ticketed(None, 0.2).fit() == Ticketed("fresh", 0.2).fit()


def test_one_object_can_leave_its_run_and_open_it_again():
    trainer = Counting()
    next(iter(trainer))
    trainer.fit()
    trainer.fit()
    assert trainer.calls == 12 and outcome("run") == undisturbed(Counting)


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


def test_saving_calls_none_of_the_users_methods():
    class Loud(Toy):
        def collate(self, examples):
            print("collated")
            return super().collate(examples)

    assert fit(Loud, checkpoint_every=1).ok().out.count("collated") == 12 + 3 + 1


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
        (LoadedLevel, {"workers": 2}, "may read self.level,"),
    ],
)
def test_it_is_not_spread_over_copies(cls, spread, said):
    assert said in fit(cls, shards=2, **spread).ok().err
    assert outcome("run") == undisturbed(cls, shards=2)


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
    assert outcome("run") == undisturbed(Late, shards=2)


def hooking(add, after=0):
    class Hooking(Toy):
        def damp(self, layer, inputs):
            return inputs[0] * 0.99

        def loss(self, model, batch):
            if model.training and self.step >= after:
                add(self, model[3])
            return super().loss(model, batch)

    return Hooking


def scaled(factor, layer, inputs, output):
    return output * factor


@pytest.mark.parametrize("spread", [{"procs": 2}, {"procs": 2, "fsdp": True}])
@pytest.mark.parametrize(
    ("add", "after"),
    [
        (lambda self, layer: layer.weight.register_hook(lambda gradient: gradient * 0.9), 0),
        (lambda self, layer: layer.register_forward_hook(functools.partial(scaled, 0.99)), 0),
        (lambda self, layer: layer.bias.register_hook(functools.partial(torch.mul, other=0.9)), 0),
        (lambda self, layer: layer.register_forward_pre_hook(self.damp), 6),
    ],
)
def test_a_loss_that_leaves_a_hook_on_a_layer_is_not_spread(add, after, spread):
    cls = hooking(add, after)
    first = fit(cls, shards=2, **spread)
    assert "changes and reads the hooks of model.3" in first.err
    assert bool(first.code) == bool(after)
    fit(cls, shards=2).ok()
    assert outcome("run")[:2] == undisturbed(cls, shards=2)[:2]


class HookedOnce(Toy):
    def on_epoch_start(self, model):
        def halve(layer, inputs, output):
            handle.remove()
            return output / 2

        handle = model[3].register_forward_hook(halve)


class HookedEverywhere(Toy):
    def loss(self, model, batch):
        if model.training:
            nn.modules.module.register_module_forward_hook(functools.partial(scaled, 0.999))
        return super().loss(model, batch)


class HookedOutsideTheModel(Toy):
    def build_model(self):
        self.gain = self.register("gain", nn.Parameter(torch.ones(3)))
        return super().build_model()

    def loss(self, model, batch):
        if model.training:
            self.gain.register_hook(lambda gradient: gradient * 0.9)
        return super().loss(model, batch) * self.gain.mean()


@pytest.mark.parametrize("cls", [HookedOnce, HookedEverywhere, HookedOutsideTheModel])
def test_any_lasting_change_to_the_hooks_keeps_the_work_on_one_process(cls):
    fit(cls, "plain", shards=2).ok()
    assert "changes and reads the hooks of" in fit(cls, shards=2, procs=2).ok().err
    assert outcome("run")[:2] == outcome("plain")[:2]


class HookingEvaluation(Toy):
    def eval_step(self, model, batch):
        nn.modules.module.register_module_forward_hook(functools.partial(scaled, 0.99))
        return super().eval_step(model, batch)


class Explaining(Toy):
    """Its first attempt, without gradients, ends before the hook is removed."""

    def eval_step(self, model, batch):
        found = []
        handle = model[0].register_forward_hook(lambda layer, inputs, output: found.append(output))
        [slope] = torch.autograd.grad(self.loss(model, batch), found)
        handle.remove()
        return slope.norm()


@pytest.mark.parametrize("cls", [HookingEvaluation, Explaining])
def test_an_evaluation_that_leaves_a_hook_is_not_shared(cls):
    settings = {"shards": 2, "eval_batch_size": 2}
    fit(cls, "plain", **settings).ok()
    fit(cls, procs=2, **settings).ok()
    assert outcome("run")[:2] == outcome("plain")[:2]


def test_a_shared_evaluation_that_removes_a_hook_is_refused():
    class Late(HookedOnce):
        def on_epoch_start(self, model):
            pass

        def on_step_end(self, model, metrics):
            if self.step == 4:
                super().on_epoch_start(model)

    said = fit(Late, shards=2, procs=2, eval_batch_size=2).err
    assert "An evaluation removes one of the hooks of model.3" in said


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_process_that_has_not_called_a_layer_prunes_it_as_the_others_do(fsdp):
    class PrunedOften(Toy):
        def loss(self, model, batch):
            """An epoch's last batch has one example, which skips the last layer."""
            skips = model.training and self.step % 4 == 3
            return model[0](batch[0]).square().mean() if skips else super().loss(model, batch)

        def on_epoch_end(self, model, metrics):
            for layer in model[::3]:
                prune.l1_unstructured(layer, "weight", 0.2)

    settings = {"shards": 3, "batch_size": 7, "lr": 0.3}
    fit(PrunedOften, "plain", **settings).ok()
    fit(PrunedOften, procs=3, fsdp=fsdp, **settings).ok()
    assert outcome("run")[:2] == outcome("plain")[:2]


def test_a_hook_that_the_loss_removes_again_is_no_change():
    class Passing(Toy):
        def loss(self, model, batch):
            with model[3].register_forward_hook(functools.partial(scaled, 0.99)):
                return super().loss(model, batch)

    assert "changes and reads" not in fit(Passing, shards=2, procs=2).ok().err
    assert outcome("run") == undisturbed(Passing, shards=2)


def draw(trainer):
    return torch.rand((), generator=trainer.kept)


def write_through_data(trainer):
    trainer.kept.data[-1] += 0.1
    return trainer.kept[-1].clone()


def write_through_numpy(trainer):
    trainer.kept.numpy()[-1] += 0.1
    return trainer.kept[-1].clone()


def criticize(trainer):
    return trainer.kept(torch.ones(4)).mean().abs()


def detach(trainer):
    trainer.kept = trainer.kept.detach()
    return trainer.kept[0]


def replace_by_a_view(trainer):
    trainer.kept = trainer.kept[:-1]
    return trainer.kept[-1]


def scale_sparse(trainer):
    trainer.kept = trainer.kept * 0.9
    return trainer.kept.values()[0]


def approach(trainer):
    """The first step writes the values that are there, as it does to a momentum teacher."""
    return trainer.kept.lerp_(torch.tensor(float(trainer.step)), 0.1)[0].clone()


def count(trainer):
    trainer.kept["calls"] += 1
    return trainer.kept["calls"] / 10


def sharing_with_a_hook(make, change, after):
    """A hook names what the loss changes, so the names do not tell which of them did it."""

    class Sharing(Toy):
        def prepare(self):
            self.kept = make()

        def on_epoch_end(self, model, metrics):
            assert self.kept is not None

        def loss(self, model, batch):
            scale = change(self) if model.training and self.step >= after else 0
            return super().loss(model, batch) * (1 + scale)

    return Sharing


@pytest.mark.parametrize(
    ("make", "change", "after"),
    [
        (torch.Generator, draw, 0),
        (torch.Generator, draw, 6),
        (lambda: torch.zeros(100_000), write_through_data, 6),
        (lambda: torch.zeros(100_000), write_through_numpy, 0),
        (lambda: torch.zeros(4), write_through_numpy, 6),
        (
            lambda: parametrizations.spectral_norm(nn.Linear(4, 4)).requires_grad_(False),
            criticize,
            0,
        ),
        (lambda: torch.arange(100_000) / 1e5, replace_by_a_view, 6),
        (lambda: torch.eye(300).to_sparse_csr(), scale_sparse, 6),
        (lambda: torch.zeros(4), approach, 0),
        (lambda: {"unreadable": torch.ones(1, device="meta"), "calls": 0}, count, 0),
        (lambda: {"unreadable": threading.Lock(), "calls": 0}, count, 0),
    ],
)
def test_what_a_hook_names_too_is_not_spread_either(make, change, after):
    cls = sharing_with_a_hook(make, change, after)
    spread = fit(cls, shards=2, procs=2)
    assert "changes and reads self.kept" in spread.err and bool(spread.code) == bool(after)
    fit(cls, shards=2).ok()
    assert outcome("run") == undisturbed(cls, shards=2)


def test_a_new_tensor_on_the_same_memory_is_no_change():
    cls = sharing_with_a_hook(lambda: torch.ones(100_000), detach, 0)
    assert "one process" not in fit(cls, shards=2, procs=2).ok().err
    assert outcome("run") == undisturbed(cls, shards=2)


def test_a_generator_that_only_a_hook_draws_from_lets_the_work_be_shared():
    class Seeded(Toy):
        def prepare(self):
            self.both = {"table": np.zeros(100_000), "kept": torch.Generator()}

        def on_step_end(self, model, metrics):
            torch.rand((), generator=self.both["kept"])

        def loss(self, model, batch):
            return super().loss(model, batch) * (1 + self.both["kept"].get_state().float().mean())

    assert "one process" not in fit(Seeded, shards=2, procs=2).ok().err
    assert outcome("run") == undisturbed(Seeded, shards=2)


@pytest.mark.parametrize("is_registered", [False, True])
def test_workers_rest_when_a_hook_writes_through_data(is_registered):
    class Fading(Toy):
        def prepare(self):
            self.level = torch.ones(100_000)
            if is_registered:
                self.register("level", self.level)

        def on_step_end(self, model, metrics):
            if self.step % 2 == 0:
                self.level.data.mul_(0.9)

        def collate(self, examples):
            x, y = super().collate(examples)
            return x * self.level[0], y

    assert "may read self.level," in fit(Fading, workers=2).ok().err
    assert outcome("run") == undisturbed(Fading)


def test_a_glance_keeps_a_tensors_memory_so_that_no_other_gets_its_address():
    bank = torch.zeros(100_000)
    old = weakref.ref(bank.untyped_storage())
    glance = Glance(Row("self.both", [bank, nn.LazyLinear(1)], "self"))
    assert not glance.has_changed()
    bank.data = bank.data + 0
    assert old() is not None and glance.has_changed()
