"""A refusal says what differs from the stored run, and what to type to go on."""

from ..errors import ReprotrainError
from ..log import log
from ..storage.differences import listed
from ..storage.folder import RunFolder
from ..storage.manifest import Drift, Manifest, time_stamp

RECHECK = "run.recheck=all trains all steps again, and goes on if they agree"
IGNORE = 'self.ignore("name") in __init__ leaves out a value that changes no result'
UNSEEN = (
    "cannot go on to the same bits. Its program seems the same, but parts from the record at {}. "
    "`python -m reprotrain verify` looks for the cause"
)
_MOST_SHOWN = 12


def shortened(rows: list[str]) -> list[str]:
    more = [f"and {len(rows) - _MOST_SHOWN:,} more"] if len(rows) > _MOST_SHOWN else []
    return rows[:_MOST_SHOWN] + more


class ProgramDiffers(ReprotrainError):
    """A folder holds the run of another program."""

    def __init__(self, folder: RunFolder, finding: str, rows: list[str], *ways: str) -> None:
        shown = f" These differ:\n{listed(shortened(rows))}" if rows else ""
        ways += (
            "run.allow_drift=true goes on from here, and marks the run as not exact",
            "`python -m reprotrain fork` goes on with the change, as a new run",
            "another run.dir starts a new run",
        )
        super().__init__(f"{folder.path} {finding}.{shown}\nThe ways on:\n{listed([*ways])}")


class AnotherRun(ReprotrainError):
    """The folder holds a run with other settings."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return (
            f"{self.finding}\nTo go on, undo the change. For a new run, choose another run.dir. "
            "`python -m reprotrain fork` goes on from this one with the change, as a new run."
        )


def note_drift(manifest: Manifest, step: int, rows: list[str]) -> None:
    """Record that a refusal has been overruled."""
    shown = shortened(rows)
    log.warning(
        f"As run.allow_drift asks, the run goes on, and is not exact. It has:\n{listed(shown)}"
    )
    manifest.drift.append(changes_at(step, shown))
    manifest.test_digest = None


def changes_at(step: int, rows: list[str]) -> Drift:
    return Drift(step=step, time=time_stamp(), changes=rows)
