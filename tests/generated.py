"""A trainer that is put together from a menu of what users' programs do."""

import argparse
import array
import collections
import copy
import functools
import importlib.util
import itertools
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import schedulefree
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.distributions import Normal
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils import data as torch_data
from toys import Noisy

from reprotrain import Trainer, order

DRAWING = (
    "collate loss update score derived_metrics on_epoch_start on_step_end on_epoch_end".split()
)


SCALE = 1.0
CALLS = {"loss": 0}


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


def in_a_global(scale):
    global SCALE
    SCALE = scale


def in_a_file(scale):
    Path("scale.txt").write_text(str(scale))
    return "scale.txt"


def in_a_variable(scale):
    os.environ["SCALE"] = str(scale)


@functools.cache
def read_once(name):
    return float(Path(name).with_suffix(".txt").read_text())


def in_a_cache(scale):
    in_a_file(scale)
    read_once("scale")


@functools.lru_cache(2)
def remembered(number, draws):
    return torch.rand(()) if draws else torch.tensor(number / 10)


def in_a_long_list(scale):
    return [{"scale": scale if row == 2718 else 1.0} for row in range(3000)]


# Where the program keeps the one setting that may be edited, and how it reads it.
HOMES = {
    "attribute": (lambda scale: scale, lambda kept: kept),
    "dict": (lambda scale: {"scale": scale}, lambda kept: kept["scale"]),
    "namespace": (lambda scale: argparse.Namespace(scale=scale), lambda kept: kept.scale),
    "dict_config": (lambda scale: OmegaConf.create({"scale": scale}), lambda kept: kept.scale),
    "module": (lambda scale: nn.HuberLoss(delta=scale), lambda kept: kept.delta),
    "slots": (Slotted, lambda kept: kept.scale),
    "tensor": (torch.tensor, float),
    "closure": (lambda scale: lambda: scale, lambda kept: kept()),
    "global": (in_a_global, lambda kept: SCALE),
    "file": (in_a_file, lambda kept: float(Path(kept).read_text())),
    "file read by a library": (in_a_file, lambda kept: float(np.loadtxt(kept))),
    "variable": (in_a_variable, lambda kept: float(os.environ["SCALE"])),
    "cache": (in_a_cache, lambda kept: read_once("scale")),
    "long list": (in_a_long_list, lambda kept: kept[2718]["scale"]),
    "distribution": (lambda scale: Normal(0.0, scale), lambda kept: float(kept.stddev)),
}
ACTS = "loss", "late", "collate", "on_epoch_end", "validation"  # where that setting is read
DECLARED = "level", "buffer", "thaw", "count", "loaded_level"
UNDECLARED = "dropout temperature history calls generator mode prune group data_noise".split()
UNDECLARED += ["replay_buffer", "array", "sobol", "timer", "cached value"]
UNSAVABLE = "teacher", "iterator", "global", "cached draw"
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.005),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.02),
    "schedule-free": lambda parameters: schedulefree.SGDScheduleFree(parameters, 0.02),
}
MODES = "frozen norm", "quiet dropout", "loaded", "looks", "settles"
HELD = "criterion", "registered criterion", "reference"
CARRIED = "in an attribute", "in the model", "registered", "derivative"
MOVED = "momentum", "max_norm", "statistic", "queue", "merged queue"
SAMPLERS = {
    "shuffled": lambda size: torch_data.RandomSampler(range(size)),
    "weighted": lambda size: torch_data.WeightedRandomSampler(range(1, size + 1), 30),
    "subset": lambda size: torch_data.SubsetRandomSampler(range(0, size, 2)),
}
SCHEDULES = {
    "exponential": lambda optimizer, steps: (lr_scheduler.ExponentialLR(optimizer, 0.7), "epoch"),
    "one_cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(
        optimizer, 0.02, total_steps=steps + 5, cycle_momentum=False
    ),
}


def some_of(rng, *options):
    return sorted(rng.sample(options, rng.randint(0, 3)))


# An older Adagrad has no state for a group that is added, and fails in a plain loop too.
TAKE_A_GROUP = ("sgd", "rmsprop", *(["adagrad"] if torch.__version__ >= "2.13" else []))


