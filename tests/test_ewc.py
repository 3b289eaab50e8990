import copy
import os
import signal
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from processes import Child, cli
from safetensors.torch import load_file
from tiny_recipes import tiny
from torch import nn
from torch.distributions import Bernoulli
from toys import Toy, fit_until, journal_of, outcome, result_of

import reprotrain
from reprotrain.cli.compose import compose
from reprotrain.continual import fisher
from reprotrain.continual.ewc import Anchor, Penalty


def terms(run="run"):
    return load_file(Path(run, result_of(run)["checkpoint"], "ewc.safetensors"))


class Logistic(Toy):
    start = 0.0

    def build_model(self):
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1, bias=False))
        nn.init.constant_(model[1].weight, self.start)
        return model

    def train_data(self):
        return [(torch.ones(1), torch.zeros(1)), (torch.ones(1), torch.ones(1))]

    def eval_data(self, split):
        return None

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("vmap", [True, False])
def test_the_fisher_is_the_mean_of_squared_per_example_gradients(batch_size, vmap, monkeypatch):
    monkeypatch.setattr(fisher, "_VMAP_ELEMENTS", 100 * vmap)
    if vmap:
        monkeypatch.setattr(fisher, "squares", None)
    Logistic(lr=0, ewc_lambda=1, batch_size=batch_size).fit()
    assert terms()["fisher/main/1.weight"].item() == 0.25


def test_a_distribution_gives_the_true_fisher():
    class WithDistribution(Logistic):
        start = 2.0

        def distribution(self, model, batch):
            return Bernoulli(logits=model(batch[0]))

    p = torch.tensor(2.0).sigmoid().item()
    for kind, expected in (("auto", p * (1 - p)), ("empirical", (p**2 + (1 - p) ** 2) / 2)):
        WithDistribution(kind, lr=0, ewc_lambda=1, ewc_fisher=kind).fit()
        assert terms(kind)["fisher/main/1.weight"].item() == pytest.approx(expected, rel=1e-5)


class BestFirst(Toy):
    def score(self, outputs):
        return {"loss": self.step}


def test_consolidating_leaves_cudnn_as_the_user_has_set_it():
    class Without(Toy):
        def build_model(self):
            torch.backends.cudnn.enabled = False
            return super().build_model()

        def score(self, outputs):
            return {"loss": -self.step, "cudnn": float(torch.backends.cudnn.enabled)}

    with torch.backends.cudnn.flags(enabled=True):
        assert Without(ewc_lambda=5).fit()["metrics"]["test"]["cudnn"] == 0


def test_consolidating_leaves_weights_and_optimizer_alone_and_takes_the_best_epoch():
    first, *_ = BestFirst(ewc_lambda=5)
    BestFirst("plain").fit()
    assert outcome("run")[2][:2] == outcome("plain")[2]
    assert torch.equal(terms()["optimal/main/0.weight"], first.model()[0].weight)


@pytest.mark.parametrize("decay", [None, 0.5])
def test_the_collapsed_penalty_is_the_sum_of_the_terms(decay):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(6))
    kept = torch.tensor([0.0, 1, 1, 1, 1, 1])  # one entry whose summed Fisher is 0
    all_terms = [Anchor({"w": torch.rand(6) * kept}, {"w": torch.randn(6)}) for _ in range(4)]
    factors = [1] * 4 if decay is None else [0.125, 0.25, 0.5, 1]
    anchors = [(term if decay is None else all_terms[-1]).optimal["w"] for term in all_terms]
    plain = sum(
        1.5 * factor * (term.fisher["w"] * (weight - anchor) ** 2).sum()
        for factor, term, anchor in zip(factors, all_terms, anchors, strict=True)
    )
    value = float(Penalty(all_terms, {"w": weight}, 3.0, decay).apply())
    assert value == pytest.approx(plain.item())
    torch.testing.assert_close(weight.grad, torch.autograd.grad(plain, weight)[0])


