"""`diff`: how two runs differ, and where they part."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..storage import journal
from ..storage.folder import PathLike
from ..storage.identity import differences
from .overview import Overview

# In the order in which a step computes them, so the first that differs is the earliest cause.
_STAGES = {
    "batch": "the batch",
    "loss": "the loss",
    "grad_norm": "the update (its gradient)",
    "lr": "the update (its learning rate)",
    "weights": "the update",
    "loss_scale": "the update (its loss scale)",
    "metrics": "the logged metrics",
    "epoch": "the epoch",
}


class Parting(NamedTuple):
    step: int
    what: str
    values: str = ""

    def __str__(self) -> str:
        return f"step {self.step}, in {self.what}" + f": {self.values}" * bool(self.values)


@dataclass(frozen=True)
class Difference:
    changes: dict[str, list[str]]  # under config, data, code and environment
    step: int | None  # the first at which the runs part; 0 for the initial weights
    cause: str | None
    steps: tuple[int, int]  # how far each has come

    @property
    def same(self) -> bool:
        """Whether both are the same run, at the same step, with the same bits."""
        other_run = self.changes["config"] or self.changes["data"]
        return self.step is None and self.steps[0] == self.steps[1] and not other_run

    def __str__(self) -> str:
        lines = []
        for heading, changes in self.changes.items():
            lines += [f"{heading}:" + " the same" * (not changes), *(f"  {c}" for c in changes)]
        if self.step is not None:
            return "\n".join([*lines, f"The runs part at {self.cause}"])
        lines.append(f"The runs have the same bits through step {min(self.steps)}.")
        if self.steps[0] != self.steps[1]:
            lines.append(
                f"The first has made {self.steps[0]} steps, and the second {self.steps[1]}."
            )
        return "\n".join(lines)


def diff(run_a: PathLike, run_b: PathLike) -> Difference:
    """Compare two run folders. Neither is changed."""
    a, b = Overview(run_a), Overview(run_b)
    first, second = _facts(a.manifest), _facts(b.manifest)
    changes = {heading: differences(first[heading], second[heading]) for heading in first}
    parting = first_parting(a, b)
    steps = a.progress.get("step", 0), b.progress.get("step", 0)
    return Difference(changes, parting and parting.step, parting and str(parting), steps)


def _facts(manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    identity, around = manifest["identity"], manifest["surroundings"]
    config = {
        "trainer": manifest["limits"],
        "self": identity["attributes"],
        "parent": identity["parent"],
    }
    return {
        "config": identity["settings"] | config,
        "data": {**identity["data"], "assets": identity["assets"]},
        "code": {**manifest["classes"], "module": around["code"], "commit": manifest["git_commit"]},
        "environment": {**around["packages"], **around["hardware"]},
    }


def record_parting(a: journal.Record, b: journal.Record) -> Parting | None:
    for key, what in _STAGES.items():
        if a.get(key) != b.get(key):
            return Parting(a["step"], what, f"{a.get(key)} against {b.get(key)}")
    return None


def first_parting(a: Overview, b: Overview) -> Parting | None:
    if a.manifest["initial_fingerprint"] != b.manifest["initial_fingerprint"]:
        weights = [run.manifest["initial_digests"]["model"] for run in (a, b)]
        if weights[0] != weights[1]:
            return Parting(0, "the initial weights")
    found: list[Parting] = []
    theirs, other = journal.read(b.folder.journal), {"step": 0}
    for record in journal.read(a.folder.journal):
        while other["step"] < record["step"] and (following := next(theirs, None)):
            other = following
        if other["step"] == record["step"] and (parting := record_parting(record, other)):
            found.append(parting)
            break
    # The journal samples large tensors, and does not see buffers. Fingerprints see everything.
    ours, others = ({e["step"]: e["fingerprint"] for e in run.epochs} for run in (a, b))
    if a.newest and b.newest and a.newest.path.name == b.newest.path.name:
        digests = a.newest.state["digests"], b.newest.state["digests"]
        if parts := [part for part in digests[0] if digests[0][part] != digests[1].get(part)]:
            found.append(Parting(a.newest.state["step"], f"the state ({', '.join(parts)})"))
    found += [
        Parting(step, "the fingerprint")
        for step in ours
        if others.get(step, ours[step]) != ours[step]
    ]
    return min(found, key=lambda parting: parting.step, default=None)
