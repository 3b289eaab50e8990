"""A user's script on the disk, for tests that edit or delete it."""

import runpy
import sys
from pathlib import Path

from processes import Child

MAIN = """
import json
import sys
from pathlib import Path

import torch
from torch import nn

from helpers.sizes import WIDTH
from reprotrain import Trainer


class Mine(Trainer):
    def build_model(self):
        return nn.Sequential(nn.Linear(2, WIDTH), nn.Tanh(), nn.Dropout(0.2), nn.Linear(WIDTH, 1))

    def train_data(self):
        return torch.tensor(json.loads(Path(__file__).with_name("points.json").read_text()))

    def eval_data(self, split):
        return torch.randn(5, 2)

    def batches(self, data, epoch):
        return [range(at, at + 4) for at in range(0, len(data), 4)]

    def loss(self, model, batch):
        return (model(batch) - batch.prod(1, keepdim=True)).square().mean()


if __name__ == "__main__":
    Mine(**{"run_dir": "run", "epochs": 3, "lr": 0.02} | json.loads(sys.argv[1])).fit()
"""


def write_script():
    Path("helpers").mkdir()
    Path("helpers/sizes.py").write_text("WIDTH = 8\n")
    Path("mine.py").write_text(MAIN)
    Path("points.json").write_text(str([[n / 10, 1 - n / 7] for n in range(16)]))


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def run_as_main(script, *arguments):
    sys.dont_write_bytecode = True
    sys.argv[:] = script, *arguments
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")


def run_script(settings="{}"):
    return Child(run_as_main, "mine.py", settings).wait()
