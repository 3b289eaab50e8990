"""Data that the model makes: the plain loop's result, however the run is killed or spread."""

import random
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import NormalizeObservation
from processes import Child
from torch import nn
from torch.utils.data import default_collate
from toys import Toy, fit_until, journal_of, outcome, rank, result_of, sliced_outcome

import reprotrain
from reprotrain import ReplayBuffer, ReprotrainError, Rollouts, order
from reprotrain.storage.checkpoint import list_checkpoints, step_of


class Walk:
    def __init__(self, seed):
        self.generator, self.place = np.random.default_rng(seed), torch.zeros(4)

    def step(self, push):
        noise = torch.tensor(self.generator.normal(size=4), dtype=torch.float32)
        self.place = (0.5 * self.place + push + noise).clamp(-3, 3)
        return self.place


class Agent(Toy):
    """Each round has 12 examples, used twice in batches of 6."""

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def train_data(self):
        return Rollouts(self.play, self.items(), passes=2)

    def items(self):
        return [Walk(seed) for seed in range(4)]

    def play(self, model, walk):
        places = [walk.step(model(walk.place) + self.noise()) for _ in range(3)]
        self.log("distance", walk.place.norm())
        return [(place, place.sum(0, keepdim=True)) for place in places]

    def noise(self):
        return random.random() + np.random.rand() + torch.rand(1)


def run(cls, *arguments, **settings):
    return Child(lambda: cls(*arguments, **settings).fit()).ok().err


def kill(cls, step, number=signal.SIGKILL, **settings):
    child = Child(lambda: fit_until(cls(**settings), step, number)).wait()
    assert child.code != 0 and journal_of("run")[-1]["step"] >= step, child.err


def test_it_computes_what_the_plain_loop_does():
    class Quiet(Agent):
        def build_model(self):
            torch.manual_seed(0)
            return super().build_model()

        def noise(self):
            return 0

    trainer = Quiet(optimizer={"name": "sgd"})
    trainer.fit()
    model, walks, losses = trainer.build_model(), trainer.items(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for epoch in range(3):
        with torch.no_grad():
            examples = [example for walk in walks for example in trainer.play(model, walk)]
        for data_pass in (2 * epoch + 1, 2 * epoch + 2):
            for indices in order.shuffled(12, 6, 0, data_pass):
                loss = trainer.loss(model, default_collate([examples[i] for i in indices]))
                optimizer.zero_grad(), loss.backward(), optimizer.step()
                losses.append(loss.item())
    assert [line["loss"] for line in journal_of("run")] == pytest.approx(losses, rel=1e-5)


def test_each_item_is_played_in_eval_mode_without_gradients_under_its_own_key():
    class Looking(Agent):
        def items(self):
            return range(3)

        def play(self, model, item):
            assert not (model.training or torch.is_grad_enabled())
            assert all(parameter.grad is None for parameter in model.parameters())
            return [(torch.rand(4), torch.zeros(1))]

        def loss(self, model, batch):
            assert model.training == torch.is_grad_enabled()
            return super().loss(model, batch)

    Looking().fit()
    rounds = [reprotrain.replay("run", step, factory=Looking).examples() for step in (1, 3, 5)]
    assert len({x[0].item() for examples in rounds for x, _ in examples}) == 9


class InDicts(Agent):
    def items(self):
        return [{"place": torch.zeros(4), "visits": []} for _ in range(4)]

    def play(self, model, item):
        item["place"] += model(item["place"]) + self.noise()
        item["visits"].append(self.epoch)
        return [(item["place"] / len(item["visits"]), torch.ones(1))] * (2 + self.epoch % 2)


class IntoABuffer(Agent):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, steps_per_epoch=4, **settings)

    def train_data(self):
        return Rollouts(self.play, self.items(), into=ReplayBuffer(20, "reservoir"))


