"""`result.json`, derived from a run's progress."""

import dataclasses
import statistics
from collections.abc import Mapping
from typing import Any

from ..config import Config
from ..parts.selection import maximizes
from ..storage.checkpoint import name_of
from .progress import Progress


def summarize(config: Config, progress: Progress) -> dict[str, Any]:
    """The entries that follow from the progress alone."""
    best, validations = progress.best(config), progress.task_validations(config)
    chosen = best or (validations[-1] if validations else None)
    last = progress.epochs[-1]["metrics"] if progress.epochs else {}
    summary: dict[str, Any] = {
        "step": progress.step,
        "epoch": progress.epoch,
        "stopped_early": progress.stopped_early(config),
        "best": best
        and {
            "step": best["step"],
            "epoch": best["epoch"],
            "checkpoint": f"checkpoints/{name_of(best['step'])}",
        },
        "metrics": {
            "train": {name: value for name, value in last.items() if not name.startswith("valid/")},
            "valid": chosen["metrics"] if chosen else {},
            "test": {},
        },
    }
    if progress.matrix:
        summary["tasks"] = task_summary(config, progress)
    return summary


def task_summary(config: Config, progress: Progress) -> dict[str, Any]:
    """For each split: the matrix of scores, the final average, and the forgetting.

    Forgetting is the mean, over all tasks but the last, of how far a task's score now
    lies below its best after any earlier task.
    """
    rows = progress.matrix
    rule = config.validation
    reported = [
        name for row in rows.values() for s in row.values() for m in s.values() for name in m
    ]
    if reported and rule.metric not in reported:
        rule = dataclasses.replace(rule, metric=reported[0], mode="auto")
    metric, sign = rule.metric, 1 if maximizes(rule) else -1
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


def data_summary(described: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each split's counts, added over the tasks."""
    totals: dict[str, dict[str, Any]] = {}
    for name, entry in described.items():
        total = totals.setdefault(name.rpartition("/")[2], {})
        for key, value in entry.items():
            if isinstance(value, int):
                total[key] = total.get(key, 0) + value
    return totals
