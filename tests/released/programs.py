"""The programs whose runs are stored. They use public names alone, so any release can run them.

    python programs.py NAME [--killed] [key=value ...]

trains one in the working directory, which must hold `data/`. Do not change what a program
computes: the stored runs are compared with it. Add another.
"""

import dataclasses
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn
from torch.distributions import Categorical

import reprotrain
from reprotrain import Config, Trainer
from reprotrain.cli.main import main


class Noisy:
    """Examples that draw from all three generators."""

    def __init__(self, size, classes):
        self.x, self.classes = torch.randn(size, 4), classes

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(4)
        return self.x[index] + 0.1 * noise, int(self.x[index, : self.classes].argmax())


class Classifier(Trainer):
    def classes(self):
        return 3

    def build_model(self):
        layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)]
        return nn.Sequential(*layers, nn.Linear(8, self.classes()))

    def train_data(self):
        return Noisy(34, self.classes())

    def eval_data(self, split):
        return Noisy(11, self.classes())

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def add_counts(start, states):
    return {"rows": start["rows"] + sum(state["rows"] - start["rows"] for state in states)}


class Stateful(Classifier):
    """Registered state, two losses, and hooks that draw: each has a key that must not move."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.seen = self.register("seen", {"rows": 0}, merge=add_counts)
        self.level = self.register("level", torch.ones(()))

    def prepare(self):
        return {"offset": torch.rand(())}

    def batches(self, data, epoch):
        return torch.randperm(len(data)).split(12)

    def loss(self, model, batch):
        self.seen["rows"] += len(batch[0])
        logits = model(batch[0] * self.level + self.assets["offset"])
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())
        return {
            "fit": nn.functional.cross_entropy(logits, batch[1]),
            "size": logits.square().mean(),
        }

    def score(self, outputs):
        self.log("draw", random.random())
        return super().score(outputs)

    def on_epoch_start(self, model):
        self.level.add_(0.1 * torch.rand(()))

    def on_step_end(self, model, metrics):
        self.level.mul_(0.99 + 0.01 * random.random())
        self.log("level", self.level)

    def on_epoch_end(self, model, metrics):
        self.level.sub_(0.01 * np.random.rand() * metrics["loss"])


class OwnUpdate(Classifier):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1 + 0.01 * random.random(), momentum=0.9)

    def build_scheduler(self, optimizer, steps):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]), "epoch"

    def update(self, model, optimizer):
        model[0].weight.grad.add_(0.01 * torch.randn(8, 4))
        optimizer.step()


class HookedOptimizer(Classifier):
    """The hook has no key of its own. It goes on from the draws of the step's last shard."""

    def build_optimizer(self, model):
        def add_noise(*_):
            model[0].weight.grad.add_(0.01 * torch.randn(8, 4))

        optimizer = super().build_optimizer(model)
        optimizer.register_step_pre_hook(add_noise)
        return optimizer


class TwoTasks(Classifier):
    """The second task has one more class."""

    def classes(self):
        return 3 if self.task == "a" else 4

    def distribution(self, model, batch):
        return Categorical(logits=model(batch[0]))


class StopsEarly(Classifier):
    """The first task stops within a pass, when the next pass's order has been asked for."""

    def train_data(self):
        return Noisy(34 if self.task == "a" else 58, 3)

    def score(self, outputs):
        return {"loss": 1.0 if self.task == "a" else 1 / self.step}


@dataclasses.dataclass(frozen=True)
class Widths(Config):
    widths: tuple[int, ...] = (8,)

    def __post_init__(self):
        object.__setattr__(self, "widths", (self.widths[0] + 1,))


