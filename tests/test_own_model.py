"""A stored run gives back its own model. The oracle is what validation or the test has recorded."""

import argparse
import copy
import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from processes import Child, cli
from scripts import edit, run_as_main, run_script, write_script
from torch import nn
from torch.utils.data import TensorDataset, random_split
from toys import Toy, outcome, result_of

from reprotrain import ReprotrainError, export, load

SECOND_IS_BEST = {"validation": {"metric": "pick", "mode": "max"}, "epochs": 4}
STATE = {"scale": 0.0}
LEVEL = 0.0


class Picky(Toy):
    """Validation and the test have the same examples, and the second epoch is the best."""

    def __init__(self, run_dir="run", **settings):
        super().__init__(run_dir, **SECOND_IS_BEST | settings)
        self.setup()

    def setup(self): ...

    def eval_data(self, split):
        return torch.arange(20.0).view(5, 4) / 20

    def eval_step(self, model, batch):
        return {"seen": self.predict(model, batch).mean(), "pick": float(self.epoch == 2)}


class Threshold(Picky):
    def setup(self):
        self.threshold, self.history = 0, {"epochs": []}

    def on_epoch_start(self, model):
        self.threshold = self.epoch
        self.history["epochs"].append(self.epoch)

    def predict(self, model, inputs):
        return model(torch.stack([*inputs])) + self.threshold

    def on_finish(self, model, result):
        self.plotted = [*self.history["epochs"]]


class SetOnlyLater(Threshold):
    def on_epoch_start(self, model):
        if self.epoch > 2:
            self.threshold = 7


class InAClosure(Threshold):
    def setup(self):
        super().setup()
        self.shift = lambda: self.threshold

    def predict(self, model, inputs):
        return model(torch.stack([*inputs])) + self.shift()


class InGlobals(Picky):
    def on_epoch_start(self, model):
        global LEVEL
        LEVEL, STATE["scale"] = float(self.epoch), self.epoch / 2

    def predict(self, model, inputs):
        return model(torch.stack([*inputs])) * STATE["scale"] + LEVEL


class Teacher(Picky):
    def setup(self):
        torch.manual_seed(0)
        self.teacher = Toy.build_model(self).requires_grad_(False).eval()

    def on_step_end(self, model, metrics):
        for slow, fast in zip(self.teacher.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.5)

    def predict(self, model, inputs):
        return self.teacher(torch.stack([*inputs]))


class TeacherOfTheModel(Teacher):
    def setup(self): ...

    def build_model(self):
        model = super().build_model()
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        return model


class RegisteredWithin(Picky):
    def setup(self):
        self.parts = [nn.Identity(), self.register("sum", torch.zeros(1))]

    def on_step_end(self, model, metrics):
        self.parts[1].add_(1)

    def predict(self, model, inputs):
        return model(torch.stack([*inputs])) + self.parts[1]


class TeacherMadeAnew(Picky):
    """No checkpoint holds it, so it takes a replay."""

    def on_epoch_start(self, model):
        self.teacher = copy.deepcopy(model).eval()

    def predict(self, model, inputs):
        return self.teacher(torch.stack([*inputs]))


class SetWithTheData(Picky):
    def setup(self):
        self.mean = torch.zeros(4)

    def train_data(self):
        data = super().train_data()
        self.mean = data.x.mean(0)
        return data

    def predict(self, model, inputs):
        return model(torch.stack([*inputs]) - self.mean)


class Scaled:
    def __init__(self, options):
        self.options = options

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.full((4,), index * self.options["scale"])


class SharedWithTheData(Picky):
    def setup(self):
        self.options = {"scale": 0.0}

    def eval_data(self, split):
        return Scaled(self.options)

    def on_epoch_start(self, model):
        self.options["scale"] = self.epoch / 4

    def predict(self, model, inputs):
        return model(torch.stack([*inputs])) + self.options["scale"]


class Tempered(nn.Linear):
    def __init__(self, options):
        super().__init__(4, 1)
        self.options = options

    def forward(self, x):
        return super().forward(x) / self.options["temperature"]


class SharedWithTheModel(Picky):
    def setup(self):
        self.options = {"temperature": 1.0}

    def build_model(self):
        return Tempered(self.options)

    def on_epoch_start(self, model):
        self.options["temperature"] = float(self.epoch)

    def predict(self, model, inputs):
        return model(torch.stack([*inputs]))