def draw_menu(rng, device="cpu"):
    return {
        "device": device,
        "home": rng.choice(list(HOMES)),
        "acts": rng.choice(ACTS),
        "layers": some_of(rng, "dropout", "batch_norm", "tied", "frozen"),
        "draws": some_of(rng, *DRAWING),
        "declared": some_of(rng, *DECLARED),
        "undeclared": some_of(rng, *UNDECLARED),
        "unsavable": rng.choice([None] * 9 + [*UNSAVABLE]),
        "optimizer": rng.choice([None, *OPTIMIZERS]),
        "scheduler": rng.choice([None, None, *SCHEDULES]),
        "batches": rng.choice([None, "by_step", "by_state", "drawn", *SAMPLERS]),
        "modes": some_of(rng, *MODES),
        "held": rng.choice([None, None, *HELD]),
        "carried": rng.choice([None, None, *CARRIED]),
        "moved": rng.choice([None, None, *MOVED]),
        "half": rng.random() < 0.15,
        "noisy": True,
    }


def draw_settings(rng):
    options = {
        "run_dir": [None, "run"],
        "epochs": [2, 3],
        "shards": [1, 2, 3],
        "steps_per_epoch": [None, 2, 5],
        "tasks": [["main"], ["main"], ["a", "b"]],
        "ewc_lambda": [0.0, 0.0, 1.0],
        "clip_norm": [None, 0.5],
        "schedule.name": ["constant", "cosine", "plateau"],
        "validation.every_steps": [None, 2],
        "validation.patience": [None, None, 2],
        "keep_checkpoints": [None, 1],
        "checkpoint.frozen": ["always", "once"],
        "ema_decay": [None, None, None, 0.8],
        "precision": ["fp32", "fp32", "fp32", "fp64"],
    }
    return {name: rng.choice(values) for name, values in options.items()}


class Loaded(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(4, 4), nn.Dropout(0.1)).eval()


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(20))
        self.register_buffer("fresh", torch.tensor(0))  # the last call's keys

    def forward(self, x):
        earlier = self.keys.mean()
        self.keys = torch.cat([self.keys, x[:, 0].detach()])[-20:]
        self.fresh.fill_(len(x))
        return earlier

    @staticmethod
    def merge(start, states):
        fresh = torch.cat([state["keys"][-state["fresh"] :] for state in states])
        return {"keys": torch.cat([start["keys"], fresh])[-20:], "fresh": torch.tensor(len(fresh))}


class Model(nn.Module):
    is_settled = False  # then the norm stays in eval mode

    def __init__(self, menu):
        super().__init__()
        layers, self.moved, self.carries = menu["layers"], menu["moved"], menu["carried"]
        self.first, self.second, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.norm = nn.BatchNorm1d(2) if "batch_norm" in layers else nn.Identity()
        self.dropout = nn.Dropout(0.2 if "dropout" in layers else 0.0)
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)
        self.register_buffer("offset", torch.zeros(()), persistent=False)
        self.register_buffer("level", torch.zeros(4))
        self.more, self.hidden = nn.Sequential(), 0.0
        if "tied" in layers:
            self.second.weight = self.first.weight
        self.first.bias.requires_grad_("frozen" not in layers)
        if "frozen norm" in menu["modes"]:
            self.more.append(nn.BatchNorm1d(4).requires_grad_(False).eval())
        if "quiet dropout" in menu["modes"]:
            self.more.append(nn.Dropout(0.5).eval())
        if "loaded" in menu["modes"]:
            self.more.append(Loaded.from_pretrained())
        if self.moved == "momentum":
            self.slow = nn.Linear(4, 4).requires_grad_(False)
        if self.moved == "max_norm":
            self.table = nn.Embedding(30, 4, max_norm=0.5)
        if self.moved in ("queue", "merged queue"):
            self.queue = Queue()

    def train(self, mode=True):
        super().train(mode)
        self.norm.train(mode and not self.is_settled)
        return self

    def forward(self, x):
        x = self.more(x) + self.moving(x) + self.hidden
        if self.carries == "in the model" and not self.training:
            self.hidden = x.mean().item() / 2
        x = self.norm(self.first(x).view(-1, 2, 2)).flatten(1).tanh()
        return self.out(self.dropout(self.second(x))) * self.gain + self.offset

    def moving(self, x):
        """What a forward pass changes, in either mode."""
        match self.moved:
            case "momentum":
                self.slow.weight.data.lerp_(self.second.weight.data, 0.1)
                return self.slow(x)
            case "max_norm":
                return self.table((x[:, 0].detach() * 7).long() % 30)
            case "statistic":
                earlier = self.level.clone()
                self.level.lerp_(x.detach().mean(0), 0.1)
                return earlier
            case "queue" | "merged queue":
                return self.queue(x)
        return 0.0


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, error):
        return error.square().mean() / self.log_variance.exp() + self.log_variance


