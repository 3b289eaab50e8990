import collections
import dataclasses
import enum
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import Noisy, Toy, contents, journal_of, outcome, result_of

from reprotrain import Config, ReprotrainError, Trainer, load, to_device
from reprotrain.config import ScheduleConfig
from reprotrain.optim.schedules import rate_factor


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


def test_finished_epochs_are_yielded_again_from_the_folder():
    first, again = list(Toy()), list(Toy())
    assert [(e.index, e.step, e.cached) for e in first] == [
        (1, 4, False),
        (2, 8, False),
        (3, 12, False),
    ]
    assert [dataclasses.replace(epoch, cached=True) for epoch in first] == again


def test_break_leaves_the_run_resumable_and_only_cached_writes_nothing():
    for _ in Toy():
        break
    before = contents("run")
    assert [epoch.index for epoch in Toy().iter_train(only_cached=True, initial=True)] == [0, 1]
    assert contents("run") == before
    assert [epoch.cached for epoch in Toy()] == [True, False, False]
    Toy("reference").fit()
    assert outcome("run") == outcome("reference")


def test_an_epoch_keeps_its_own_weights_and_cannot_reach_training():
    epochs, seen = [], []
    for epoch in Toy().iter_train(initial=True):
        model = epoch.model()
        epochs.append(epoch)
        seen.append(weights(model))
        assert not model.training and epoch.checkpoint.is_dir()
        nn.init.zeros_(model[0].weight)
    assert [weights(epoch.model()) for epoch in epochs] == seen and seen[0] != seen[1]
    assert epochs[-1].fingerprint == Toy("reference").fit()["fingerprint"]
    optimizer = epochs[1].optimizer(epochs[1].model())
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}
    with pytest.raises(TypeError):
        epochs[1].metrics["loss"] = 0


def test_a_pruned_epoch_raises_unless_it_may_be_replayed():
    pruned = list(Toy(keep_checkpoints=1, validation={"every_epochs": 0}))[1]
    with pytest.raises(ReprotrainError, match="replay=True"):
        pruned.model()
    assert weights(pruned.model(replay=True)) == weights(list(Toy("all"))[1].model())


def test_epochs_of_a_fixed_number_of_steps_go_on_through_the_data():
    Toy(steps_per_epoch=3, epochs=4).fit()
    Toy("passes").fit()
    assert [r["batch"] for r in journal_of("run")] == [r["batch"] for r in journal_of("passes")]
    assert [r["epoch"] for r in journal_of("run")] == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]


def test_the_best_epoch_after_the_warm_up_is_the_one_tested():
    class Scored(Toy):
        def score(self, outputs):
            return {"accuracy": {4: 0.9, 8: 0.7, 12: 0.6}[self.step]}

    result = Scored(validation={"metric": "accuracy", "warmup_epochs": 1}).fit()
    assert result["best"]["epoch"] == 2 and result["metrics"]["test"] == {"accuracy": 0.7}


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_run_starts_from_anothers_best_weights(with_optimizer):
    epochs = list(Toy("parent"))
    best = epochs[result_of("parent")["best"]["epoch"] - 1]
    start, first = Toy(init_from="parent", init_optimizer=with_optimizer, epochs=1).iter_train(
        initial=True
    )
    assert weights(start.model()) == weights(best.model())
    assert result_of("run")["parent"]["fingerprint"] == best.fingerprint
    moments = next(iter(first.optimizer(first.model()).state.values()))
    assert moments["step"] == 4 + best.step * with_optimizer


