"""`list` shows a row for each run in a folder. It imports no torch."""

import collections
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..settings import flatten
from ..storage.folder import PathLike, RunFolder
from ..storage.manifest import Manifest
from ..tables import format_number, format_table

_as_json = json.JSONEncoder(separators=(",", ":")).encode
_DEEPEST = 3
_MALFORMED = "Its files are not as a run writes them."


@dataclass(frozen=True)
class Listed:
    folder: str
    status: str  # as in result.json; or "damaged", or "not a run"
    step: int | None = None
    metric: str | None = None  # that picks the best
    score: float | None = None  # the best validation's
    settings: dict[str, Any] = field(default_factory=dict)  # that differ among its trainer's runs
    note: str | None = None


def list_runs(folder: PathLike = "runs") -> list[Listed]:
    """List the runs in a folder and below it. Those of one trainer and metric come best first."""
    if not Path(folder).is_dir():
        raise ReprotrainError(f"There is no folder {folder}.")
    return rows_for(_folders_in(Path(folder), 0))


def rows_for(folders: Iterable[Path]) -> list[Listed]:
    runs, others = [], []
    for path in folders:
        try:
            if (manifest := RunFolder(path).read_manifest()) is None:
                others.append(Listed(str(path), "not a run", note="It has no manifest.json."))
            else:
                row = _row(path, manifest)
                runs.append((_rank(manifest, row), row, settings_of(manifest)))
        except (ReprotrainError, OSError) as error:
            others.append(Listed(str(path), "damaged", note=str(error).partition(". Nothing")[0]))
        except (LookupError, TypeError, AttributeError):
            others.append(Listed(str(path), "damaged", note=_MALFORMED))
    runs.sort(key=lambda run: run[0])
    for (_, row, _), own in zip(runs, differing([run[2] for run in runs]), strict=True):
        row.settings.update(own)
    return [row for _, row, _ in runs] + others


def format_settings(settings: dict[str, Any]) -> str:
    """Show settings as they would be typed."""
    return " ".join(f"{k}={v if isinstance(v, str) else _as_json(v)}" for k, v in settings.items())


def format_runs(rows: Sequence[Listed]) -> str:
    table: list[list[Any]] = [["folder", "status", "step", "best", "settings"]]
    for row in rows:
        best = None if row.score is None else f"{row.metric} {format_number(row.score)}"
        last = "  ".join(filter(None, [format_settings(row.settings), row.note]))
        table.append([row.folder, row.status, row.step, best, last])
    return format_table(table)


def _folders_in(path: Path, depth: int) -> Iterator[Path]:
    """Yield each run, and each folder that leads to none."""
    if _looks_like_a_run(path):
        yield path
        return
    try:
        inner = sorted(each for each in path.iterdir() if each.is_dir() and each.name[0] != ".")
    except OSError:
        inner = []
    found = [run for each in inner if depth < _DEEPEST for run in _folders_in(each, depth + 1)]
    yield from found if not depth or any(map(_looks_like_a_run, found)) else [path]


def _looks_like_a_run(path: Path) -> bool:
    return os.path.exists(path / "manifest.json") or os.path.exists(path / "journal.jsonl")


def _row(path: Path, manifest: Manifest) -> Listed:
    result, metric = RunFolder(path).read_result(), str(manifest.config["validation"]["metric"])
    score = result.get("metrics", {}).get("valid", {}).get(metric)
    notes = [result.get("error"), "inexact" if manifest.drift else None]
    notes += [f"fork of {Path(f['run']).name} at step {f['step']}" for f in manifest.lineage[-1:]]
    return Listed(
        folder=str(path),
        status=str(result.get("status", "unknown")),
        step=result.get("step"),
        metric=metric,
        score=float(score) if isinstance(score, int | float) else None,
        note="; ".join(map(str, filter(None, notes))) or None,
    )


def _rank(manifest: Manifest, row: Listed) -> tuple[Any, ...]:
    """Return a run's sort key. One that does not say which way is better goes by its name."""
    sign = {True: -1, False: 1, None: 0}[manifest.maximizes]
    place = math.inf if row.score is None else sign * row.score
    return str(manifest.trainer["class"]["name"]), row.metric, not sign, place, row.folder


def settings_of(manifest: Manifest) -> dict[str, Any]:
    """Return all that may tell a run from its neighbours, by dotted key."""
    identity, name = manifest.identity, str(manifest.trainer["class"]["name"])
    more = {"trainer": manifest.limits, "arithmetic": manifest.arithmetic}
    own = flatten({**more, "self": identity.attributes, "class": name})
    return identity.settings | manifest.environment.paths | own | manifest.provenance


def differing(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep the settings that differ among one trainer's runs. Two trainers would differ in all."""
    firsts: dict[str, dict[str, Any]] = {}
    keys = collections.defaultdict[str, set[str]](set)
    for run in runs:
        first = firsts.setdefault(run["class"], run)
        keys[run["class"]] |= {key for key in run | first if run.get(key) != first.get(key)}
    shown = ["class"] if len(firsts) > 1 else []
    return [{key: run.get(key) for key in [*shown, *sorted(keys[run["class"]])]} for run in runs]