class BuiltFromTheData(SharedWithTheModel):
    def train_data(self):
        self.options = {"temperature": super().train_data().x.std().item()}
        return super().train_data()

    def on_epoch_start(self, model): ...


class WithAForwardHook(SharedWithTheData):
    def build_model(self):
        model, self.seen = super().build_model(), {}
        model[1].register_forward_hook(lambda _, __, out: self.seen.update(hidden=out.detach()))
        return model

    def predict(self, model, inputs):
        model(torch.stack([*inputs]))
        return self.seen["hidden"]


class Aliased(Picky):
    def setup(self):
        self.level = torch.ones(2)
        self.views = {"whole": self.level, "items": [*self.level]}

    def on_epoch_start(self, model):
        self.level *= 0.5

    def loss(self, model, batch):
        return super().loss(model, batch) * self.views["whole"][0] * self.views["items"][1]

    def predict(self, model, inputs):
        return model(torch.stack([*inputs])) * self.views["items"][0]


class Snapshots(Picky):
    def setup(self):
        self.snapshots = []

    def on_epoch_start(self, model):
        self.snapshots.append(copy.deepcopy(model).eval())

    def predict(self, model, inputs):
        return sum(each(torch.stack([*inputs])) for each in self.snapshots)


class SharedBackbone(Picky):
    def setup(self):
        self.backbone = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3)).requires_grad_(False)

    def build_model(self):
        return nn.Sequential(self.backbone, super().build_model())

    def predict(self, model, inputs):
        return model(torch.stack([*inputs]))


PROGRAMS = [
    *(Threshold, SetOnlyLater, InAClosure, InGlobals, Teacher, TeacherOfTheModel),
    *(RegisteredWithin, TeacherMadeAnew, SetWithTheData, SharedWithTheData),
    *(SharedWithTheModel, BuiltFromTheData, WithAForwardHook),
    *(Aliased, Snapshots, SharedBackbone),
]


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0.0)
    monkeypatch.setitem(STATE, "scale", 0.0)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_test_and_load_have_all_that_the_best_validation_had(program, caplog):
    trainer = program()
    result = trainer.fit()
    valid = result["metrics"]["valid"]
    assert result["best"]["epoch"] == 2 and result["metrics"]["test"] == valid
    scale, trained = 0.5 if issubclass(program, SharedWithTheData) else None, load("run")
    inputs = [torch.full((4,), n * scale) for n in range(5)] if scale else trainer.eval_data("test")
    assert torch.stack(trained.predict(inputs)).mean().item() == pytest.approx(valid["seen"])
    assert trained.evaluate("test") == load("run").evaluate("valid") == valid
    assert "recorded" not in caplog.text


@pytest.mark.parametrize("program", PROGRAMS)
def test_looking_at_past_states_changes_nothing_in_training(program):
    def looking():
        for epoch in program("looked"):
            for path in sorted(epoch.checkpoint.parent.glob("step-*"))[:2]:
                load(path).evaluate()
            epoch.model()

    Child(looking).ok()
    Child(lambda: program("looked").fit()).ok()
    program().fit()
    assert outcome("looked") == outcome("run")


def test_the_trainer_is_as_training_left_it_after_the_test_and_in_on_finish():
    (trainer := Threshold()).fit()
    assert trainer.threshold == 4 and trainer.plotted == trainer.history["epochs"] == [1, 2, 3, 4]
    InGlobals("other").fit()
    assert (LEVEL, STATE) == (4, {"scale": 2})


def test_each_epochs_model_has_that_epochs_options():
    epochs, x = [*SharedWithTheModel()], SharedWithTheModel().eval_data("valid")
    for epoch, model in [(epoch, epoch.model()) for epoch in epochs]:
        assert model(x).mean().item() == pytest.approx(epoch.metrics["valid/seen"])


def test_on_finish_has_what_the_test_has_set_and_what_was_built_with_the_model():
    class Keeping(Threshold):
        def build_model(self):
            self.parts = {"first": (model := super().build_model())[0]}
            return model

        def eval_data(self, split):
            return torch.ones(3 if split == "test" else 5, 4)

        def eval_step(self, model, batch):
            return super().eval_step(model, batch) | {"size": len(batch)}

        def score(self, outputs):
            self.size = outputs[0]["size"]
            return super().score(outputs)

        def on_finish(self, model, result):
            Path("seen").write_text(f"{self.size} {self.parts['first'] is model[0]}")

    Keeping().fit()
    assert Path("seen").read_text() == "3 True"


