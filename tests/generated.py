"""A trainer that is put together from a menu of what users' programs do."""

import random

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from toys import Noisy

from reprotrain import Trainer, order

DRAWING = (
    "collate loss update score derived_metrics on_epoch_start on_step_end on_epoch_end".split()
)


HOMES = {  # where the program keeps the one setting that may be edited
    "attribute": lambda scale: scale,
    "dict": lambda scale: {"scale": scale},
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.005),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.02),
}
SCHEDULES = {
    "exponential": lambda optimizer, steps: (lr_scheduler.ExponentialLR(optimizer, 0.7), "epoch"),
    "one_cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(
        optimizer, 0.02, total_steps=steps + 5, cycle_momentum=False
    ),
}


def some_of(*options):
    return st.lists(st.sampled_from(options), unique=True, max_size=3).map(sorted)


MENUS = st.fixed_dictionaries(
    {
        "home": st.sampled_from(list(HOMES)),
        "layers": some_of("dropout", "batch_norm", "tied", "frozen"),
        "draws": some_of(*DRAWING),
        "changes": some_of("level", "buffer", "thaw", "count"),
        "optimizer": st.sampled_from([None, *OPTIMIZERS]),
        "scheduler": st.sampled_from([None, None, *SCHEDULES]),
        "batches": st.sampled_from([None, "by_step", "by_state", "drawn"]),
    }
)
SETTINGS = st.fixed_dictionaries(
    {
        "epochs": st.integers(2, 3),
        "shards": st.integers(1, 3),
        "steps_per_epoch": st.sampled_from([None, 2, 5]),
        "tasks": st.sampled_from([["main"], ["main"], ["a", "b"]]),
        "ewc_lambda": st.sampled_from([0.0, 0.0, 1.0]),
        "clip_norm": st.sampled_from([None, 0.5]),
        "schedule.name": st.sampled_from(["constant", "cosine", "plateau"]),
        "validation.every_steps": st.sampled_from([None, 2]),
        "validation.patience": st.sampled_from([None, None, 2]),
        "keep_checkpoints": st.sampled_from([None, 1]),
    }
)


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.norm = nn.BatchNorm1d(2) if "batch_norm" in layers else nn.Identity()
        self.dropout = nn.Dropout(0.2 if "dropout" in layers else 0.0)
        self.register_buffer("offset", torch.zeros(()), persistent=False)
        if "tied" in layers:
            self.second.weight = self.first.weight
        self.first.bias.requires_grad_("frozen" not in layers)

    def forward(self, x):
        x = self.norm(self.first(x).view(-1, 2, 2)).flatten(1).tanh()
        return self.out(self.dropout(self.second(x))) + self.offset


def add_counts(start, states):
    return {"rows": start["rows"] + sum(state["rows"] - start["rows"] for state in states)}


class Generated(Trainer):
    def __init__(self, menu, scale, **settings):
        super().__init__(batch_size=6, lr=0.02, device="cpu", quiet=True, **settings)
        self.menu, self.kept = menu, HOMES[menu["home"]](scale)
        self.level = self.register("level", torch.ones(()))
        self.seen = self.register("seen", {"rows": 0}, merge=add_counts)

    def scale(self):
        return self.kept["scale"] if isinstance(self.kept, dict) else self.kept

    def noise(self, method):
        if method not in self.menu["draws"]:
            return 0.0
        return 0.01 * (random.random() + np.random.rand() + torch.rand(()).item())

    def build_model(self):
        return Model(self.menu["layers"])

    def build_optimizer(self, model):
        if self.menu["optimizer"] is None:
            return super().build_optimizer(model)
        return OPTIMIZERS[self.menu["optimizer"]](model.parameters())

    def train_data(self):
        return Noisy(20)

    def eval_data(self, split):
        return Noisy(7)

    def batches(self, data, epoch):
        match self.menu["batches"]:
            case "by_step":
                return order.shuffled(len(data), 5 + self.step % 3, 0, epoch)
            case "by_state":
                return (
                    torch.arange(len(data)).roll(int(100 * self.level) + self.seen["rows"]).split(6)
                )
            case "drawn":
                return torch.randperm(len(data)).split(7)
        return super().batches(data, epoch)

    def collate(self, examples):
        x, y = super().collate(examples)
        return x + self.noise("collate"), y

    def loss(self, model, batch):
        if "count" in self.menu["changes"]:
            self.seen["rows"] += len(batch[0])
        error = model(batch[0] * self.level + self.noise("loss")) - batch[1]
        return self.scale() * error.square().mean() * (1 + self.seen["rows"] / 1000)

    def update(self, model, optimizer):
        model.out.bias.grad += self.noise("update")
        optimizer.step()

    def score(self, outputs):
        return {"loss": super().score(outputs)["loss"] + self.noise("score")}

    def derived_metrics(self, metrics):
        return {"noise": self.noise("derived_metrics")}

    def on_epoch_start(self, model):
        self.level += self.noise("on_epoch_start")

    def on_step_end(self, model, metrics):
        self.level += self.noise("on_step_end")
        if "level" in self.menu["changes"]:
            self.level *= 0.98
        if "thaw" in self.menu["changes"] and self.step == 3:
            model.first.bias.requires_grad_(True)

    def on_epoch_end(self, model, metrics):
        self.level += self.noise("on_epoch_end")
        if "buffer" in self.menu["changes"]:
            model.offset += 0.1 * metrics["loss"]


class WithSchedule(Generated):
    def build_scheduler(self, optimizer, steps):
        return SCHEDULES[self.menu["scheduler"]](optimizer, steps)


def trainer_of(menu, scale, **settings):
    return (WithSchedule if menu["scheduler"] else Generated)(menu, scale, **settings)
