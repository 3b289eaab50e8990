"""`list` shows a row for each run in a folder. It imports no torch."""

import collections
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ..errors import ReprotrainError
from ..settings import flatten
from ..storage.folder import PathLike, RunFolder
from ..storage.manifest import Manifest
from ..storage.rows import is_ignored, without_clocks
from ..tables import format_number, format_table

_as_json = json.JSONEncoder(separators=(",", ":")).encode
_DEEPEST = 3
# These rows may differ among seeds, unless the model reads them. An attribute may be a path.
_OF_ONE_RUN = r"the initial .*|sys\.argv|self\.\w+"
_is_a_seed = re.compile(r"(?i)seed\W*$").search


@dataclass(frozen=True)
class Listed:
    folder: str
    status: str  # as in result.json; or "damaged", or "not a run"
    step: int | None = None
    metric: str | None = None  # that picks the best
    score: float | None = None  # the best validation's
    settings: dict[str, Any] = field(default_factory=dict)  # that differ among its trainer's runs
    note: str | None = None
    test_score: float | None = None  # of the same metric
    seeds: dict[str, Any] | None = None  # if other finished runs differ only in seed: see `_spread`


def list_runs(folder: PathLike = "runs") -> list[Listed]:
    """List the runs in a folder and below it. Those of one trainer and metric come best first."""
    if not Path(folder).is_dir():
        raise ReprotrainError(f"There is no folder {folder}.")
    return rows_for(_folders_in(Path(folder), 0))


def rows_for(folders: Iterable[Path]) -> list[Listed]:
    runs, others = [], []
    groups = collections.defaultdict[str, dict[int, Listed]](dict)
    for path in folders:
        try:
            if (manifest := RunFolder(path).read_manifest()) is None:
                others.append(Listed(str(path), "not a run", note="It has no manifest.json."))
            else:
                row = _row(path, manifest)
                runs.append((_rank(manifest, row), row, settings_of(manifest)))
                if row.status == "finished":
                    groups[all_but_the_seed(manifest)].setdefault(manifest.config["seed"], row)
        except (ReprotrainError, OSError) as error:
            others.append(Listed(str(path), "damaged", note=str(error).partition(". Nothing")[0]))
    runs.sort(key=lambda run: run[0])
    for (_, row, _), own in zip(runs, differing([run[2] for run in runs]), strict=True):
        row.settings.update(own)
    spreads = [_spread(members) for members in groups.values() if len(members) > 1]
    by_folder = {folder: spread for spread in spreads for folder in spread["folders"]}
    return [replace(row, seeds=by_folder.get(row.folder)) for _, row, _ in runs] + others


def _spread(members: dict[int, Listed]) -> dict[str, Any]:
    """Return the seeds and folders of some runs, and their scores' means and deviations."""
    rows = [members[seed] for seed in sorted(members)]
    spread: dict[str, Any] = {"seeds": sorted(members), "folders": [row.folder for row in rows]}
    for split, name in (("valid", "score"), ("test", "test_score")):
        scores = [getattr(row, name) for row in rows]
        spread[split] = None if None in scores else {"mean": fmean(scores), "sd": stdev(scores)}
    return spread


def all_but_the_seed(manifest: Manifest) -> str:
    """Describe a run, less its seed and what follows from that: its data and its initial state."""
    splits = [split.get("row", "") for split in manifest.data.values()]
    program: Any = manifest.trainer.get("program") or {"needed": [], "names_the_run": []}
    rows: dict[str, Any] = {
        path: without_clocks(each)
        for path, each in manifest.inventory.items()
        if not is_ignored(path, [*splits, "assets", *program["names_the_run"]])
        if not re.fullmatch(_OF_ONE_RUN, path) or is_ignored(path, program["needed"])
    }
    rows |= {name: split["examples"] for name, split in manifest.data.items()}
    facts = {k: v for k, v in (rows | settings_of(manifest)).items() if not _is_a_seed(k)}
    forks = [(fork["step"], fork["changes"]) for fork in manifest.lineage]
    return json.dumps([facts, forks], sort_keys=True)


def format_settings(settings: dict[str, Any]) -> str:
    """Show settings as they would be typed."""
    return " ".join(f"{k}={v if isinstance(v, str) else _as_json(v)}" for k, v in settings.items())


def format_runs(rows: Sequence[Listed]) -> str:
    table: list[list[Any]] = [["folder", "status", "step", "best", "settings"]]
    for row in rows:
        best = None if row.score is None else f"{row.metric} {format_number(row.score)}"
        last = "  ".join(filter(None, [format_settings(row.settings), row.note]))
        table.append([row.folder, row.status, row.step, best, last])
    return "\n\n".join([format_table(table), *_format_seeds(rows)])


def _format_seeds(rows: Sequence[Listed]) -> Iterator[str]:
    table: list[list[Any]] = [["seeds", "metric", "valid (mean ± sd)", "test", "settings"]]
    for row in rows:
        if row.seeds and row.folder == row.seeds["folders"][0]:
            spreads = (row.seeds[split] for split in ("valid", "test"))
            scores = [each and " ± ".join(map(format_number, each.values())) for each in spreads]
            shared = format_settings({k: v for k, v in row.settings.items() if k != "seed"})
            table.append([",".join(map(str, row.seeds["seeds"])), row.metric, *scores, shared])
    yield from [format_table(table)] if table[1:] else []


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
    valid, test = (result.get("metrics", {}).get(s, {}).get(metric) for s in ("valid", "test"))
    notes = [result.get("error"), "inexact" if manifest.drift else None]
    notes += [f"fork of {Path(f['run']).name} at step {f['step']}" for f in manifest.lineage[-1:]]
    return Listed(
        folder=str(path),
        status=str(result.get("status", "unknown")),
        step=result.get("step"),
        metric=metric,
        score=valid,
        test_score=test,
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