class SeveralPassesByTheStep(Agent):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, steps_per_epoch=5, **settings)

    def train_data(self):
        return Rollouts(self.play, self.items())

    def batches(self, data, epoch):
        return torch.randperm(len(data)).split(5)

    def on_step_end(self, model, metrics):
        if self.step == 2:
            self.stop_epoch()


class WithOwnBuffers(Agent):
    def items(self):
        return [(walk, ReplayBuffer(5)) for walk in super().items()]

    def play(self, model, item):
        item[1].extend(super().play(model, item[0]))
        return list(zip(*item[1].sample(3), strict=True))


class Wrapped(Agent):
    """Gymnasium gives these environments' spaces generators that the system has seeded."""

    def items(self):
        envs = [NormalizeObservation(gymnasium.make_vec("CartPole-v1", 3, "sync")) for _ in "abcd"]
        for seed, env in enumerate(envs):
            env.reset(seed=10 * seed)
        return envs

    def play(self, model, env):
        actions = (model(torch.rand(3, 4))[:, 0] + self.noise() > 1.5).long().numpy()
        seen = torch.tensor(env.step(actions)[0], dtype=torch.float32)
        return list(zip(seen, seen[:, :1], strict=True))


class TwoTasks(Agent):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, tasks=["a", "b"], epochs=2, ewc_lambda=1.0, **settings)


class Steered(Agent):
    """A hook sets what `play` reads, and reads what it has changed."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.walks, self.spread = super().items(), 1.0

    def items(self):
        return self.walks

    def noise(self):
        return self.spread * super().noise()

    def on_epoch_end(self, model, metrics):
        self.spread = float(sum(walk.place.sum() for walk in self.walks).cos())


@pytest.mark.parametrize(
    ("cls", "shards"),
    [
        (Agent, 1),
        (Agent, 2),
        (InDicts, 1),
        (IntoABuffer, 3),
        (SeveralPassesByTheStep, 1),
        (WithOwnBuffers, 1),
        (Wrapped, 1),
        (TwoTasks, 1),
        (Steered, 2),
    ],
)
def test_processes_and_a_kill_between_two_uses_change_no_bit(cls, shards):
    run(cls, "reference", shards=shards)
    kill(cls, 7, shards=shards, procs=3, checkpoint_every=1)
    said = run(cls, shards=shards, procs=2)
    assert "Resuming from step 6" in said and "warning" not in said and "replayed" not in said
    assert outcome("run") == outcome("reference")


def test_an_order_that_a_stopped_epoch_has_left_is_not_saved_for_the_next_round():
    class Growing(SeveralPassesByTheStep):
        def play(self, model, walk):
            return super().play(model, walk) * self.epoch

    Growing("reference").fit()
    kill(Growing, 4, checkpoint_every=1)
    assert "Resuming from step 3" in run(Growing)
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("threads", [1, 2], ids=["forked", "started afresh"])
def test_the_processes_share_the_items(threads):
    class Telling(Agent):
        def play(self, model, walk):
            self.log("rank", rank() or 0)
            return super().play(model, walk)

    run(Telling, procs=2, threads=threads)
    assert result_of("run")["metrics"]["train"]["rank"] == 0.5


class Counting(Agent):
    """From the third round on, each item leaves something for the next."""

    count = 0

    def noise(self):
        if self.epoch > 2:
            self.count += 1
        return super().noise() + self.count / 10


class OneGenerator(Agent):
    def items(self):
        walks = super().items()
        walks[3].generator = walks[0].generator
        return walks


class ReadingAnother(Agent):
    def items(self):
        walks = super().items()
        for walk in walks:
            walk.leader = walks[0]
        return walks

    def play(self, model, walk):
        return [(x + walk.leader.place, y) for x, y in super().play(model, walk)]


class ByNumber(Steered):
    def items(self):
        return range(4)

    def play(self, model, item):
        return super().play(model, self.walks[item])


class Normalizing(Agent):
    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(4), super().build_model())

    def play(self, model, walk):
        model[0].train()(torch.randn(5, 4))
        return super().play(model[1], walk)


class AddingItself(Agent):
    def prepare(self):
        self.buffer = ReplayBuffer(7)

    def play(self, model, walk):
        if self.epoch == 3:
            self.buffer.clear()
        self.buffer.extend(super().play(model, walk))
        return list(zip(*self.buffer.sample(3), strict=True))


class Prompted(Agent):
    def prepare(self):
        self.prompts = (number / 100 for number in range(999))

    def noise(self):
        return next(self.prompts)


@pytest.mark.parametrize(
    "cls", [Counting, OneGenerator, ReadingAnother, ByNumber, Normalizing, AddingItself, Prompted]
)
def test_if_an_item_changes_more_than_itself_each_process_plays_all(cls):
    assert "plays all" not in run(cls, "reference", epochs=5)
    assert "each process plays all items" in run(cls, procs=2, epochs=5)
    assert outcome("run") == outcome("reference")


class Sealed(Agent):
    """Its items cannot be read, sent or saved, as a simulator's in C cannot."""

    def items(self):
        def walking(walk):
            place = None
            while True:
                place = walk.step((yield place))

        simulators = [walking(walk) for walk in super().items()]
        return [each for each in simulators if next(each) is None]

    def play(self, model, simulator):
        places = [simulator.send(model(torch.ones(4)) + self.noise()) for _ in range(3)]
        return [(place, place.sum(0, keepdim=True)) for place in places]