@pytest.mark.parametrize("holder", [dict, argparse.Namespace, lambda **k: OmegaConf.create(k)])
def test_only_the_options_that_the_model_reads_count(holder):
    class Sized(Toy):
        def __init__(self, **options):
            super().__init__(lr=options["rate"])
            self.options = holder(**options)

        def build_model(self):
            slope = self.options["slope"] if holder is dict else self.options.slope
            layers = nn.Linear(4, 8), nn.Linear(8, 1)
            layers[0].register_forward_hook(lambda _, __, out: nn.functional.leaky_relu(out, slope))
            return nn.Sequential(*layers)

    test = Sized(slope=0.1, rate=0.1).fit()["metrics"]["test"]
    assert load("run", factory=lambda: Sized(slope=0.1, rate=0.5)).evaluate() == test
    with pytest.raises(ReprotrainError, match=r"self\.options\.slope"):
        load("run", factory=lambda: Sized(slope=0.2, rate=0.1))


def test_two_checkpoints_in_one_process_keep_their_own_globals():
    scores = [epoch.metrics["valid/seen"] for epoch in InGlobals()]
    first, third = (load(f"run/checkpoints/step-{step:08}") for step in (4, 12))
    seen = [each.evaluate("valid")["seen"] for each in (first, third, first)]
    assert seen == [scores[0], scores[2], scores[0]] and LEVEL == 4


def test_an_export_refuses_to_use_what_only_a_replay_gives():
    TeacherMadeAnew().fit()
    trained = load(export("run"))
    with pytest.raises(ReprotrainError, match=r"No checkpoint holds self\.teacher"):
        trained.evaluate()


@pytest.mark.parametrize(
    "cached", [functools.cached_property, lambda f: property(functools.cache(f))]
)
def test_a_split_that_is_made_once_is_made_as_in_training(cached):
    everything = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))

    def parts(self):
        return dict(
            zip(["train", "valid", "test"], random_split(everything, [20, 10, 10]), strict=True)
        )

    methods = {"train_data": lambda s: s.parts["train"], "eval_data": lambda s, k: s.parts[k]}
    cls = type("Split", (Toy,), {"parts": cached(parts), **methods})
    recorded = cls().fit()["metrics"]["test"]
    assert load("run", factory=cls).evaluate() == recorded


def test_build_model_may_return_a_loaded_model():
    Toy("first").fit()
    second = type("Second", (Toy,), {"build_model": lambda self: load("first").model})
    initial, *_, last = second().iter_train(initial=True)
    first = load("first").model[0].weight
    assert initial.model()[0].weight.equal(first) and not last.model()[0].weight.equal(first)


def scores_of(*runs, **options):
    def look():
        print(json.dumps([load(run, **options).evaluate("test") for run in runs]))

    return json.loads(Child(look).ok().out)


def recorded(*runs):
    return [result_of(run)["metrics"]["test"] for run in runs]


def test_a_scripts_run_has_its_test_score_after_the_script_is_edited_and_deleted():
    write_script()
    run_script().ok()
    edit("mine.py", "nn.Tanh()", "nn.Sigmoid()")
    run_script('{"run_dir": "next"}').ok()
    assert scores_of("run", "next", "run") == recorded("run", "next", "run")
    assert scores_of("run", allow_drift=True) != recorded("run")
    edit("helpers/sizes.py", "8", "9")
    assert scores_of("run", "next") == recorded("run", "next")
    cli("export", "run", "sent").ok()
    os.remove("mine.py")
    shutil.rmtree("helpers")
    assert scores_of("run", "next", "sent") == recorded("run", "next", "run")
    assert [json.loads(cli("evaluate", "run").ok().out)] == recorded("run")


def test_an_edit_that_leaves_the_model_alone_is_used():
    write_script()
    run_script().ok()
    method = "    def predict(self, model, inputs):\n        return ['new'] * len(inputs)\n\n"
    edit("mine.py", "    def loss(", f"{method}    def loss(")
    edit("mine.py", "return torch.tensor(json", "return 2 * torch.tensor(json")
    assert cli("predict", "run", "-", stdin="x\n").ok().out == "new\n"