@pytest.mark.parametrize(
    ("config", "factors"),
    [
        (ScheduleConfig("step", start_step=3, every_steps=2), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (ScheduleConfig("cosine", warmup_steps=2), [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
        (
            ScheduleConfig("noam", warmup_steps=4, width=4),
            [0.0625, 0.125, 0.1875, 0.25, 0.22361, 0.20412],
        ),
    ],
)
def test_schedules_give_the_published_rates(config, factors):
    assert [rate_factor(config, step, 6) for step in range(1, 7)] == pytest.approx(
        factors, abs=1e-5
    )


def test_the_default_folder_follows_the_identity_and_own_settings_are_typed():
    @dataclasses.dataclass(frozen=True)
    class Wide(Config):
        width: int = 2

    class Mine(Trainer):
        config: Wide
        train_data, loss = Toy.train_data, Toy.loss

        def build_model(self):
            return nn.Sequential(nn.Linear(4, self.config.width), nn.Linear(self.config.width, 1))

    Mine().fit()
    Mine(checkpoint_every=1).fit()
    Mine(width=3).fit()
    assert [path.name[:5] for path in Path("runs").iterdir()] == ["mine-"] * 2
    with pytest.raises(ReprotrainError, match="width must be a whole number"):
        Mine(width="3")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epohcs": 1}, "Did you mean 'epochs'"),
        ({"shards": 0}, "at least 1"),
        ({"procs": 2}, "trainer.shards=2"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ReprotrainError, match=message):
        Toy(**settings).fit()


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("eval_data", lambda self, split: iter([1]), "Only training data may be a stream"),
        (
            "build_optimizer",
            lambda self, m: [torch.optim.SGD(m.parameters())],
            "Several optimizers",
        ),
        ("loss", lambda self, m, batch: m(batch[0]), "scalar"),
        ("train_data", lambda self: Noisy(0), "no examples"),
    ],
)
def test_what_is_not_supported_is_refused_in_plain_words(method, replacement, message):
    with pytest.raises(ReprotrainError, match=message):
        type("Odd", (Toy,), {method: replacement})().fit()


def test_the_users_exception_keeps_its_type_and_gains_the_step():
    class Failing(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * (1 / (self.step - 5))

    with pytest.raises(ZeroDivisionError, match="step 6, shard 0"):
        Failing().fit()
    assert (result_of("run")["status"], result_of("run")["step"]) == ("failed", 4)


@pytest.mark.parametrize(("min_delta", "epochs"), [(0.0, 9), (0.05, 3)])
def test_a_gain_below_min_delta_counts_against_the_patience(min_delta, epochs):
    class Creeping(Toy):
        def score(self, outputs):
            return {"loss": 1 - 0.01 * self.epoch}

    result = Creeping(epochs=9, validation={"patience": 2, "min_delta": min_delta}).fit()
    assert (result["epoch"], result["best"]["epoch"]) == (epochs, epochs)


def test_on_epoch_end_gets_the_epochs_metrics_and_its_changes_are_in_the_checkpoint():
    heard = []

    class Zeroing(Toy):
        def on_epoch_end(self, model, metrics):
            heard.append(dict(metrics))
            nn.init.zeros_(model[0].bias)

    epochs = list(Zeroing(max_steps=10))  # which cuts the third epoch short, before its hook
    assert heard == [epoch.metrics for epoch in epochs[:2]] and "valid/loss" in heard[0]
    assert [bool(epoch.model()[0].bias.any()) for epoch in epochs] == [False, False, True]


class Activation(enum.Enum):
    tanh = nn.Tanh
    relu = nn.ReLU


@dataclasses.dataclass(frozen=True)
class WithActivation(Config):
    activation: Activation = Activation.tanh


class Activated(Toy):
    config: WithActivation

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 1), self.config.activation.value())


def test_an_enum_setting_is_given_and_stored_by_its_name():
    assert Activated(activation="relu").config == Activated(activation=Activation.relu).config
    Activated(activation="relu", epochs=1).fit()
    assert isinstance(load("run").model[1], nn.ReLU)
    with pytest.raises(ReprotrainError, match="activation: relu -> tanh"):
        Activated().fit()
    with pytest.raises(ReprotrainError, match="activation must be"):
        Activated(activation="gelu")


def test_to_device_moves_the_tensors_in_any_container_and_keeps_its_type():
    pair = collections.namedtuple("Pair", "x name")
    record = dataclasses.make_dataclass("Record", ["x"], frozen=True)
    x = torch.ones(1)
    batch = collections.OrderedDict(a=[x, (x, 1)], b=pair(x, "text"), c=record({"x": x}))
    moved = to_device(batch, torch.device("meta"))
    tensors = [moved["a"][0], moved["a"][1][0], moved["b"].x, moved["c"].x["x"]]
    assert all(tensor.is_meta for tensor in tensors) and batch["a"][0].is_cpu
    types = [type(value) for value in (moved, moved["a"][1], moved["b"], moved["c"])]
    assert types == [collections.OrderedDict, tuple, pair, record] and moved["b"].name == "text"