class Unsaved(Agent):
    """Only the last item gains something that no checkpoint holds."""

    def play(self, model, walk):
        if self.epoch > 1 and walk.generator.bit_generator.seed_seq.entropy == 3:
            walk.trail = [*getattr(walk, "trail", []), threading.Event]
        return [(x + len(getattr(walk, "trail", [])), y) for x, y in super().play(model, walk)]


@pytest.mark.parametrize("cls", [Sealed, Unsaved])
def test_items_that_cannot_be_sent_stay_with_their_process_and_are_replayed(cls):
    run(cls, "reference", epochs=4)
    kill(cls, 11, procs=2, checkpoint_every=1, epochs=4)
    assert "plays all" not in run(cls, procs=3, epochs=4)
    assert outcome("run") == outcome("reference")


def test_what_can_be_neither_shared_nor_put_back_is_refused_and_goes_on_alone():
    class Both(Sealed, Counting):
        pass

    run(Both, "reference")
    child = Child(lambda: Both(procs=2).fit()).wait()
    assert child.code and "changes self.count" in child.err and "run.procs=1" in child.err
    run(Both)
    assert outcome("run") == outcome("reference")


def test_a_sliced_model_plays_too():
    usual = {"shards": 3, "checkpoint.every_epochs": 2}
    run(Agent, "reference", **usual)
    kill(Agent, 7, procs=3, fsdp=True, checkpoint_every=3, **usual)
    assert "Resuming from step 6" in run(Agent, procs=2, fsdp=True, **usual)
    assert sliced_outcome("run") == sliced_outcome("reference")


@pytest.mark.parametrize("cls", [Agent, IntoABuffer])
def test_fork_replay_and_verify(cls):
    cls().fit()
    replayed = reprotrain.replay("run", 6, factory=cls)
    assert replayed.record == journal_of("run")[5] and len(replayed.examples()) == 6
    reprotrain.fork("run", step=6, factory=cls, run_dir="fork")
    assert journal_of("fork") == journal_of("run")
    reprotrain.fork("run", step=6, factory=cls, run_dir="lower", lr=0.01)
    own, parents = ([line["batch"] for line in journal_of(each)] for each in ("lower", "run"))
    assert own[:8] == parents[:8] and own[8:] != parents[8:]  # from the next round on
    assert reprotrain.verify("run", factory=cls).ok


@pytest.mark.slow
def test_a_setup_is_verified_on_two_processes_even_with_one_shard():
    verdict = reprotrain.verify(Agent, steps=6)
    assert verdict.ok and all(check.held for check in verdict.checks), verdict