@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize("start", [None, "sparse", "dense"])
def test_a_sparse_table_is_pulled_as_a_dense_one_but_only_in_rows_with_a_fisher(decay, start):
    torch.manual_seed(0)
    used = torch.tensor([0.0, 1, 0, 1, 1, 0])[:, None]
    all_terms = [
        Anchor({"w": torch.rand(rows, width) * used[:rows]}, {"w": torch.randn(rows, width)})
        for rows, width in ((2, 2), (4, 2), (5, 3))
    ]
    values, own = torch.randn(6, 3), torch.eye(6, 3)
    dense, table = nn.Parameter(values), nn.Parameter(values)
    if start is not None:
        dense.grad = own.clone()
        table.grad = own.to_sparse(1) if start == "sparse" else own.clone()
    whole = float(Penalty(all_terms, {"w": dense}, 3.0, decay).apply())
    assert float(Penalty(all_terms, {"w": table}, 3.0, decay, {table}).apply()) == whole
    assert torch.equal(table.grad.to_dense(), dense.grad)
    if start is None:
        assert table.grad.indices().tolist() == [[1, 3, 4]]


TASKS = {"tasks": ["a", "b", "c"], "epochs": 1, "ewc_lambda": 10.0, "shards": 2}


class Larger(Toy):
    """Two leaves of the Fisher's sum; tied and frozen parameters."""

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4), nn.Linear(4, 1))
        model[2].weight = model[0].weight
        model[3].bias.requires_grad_(False)
        return model

    def train_data(self):
        return type(super().train_data())(40)


def test_tasks_give_a_matrix_and_the_same_bits_on_two_processes_and_after_kills():
    epochs = list(Larger("reference", **TASKS))
    assert [(e.index, e.task, "ewc" in e.metrics) for e in epochs] == [
        (1, "a", False),
        (2, "b", True),
        (3, "c", True),
    ]
    summary = result_of("reference")["tasks"]["test"]
    rows = summary["matrix"]
    assert [list(row) for row in rows.values()] == [["a"], ["a", "b"], ["a", "b", "c"]]
    forgetting = (
        rows["c"]["a"] - min(rows["a"]["a"], rows["b"]["a"]) + rows["c"]["b"] - rows["b"]["b"]
    )
    assert summary["forgetting"] == pytest.approx(forgetting / 2)

    def die_consolidating():
        fisher.batched_squares = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        Larger(**TASKS).fit()

    assert Child(die_consolidating).wait().code == -signal.SIGKILL
    assert Child(lambda: fit_until(Larger(procs=2, **TASKS), 8)).wait().code == -signal.SIGKILL
    Child(lambda: Larger(procs=2, **TASKS).fit()).ok()
    assert outcome("run") == outcome("reference")


class Growing(BestFirst):
    """The second task has a layer in front of the first's, and one more output."""

    def build_model(self):
        later = self.task == "b"
        layers = {"new": nn.Linear(4, 4)} if later else {}
        return nn.Sequential(OrderedDict(layers, old=nn.Linear(4, 2 + later)))

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()


KEPT = {"tasks": ["a", "b"], "epochs": 2, "shards": 2, "ewc_lambda": 1.0, "keep_optimizer": True}


def moments_before_each_step(kind, base=Growing):
    seen = []

    class Watched(base):
        def build_optimizer(self, model):
            return kind(model.parameters())

        def update(self, model, optimizer):
            states = {name: optimizer.state.get(p) for name, p in model.named_parameters()}
            seen.append(copy.deepcopy(states))
            optimizer.step()

    Watched(**KEPT).fit()
    return seen


def test_the_next_task_keeps_the_best_epochs_moments_by_name():
    seen = moments_before_each_step(torch.optim.Adam)
    best, begun = seen[4]["old.weight"], seen[8]["old.weight"]
    assert seen[8]["new.weight"] is None and begun.pop("step") == 4
    for name, moment in begun.items():
        assert torch.equal(moment, torch.cat([best[name], torch.zeros(1, 4)]))


@pytest.mark.parametrize("outputs", [(1, 3), (3, 3)])
def test_factored_moments_are_kept_unless_the_parameter_grew(outputs):
    class Sized(Growing):
        def build_model(self):
            return nn.Linear(4, outputs[self.task == "b"])

    seen = moments_before_each_step(torch.optim.Adafactor, Sized)
    torch.testing.assert_close(seen[8]["weight"], seen[4]["weight"] if outputs[0] == 3 else None)