def add_counts(start, states):
    return {"rows": start["rows"] + sum(state["rows"] - start["rows"] for state in states)}


class Examples(Noisy):
    """One of them may be edited."""

    def __init__(self, size, is_noisy, edited=0):
        super().__init__(size)
        self.x[edited or 0] += bool(edited)
        self.shift, self.is_noisy = 0.0, is_noisy

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return (x if self.is_noisy else self.x[index]) + self.shift, y


class Methods:
    """The program, for a `Trainer` or for the plain loop."""

    def __init__(self, menu, scale, **settings):
        super().__init__(batch_size=12, lr=0.02, device=menu["device"], quiet=True, **settings)
        self.menu, self.kept = menu, HOMES[menu["home"]][0](scale)
        self.level = self.register("level", torch.ones(()))
        self.seen = self.register("seen", {"rows": 0}, merge=add_counts)
        self.temperature, self.history, self.calls = 1.0, [], 0
        self.generator = np.random.default_rng(0)
        self.buffer, self.losses = collections.deque(maxlen=1500), array.array("d")
        self.sobol = torch.quasirandom.SobolEngine(1) if self.has("sobol") else None
        self.began = time.time() if self.has("timer") else None
        self.tickets = itertools.count() if self.has("iterator") else None
        self.carried, self.declared = 0.0, self.register("declared", torch.zeros(()))
        self.criterion = Criterion() if "criterion" in str(menu["held"]) else None
        if menu["held"] == "registered criterion":
            self.register("criterion", self.criterion)

    def has(self, feature):
        return feature in (*self.menu["declared"], *self.menu["undeclared"], self.menu["unsavable"])

    def scale(self, *places):
        return HOMES[self.menu["home"]][1](self.kept) if self.menu["acts"] in places else 1.0

    def noise(self, method):
        if method not in self.menu["draws"]:
            return 0.0
        return 0.01 * (random.random() + np.random.rand() + torch.rand(()).item())

    def build_model(self):
        model = Model(self.menu).to(torch.bfloat16 if self.menu["half"] else None)
        if self.menu["held"] == "reference":
            self.reference = copy.deepcopy(model.second).requires_grad_(False).to(self.device)
        if self.menu["moved"] == "merged queue":
            self.register("queue", model.queue, merge=Queue.merge)
        return model

    def parameters(self, model):
        return [*model.parameters(), *(self.criterion.parameters() if self.criterion else ())]

    def build_optimizer(self, model):
        if self.menu["optimizer"] is None:
            return super().build_optimizer(model)
        parameters = [p for p in self.parameters(model) if p is not model.gain]
        return OPTIMIZERS[self.menu["optimizer"]](parameters)

    def train_data(self):
        self.examples = Examples(40, self.menu["noisy"], int(os.environ.get("EDITED_EXAMPLE", 0)))
        if sampler := SAMPLERS.get(self.menu["batches"]):
            return torch_data.DataLoader(self.examples, 9, sampler=sampler(40))
        return self.examples

    def eval_data(self, split):
        return Examples(7, self.menu["noisy"])

    def batches(self, data, epoch):
        match self.menu["batches"]:
            case "by_step":
                return order.shuffled(len(data), 10 + self.step % 3, 0, epoch)
            case "by_state":
                return (
                    torch.arange(len(data))
                    .roll(int(100 * self.level) + self.seen["rows"])
                    .split(12)
                )
            case "drawn":
                return torch.randperm(len(data)).split(14)
        return super().batches(data, epoch)

    def collate(self, examples):
        x, y = super().collate(examples)
        level = self.level if self.has("loaded_level") else 1
        return x * level * self.scale("collate") + self.noise("collate"), y

    def loss(self, model, batch):
        if self.has("count"):
            self.seen["rows"] += len(batch[0])
        x = batch[0] * self.level + self.noise("loss") + (self.hidden() if model.training else 0)
        x = x + self.carried + self.declared
        error = model(x) / self.temperature - batch[1]
        if self.menu["held"] == "reference":
            error = error + 0.1 * self.reference(x)[:, :1]
        if self.menu["carried"] == "derivative":
            point = x.detach().requires_grad_()
            error = error + torch.autograd.grad(model.out(point).sum(), point, create_graph=True)[0]
        elif self.menu["carried"] == "in an attribute" and not model.training:
            self.carried = x.mean().item() / 2
        elif self.menu["carried"] == "registered" and not model.training:
            self.declared += 0.1
        if self.has("teacher") and model.training:
            error = error + 0.1 * self.teacher(x).detach()[:, :1]
        scale = self.scale("loss", "late") if self.step >= 4 else self.scale("loss")
        mean = self.criterion(error) if self.criterion else error.square().mean()
        return scale * mean * (1 + self.seen["rows"] / 1000)

    def hidden(self):
        """State that the loss both changes and reads."""
        self.calls += self.has("calls")
        if self.has("global"):
            CALLS["loss"] += 1
        drawn = self.generator.random() if self.has("generator") else 0
        ticket = next(self.tickets) if self.has("iterator") else 0
        if self.has("cached value") or self.has("cached draw"):
            drawn += remembered(self.step // 3, draws=self.has("cached draw")).item()
        return 0.01 * (self.calls + CALLS["loss"] + drawn + ticket)

    def update(self, model, optimizer):
        if "update" in self.menu["draws"]:
            model.out.bias.data += self.noise("update")
        optimizer.step()
        is_own = self.menu["optimizer"] in TAKE_A_GROUP and not self.menu["scheduler"]
        is_constant = self.config.schedule.name == "constant"
        if self.has("group") and is_own and is_constant and self.step == 2:
            optimizer.add_param_group({"params": [model.gain.requires_grad_()]})

    def score(self, outputs):
        loss = super().score(outputs)["loss"]
        return {"loss": loss * self.scale("validation") + self.noise("score")}

    def derived_metrics(self, metrics):
        return {"noise": self.noise("derived_metrics")}

    def on_epoch_start(self, model):
        self.level += self.noise("on_epoch_start")
        if self.has("teacher"):
            self.teacher = copy.deepcopy(model.second)

    def on_step_end(self, model, metrics):
        self.level += self.noise("on_step_end")
        if self.has("level") or self.has("loaded_level"):
            self.level *= 0.98
        if self.has("thaw") and self.step == 3:
            model.first.bias.requires_grad_(True)
        if self.has("dropout"):
            model.dropout.p = min(0.5, model.dropout.p + 0.05)
        if self.has("history"):
            self.history.append(metrics["loss"])
        if self.has("replay_buffer"):
            self.buffer.extend((self.step, random.random()) for _ in range(400))
            self.level += 0.01 * random.choice(self.buffer)[1]
        if self.has("array"):
            self.losses.append(metrics["loss"])
        if self.has("sobol"):
            self.level += 0.01 * self.sobol.draw().item()
        if self.has("data_noise"):
            self.examples.shift += 0.01
        if self.has("prune") and self.step in (2, 5):
            prune.l1_unstructured(model.out, "weight", 1)
        if self.has("mode") and self.step == 3:
            model.is_settled = True
            model.norm.eval()
        if "settles" in self.menu["modes"] and self.step == 5:
            model.dropout.eval()

    def on_epoch_end(self, model, metrics):
        self.level += self.noise("on_epoch_end")
        if "looks" in self.menu["modes"]:
            self.look_at(model)
        self.level *= self.scale("on_epoch_end")
        if self.has("buffer"):
            model.offset += 0.1 * metrics["loss"]
        if self.has("temperature"):
            self.temperature *= 1.1
        if self.has("timer"):
            print(time.time() - self.began)
        if self.losses:
            self.level *= 1 + max(self.losses) / 1000
        if self.history:
            self.level *= 1 + min(self.history) / 100
            self.history.clear()

    def look_at(self, model):
        model.eval()  # and a `Trainer` puts the modes back


class Generated(Methods, Trainer):
    pass


class WithSchedule(Generated):
    def build_scheduler(self, optimizer, steps):
        return SCHEDULES[self.menu["scheduler"]](optimizer, steps)


SOURCE = """
from generated import {base}

class Program({base}):
    def loss(self, model, batch):
        {line}
        return super().loss(model, batch) * (1 + self.step / 50)
"""
LINES = {"print": "print('at', self.step)", "source": "batch[1][0] += self.step > 3"}


def trainer_of(menu, edit=None, **settings):
    """The program, from a file as a user's would be, with at most one thing edited."""
    base = "WithSchedule" if menu["scheduler"] else "Generated"
    Path("program.py").write_text(SOURCE.format(base=base, line=LINES.get(edit, "")))
    os.environ["EDITED_EXAMPLE"] = str(37 if edit == "example" else 0)
    spec = importlib.util.spec_from_file_location("program", Path("program.py").absolute())
    sys.modules["program"] = module = importlib.util.module_from_spec(spec)
    exec(compile(Path("program.py").read_text(), spec.origin, "exec"), vars(module))
    return module.Program(menu, 0.5 if edit == "setting" else 1.0, **settings)