def test_an_extended_run_has_a_fresh_ones_bits():
    Agent("reference").fit()
    for steps in (4, 6, None):
        Agent(max_steps=steps).fit()
    assert outcome("run")[1:] == outcome("reference")[1:]


def test_a_round_without_examples_is_played_again():
    class Choosy(Agent):
        def play(self, model, walk):
            return super().play(model, walk) if random.random() < 0.1 else []

    assert Choosy(epochs=6).fit()["epoch"] == 6


@pytest.mark.parametrize(
    ("returned", "settings", "message"),
    [
        ([], {}, "no example in 100 rounds"),
        (None, {}, "a list of examples, not a NoneType"),
        ((torch.zeros(3, 4), torch.zeros(3)), {}, "a list of examples, not a tuple"),
        ([Walk(0)], {}, "a Walk, which a checkpoint cannot hold"),
        ([], {"schedule.name": "cosine"}, "Set trainer.max_steps"),
        ([], {"rehearsal": 3, "tasks": ["a", "b"]}, "ReplayBuffer"),
    ],
)
def test_bad_rollouts_are_refused(returned, settings, message):
    class Bad(Agent):
        def play(self, model, walk):
            return returned

    with pytest.raises(ReprotrainError, match=message):
        Bad(**settings).fit()


class UnseededItem(Agent):
    def items(self):
        return [Walk(None)]


class UnseededEvaluation(Agent):
    def prepare(self):
        self.walk = Walk(None)

    def eval_step(self, model, batch):
        return {"loss": self.walk.step(0).sum()}


@pytest.mark.parametrize("cls", [UnseededItem, UnseededEvaluation])
def test_a_draw_from_a_generator_that_nobody_has_seeded_is_refused(cls):
    with pytest.raises(ReprotrainError, match="has no seed"):
        cls().fit()


class Brief(Toy):
    def on_step_end(self, model, metrics):
        if self.step in (2, 6):
            self.stop_epoch()


def test_an_epoch_can_be_stopped_and_a_resume_knows_it():
    assert [epoch.step for epoch in Brief("reference")] == [2, 6, 10]
    kill(Brief, 3, checkpoint_every=1)
    Brief().fit()
    assert outcome("run") == outcome("reference")


class Unscored(Agent):
    def eval_data(self, split):
        return None

    def on_epoch_start(self, model):
        model[0].bias.data.mul_(0.5)


def saved_steps(folder):
    return [step_of(path) for path in list_checkpoints(Path(folder, "checkpoints"))]


def test_not_every_epoch_need_be_saved():
    rarely = {"epochs": 8, "checkpoint.every_epochs": 3}
    expected = list(Unscored("reference", epochs=8))
    kill(Unscored, 22, **rarely)
    assert saved_steps("run") == [12]
    epochs = list(Unscored(**rarely))
    assert outcome("run") == outcome("reference") and saved_steps("run") == [12, 24, 32]
    assert [epoch.fingerprint for epoch in epochs] == [epoch.fingerprint for epoch in expected]
    assert torch.equal(epochs[3].model(replay=True)[0].bias, expected[3].model()[0].bias)


def test_the_best_epoch_is_saved_in_any_case():
    best = Agent(epochs=8, lr=0.5, **{"checkpoint.every_epochs": 100}).fit()["best"]
    assert best["step"] < 32 and best["step"] in saved_steps("run")


@pytest.mark.parametrize("procs", [1, 2])
def test_a_signal_within_a_round_saves_it_after_its_first_step(procs):
    class Signalled(Unscored):
        def on_epoch_start(self, model):
            super().on_epoch_start(model)
            if self.epoch == 2 and not rank():
                signal.raise_signal(signal.SIGTERM)

    child = Child(lambda: Signalled(procs=procs, **{"checkpoint.every_epochs": 9}).fit()).wait()
    assert "saved at step 5" in child.err and saved_steps("run") == [5]
    Unscored("reference").fit()
    Unscored(allow_drift=True).fit()
    assert outcome("run")[1:] == outcome("reference")[1:]
