"""Generated programs, disturbed. The right outcomes are a fresh run's bits, and a clear refusal.

`make generated` runs 2,000 of them.
"""

import collections
import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from generated import MENUS, SETTINGS, trainer_of
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from processes import Child
from toys import fit_until, outcome

from reprotrain import ReprotrainError

CASES = int(os.environ.get("GENERATED_CASES", 20))
REFUSED = 9
PLACES = st.fixed_dictionaries(
    {
        "procs": st.integers(1, 3),
        "workers": st.sampled_from([0, 0, 1]),
        "checkpoint_every": st.sampled_from([None, 1, 2]),
        "log_every": st.sampled_from([None, 1]),
    }
)
STARTS = st.tuples(st.sampled_from(["kill", "signal", "trial", "edit"]), st.integers(1, 8), PLACES)


def start(menu, own, how, step, place):
    """One start of the program in its default folder. Returns an exit code."""
    own = own | place | {"procs": min(place["procs"], own["shards"])}
    if how == "trial":
        own["max_steps"] = step
    trainer = trainer_of(menu, 0.5 if how == "edit" else 1.0, **own)
    try:
        if how in ("kill", "signal", "edit"):
            fit_until(trainer, step, signal.SIGTERM if how == "signal" else signal.SIGKILL)
        else:
            last = list(trainer)[-1]
            Path("folder").write_text(str(last.checkpoint.parents[1]))
    except ReprotrainError as error:
        print(error)
        return REFUSED
    return 0


def outcome_of(menu, own, starts, last_place):
    Child(lambda: trainer_of(menu, 1.0, run_dir="fresh", **own).fit()).ok()
    edited = any(how == "edit" for how, _, _ in starts)
    for each in [*starts, ("finish", None, last_place)]:
        child = Child(start, menu, own, *each).wait()
        assert child.code in (0, REFUSED, -signal.SIGKILL, 128 + signal.SIGTERM), child.err
        assert edited or child.code != REFUSED, child.out
    if child.code == REFUSED:
        assert "cannot go on to the same bits" in child.out
        return "refused"
    assert outcome(Path("folder").read_text()) == outcome("fresh")
    return "the fresh run's bits"


@pytest.mark.parametrize("half", [0, 1])
def test_a_generated_program_gives_a_fresh_runs_bits_or_is_refused(half):
    outcomes = collections.Counter()

    @seed(half)
    @settings(max_examples=CASES // 2, phases=[Phase.generate])
    @given(MENUS, SETTINGS, st.lists(STARTS, min_size=1, max_size=2), PLACES)
    def check(menu, own, starts, last_place):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            outcomes[outcome_of(menu, own, starts, last_place)] += 1

    check()
    print(dict(outcomes))
    assert outcomes["the fresh run's bits"]