class Unusual(Classifier):
    """It copies its config, draws in calls without a key, and scores in a hook."""

    config: Widths

    def __init__(self, **settings):
        super().__init__(**settings)
        self.copy, self.text = dataclasses.asdict(self.config.trainer), repr(self.config.trainer)

    def prepare(self):
        return {"settings": dataclasses.asdict(self.config.trainer)}

    def build_model(self):
        (width,) = self.config.widths
        return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 3))

    def build_scheduler(self, optimizer, steps):
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: random.uniform(0.5, 1))
        return schedule, "epoch"

    def eval_batches(self, data):
        self.log("examples", len(data))
        return super().eval_batches(data)

    def derived_metrics(self, metrics):
        return {"draw": random.random()}

    def on_epoch_end(self, model, metrics):
        self.log("again", self.score([torch.ones(())])["loss"])


class Miscounted(Classifier):
    """Edition 1 gets it wrong in three ways, and its runs must still go on as they began."""

    def build_model(self):
        return nn.EmbeddingBag(200, 3, max_norm=0.5)

    def loss(self, model, batch):
        logits = model((batch[0] * 50).long() % 200)
        return {
            "wer": nn.functional.cross_entropy(logits, batch[1]),
            "size": logits.square().mean(),
        }

    def eval_step(self, model, batch):
        return super().eval_step(model, batch)


class Streamed(Classifier):
    def train_data(self):
        rows = Noisy(34, 3)
        return (rows[index] for index in range(len(rows)))


class Toy(Trainer):
    """What the oldest runs' class computes. They name a test module's, so it is their factory."""

    def __init__(self, **settings):
        usual = {"tasks": ["a", "b"], "epochs": 1, "batch_size": 6, "lr": 0.02, "device": "cpu"}
        super().__init__(**usual | {"ewc_lambda": 1.0, "schedule": {"name": "cosine"}} | settings)
        self.seen = self.register("seen", {(1, "a"): float("inf"), 2: 0})

    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))

    def train_data(self):
        return [(torch.tensor([n / 8, n % 3.0]), torch.ones(1)) for n in range(12)]

    def eval_data(self, split):
        return self.train_data()

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def on_step_end(self, model, metrics):
        self.seen[2] += 1


_USUAL = {"seed": 3, "epochs": 3, "batch_size": 12, "shards": 3, "lr": 0.02, "device": "cpu"}
_TASKS = {"tasks": ["a", "b"], "epochs": 2, "ewc_lambda": 10.0, "ewc_examples": None}
SUBCLASSES = {
    "stateful": (
        Stateful,
        {
            "clip_norm": 0.5,
            "loss_weights": {"size": 0.1},
            "schedule": {"name": "cosine", "warmup_steps": 2},
            "validation": {"every_steps": 2},
        },
    ),
    "own_update": (OwnUpdate, {"shards": 5, "steps_per_epoch": 5, "batch_size": 17}),
    "hooked_optimizer": (HookedOptimizer, {"clip_value": 0.2}),
    "stops_early": (
        StopsEarly,
        {
            "tasks": ["a", "b"],
            "epochs": 1,
            "steps_per_epoch": 6,
            "validation": {"every_steps": 1, "patience": 1},
        },
    ),
    "unusual": (Unusual, {}),
    "miscounted": (
        Miscounted,
        {"validation": {"metric": "wer"}, "schedule": {"name": "plateau", "patience": 0}},
    ),
    "two_tasks": (TwoTasks, _TASKS | {"schedule": {"name": "plateau", "patience": 0}}),
    "online_ewc": (
        TwoTasks,
        _TASKS | {"ewc_decay": 0.5, "ewc_fisher": "empirical", "keep_optimizer": True},
    ),
    "stream": (Streamed, {}),
}

