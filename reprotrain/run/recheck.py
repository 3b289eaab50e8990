"""A recheck trains a stored run again under a program that differs, to see if it is that run.

No sample of steps can excuse an edit, which may act at any other. So the whole run is trained
again, as a run like any other, in a hidden folder. If all of it agrees, that takes the stored run's
place. At the first difference it moves to a folder of its own, or is refused.
"""

import contextlib
import shutil
from dataclasses import dataclass, replace

from ..log import log
from ..program.user_calls import scope_of
from ..rebuild.source_copy import keep_source
from ..storage import journal
from ..storage.checkpoint import Checkpoint, list_checkpoints, step_of
from ..storage.differences import listed
from ..storage.files import write_synced, writing
from ..storage.folder import RunFolder
from ..storage.journal import Divergence
from ..storage.manifest import Manifest
from ..storage.records import RecordsFile, read_records
from ..storage.saver import copy_checkpoint
from ..training.loop_events import Event
from .comparison import Comparison
from .history import lost_in
from .identity import Description, new_manifest
from .naming import new_folder
from .refusals import ProgramDiffers, changes_at, shortened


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

    def begin(self, description: Description) -> tuple[RunFolder, Manifest, Checkpoint | None]:
        """Make the hidden folder, with its manifest. A fork's gets its parent's past."""
        lost = lost_in(self.newest, description.trainer)
        causes = self.changes or [f"{path}, which cannot be saved" for path in lost]
        because = f" That is for:\n{listed(shortened(causes))}" if causes else ""
        path, stored, manifest = self.folder.path, self.manifest, new_manifest(description)
        log.info(f"Training the {self.step:,} steps of {path} again, to compare.{because}")
        self._comparison = Comparison.of(self.folder, self.newest, every_score=bool(self.changes))
        self._comparison.ignore_scores(scope_of(description.trainer).ignored)
        self.discard()
        hidden, first = self.folder.rechecked, stored.forked_at
        with writing(hidden.path):
            hidden.checkpoints.mkdir(parents=True)
            if not first:
                if manifest.initial_digests["registered"] != stored.initial_digests["registered"]:
                    self._comparison.fingerprints.clear()  # they cover what is registered
                return hidden, manifest, None
            for each in list_checkpoints(self.folder.checkpoints):
                if step_of(each) <= first:
                    copy_checkpoint(Checkpoint(each), hidden.checkpoints / each.name)
            origin = Checkpoint(hidden.checkpoint_path(first))
            copy_past(self.folder, hidden, origin.progress())
        inherited = ("lineage", "parent", "initial_fingerprint", "initial_digests")
        manifest = replace(manifest, **{name: getattr(stored, name) for name in inherited})
        manifest.drift = [each for each in stored.drift if each["step"] < first]
        return hidden, manifest, origin

    def conclude(
        self, manifest: Manifest, description: Description, locks: contextlib.ExitStack
    ) -> RunFolder:
        """Give the hidden folder, saved and closed, the stored run's place or one of its own."""
        folder, stored, hidden = self.folder, self.manifest, self.folder.rechecked
        if self.divergence is None:
            log.info("Every step has the same bits, so this is the same run.")
            manifest.starts, manifest.implied = stored.starts + manifest.starts, stored.implied
            scores = folder.read_result().get("metrics", {}).get("test")
            changes = self.changes + [f"the test, which gave {scores}"] * bool(scores)
            accepted = [changes_at(self.step, changes)] if self.changes else []
            manifest.accepted = stored.accepted + accepted
            hidden.write_manifest(manifest)
            folder.adopt_rechecked()
        elif description.trainer.config.run.dir is None:
            folder = new_folder(description)
            log.info(f"It parts at {self.divergence}. So this is another run, in {folder.path}.")
            locks.enter_context(folder.locked())
            folder.take_files_of(hidden)
        else:
            self.discard()
            finding = f"holds another program's run: this one parts from it at {self.divergence}"
            raise ProgramDiffers(folder, finding, self.changes)
        keep_source(folder, manifest, 0 if self.divergence else self.step)
        folder.write_manifest(manifest)
        return folder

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
