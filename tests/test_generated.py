"""Generated programs, disturbed. Whatever came before, each must end with a fresh run's bits.

Only one whose folder holds the run of an edited program may be refused.

`make generated` runs 2,000 of them.
"""

import collections
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from generated import MENUS, SETTINGS, trainer_of
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from processes import Child
from toys import fit_until, outcome

from reprotrain.run.identity import AnotherRun
from reprotrain.run.resuming import NotThisRun

CASES = int(os.environ.get("GENERATED_CASES", 20))
PLACES = st.fixed_dictionaries(
    {
        "procs": st.integers(1, 3),
        "workers": st.sampled_from([0, 0, 1]),
        "checkpoint_every": st.sampled_from([None, 1, 2]),
        "log_every": st.sampled_from([None, 1]),
    }
)
EDITS = "setting", "setting", "source", "example", "print"
STARTS = st.tuples(
    st.sampled_from(["kill", "kill", "signal", "trial"]),
    st.sampled_from([None] * len(EDITS) + [*EDITS]),
    st.integers(1, 13),
    PLACES,
)
REFUSED = 40  # an exit code


def start(menu, own, how, edit, step, place):
    """One start of the program. One that is to be killed at a step that it never makes finishes."""
    own = own | place | {"procs": min(place["procs"], own["shards"])}
    if how == "trial" and "run_dir" not in own:
        own["max_steps"] = step
    trainer = trainer_of(menu, edit, **own)
    try:
        if how in ("kill", "signal"):
            fit_until(trainer, step, signal.SIGTERM if how == "signal" else signal.SIGKILL)
        else:
            last = list(trainer)[-1]
            Path("folder").write_text(str(last.checkpoint.parents[1]))
    except (AnotherRun, NotThisRun) as refusal:
        print(refusal, file=sys.stderr)
        return REFUSED


def ends_as_a_fresh_run(menu, own, starts, last_place):
    """True, or False if it was refused."""
    for each in [*starts, ("finish", None, None, last_place)]:
        child = Child(start, menu, own, *each).wait()
        assert child.code in (0, REFUSED, -signal.SIGKILL, 128 + signal.SIGTERM), child.err
    if child.code == REFUSED:
        assert {edit for _, edit, _, _ in starts} - {None, "print"}, child.err
        return False
    Child(lambda: trainer_of(menu, **own | {"run_dir": "fresh"}).fit()).ok()
    assert outcome(Path("folder").read_text()) == outcome("fresh"), child.err
    return True


@pytest.mark.parametrize("half", [0, 1])
def test_a_generated_program_gives_a_fresh_runs_bits_or_is_refused_after_an_edit(half):
    outcomes = collections.Counter()

    @seed(half)
    @settings(max_examples=CASES // 2, phases=[Phase.generate])
    @given(MENUS, SETTINGS, st.booleans(), st.lists(STARTS, min_size=1, max_size=2), PLACES)
    def check(menu, own, names_its_folder, starts, last_place):
        own = own | ({"run_dir": "run"} if names_its_folder else {})
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            is_fresh = ends_as_a_fresh_run(menu, own, starts, last_place)
        outcomes["a fresh run's bits" if is_fresh else "refused"] += 1

    check()
    print(dict(outcomes))
