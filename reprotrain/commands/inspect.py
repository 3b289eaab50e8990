"""`inspect` shows what a run folder says of itself. Nothing here imports torch."""

import contextlib
import shlex
from typing import Any

from ..storage import journal
from ..storage.checkpoint import Checkpoint, Damaged, list_checkpoints, name_of
from ..storage.folder import PathLike, RunFolder
from ..storage.manifest import describe_fork
from ..storage.records import read_records
from ..tables import format_matrix, format_metrics, format_table


class Overview:
    """Reads a run's files, and tolerates damage. It runs none of the run's code."""

    def __init__(self, run: PathLike) -> None:
        self.folder = RunFolder(run)
        self.manifest = self.folder.existing_manifest()
        self.result = self.folder.read_result()
        self.checkpoints = list_checkpoints(self.folder.checkpoints)
        self.newest: Checkpoint | None = None
        for path in reversed(self.checkpoints):
            with contextlib.suppress(Damaged):
                self.newest = Checkpoint(path)
                break
        self.progress = self.newest.progress() if self.newest else {}
        self.epochs, self.validations = read_records(self.folder, self.progress)

    @property
    def metric(self) -> str:
        """Return the metric that picks the best epoch."""
        return str(self.manifest.config["validation"]["metric"])

    @property
    def best_step(self) -> int | None:
        return best["step"] if (best := self.result.get("best")) else None

    @property
    def restarts(self) -> list[int]:
        """List the steps from which the run was resumed."""
        return [start["step"] for start in self.manifest.starts[1:]]

    @property
    def command(self) -> str:
        """Return the command that last trained the run."""
        starts = self.manifest.starts
        return shlex.join(["python", *starts[-1]["command"][1:]]) if starts else ""

    def has_whole_journal(self) -> bool:
        """Tell whether the journal is the one that the newest checkpoint was saved with."""
        found = journal.digest_up_to(self.folder.journal, self.progress["step"])
        return bool(found == self.progress["journal_digest"])

    def state(self) -> list[tuple[str, str]]:
        result, best = self.result, self.result.get("best")
        rows = [
            ("status", f"{result.get('status', 'unknown')} {result.get('error', '')}"),
            ("step", f"{self.progress.get('step', 0)}, in epoch {self.progress.get('epoch', 0)}"),
            ("fingerprint", self.newest.fingerprint if self.newest else "-"),
            ("parameters", f"{result.get('parameters', 0):,}"),
            ("best", best and f"step {best['step']}, epoch {best['epoch']}"),
            *((split, format_metrics(each)) for split, each in result.get("metrics", {}).items()),
            ("checkpoints", ", ".join(path.name for path in self.checkpoints)),
        ]
        return [(name, value) for name, value in rows if value]

    def provenance(self) -> list[tuple[str, str]]:
        manifest, environment = self.manifest, self.manifest.environment
        origin, parent, starts = manifest.trainer["class"], manifest.parent, manifest.starts
        packages = [f"{name} {version}" for name, version in environment.packages.items()]
        hardware = [str(value) for key, value in environment.hardware.items() if key != "mkl_mode"]
        drift = [f"at step {d['step']}: {', '.join(d['changes'])}" for d in manifest.drift]
        commit = manifest.git_commit
        rows = {
            "trainer": f"{origin['module']}.{origin['name']}",
            "seed": str(manifest.config["seed"]),
            "arithmetic": ", ".join(f"{k} {number}" for k, number in manifest.arithmetic.items()),
            **{f"data {name}": _describe_split(split) for name, split in manifest.data.items()},
            **manifest.provenance,
            "parent": f"{parent['run']} at step {parent['step']}" if parent else None,
            "lineage": "; and then ".join(map(describe_fork, manifest.lineage)),
            "git commit": commit and commit + (", with edits" if manifest.git_dirty else ""),
            "source": ", ".join(sorted(manifest.sources)),
            "packages": ", ".join(packages),
            "hardware": ", ".join(hardware),
            "started": starts[0]["time"] if starts else None,
            "resumed at steps": ", ".join(map(str, self.restarts)),
            "inexact": "; ".join(drift),
            "directory": starts[-1]["directory"] if starts else None,
        }
        return [(name, value) for name, value in rows.items() if value]

    def describe(self) -> str:
        facts = [("run", str(self.folder.path)), *self.state(), *self.provenance()]
        sections = [format_table([*facts, ("command", self.command)])]
        if self.epochs:
            sections.append(self._epoch_table())
        tasks = self.result.get("tasks", {})
        for split in ("valid", "test"):
            if split in tasks:
                sections.append(format_matrix(split, tasks["metric"], tasks[split]))
        return "\n\n".join(sections)

    def _epoch_table(self) -> str:
        metric, kept = f"valid/{self.metric}", {path.name for path in self.checkpoints}
        rows = [["epoch", "task", "step", "loss", metric, "fingerprint", "checkpoint"]]
        for epoch in self.epochs:
            place = [epoch["index"], epoch["task"], epoch["step"]]
            scores = [epoch["metrics"].get(name) for name in ("loss", metric)]
            checkpoint = "kept" if name_of(epoch["step"]) in kept else "pruned"
            rows.append([*place, *scores, epoch["fingerprint"], checkpoint])
        return format_table(rows)


def _describe_split(split: dict[str, Any]) -> str:
    size = "a stream" if split.get("streamed") is True else f"{split['examples']:,} examples"
    return f"{size}, digest {split['digest']}"