def test_a_global_that_the_runs_own_predict_reads_is_the_runs():
    write_script()
    method = "    def predict(self, model, inputs):\n        return LABELS[: len(inputs)]\n\n"
    edit("mine.py", "    def loss(", f"{method}    def loss(")
    edit("mine.py", "class Mine", "LABELS = ['no', 'yes']\n\n\nclass Mine")
    run_script().ok()
    edit("mine.py", "'no', 'yes'", "'yes', 'no'")
    assert cli("predict", "run", "-", stdin="x\n").ok().out == "no\n"


def test_a_table_that_the_model_looks_up_is_compared_whole():
    write_script()
    edit(
        "mine.py", "class Mine(Trainer):", 'RATES = {"a": 0.1, "b": 0.2}\n\n\nclass Mine(Trainer):'
    )
    edit("mine.py", "square().mean()", 'square().mean() * RATES[chr(98) or "a"]')
    run_script().ok()
    edit("mine.py", '"b": 0.2', '"b": 0.9')
    assert scores_of("run") == recorded("run")


def test_a_token_that_only_downloads_need_not_be_there_to_load(monkeypatch):
    write_script()
    edit("mine.py", "class Mine", "HF_TOKEN = __import__('os').getenv('HF_TOKEN')\n\n\nclass Mine")
    edit("mine.py", "        return nn.Seq", "        dict(token=HF_TOKEN)\n        return nn.Seq")
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "made-up")
        run_script().ok()
    assert scores_of("run") == recorded("run")


def test_two_projects_with_the_same_names_keep_their_own_code(monkeypatch):
    home = Path.cwd()
    for name, width in ("a", "4"), ("b", "6"):
        (home / name).mkdir()
        monkeypatch.chdir(home / name)
        write_script()
        edit("helpers/sizes.py", "8", width)
        run_script().ok()
    monkeypatch.chdir(home)
    assert scores_of("a/run", "b/run", "a/run") == recorded("a/run", "b/run", "a/run")


OPTIONS = """
parser = __import__("argparse").ArgumentParser()
parser.add_argument("--layer", default="Tanh")
parser.add_argument("--overwrite", action="store_true")
args = parser.parse_args()
if args.overwrite:
    __import__("shutil").rmtree("run", ignore_errors=True)
Mine(run_dir="run", epochs=2).fit()
"""


@pytest.mark.parametrize("guard", ["True", "__name__ == '__main__'"])
def test_a_scripts_options_come_back_and_none_acts_again(guard):
    write_script()
    edit("mine.py", "nn.Tanh()", "getattr(nn, args.layer)()")
    text = Path("mine.py").read_text().partition('if __name__ == "__main__":')[0]
    Path("mine.py").write_text(f"{text}if {guard}:" + OPTIONS.replace("\n", "\n    "))
    Child(run_as_main, "mine.py", "--layer", "Sigmoid", "--overwrite").ok()
    assert [json.loads(cli("evaluate", "run").ok().out)] == recorded("run")


def test_another_network_with_no_source_to_fall_back_on_is_refused():
    Toy().fit()
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 1)
    other = type("Toy", (Toy,), {"build_model": lambda self: copy.deepcopy(nn.Sequential(*layers))})
    with pytest.raises(ReprotrainError, match="the model's layers"):
        load("run", factory=other)


class FromAFile(Toy):
    def eval_data(self, split):
        numbers = torch.tensor(json.loads(Path("held_out.json").read_text()))
        return TensorDataset(numbers.view(-1, 4), numbers[::4, None])


def test_evaluate_says_what_differs_from_the_run(caplog):
    Path("held_out.json").write_text(str([1.0] * 8))
    test = FromAFile().fit()["metrics"]["test"]
    trained = load("run")
    trained.model[3].bias.data += 1
    assert trained.evaluate() != test and "has been changed since" in caplog.text
    Path("held_out.json").write_text(str([2.0] * 12))
    with pytest.raises(ReprotrainError, match=r"(?s)data is not the run's.*2 examples.*3 examples"):
        load("run").evaluate()
    assert load("run", allow_drift=True).evaluate() != test
    os.remove("held_out.json")
    assert load("run").evaluate() == test and "scores that the run recorded" in caplog.text
