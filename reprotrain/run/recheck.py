"""A recheck: training a stored run again under a program that differs, to see if it is that run.

No sample of steps can excuse an edit, which may act at any other. So the whole run is trained
again, as a run like any other, in a hidden folder. If all of it agrees, that takes the stored run's
place. At the first difference it moves to a folder of its own, or is refused.
"""

import shutil
from dataclasses import dataclass

from ..storage import journal
from ..storage.checkpoint import Checkpoint, list_checkpoints, step_of
from ..storage.files import write_synced, writing
from ..storage.folder import RunFolder
from ..storage.journal import Divergence
from ..storage.manifest import Manifest
from ..storage.records import RecordsFile, read_records
from ..storage.saver import copy_checkpoint
from ..training.loop_events import Event
from .comparison import Comparison


@dataclass
class Recheck:
    """The stored run that training is being compared with."""

    folder: RunFolder
    manifest: Manifest
    newest: Checkpoint
    changes: list[str]
    divergence: Divergence | None = None
    _comparison: Comparison | None = None

    @property
    def step(self) -> int:
        return int(self.newest.state["step"])

    def begin(self, manifest: Manifest) -> RunFolder:
        """Make the hidden folder. A fork's gets the past that its parent computed."""
        self.discard()
        hidden, first = self.folder.rechecked, self.manifest.forked_at
        with writing(hidden.path):
            hidden.checkpoints.mkdir(parents=True)
            if first:
                for path in list_checkpoints(self.folder.checkpoints):
                    if step_of(path) <= first:
                        copy_checkpoint(Checkpoint(path), hidden.checkpoints / path.name)
                copy_past(self.folder, hidden, Checkpoint(hidden.checkpoint_path(first)).progress())
        self._comparison = Comparison.of(self.folder, self.newest, every_score=bool(self.changes))
        if manifest.initial_digests["registered"] != self.manifest.initial_digests["registered"]:
            self._comparison.fingerprints.clear()  # more has been registered, and is in them now
        return hidden

    def compare(self, event: Event) -> None:
        if self.divergence is None and self._comparison is not None:
            self.divergence = self._comparison.difference(event)

    def discard(self) -> None:
        shutil.rmtree(self.folder.rechecked.path, ignore_errors=True)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_comparison": None}  # process 0 alone compares


def copy_past(source: RunFolder, target: RunFolder, progress: dict[str, object]) -> None:
    """Copy a run's journal and records, as far as a progress has come."""
    lines = journal.read_lines(source.journal)
    write_synced(target.journal, (line for each, line in lines if each["step"] <= progress["step"]))
    RecordsFile(target.records, read_records(source, progress), progress).close()
