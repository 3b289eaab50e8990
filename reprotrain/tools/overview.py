"""What a run folder says of itself. Nothing here imports torch."""

import contextlib
import shlex
from typing import Any

from ..storage.checkpoint import Checkpoint, Damaged, list_checkpoints, name_of
from ..storage.folder import PathLike, RunFolder
from ..tables import format_matrix, format_metrics, format_table


class Overview:
    def __init__(self, run: PathLike) -> None:
        self.folder = RunFolder.existing(run)
        self.manifest: dict[str, Any] = self.folder.read_manifest() or {}
        self.result = self.folder.read_result()
        self.checkpoints = list_checkpoints(self.folder.checkpoints)
        self.newest: Checkpoint | None = None
        for path in reversed(self.checkpoints):
            with contextlib.suppress(Damaged):
                self.newest = Checkpoint(path)
                break
        self.progress = self.newest.progress() if self.newest else {}
        self.epochs: list[dict[str, Any]] = self.progress.get("epochs", [])
        self.validations: list[dict[str, Any]] = self.progress.get("validations", [])

    @property
    def restarts(self) -> list[int]:
        """The steps from which the run was resumed."""
        return [start["step"] for start in self.manifest["starts"][1:]]

    @property
    def command(self) -> str:
        """The command that last trained it."""
        starts = self.manifest["starts"]
        return shlex.join(["python", *starts[-1]["command"][1:]]) if starts else ""

    def state(self) -> list[tuple[str, str]]:
        result, best = self.result, self.result.get("best")
        rows = [
            ("status", f"{result.get('status', 'unknown')} {result.get('error', '')}"),
            ("step", f"{self.progress.get('step', 0)}, in epoch {self.progress.get('epoch', 0)}"),
            ("fingerprint", self.newest.fingerprint if self.newest else "-"),
            ("parameters", f"{result.get('parameters', 0):,}"),
            ("best", best and f"step {best['step']}, epoch {best['epoch']}"),
            *(
                (split, format_metrics(metrics))
                for split, metrics in result.get("metrics", {}).items()
            ),
            ("checkpoints", ", ".join(path.name for path in self.checkpoints)),
        ]
        return [(name, value) for name, value in rows if value]

    def provenance(self) -> list[tuple[str, str]]:
        manifest, around = self.manifest, self.manifest["surroundings"]
        origin, parent = manifest["trainer"]["class"], manifest["parent"]
        drift = [f"at step {d['step']}: {', '.join(d['changes'])}" for d in manifest["drift"]]
        rows = [
            ("trainer", f"{origin['module']}.{origin['name']}"),
            ("seed", str(manifest["config"]["seed"])),
            *(
                (
                    f"data {name}",
                    f"{d['examples']:,} examples, digest {d['digest']} ({d['digested']})",
                )
                for name, d in manifest["data"].items()
            ),
            ("parent", parent and f"{parent['run']} at step {parent['step']}"),
            ("git commit", manifest["git_commit"]),
            (
                "packages",
                ", ".join(f"{name} {version}" for name, version in around["packages"].items()),
            ),
            (
                "hardware",
                ", ".join(str(v) for k, v in around["hardware"].items() if k != "mkl_mode"),
            ),
            ("started", manifest["starts"] and manifest["starts"][0]["time"]),
            ("resumed at steps", ", ".join(map(str, self.restarts))),
            ("inexact", "; ".join(drift)),
            ("directory", manifest["starts"] and manifest["starts"][-1]["directory"]),
        ]
        return [(name, value) for name, value in rows if value]

    def describe(self) -> str:
        facts = [
            ("run", str(self.folder.path)),
            *self.state(),
            *self.provenance(),
            ("command", self.command),
        ]
        parts = [format_table(facts)]
        if self.epochs:
            metric = f"valid/{self.manifest['config']['validation']['metric']}"
            kept = {path.name for path in self.checkpoints}
            rows = [
                [
                    e["index"],
                    e["task"],
                    e["step"],
                    e["metrics"].get("loss"),
                    e["metrics"].get(metric),
                    e["fingerprint"],
                    "kept" if name_of(e["step"]) in kept else "pruned",
                ]
                for e in self.epochs
            ]
            parts.append(
                format_table(
                    [["epoch", "task", "step", "loss", metric, "fingerprint", "checkpoint"], *rows]
                )
            )
        tasks = self.result.get("tasks", {})
        parts += [
            format_matrix(s, tasks["metric"], tasks[s]) for s in ("valid", "test") if s in tasks
        ]
        return "\n\n".join(parts)
