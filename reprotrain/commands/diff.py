"""`diff`: how two runs differ, and where they part."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..storage import journal
from ..storage.differences import changes_between
from ..storage.folder import PathLike
from ..storage.journal import Divergence, divergence_of
from ..storage.manifest import Manifest, describe_fork
from ..storage.rows import is_ignored
from .inspect import Overview


@dataclass(frozen=True)
class Difference:
    changes: dict[str, list[str]]  # under config, data, code, environment and, for forks, lineage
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
            lines.append(f"{heading}:" if changes else f"{heading}: the same")
            lines += [f"  {change}" for change in changes]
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
    changes = {key: [*map(str, changes_between(first[key], second[key]))] for key in first}
    forks = {"the first": a.manifest.lineage, "the second": b.manifest.lineage}
    if lineage := [f"{run}: {describe_fork(fork)}" for run, each in forks.items() for fork in each]:
        changes["lineage"] = lineage
    steps = a.progress.get("step", 0), b.progress.get("step", 0)
    if (found := first_divergence(a, b)) is None:
        return Difference(changes, None, None, steps)
    return Difference(changes, found.step, str(found), steps)


def _facts(manifest: Manifest) -> dict[str, dict[str, Any]]:
    identity, environment = manifest.identity, manifest.environment
    config = {
        "trainer": manifest.limits,
        "self": identity.attributes,
        "parent": identity.parent,
    }
    return {
        "config": identity.settings | config,
        "data": {**identity.data, "assets": identity.assets},
        "code": {
            **{
                path: each.rpartition("~")[2]
                for path, each in manifest.inventory.items()
                if _is_code(path, manifest)
            },
            "commit": manifest.git_commit,
            "arithmetic": manifest.arithmetic,
        },
        "environment": environment.packages | {"hardware": environment.hardware},
    }


def _is_code(path: str, manifest: Manifest) -> bool:
    """Tell whether a row of the inventory shows under no other heading."""
    data = [split.get("row", "") for split in manifest.data.values()]
    shown = [*data, "assets", "trainer", *manifest.identity.attributes]
    return not (is_ignored(path, shown) or path.startswith("the initial "))


def first_divergence(a: Overview, b: Overview) -> Divergence | None:
    if a.manifest.initial_digests["model"] != b.manifest.initial_digests["model"]:
        return Divergence(0, "the initial weights")
    # The journal samples large tensors, and does not see buffers. Fingerprints see everything.
    found = [*_in_journals(a, b), *_in_newest_checkpoints(a, b), *_in_fingerprints(a, b)]
    return min(found, key=lambda divergence: divergence.step, default=None)


def _in_journals(a: Overview, b: Overview) -> Iterator[Divergence]:
    """The first one, if any. Either journal may lack some steps."""
    theirs, other = journal.read(b.folder.journal), {"step": 0}
    for record in journal.read(a.folder.journal):
        while other["step"] < record["step"] and (following := next(theirs, None)):
            other = following
        if other["step"] == record["step"] and (found := divergence_of(record, other)):
            yield found
            return


def _in_newest_checkpoints(a: Overview, b: Overview) -> Iterator[Divergence]:
    if a.newest and b.newest and a.newest.path.name == b.newest.path.name:
        ours, theirs = a.newest.state["digests"], b.newest.state["digests"]
        if parts := [part for part in ours if ours[part] != theirs.get(part)]:
            yield Divergence(a.newest.state["step"], f"the state ({', '.join(parts)})")


def _in_fingerprints(a: Overview, b: Overview) -> Iterator[Divergence]:
    theirs = {epoch["step"]: epoch["fingerprint"] for epoch in b.epochs}
    for epoch in a.epochs:
        if theirs.get(epoch["step"], epoch["fingerprint"]) != epoch["fingerprint"]:
            yield Divergence(epoch["step"], "the fingerprint")
