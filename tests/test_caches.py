"""What `functools.cache` remembers is part of the program and of the state."""

import functools
import signal
from pathlib import Path

import pytest
from processes import Child
from scripts import run_as_main
from toys import as_if_long, outcome

from reprotrain.program.caches import Call, remembered

SCRIPT = """
import dataclasses, enum, functools, os, sys
import numpy as np
import torch
import reprotrain
from toys import Noisy, Toy, fit_until

{functions}

class Mine(Toy):
    def build_model(self):
        {built}
        return super().build_model()

    def loss(self, model, batch):
        print("step", self.step)
        return {factor} * super().loss(model, batch)

def start(run_dir, how="", **settings):
    trainer = Mine(run_dir, checkpoint_every=2, shards=2, **settings)
    fit_until(trainer, 6, 15) if how == "killed" else trainer.fit()

if __name__ == "__main__":
    exec(sys.argv[1])
"""


def write_script(functions, factor, built="pass"):
    Path("mine.py").write_text(SCRIPT.format(**locals()))


def run(statement):
    return Child(run_as_main, "mine.py", statement).wait()


def first_step_after_a_kill(settings=""):
    """The signal leaves no journal lines after the checkpoint, which would show a difference."""
    assert run(f"start('run', 'killed', {settings})").code == 128 + signal.SIGTERM
    as_if_long()
    resumed = run(f"start('run', {settings})").ok()
    run(f"start('reference', {settings})").ok()
    assert outcome("run") == outcome("reference")
    return int(resumed.out.split()[1])


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 9])
def test_a_cache_is_read_without_being_used(maxsize, typed):
    function = functools.lru_cache(maxsize, typed)(lambda *args, **keywords: [args, keywords])
    assert remembered(function) == {}
    arguments = [(), (1,), ("a",), ((1, 2),), (2.5, None)]
    calls = [Call(each, ()) for each in arguments] + [Call((3,), (("b", 4), ("a", 5)))]
    answers = {call: call.on(function) for call in calls}
    assert remembered(function) == answers and function.cache_info().hits == 0


