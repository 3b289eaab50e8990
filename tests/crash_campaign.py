"""SIGKILL runs at random moments, and compare them with undisturbed ones. See `make crash`."""

import contextlib
import functools
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from processes import cli, start_cli, steps_made, wait_for
from tiny_recipes import RECIPES, tiny
from toys import outcome, sliced_outcome


def _newest(run):
    return max(
        (int(path.name.split("-")[1]) for path in Path(run).glob("checkpoints/step-*")), default=0
    )


def _saving(run):
    return any(Path(run).glob("checkpoints/.*"))


def kill_once(command, run, dice, is_sliced):
    """Start the run, and kill its first process, another, or all. Return when, or None."""
    kept, moment = _newest(run), dice.choice(["at any time", "after a step", "in a save"])
    procs = dice.choice([2, 3, 4] if is_sliced else [1, 1, 2, 3, 4])
    child = start_cli(*command, f"run.dir={run}", f"run.procs={procs}", f"run.fsdp={is_sliced}")
    step = kept + dice.randint(1, 4)
    if moment != "at any time":
        wait_for(
            lambda: (
                child.code is not None
                or (_newest(run) >= step and (moment != "in a save" or _saving(run)))
            )
        )
    time.sleep(
        dice.random() * {"at any time": 1.5, "after a step": 0.05, "in a save": 0.002}[moment]
    )
    with contextlib.suppress(ProcessLookupError, IndexError):
        if child.code is None:
            os.kill(
                dice.choice([child.pid, -child.pid, dice.choice(child.group())]), signal.SIGKILL
            )
    assert child.wait().code in (0, 3, -signal.SIGKILL), child.err
    wait_for(lambda: not child.group())
    assert _newest(run) >= kept, "a committed checkpoint was lost"
    assert "damaged" not in child.err
    return None if child.code == 0 else "in a save" if _saving(run) else "elsewhere"


def campaign(kills, recipes=RECIPES, seed=0, say=lambda text: None, is_sliced=False):
    dice, moments = random.Random(seed), Counter()
    for number, recipe in enumerate(recipes):
        due = kills * (number + 1) // len(recipes)
        command = [*tiny(recipe), f"trainer.epochs={2 + kills // 30}", "checkpoint.every_steps=1"]
        cli(*command, f"run.dir={recipe}").ok()
        for attempt in itertools.count():
            run = f"{recipe}-{attempt}"
            while moments.total() < due and (moment := kill_once(command, run, dice, is_sliced)):
                moments[moment] += 1
            cli(*command, f"run.dir={run}").ok()
            compared = sliced_outcome if is_sliced else outcome
            assert compared(run) == compared(recipe)
            say(
                f"{run}: {steps_made(run)} steps, the undisturbed bits; "
                f"{moments.total()} kills so far"
            )
            if moments.total() >= due:
                break
    return moments


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["REPROTRAIN_CACHE"] = f"{scratch}/cache"
        kills, say = int(sys.argv[1]), functools.partial(print, flush=True)
        print(dict(campaign(kills, say=say, is_sliced=sys.argv[2:] == ["fsdp"])))
