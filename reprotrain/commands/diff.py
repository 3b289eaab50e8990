"""`diff` lists how two runs differ, and finds the step at which they part."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..storage import journal
from ..storage.differences import changes_between
from ..storage.folder import PathLike
from ..storage.journal import Divergence, divergence_of
from ..storage.manifest import Manifest, describe_fork
from ..storage.rows import is_ignored, without_clocks
from .inspect import Overview


@dataclass(frozen=True)
class Difference:
    changes: dict[str, list[str]]  # under config, data, code, environment and, for forks, lineage
    step: int | None  # the first at which the runs part; 0 for the initial weights
    cause: str | None
    steps: tuple[int, int]  # how far each has come

    @property
    def same(self) -> bool:
        """Tell whether both are the same run, at the same step, with the same bits."""
        other_run = self.changes["config"] or self.changes["data"]
        return self.step is None and self.steps[0] == self.steps[1] and not other_run

    def __str__(self) -> str:
        lines = []
        for heading, changes in self.changes.items():
            lines.append(f"{heading}:" if changes else f"{heading}: the same")
            lines += [f"  {change}" for change in changes]
        if self.step is not None:
            return "\n".join([*lines, f"The runs part at {self.cause}"])
        lines.append(f"The runs have the same bits through step {min(self.steps)}.")
        first, second = self.steps
        if first != second:
            lines.append(f"The first has made {first} steps, and the second {second}.")
        return "\n".join(lines)


def diff(run_a: PathLike, run_b: PathLike) -> Difference:
    """Compare two run folders. Neither is changed."""
    a, b = Overview(run_a), Overview(run_b)
    first, second = _facts(a.manifest), _facts(b.manifest)
    changes = {key: [*map(str, changes_between(first[key], second[key]))] for key in first}
    forks = {"the first": a.manifest.lineage, "the second": b.manifest.lineage}
    if lineage := [f"{run}: {describe_fork(fork)}" for run, each in forks.items() for fork in each]:
        changes["lineage"] = lineage
    steps = a.progress.get("step", 0), b.progress.get("step", 0)
    if (found := first_divergence(a, b)) is None:
        return Difference(changes, None, None, steps)
    return Difference(changes, found.step, str(found), steps)


def _facts(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Sort what a manifest says under the four headings."""
    identity, environment = manifest.identity, manifest.environment
    config = {"trainer": manifest.limits, "self": identity.attributes, "parent": identity.parent}
    splits = [split.get("row", "") for split in manifest.data.values()]
    elsewhere = [*splits, "assets", "trainer", *identity.attributes]
    code = {
        path: without_clocks(each)
        for path, each in manifest.inventory.items()
        if not (is_ignored(path, elsewhere) or path.startswith("the initial "))
    }
    return {
        "config": identity.settings | config,
        "data": {**identity.data, "assets": identity.assets},
        "code": {**code, "commit": manifest.git_commit, "arithmetic": manifest.arithmetic},
        "environment": environment.packages | {"hardware": environment.hardware},
    }


def first_divergence(a: Overview, b: Overview) -> Divergence | None:
    """Find the first place at which the records of two runs differ."""
    if a.manifest.initial_digests["model"] != b.manifest.initial_digests["model"]:
        return Divergence(0, "the initial weights")
    return min(_divergences(a, b), key=lambda divergence: divergence.step, default=None)


def _divergences(a: Overview, b: Overview) -> Iterator[Divergence]:
    lines, other = journal.read(b.folder.journal), {"step": 0}
    for record in journal.read(a.folder.journal):  # either journal may lack some steps
        while other["step"] < record["step"] and (following := next(lines, None)):
            other = following
        if other["step"] == record["step"] and (found := divergence_of(record, other)):
            yield found
            break
    # The journal samples large tensors, and does not see buffers. Fingerprints see everything.
    if a.newest and b.newest and a.newest.path.name == b.newest.path.name:
        ours, theirs = a.newest.state["digests"], b.newest.state["digests"]
        if parts := [part for part in ours if ours[part] != theirs.get(part)]:
            yield Divergence(a.newest.state["step"], f"the state ({', '.join(parts)})")
    fingerprints = {epoch["step"]: epoch["fingerprint"] for epoch in b.epochs}
    for epoch in a.epochs:
        if fingerprints.get(epoch["step"], epoch["fingerprint"]) != epoch["fingerprint"]:
            yield Divergence(epoch["step"], "the fingerprint")
