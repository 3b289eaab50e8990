"""Steps that are computed again are compared here with what a run has recorded of them.

A resume, `run.recheck=all`, `replay`, `verify`, `fork` and `reproduce` all ask whether a program
still computes a run. If each compared in its own way, they could give different answers.
"""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from ..errors import ReprotrainError
from ..storage import journal
from ..storage.checkpoint import Checkpoint
from ..storage.folder import RunFolder
from ..storage.journal import Divergence
from ..storage.records import Records, lasting_records
from ..training.loop_events import EpochClosed, Event, Stepped, Validated

Names = Collection[str] | None  # of the scores that are compared. None stands for all
_NO_RECORDS = Records([], [])


class Diverged(ReprotrainError):
    """A program has computed something else than a run has recorded."""

    def __init__(self, divergence: Divergence, advice: str = "") -> None:
        super().__init__(f"Computed again, the run parts from its record at {divergence}.{advice}")
        self.divergence = divergence


class Comparison:
    """Holds a run's record, to be compared with events in their order.

    What a step logs may be a time, and is not compared. Nor are a validation's scores, other than
    those in `metrics`.
    """

    def __init__(
        self, steps: Iterable[journal.Record], records: Records = _NO_RECORDS, metrics: Names = None
    ) -> None:
        self.steps = iter(steps)
        self.next: journal.Record = {"step": 0}
        self.scores = {each["step"]: each["metrics"] for each in records.validations}
        self.fingerprints = {each["step"]: each["fingerprint"] for each in records.epochs}
        self.metrics = metrics

    @classmethod
    def of(cls, folder: RunFolder, newest: Checkpoint | None, every_score: bool = False) -> Self:
        steps = journal.read(folder.journal)
        if newest is None:
            return cls(steps)
        records = lasting_records(folder, newest.progress())
        deciding = {"loss", newest.state["config"]["validation"]["metric"]}
        return cls(steps, records, None if every_score else deciding)

    def ignore_scores(self, ignored: Collection[str]) -> None:
        """Leave out the scores that were passed to `self.ignore`, as "valid/seconds" may be."""
        for step, scores in self.scores.items():
            self.scores[step] = {k: v for k, v in scores.items() if f"valid/{k}" not in ignored}

    def difference(self, event: Event) -> Divergence | None:
        match event:
            case Stepped():
                step = event.result.record["step"]
                while self.next["step"] < step:
                    self.next = next(self.steps, {"step": math.inf})
                if self.next["step"] == step:
                    now = json.loads(event.line)
                    return journal.divergence_of(
                        self.next, now | {"metrics": self.next.get("metrics")}
                    )
            case Validated(validation=now):
                stored = self.scores.get(now["step"], {})
                return differing_score(
                    now["step"], "validation", stored, now["metrics"], self.metrics
                )
            case EpochClosed(record=now):
                if self.fingerprints.get(now["step"], now["fingerprint"]) != now["fingerprint"]:
                    return Divergence(now["step"], "the fingerprint")
        return None

    def checked(self, events: Iterable[Event]) -> Iterator[Event]:
        """Pass events on, and raise `Diverged` at the first that is not as recorded."""
        for event in events:
            if divergence := self.difference(event):
                raise Diverged(divergence)
            yield event


def differing_score(
    step: int, kind: str, stored: Mapping[str, Any], now: Mapping[str, Any], names: Names
) -> Divergence | None:
    for name in stored if names is None else (name for name in stored if name in names):
        if repr(stored[name]) != repr(now.get(name)):  # by which NaN is NaN
            return Divergence(step, f"{kind}'s {name}", f"{stored[name]} against {now.get(name)}")
    return None