def test_the_sparse_momentum_of_a_table_grows_with_it():
    class Table(Growing):
        def build_model(self):
            return nn.Embedding(2 + (self.task == "b"), 1, sparse=True)

        def loss(self, model, batch):
            return super().loss(model, [(batch[1][:, 0] > 0).long(), batch[1]])

    seen = moments_before_each_step(lambda p: torch.optim.SGD(p, momentum=0.9), Table)
    best, begun = (seen[step]["weight"]["momentum_buffer"] for step in (4, 8))
    assert begun.is_sparse and begun.to_dense().tolist() == [*best.to_dense().tolist(), [0]]


def test_kept_moments_give_the_same_bits_after_a_kill_between_tasks():
    Growing("reference", **KEPT).fit()
    assert Child(lambda: fit_until(Growing(**KEPT), 9)).wait().code == -signal.SIGKILL
    with pytest.raises(reprotrain.ReprotrainError, match="keep_optimizer: True -> False"):
        Growing(**KEPT | {"keep_optimizer": False}).fit()
    Child(lambda: Growing(procs=2, **KEPT).fit()).ok()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("first", [torch.optim.SGD, torch.optim.Adam])
def test_another_kind_of_optimizer_starts_anew(first, capsys):
    class Switching(Growing):
        def build_optimizer(self, model):
            if self.task == "a":
                return first(model.parameters())
            return torch.optim.Adam(model.parameters(), amsgrad=True)

    *_, last = Switching(**KEPT)
    assert [s["step"] for s in last.optimizer(last.model()).state.values()] == [8] * 4
    assert "Task b has another kind of optimizer" in capsys.readouterr().err


def test_the_penalty_is_added_once_whatever_the_shards():
    class Plain(Logistic):
        def build_model(self):
            return super().build_model()[1]

        def train_data(self):
            return [(torch.ones(1), torch.full((1,), float(self.task == "a")))] * 4

    for shards in (1, 4):
        Plain(f"r{shards}", **TASKS | {"shards": shards, "epochs": 3}).fit()
    for one, four in zip(journal_of("r1"), journal_of("r4"), strict=True):
        assert (four["loss"], four["grad_norm"]) == pytest.approx(
            (one["loss"], one["grad_norm"]), rel=1e-4
        )
    assert journal_of("r1")[-1]["metrics"]["ewc"] > 0


def test_a_later_run_inherits_what_was_consolidated():
    Toy("parent", ewc_lambda=1.0).fit()
    Toy(init_from="parent", tasks=["next"], ewc_lambda=1.0, epochs=1).fit()
    assert torch.equal(terms()["fisher/main/0.weight"], terms("parent")["fisher/main/0.weight"])
    assert "fisher/next/0.weight" in terms() and journal_of("run")[-1]["metrics"]["ewc"] > 0


def test_labels_grow_with_the_tasks_and_old_ids_stay():
    for task, labels in {"1": "xy", "2": "mx", "3": "abx"}.items():
        rows = (f"about {label} number {n},{label}\n" for n in range(12) for label in labels)
        Path(f"{task}.csv").write_text("text,label\n" + "".join(rows))
    sizes = "model.width=8 model.rows=64 trainer.epochs=2 trainer.ewc_lambda=1 run.procs=1"
    cli(
        "+recipe=textcat",
        "data.train='{task}.csv'",
        "trainer.tasks=['1','2','3']",
        "run.dir=run",
        *sizes.split(),
    ).ok()
    assert reprotrain.load("run").trainer.assets["labels"] == ["x", "y", "m", "a", "b"]
    rows = [terms()[f"fisher/{task}/output.weight"].sum(1) for task in "123"]
    assert [len(row) for row in rows] == [2, 3, 5] and all((row > 0).all() for row in rows)


def test_new_rows_are_free_until_they_are_consolidated():
    weight, first = nn.Parameter(torch.ones(3)), Anchor({"w": torch.ones(2)}, {"w": torch.zeros(2)})
    Penalty([first], {"w": weight}, 1.0, None).apply()
    assert weight.grad.tolist() == [1, 1, 0]
    weight.grad = None
    Penalty(
        [first, Anchor({"w": torch.ones(3)}, {"w": torch.zeros(3)})], {"w": weight}, 1.0, None
    ).apply()
    assert weight.grad.tolist() == [2, 2, 1]