_SIZES = "trainer.epochs=2 trainer.steps_per_epoch=3 trainer.batch_size=7 trainer.shards=4"
_NMT = "+recipe=nmt_brnn data.train=data/pairs.tsv model.width=8 search.beam=2"
_QUICK = "schedule.warmup_steps=0 optimizer.lr=0.05"  # so that an average is far from the weights
_LM = (
    "+recipe=transformer_lm data.train=data/tales.txt generation.tokens=8 "
    "model.width=8 model.heads=2 model.layers=1 model.max_len=24"
)
_TEXTCAT = "+recipe=textcat data.train=data/topics.csv"
_BAGS = "model.width=8 model.rows=64 model.ngrams=100"
_RANKER = "+recipe=ranker data.train=data/qrels.txt model.width=8 data.depth=8"
RECIPES = {
    "nmt_brnn": _NMT,
    "transformer_lm": f"{_LM} data.overflow=window",
    "elmo": f"{_LM} data.overflow=window model=elmo_small model.byte_width=2 model.filters=[4,4] "
    "model.feedforward=8 model.samples=16",
    "textcat": f"{_TEXTCAT} {_BAGS}",
    "ranker": f"{_RANKER} data.documents=data/documents.tsv data.queries=data/queries.tsv",
    "tagger": "+recipe=tagger data.train=data/tags.conll model.width=8 model.character_width=8 "
    "model.word_width=4",
    "pretrained_textcat": f"{_TEXTCAT} model=pretrained model.name=data/bert optimizer.lr=0.01",
    "pretrained_lora": "+recipe=transformer_lm data.train=data/tales.txt generation.tokens=8 "
    "model=pretrained model.name=data/gpt2 model.lora_rank=2 optimizer.lr=0.05",
    "streamed_lm": f"{_LM} data=stream data.pool=1000 data.sample=1500 trainer.max_steps=6 "
    "data.valid=data/tales.txt",
    "own_translator": f"{_NMT} {_QUICK} _target_=own_recipe.OwnTranslator",
    # Releases have read the same stored settings in two ways. These show which is taken.
    "quick_nmt": f"{_NMT} {_QUICK}",  # with averaged weights, or without
    "long_lines": _LM,  # cut, or read in windows
    "uneven_share": f"{_TEXTCAT} {_BAGS} data.valid_share=0.4",  # one row in two, or two in five
    "chinese_ranker": f"{_RANKER} data.documents=data/documents-zh.tsv "
    "data.queries=data/queries-zh.tsv",  # a term is a clause, or a pair of characters
}
FORK = "fork"  # of `stateful`, at a step with no checkpoint
_FORKED = {"lr": 0.01}
NAMES = [*RECIPES, *SUBCLASSES, FORK]
KILLED_AT = dict.fromkeys(NAMES, 4) | {"two_tasks": 8}  # each within an epoch


def die_after_checkpoint(step):
    """Be killed as soon as the checkpoint of a step is committed."""
    rename = os.rename

    def rename_then_die(source, target):
        rename(source, target)
        if Path(target).name == f"step-{step:08d}":
            os.kill(os.getpid(), signal.SIGKILL)

    os.rename = rename_then_die


def keywords(settings):
    return {key: yaml.safe_load(value) for key, value in (s.split("=") for s in settings)}


def train(name, *arguments):
    """Train a program, or go on with it. Arguments are `--killed`, and dotted settings."""
    settings = [argument for argument in arguments if argument != "--killed"]
    if name == FORK and not Path("parent").exists():
        train("stateful", *settings, "run.dir=parent")
    if "--killed" in arguments:
        die_after_checkpoint(KILLED_AT[name])
        settings.append(f"checkpoint.every_steps={KILLED_AT[name]}")
    if name in RECIPES:
        return main([*f"{RECIPES[name]} {_SIZES} run.procs=1 run.device=cpu".split(), *settings])
    if name == FORK:
        reprotrain.fork("parent", 1, **_FORKED | keywords(settings))
    else:
        trainer_of(name, **keywords(settings)).fit()
    return 0


def trainer_of(name, **settings):
    """The trainer of a program that is no recipe."""
    if name == "toy":
        return Toy(**settings)
    if name == FORK:
        return trainer_of("stateful", **_FORKED | settings)
    cls, own = SUBCLASSES[name]
    return cls(**_USUAL | own | settings)


if __name__ == "__main__":
    sys.exit(train(*sys.argv[1:]))