# The functions, the factor of the loss, and what `build_model` does.
DRAWS = "@functools.cache\ndef scale(n): return torch.rand(())", "scale(self.step // 5)"
GENERATOR = "@functools.cache\ndef dice(): return np.random.default_rng(0)", "dice().random()"
STATEFUL = {
    "it draws": DRAWS,
    "its answer changes": GENERATOR,
    "its early answer changes": (*GENERATOR, "dice()"),
    "it reads the weights": (
        "@functools.lru_cache\ndef anchor(model): return model[0].weight.detach().abs().sum()",
        "anchor(model)",
    ),
    "it draws early, and again later": (*DRAWS, "scale(0)"),
    "it is cleared at each epoch": (
        "@functools.cache\ndef scale(): return torch.rand(())\n"
        "Toy.on_epoch_start = lambda self, model: scale.cache_clear()",
        "scale()",
        "scale()",
    ),
    "an early draw is pushed out": (
        "@functools.lru_cache(1)\ndef scale(n): return torch.rand(())",
        "scale(self.step // 3 % 2)",
        "scale(0)",
    ),
    "it draws for another": (
        DRAWS[0] + "\n@functools.cache\ndef twice(): return 2 * scale(0)",
        "twice()",
    ),
}
REPEATABLE = {
    "devices, types and keywords": (
        "@functools.lru_cache(2)\ndef mask(n, device, dtype): return torch.ones(n, dtype=dtype)",
        "mask(self.step % 3 + 1, self.device, dtype=torch.float32).sum()",
    ),
    "the trainer and an enum": (
        "class Mode(enum.Enum):\n    LOW = 2\n"
        "@functools.cache\ndef scale(trainer, mode): return mode.value / len(trainer.unit)",
        "scale(self, Mode.LOW)",
    ),
    "a module that is initialized, and then overwritten": (
        "@functools.cache\ndef teacher():\n    layer = torch.nn.Linear(1, 1, bias=False)\n"
        "    torch.nn.init.ones_(layer.weight)\n    return layer.requires_grad_(False)",
        "teacher().weight.sum()",
    ),
    "a class, and a dataclass with a device in a tuple": (
        "@dataclasses.dataclass(frozen=True)\nclass Spec:\n    place: tuple\n"
        "@functools.cache\ndef scale(cls, spec): return spec.place[0]",
        "scale(type(self), Spec((2, self.device)))",
    ),
    "an archive": (
        "os.path.exists('a.npz') or np.savez('a.npz', x=2)\n"
        "@functools.cache\ndef archive(): return np.load('a.npz')\n"
        "@functools.cache\ndef scale(): return int(archive()['x'])",
        "scale()",
        "scale()",
    ),
    "a slice of a parameter": (
        "@functools.lru_cache\ndef first(model, n): return model[0].bias[:n]",
        "(1 + first(model, np.int64(2)).sum().abs())",
    ),
    "a draw as the model is built": (DRAWS[0], "scale(0)", "scale(0)"),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_answers_that_a_call_does_not_give_again_are_brought_back_by_a_replay(name):
    write_script(*STATEFUL[name])
    assert first_step_after_a_kill() < 6


@pytest.mark.parametrize("name", REPEATABLE)
def test_others_need_no_replay(name):
    write_script(*REPEATABLE[name])
    assert first_step_after_a_kill() == 6


def test_nor_does_one_that_was_computed_in_half_precision():
    write_script("@functools.cache\ndef gram(): return torch.eye(2) @ torch.eye(2)", "gram().sum()")
    assert first_step_after_a_kill("precision='bf16'") == 6


@pytest.mark.parametrize(
    ("program", "is_spread"),
    [(DRAWS, False), (GENERATOR, False), (REPEATABLE["devices, types and keywords"], True)],
)
def test_processes_share_the_work_only_if_each_would_get_the_same_answers(program, is_spread):
    write_script(*program)
    said = run("start('one')").ok(), run("start('two', procs=2)").ok()
    assert outcome("one") == outcome("two")
    assert ("one process" not in said[1].err) == is_spread


def test_workers_do_not_fill_caches_of_their_own_with_random_examples():
    write_script("Noisy.__getitem__ = functools.cache(Noisy.__getitem__)", "1")
    run("start('alone')").ok()
    assert "without workers" in run("start('with', workers=1)").ok().err
    assert outcome("alone") == outcome("with")


READS = "@functools.cache\ndef scale(name): return float(open(name + '.' + 'txt').read())"
BOTH = "scale('scale') * drawn()"


def test_a_file_that_was_read_before_training_counts_by_the_answer():
    write_script(READS + "\nscale('scale')", "scale('scale')")
    Path("scale.txt").write_text("1")
    Path("other.txt").write_text("1")
    run("start('run')").ok()
    as_if_long()
    assert run("scale('other'); start('run')").ok().out == ""
    Path("scale.txt").write_text("2")
    assert "the cache of scale" in run("scale('other'); start('run')").err


def test_a_run_gets_nothing_from_an_earlier_one_of_its_process():
    write_script(f"{READS}\n@functools.cache\ndef drawn(): return torch.rand(())", BOTH)
    Path("scale.txt").write_text("1")
    run("start('first'); start('second', seed=1)").ok()
    run("start('alone', seed=1)").ok()
    assert outcome("second") == outcome("alone")
    as_if_long()
    Path("scale.txt").write_text("2")
    assert "the file scale.txt" in run("start('second', seed=1)").err


def test_nor_does_it_lose_what_the_program_has_cached_itself():
    write_script(f"{DRAWS[0]}\ntorch.manual_seed(0); scale(0)", "scale(0)")
    run("Mine.on_finish = lambda *_: scale(1); start('first'); start('second')").ok()
    assert outcome("second") == outcome("first")


def test_a_cached_log_is_opened_once():
    log = "@functools.cache\ndef log(): return open('log.txt', 'w', buffering=1)"
    write_script(log, "log().write('a\\n')")
    said = run("start('first', workers=1); start('second')").ok()
    assert Path("log.txt").read_text() == "a\n" * said.out.count("step") != ""


def test_the_calls_of_other_copies_of_the_model_do_not_count():
    write_script("@functools.lru_cache\ndef mask(model): return torch.ones(())", "mask(model)")
    said = run("start('run', tasks=['a', 'b']); reprotrain.fork('run', 16, run_dir='fork')").ok()
    assert "warning" not in said.err and outcome("fork")[1:] == outcome("run")[1:]


def test_a_fork_gets_its_parents_answers_or_is_refused():
    write_script(*REPEATABLE["a module that is initialized, and then overwritten"])
    run("start('run')").ok()
    run("reprotrain.fork('run', 4, run_dir='fork')").ok()
    assert outcome("fork")[1:] == outcome("run")[1:]
    write_script(*DRAWS)
    refused = run("start('drawn'); reprotrain.fork('drawn', 12)")
    assert "cannot be forked: training changes the cache of scale" in refused.err
