"""Generated programs, disturbed. Whatever came before, each must end with a fresh run's bits.

`make generated` runs 2,000 of them.
"""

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

CASES = int(os.environ.get("GENERATED_CASES", 20))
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
    """One start of the program in its default folder."""
    own = own | place | {"procs": min(place["procs"], own["shards"])}
    if how == "trial":
        own["max_steps"] = step
    trainer = trainer_of(menu, 0.5 if how == "edit" else 1.0, **own)
    if how in ("kill", "signal", "edit"):
        fit_until(trainer, step, signal.SIGTERM if how == "signal" else signal.SIGKILL)
    else:
        last = list(trainer)[-1]
        Path("folder").write_text(str(last.checkpoint.parents[1]))


def check_case(menu, own, starts, last_place):
    Child(lambda: trainer_of(menu, 1.0, run_dir="fresh", **own).fit()).ok()
    for each in [*starts, ("finish", None, last_place)]:
        child = Child(start, menu, own, *each).wait()
        assert child.code in (0, -signal.SIGKILL, 128 + signal.SIGTERM), child.err
    assert outcome(Path("folder").read_text()) == outcome("fresh")


@pytest.mark.parametrize("half", [0, 1])
def test_a_generated_program_gives_a_fresh_runs_bits(half):
    @seed(half)
    @settings(max_examples=CASES // 2, phases=[Phase.generate])
    @given(MENUS, SETTINGS, st.lists(STARTS, min_size=1, max_size=2), PLACES)
    def check(menu, own, starts, last_place):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            check_case(menu, own, starts, last_place)

    check()