class Shared(Toy):
    def build_model(self):
        layer = nn.Linear(4, 4)
        return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 1))

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        self.log("again", loss)
        return loss

    def on_finish(self, model, result):
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_a_layer_that_is_used_twice_and_a_loss_that_logs_are_batched_or_looped_alike(monkeypatch):
    class Unbatchable(Shared):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            return loss if loss.isfinite() else None

    Unbatchable("looped", ewc_lambda=1, epochs=1).fit()
    monkeypatch.setattr(fisher, "squares", None)
    Shared(ewc_lambda=1, epochs=1).fit()
    torch.testing.assert_close(terms("looped"), terms())
    assert terms()["fisher/main/0.weight"].min() > 0


def test_lack_of_memory_does_not_choose_another_way_to_add(monkeypatch):
    def vmap(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.func, "vmap", vmap)
    with pytest.raises(torch.OutOfMemoryError, match="While consolidating task main"):
        Toy(ewc_lambda=1, epochs=1).fit()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_loss_that_needs_autocast_and_a_scripted_model_are_consolidated():
    class Mixed(Toy):
        def loss(self, model, batch):
            return nn.functional.mse_loss(model(batch[0].bfloat16()).float(), batch[1])

    class Scripted(Toy):
        def build_model(self):
            return torch.jit.script(super().build_model())

    Mixed("mixed", ewc_lambda=1, epochs=1, precision="bf16").fit()
    Scripted(ewc_lambda=1, epochs=1).fit()
    assert all(terms(run)["fisher/main/0.weight"].min() > 0 for run in ("mixed", "run"))


def test_a_fisher_that_cannot_be_had_is_said_so(capsys):
    class Flat(Toy):
        def loss(self, model, batch):
            return model(batch[0]).var(unbiased=False)

    with pytest.raises(reprotrain.ReprotrainError, match="is 0, so nothing is protected"):
        Flat("flat", ewc_lambda=1, epochs=1).fit()
    with pytest.raises(reprotrain.ReprotrainError, match="distribution"):
        Toy(ewc_lambda=1, ewc_fisher="model").fit()
    assert not list(Path("run").glob("checkpoints/step*"))


@pytest.mark.parametrize("recipe", ["nmt_brnn", "transformer_lm"])
def test_the_text_generators_have_a_true_fisher_on_request(recipe):
    command = [
        *tiny(recipe),
        *"trainer.max_steps=1 trainer.ewc_lambda=1 trainer.ewc_examples=2".split(),
    ]
    for kind in ("auto", "empirical", "model"):
        compose([*command, f"trainer.ewc_fisher={kind}", f"run.dir={kind}"]).trainer().fit()
    name = next(name for name in terms("auto") if name.startswith("fisher"))
    assert torch.equal(terms("auto")[name], terms("empirical")[name])
    assert terms("model")[name].any() and not torch.equal(terms("model")[name], terms("auto")[name])


def test_parents_with_the_same_weights_and_other_terms_start_other_runs(capsys):
    def child(parent, run_dir=None):
        return Toy(run_dir, init_from=parent, tasks=["next"], ewc_lambda=1e3, epochs=1).fit()

    for name, strength in (("plain", 0), ("protected", 1)):
        best = BestFirst(name, ewc_lambda=strength).fit()["best"]["checkpoint"]
    first = child("plain")
    assert "no EWC terms for main" in capsys.readouterr().err
    second = child("protected")
    assert "no EWC terms" not in capsys.readouterr().err
    assert first["fingerprint"] != second["fingerprint"] == child("protected", "run")["fingerprint"]
    assert (child("plain"), child("protected")) == (first, second) and len(os.listdir("runs")) == 2
    with pytest.raises(reprotrain.ReprotrainError, match="other EWC terms"):
        child("plain", "run")
    capsys.readouterr()
    child(f"protected/{best}", "early")
    assert "no EWC terms for main" in capsys.readouterr().err


def test_forgetting_follows_the_metric_that_is_reported():
    class Named(Toy):
        def score(self, outputs):
            return {"mse": self.step}

    class ByTask(Toy):
        def score(self, outputs):
            return {f"{self.task}_mse": self.step}

    assert Named(tasks=["a", "b"], epochs=1).fit()["tasks"]["valid"]["forgetting"] == 4
    matrix = ByTask("by", tasks=["a", "b"], epochs=1).fit()["tasks"]["valid"]["matrix"]
    assert matrix == {"a": {"a": 4}, "b": {"a": 8}}
