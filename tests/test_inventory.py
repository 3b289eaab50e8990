"""What the inventory takes for the same program, what for another, and what that costs."""

import array
import collections
import datetime
import decimal
import itertools
import os
import runpy
import sqlite3
import subprocess
import sys
import textwrap
import time
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Toy, manifest_of

from reprotrain.program.values import content_digest

SOURCE = """
import logging
import torch
from toys import Toy

LIMIT = 3
logger = logging.getLogger("mine")

def helper(x):
    return x * 2

def unused(x):
    return x

class Mine(Toy):
    def loss(self, model, batch):
        out = helper(super().loss(model, batch))
        hits = (out > LIMIT).sum()
        self.log("hits", hits)
        return out.mean()

    def predict(self, model, inputs):
        return inputs
"""


def inventory_of(source):
    number = len(os.listdir())
    Path(f"mine{number}.py").write_text(source)
    runpy.run_path(f"mine{number}.py", run_name="__main__")["Mine"](f"{number}", epochs=1).fit()
    return manifest_of(str(number))["inventory"]


def added(*lines):
    return "        return out", textwrap.indent("\n".join([*lines, "return out"]), " " * 8)


def hook(line):
    return "    def predict", f"    def on_epoch_end(self, m, x):\n        {line}\n    def predict"


@pytest.mark.parametrize(
    "edit",
    [
        added("# a comment", "'a docstring'", "pass"),
        added("print(f'{self.step}: {out.item():.2f}', out.max().item())"),
        added("logger.info('%s', out)"),
        added("if self.step % 10 == 0:", "    print(out)"),
        hook("print(x)"),
        ("out =", "out: torch.Tensor ="),
        ("hits =", "hits   =  "),
        ("return inputs", "return []"),
        ("return x\n", "return -x\n"),
    ],
    ids=lambda edit: edit[1].strip()[:30],
)
def test_an_edit_on_the_closed_list_leaves_the_program_the_same(edit):
    assert edit[0] in SOURCE
    assert inventory_of(SOURCE.replace(*edit)) == inventory_of(SOURCE)


@pytest.mark.parametrize(
    ("edit", "row"),
    [
        (added("print(torch.rand(1))"), "the code of Mine.loss"),
        (added("print(model(batch[0]))"), "the code of Mine.loss"),
        (added("print(out := out * 2)"), "the code of Mine.loss"),
        (added("if out.isnan():", "    print(out)", "    return 0"), "the code of Mine.loss"),
        (added("out.add_(1)"), "the code of Mine.loss"),
        (hook("m.zero_grad()"), "the code of Mine.on_epoch_end"),
        (("x * 2", "x * 3"), "the code of helper"),
        (("LIMIT = 3", "LIMIT = 4"), "LIMIT"),
    ],
    ids=str,
)
def test_any_other_edit_changes_the_row_that_it_is_in(edit, row):
    assert inventory_of(SOURCE.replace(*edit))[row] != inventory_of(SOURCE).get(row)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def cycle(value):
    ring = {"value": value}
    ring["self"] = ring
    return ring


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        bytearray,
        cycle,
        datetime.date.fromordinal,
        decimal.Decimal,
        itertools.count,
        np.random.default_rng,
        lambda n: torch.Generator().manual_seed(n),
        lambda n: array.array("d", [n]),
        lambda n: collections.deque([0] * 5000 + [n]),
        lambda n: [{"row": n * (row == 2999)} for row in range(3000)],
        lambda n: {"a", "b", str(n)},
        lambda n: nested(n, 5000),
    ],
)
def test_any_object_is_known_by_its_content_at_any_size_and_depth(make):
    assert content_digest(make(1)) == content_digest(make(1)) != content_digest(make(2))


def test_a_digest_does_not_follow_the_hash_seed():
    code = (
        "from reprotrain.program.values import content_digest as d;"
        "print(d([{'a', 'b', 'c'}, [{str(n), 'x'} for n in range(300)]]))"
    )
    commands = (
        subprocess.Popen([sys.executable, "-c", code], env=os.environ | seed, stdout=-1)
        for seed in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    )
    first, second = (each.communicate()[0] for each in list(commands))
    assert first == second != b""


def test_what_cannot_be_read_is_never_equal_until_it_is_ignored(capsys):
    class Querying(Toy):
        def __init__(self, factor, ignores=False):
            super().__init__(epochs=1)
            self.database = sqlite3.connect(":memory:")
            self.database.execute(f"create view factor as select {factor}")
            if ignores:
                self.ignore("database")

        def loss(self, model, batch):
            (factor,) = self.database.execute("select * from factor").fetchone()
            return factor * super().loss(model, batch)

    first = Querying(1).fit()
    with pytest.raises(Exception, match="parts from it at step 1"):
        Querying(2).fit()
    capsys.readouterr()
    assert Querying(1, ignores=True).fit() == first and "again" not in capsys.readouterr().err


class Costly:
    """Stands for a million rows: it takes a tenth of a second to read, and counts its readings."""

    readings = 0

    def __reduce__(self):
        Costly.readings += 1
        began = time.thread_time()
        while time.thread_time() - began < 0.1:
            pass
        return Costly, ()


def test_a_large_value_that_never_changes_is_not_read_at_every_save(capsys):
    class Holding(Toy):
        def __init__(self):
            super().__init__(epochs=10, checkpoint_every=1)
            self.ignore("Costly.readings")
            self.rows = [Costly(), nested, *range(2000)]

    Holding().fit()
    assert "warning" not in capsys.readouterr().err  # nor is the code within it missed
    assert 0 < Costly.readings < 10  # of 40 saves


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_is_known_by_its_code():
    def scripted(factor):
        Path(f"times{factor}.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        return content_digest(torch.jit.script(runpy.run_path(f"times{factor}.py")["scale"]))

    assert scripted(2) == scripted(2) != scripted(3)


def test_training_may_name_a_typed_dict():
    class Batch(typing.TypedDict):
        x: torch.Tensor

    class Typed(Toy):
        def loss(self, model, batch):
            return model(Batch(x=batch[0])["x"]).mean()

    assert Typed().fit()["exact"]


def test_a_numpy_archive_is_known_by_its_content():
    def archive(name, number):
        np.savez(name, x=np.full(3, number))
        return content_digest(np.load(name))

    assert archive("a.npz", 1) == archive("b.npz", 1) != archive("c.npz", 2)


def test_the_methods_of_a_trainers_mixin_are_part_of_the_program():
    def result_with(loss):
        mixin = type("Losses", (), {"loss": loss})
        return type("Mine", (mixin, Toy), {})(None).fit()

    mean = result_with(lambda self, model, batch: model(batch[0]).mean())
    assert result_with(lambda self, model, batch: model(batch[0]).std()) != mean
