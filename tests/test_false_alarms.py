"""A long run resumes with no flag and no replay, whatever ordinary things its trainer holds."""

import signal
import textwrap
from pathlib import Path

import pytest
from processes import Child, cli
from scripts import run_as_main
from tiny_models import save_model
from tiny_recipes import RECIPES, tiny
from toys import as_if_long, fit_until, outcome

from reprotrain.cli.compose import compose

SCRIPT = """
import functools, logging, os, sys, time
import torch
from toys import Toy, fit_until

{imports}

class Mine(Toy):
    def __init__(self, run_dir):
        super().__init__(run_dir, checkpoint_every=2)
{made}

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        {added}
        return loss

    def on_step_end(self, model, metrics):
{used}
{methods}

run_dir, how = sys.argv[1:]
fit_until(Mine(run_dir), 7) if how == "killed" else Mine(run_dir).fit()
"""
NUDGE = "model[0].bias.data += 0.001 * "
ROWS = '{"x": [[n / 9] * 4 for n in range(22)], "y": [[n / 5] for n in range(22)]}'
TABLE_DATA = """
    def train_data(self):
        return self.table

    def collate(self, rows):
        if isinstance(rows[0], tuple):
            return super().collate(rows)
        return [torch.tensor([row[name] for row in rows]) for name in "xy"]
"""
# What is imported; made in the constructor; done at each step; and further methods.
HELD = {
    "timer": (
        "",
        "self.began = self.last = time.time()",
        "print(time.time() - self.began, time.time() - self.last); self.last = time.time()",
    ),
    "progress bar": (
        "from tqdm import tqdm",
        "self.bar = tqdm(total=12)",
        "self.bar.update(); self.bar.set_postfix(loss=metrics['loss'])",
    ),
    "SummaryWriter": (
        "from torch.utils.tensorboard import SummaryWriter",
        "self.writer = SummaryWriter()",
        "self.writer.add_scalar('loss', metrics['loss'], self.step)",
    ),
    "open log": (
        "",
        "self.file, self.logger = open('log.txt', 'a'), logging.getLogger('mine')",
        "self.file.write(f'{self.step}\\n'); self.file.flush(); self.logger.info('a step')",
    ),
    "fast tokenizer": (
        "from transformers import AutoTokenizer",
        "self.tokenizer = AutoTokenizer.from_pretrained('bert')",
        "ids = self.tokenizer(['the cat', 'a'], padding=True, truncation=True, max_length=self.step"
        f" + 3).input_ids\n{NUDGE}len(ids[0])",
    ),
    "datasets table": (
        "import datasets",
        f"self.table = datasets.Dataset.from_dict({ROWS}).map(lambda row: row).shuffle(seed=1)",
        "pass",
        TABLE_DATA,
    ),
    "datasets stream": (
        "import datasets",
        f"self.table = datasets.Dataset.from_dict({ROWS}).to_iterable_dataset(2).map(dict)",
        "pass",
        TABLE_DATA,
    ),
    "gymnasium environment": (
        "import gymnasium",
        "self.env = gymnasium.make('CartPole-v1'); self.env.reset(seed=1)",
        "seen, _, ended, *_ = self.env.step(self.step % 2)\nif ended: self.env.reset()\n"
        f"{NUDGE}float(seen[0])",
    ),
    "cached function": (
        "@functools.lru_cache\ndef table(n):\n    return torch.arange(8.0) * n",
        "pass",
        f"{NUDGE}table(self.step % 3) * self.scale",
        "\n    @functools.cached_property\n    def scale(self):\n        return torch.ones(8)",
    ),
}


def write_script(imports, made, used, methods="", added=""):
    made, used = (textwrap.indent(lines, " " * 8) for lines in (made, used))
    Path("mine.py").write_text(SCRIPT.format(**locals()))


def start(*arguments):
    return Child(run_as_main, "mine.py", *arguments).wait()


def resumes_without_a_replay(held, make_long):
    write_script(*held)
    first = start("run", "killed")
    assert first.code == -signal.SIGKILL and "warning" not in first.err, first.err
    make_long()
    write_script(*held, added="print('step', self.step, loss.item())")
    second = start("run", "to the end").ok()
    steps = [line.split()[1] for line in second.out.splitlines() if line.startswith("step ")]
    assert steps[0] == "6" and "warning" not in second.err, second.err
    start("reference", "to the end").ok()
    assert outcome("run") == outcome("reference")


@pytest.mark.parametrize("name", HELD)
def test_it_resumes_although_it_holds_this_and_a_print_was_added(name):
    if "tokenizer" in name:
        save_model(Path("bert"), "bert")
    resumes_without_a_replay(HELD[name], as_if_long)


def test_so_does_a_run_that_has_really_taken_a_minute():
    imports, made, used = HELD["timer"]
    pause = "if run_dir == 'run' and self.step == 1: time.sleep(61)"
    resumes_without_a_replay((imports, made, f"{used}\n{pause}"), lambda: None)


@pytest.mark.parametrize("recipe", RECIPES)
def test_so_does_each_recipe(recipe):
    command = [*tiny(recipe), "run.dir=run", "run.procs=1", "checkpoint.every_steps=1"]
    assert Child(lambda: fit_until(compose(command).trainer(), 3)).wait().code == -signal.SIGKILL
    as_if_long()
    said = cli(*command).ok().err
    assert "Resuming from step 2" in said and "replay" not in said and "again" not in said


def test_a_dashboards_settings_count_if_training_reads_them():
    def held(rate, used):
        return "import wandb", f"self.board = wandb.init(config={{'rate': {rate}}})", used

    for used, counts in (
        ("self.board.log({'a': 1})", False),
        (NUDGE + "self.board.config.rate", True),
    ):
        write_script(*held(1, used))
        start(f"run-{counts}", "to the end").ok()
        as_if_long()
        write_script(*held(2, used))
        again = start(f"run-{counts}", "to the end")
        assert (again.code != 0) == ("self.board.config" in again.err) == counts, again.err
