"""`result.json` sums up a run's progress.

A result that told of the live state would, after a kill, name a step that no checkpoint has. This
one moves only when a checkpoint has been committed.
"""

import statistics
from pathlib import Path
from typing import Any

from ..config import Config
from ..data.summary import counts_by_split
from ..program.user_calls import secrets_of
from ..state.best import maximizes
from ..state.progress import Progress
from ..storage.checkpoint import name_of
from ..storage.files import finite, replace_json
from ..storage.manifest import digest_of_scores
from .open_run import OpenRun


class Result(dict[str, Any]):
    """What `fit` returns. Two runs have the same result wherever they lie."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and self | {"run_dir": None} == other | {"run_dir": None}

    def __ne__(self, other: object) -> bool:
        return not self == other


class ResultFile:
    def __init__(self, run: OpenRun) -> None:
        self.state, self.folder, self.manifest = run.state, run.folder, run.manifest
        self.facts = {"data": counts_by_split(run.manifest.data), "parent": run.manifest.parent}
        self.committed: dict[str, Any] = self.summarize() | {
            "fingerprint": None,
            "checkpoint": None,
        }
        if run.newest is not None:
            self.committed |= _pointer(run.newest.path, run.newest.fingerprint)
        self.is_final = False

    @property
    def step(self) -> int:
        return int(self.committed["step"])

    def summarize(self) -> dict[str, Any]:
        """Return what the result will say, once the present state has been saved."""
        parameters = sum(parameter.numel() for parameter in self.state.model.parameters())
        return _summary(self.state.config, self.state.progress) | {"parameters": parameters}

    def advance(self, summary: dict[str, Any], checkpoint: Path, fingerprint: str) -> None:
        self.committed = summary | _pointer(checkpoint, fingerprint)
        self.write("interrupted")

    def write(self, status: str, **more: Any) -> dict[str, Any]:
        result = self._result(status, **more)
        replace_json(self.folder.result, result)
        return result

    def write_failed(self, error: Exception) -> None:
        if not self.is_final:  # a fault in `on_finish` does not undo the run
            text = secrets_of(self.state.trainer).hide(f"{type(error).__name__}: {error}")
            self.write("failed", error=text)

    def write_finished(self, test: dict[str, float]) -> dict[str, Any]:
        self.manifest.test_digest = digest_of_scores(finite(test))
        self.folder.write_manifest(self.manifest)
        result = self.write("finished", metrics=self.committed["metrics"] | {"test": test})
        self.is_final = True
        return result

    def read_if_finished(self) -> dict[str, Any] | None:
        """Return the stored result, if it is this state's and its test scores are intact."""
        stored = self.folder.read_result()
        test = stored.get("metrics", {}).get("test")
        expected = self._result("finished", metrics=self.committed["metrics"] | {"test": test})
        self.is_final = stored == expected and digest_of_scores(test) == self.manifest.test_digest
        return stored if self.is_final else None

    def _result(self, status: str, **more: Any) -> dict[str, Any]:
        result = {"status": status, **self.committed, "exact": not self.manifest.drift}
        return dict(finite(result | self.facts | more))


def _pointer(checkpoint: Path, fingerprint: str) -> dict[str, str]:
    return {"fingerprint": fingerprint, "checkpoint": f"checkpoints/{checkpoint.name}"}


def _summary(config: Config, progress: Progress) -> dict[str, Any]:
    best, validations = progress.best(config), progress.task_validations(config)
    chosen = best or (validations[-1] if validations else None)
    last = progress.epochs[-1]["metrics"] if progress.epochs else {}
    summary: dict[str, Any] = {
        "step": progress.step,
        "epoch": progress.epoch,
        "stopped_early": progress.stopped_early(config),
        "best": None,
        "metrics": {
            "train": {name: value for name, value in last.items() if not name.startswith("valid/")},
            "valid": chosen["metrics"] if chosen else {},
            "test": {},
        },
    }
    if best is not None:
        checkpoint = f"checkpoints/{name_of(best['step'])}"
        summary["best"] = {"step": best["step"], "epoch": best["epoch"], "checkpoint": checkpoint}
    if progress.matrix:
        summary["tasks"] = task_summary(config, progress)
    return summary


def task_summary(config: Config, progress: Progress) -> dict[str, Any]:
    """Return each split's matrix of scores, its final average, and its forgetting.

    Forgetting is the mean, over all tasks but the last, of how far a task's score now
    lies below its best after any earlier task.
    """
    rows = progress.matrix
    by_task = (by_task for row in rows.values() for by_task in row.values())
    reported = [name for each in by_task for metrics in each.values() for name in metrics]
    stand_in = reported[0] if reported and config.validation.metric not in reported else None
    metric, sign = stand_in or config.validation.metric, 1 if maximizes(config, stand_in) else -1
    summary: dict[str, Any] = {"metric": metric}
    for split in ("valid", "test"):
        matrix = {
            after: scores
            for after, row in rows.items()
            if (scores := {t: m[metric] for t, m in row.get(split, {}).items() if metric in m})
        }
        if matrix:
            *earlier, final = matrix.values()
            drops = [
                max(sign * (row[task] - score) for row in earlier if task in row)
                for task, score in final.items()
                if any(task in row for row in earlier)
            ]
            summary[split] = {
                "matrix": matrix,
                "average": statistics.fmean(final.values()),
                "forgetting": statistics.fmean(drops) if drops else 0.0,
            }
    return summary
