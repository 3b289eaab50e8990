"""Generated programs, disturbed. Whatever came before, each must end with a fresh run's bits.

Only one whose folder holds the run of an edited program may be refused. Half of the runs say that
they have taken an hour, so that they are not trained again unasked.

`make generated` runs 2,000 of them.
"""

import collections
import contextlib
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from generated import draw_menu, draw_settings, trainer_of
from processes import Child
from toys import as_if_long, fit_until, outcome, result_of, sliced_outcome

from reprotrain import ReprotrainError, load
from reprotrain.run.refusals import AnotherRun, ProgramDiffers
from reprotrain.storage.files import finite

CASES = int(os.environ.get("GENERATED_CASES", 30))
BLOCK = max(15, CASES // 40)  # the cases in one test
BLOCKS = [
    *((first, BLOCK, "cpu") for first in range(0, CASES, BLOCK)),
    # Each process takes seconds to start a GPU, so these are in smaller blocks.
    *(pytest.param(first, 3, "cuda", marks=pytest.mark.gpu) for first in range(0, CASES, 3)),
]
EDITS = "setting", "setting", "source", "example", "print"
REFUSED = 40  # an exit code


def draw_place(rng, device):
    return {
        "procs": rng.randint(1, 3 if device == "cpu" else 1),
        "workers": rng.choice([0, 0, 1]),
        "checkpoint_every": rng.choice([None, 1, 2]),
        "log_every": rng.choice([None, 1]),
    }


def draw_case(number, device):
    """Each on its own. Hypothesis would vary the last case, and so cover less of the menu."""
    rng = random.Random(number)
    starts = [
        (
            rng.choice(["kill", "kill", "signal", "trial"]),
            rng.choice(EDITS) if rng.random() < 0.4 else None,
            rng.randint(1, 13),
            draw_place(rng, device),
        )
        for _ in range(rng.randint(1, 2))
    ]
    menu, own = draw_menu(rng, device), draw_settings(rng)
    if (
        menu["moved"] == "queue" and own["shards"] > 1
    ):  # which is refused, as the oracle's test shows
        menu["moved"] = "merged queue"
    return menu, own, starts, draw_place(rng, device), rng.random() < 0.5


def start(menu, own, how, edit, step, place):
    """One start of the program. One that is to be killed at a step that it never makes finishes."""
    own = own | place | {"procs": min(place["procs"], own["shards"])}
    if how == "trial" and own["run_dir"] is None:
        own["max_steps"] = step
    trainer = trainer_of(menu, edit, **own)
    try:
        if how in ("kill", "signal"):
            fit_until(trainer, step, signal.SIGTERM if how == "signal" else signal.SIGKILL)
        else:
            last = list(trainer)[-1]
            Path("folder").write_text(str(last.checkpoint.parents[1]))
    except (AnotherRun, ProgramDiffers) as refusal:
        print(refusal, file=sys.stderr)
        return REFUSED


def ends_as_a_fresh_run(menu, own, starts, last_place, is_long):
    """True, or False if it was refused."""
    for each in [*starts, ("finish", None, None, last_place)]:
        child = Child(start, menu, own, *each).wait()
        assert child.code in (0, REFUSED, -signal.SIGKILL, 128 + signal.SIGTERM), child.err
        if is_long:
            as_if_long()
    if child.code == REFUSED:
        assert {edit for _, edit, _, _ in starts} - {None, "print"}, child.err
        return False
    Child(lambda: trainer_of(menu, **own | {"run_dir": "fresh"}).fit()).ok()
    assert outcome(Path("folder").read_text()) == outcome("fresh"), child.err
    return True


@pytest.mark.parametrize(("first", "size", "device"), BLOCKS)
def test_a_generated_program_gives_a_fresh_runs_bits_or_is_refused_after_an_edit(
    first, size, device
):
    outcomes, failures = collections.Counter(), []
    for number in range(first, min(first + size, CASES)):
        case = draw_case(number, device)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                outcomes["fresh" if ends_as_a_fresh_run(*case) else "refused"] += 1
            except AssertionError as error:
                failures.append(f"Case {number}: {case}\n{error}")
    print(dict(outcomes))
    assert not failures, "\n\n".join(failures)


def start_sliced(*arguments):
    try:
        return start(*arguments)
    except ReprotrainError as refusal:
        print(refusal, file=sys.stderr)
        return REFUSED


def ends_as_a_plain_run(number, menu, own, starts, last_place, is_long):
    """True, or False if it was refused. Most starts are sliced, on two to four processes."""
    rng = random.Random(number)
    own = own | {"run_dir": "run", "shards": rng.choice([2, 3, 4, 5, 7])}
    menu["moved"] = "merged queue" if menu["moved"] == "queue" else menu["moved"]
    for how, _, step, place in [*starts, ("finish", None, None, last_place)]:
        if rng.random() < 0.8 or how == "finish":
            place = place | {"fsdp": True, "procs": rng.randint(2, 4)}
        child = Child(start_sliced, menu, own, how, None, step, place).wait()
        if child.code == REFUSED:
            assert menu["moved"] == "momentum" and "changes slow.weight" in child.err, child.err
            return False
        assert child.code in (0, -signal.SIGKILL, 128 + signal.SIGTERM), child.err
        if is_long:
            as_if_long()
    Child(fit, menu, own | {"run_dir": "fresh"}).ok()
    assert sliced_outcome("run") == sliced_outcome("fresh"), child.err
    return True


@pytest.mark.parametrize(("first", "size", "device"), BLOCKS[: len(range(0, CASES, BLOCK))])
def test_a_generated_program_in_slices_gives_the_plain_bits_or_is_refused_by_name(
    first, size, device
):
    outcomes, failures = collections.Counter(), []
    for number in range(first, min(first + size, CASES), 3):  # each takes three times as long
        case = draw_case(number, device)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                outcomes["plain" if ends_as_a_plain_run(number, *case) else "refused"] += 1
            except AssertionError as error:
                failures.append(f"Case {number}: {case}\n{error}")
    print(dict(outcomes))
    assert not failures, "\n\n".join(failures)


def fit(menu, own):
    trainer_of(menu, **own).fit()


def look_back_while_training(menu, own):
    trainer, epochs = trainer_of(menu, **own), []
    for epoch in trainer:
        epochs.append(epoch)
        for each in (epochs[0], epoch):
            each.model()
    trainer.fit()


def check_loaded_scores(menu, own):
    if recorded := result_of("fresh")["metrics"]["test"]:
        trained = load("fresh", factory=lambda: trainer_of(menu, **own))
        assert finite(trained.evaluate("test")) == recorded


@pytest.mark.parametrize(("first", "size", "device"), BLOCKS)
def test_a_generated_programs_past_states_are_its_own_and_looking_changes_nothing(
    first, size, device
):
    failures = []
    for number in range(first, min(first + size, CASES)):
        menu, own, *_ = draw_case(number, device)
        own["keep_checkpoints"] = None
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                Child(look_back_while_training, menu, own | {"run_dir": "looked"}).ok()
                Child(fit, menu, own | {"run_dir": "fresh"}).ok()
                assert outcome("looked") == outcome("fresh")
                Child(check_loaded_scores, menu, own).ok()
            except AssertionError as error:
                failures.append(f"Case {number}: {menu}, {own}\n{error}")
    assert not failures, "\n\n".join(failures)
