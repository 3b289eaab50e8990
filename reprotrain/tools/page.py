"""`report`: one HTML page, with no script and nothing to fetch. All text is escaped."""

import json
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..log import printable
from ..settings import flatten
from ..storage import journal
from ..storage.files import replace_text
from ..storage.folder import PathLike
from ..tables import format_metrics, format_number
from .charts import COLOURS, Curve, Point, chart
from .overview import Overview

_START = '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def report(*runs: PathLike, out: PathLike = "report.html") -> Path:
    """Write a page on one or more runs, and return its path."""
    if not runs:
        raise ReprotrainError("Name at least one run to report on.")
    path, overviews = Path(out), [Overview(run) for run in runs]
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise ReprotrainError(f"{path} exists and is not a page. Name a file that ends in .html.")
    names = [run.folder.path.name for run in overviews]
    names = names if len(set(names)) == len(names) else [str(run) for run in runs]
    named = list(zip(names, overviews, strict=True))
    title = _text(names[0] if len(names) == 1 else f"{len(names)} runs")
    parts = [
        _START,
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{Path(__file__).with_suffix('.css').read_text()}</style>",
        f"<h1>{title}</h1>",
        _summary(named),
        *_seeds(named),
        "<h2>Curves</h2><p>Dashed lines mark restarts. "
        "Long curves show means over equal stretches.</p>",
        f'<div class="charts">{"".join(_charts(named))}</div>',
        *(part for name, run in named for part in _details(name, run)),
        "</html>\n",
    ]
    replace_text(path.absolute(), "\n".join(parts))
    return path


def _text(value: Any) -> str:
    return escape(printable(format_number(value)))


def _table(rows: Iterable[Sequence[Any]], header: Sequence[Any] = (), keys: bool = False) -> str:
    lines = ["<tr>" + "".join(f"<th>{_text(cell)}</th>" for cell in header) + "</tr>"] * bool(
        header
    )
    for number, (first, *rest) in enumerate(rows):
        key = f'<span class="key" style="background:{_colour(number)}"></span>' * keys
        lines.append(
            f"<tr><th>{key}{_text(first)}</th>{''.join(f'<td>{_text(c)}</td>' for c in rest)}</tr>"
        )
    return f'<div class="table"><table>{"".join(lines)}</table></div>'


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _scores(run: Overview) -> dict[str, float]:
    metrics = run.result.get("metrics", {})
    flat = {
        f"{split} {k}": v for split in ("valid", "test") for k, v in metrics.get(split, {}).items()
    }
    return {name: value for name, value in flat.items() if ":" not in name and value is not None}


def _summary(named: list[tuple[str, Overview]]) -> str:
    chosen = [
        f"{s} {run.manifest['config']['validation']['metric']}"
        for _, run in named
        for s in ("valid", "test")
    ]
    columns = [c for c in dict.fromkeys(chosen) if any(c in _scores(run) for _, run in named)]
    rows = [
        [
            name,
            run.manifest["config"]["seed"],
            *map(run.result.get, ("status", "step", "fingerprint")),
            *map(_scores(run).get, columns),
        ]
        for name, run in named
    ]
    return _table(rows, ["run", "seed", "status", "step", "fingerprint", *columns], keys=True)


def _group(run: Overview) -> str:
    """Equal for runs that differ in their seed alone."""
    identity = run.manifest["identity"]
    return json.dumps(
        [{**identity["settings"], "seed": None}, identity["attributes"], run.manifest["limits"]]
    )


def _seeds(named: list[tuple[str, Overview]]) -> Iterator[str]:
    for group in dict.fromkeys(_group(run) for _, run in named):
        members = {name: _scores(run) for name, run in named if _group(run) == group}
        if len(members) > 1:
            first, *others = members.values()
            columns = {
                k: [s[k] for s in members.values()] for k in first if all(k in s for s in others)
            }
            rows = [
                [k, statistics.fmean(v), statistics.stdev(v), min(v), max(v)]
                for k, v in columns.items()
            ]
            yield (
                f"<h2>Mean and spread over {len(members)} "
                f"seeds</h2><p>{_text(', '.join(members))}. "
            )
            yield (
                "In the curves, the heavy line is the mean and the band one standard deviation.</p>"
            )
            yield _table(rows, ["metric", "mean", "standard deviation", "lowest", "highest"])


def _charts(named: list[tuple[str, Overview]]) -> Iterator[str]:
    charts: dict[str, list[Curve]] = {}
    for number, (name, run) in enumerate(named):
        series: dict[str, list[Point]] = {"train loss": []}
        for step, title, value in _readings(run):
            if value is not None and math.isfinite(value) and ":" not in title:
                series.setdefault(title, []).append((step, value))
        for title, points in series.items():
            curve = Curve(printable(name), _colour(number), points, run.restarts, _group(run))
            charts.setdefault(title, []).append(curve)
    return (chart(printable(title), curves) for title, curves in charts.items())


def _readings(run: Overview) -> Iterator[tuple[int, str, float | None]]:
    for validation in run.validations:
        yield from ((validation["step"], f"valid {k}", v) for k, v in validation["metrics"].items())
    for record in journal.read(run.folder.journal):
        values = {"loss": record["loss"], **record.get("metrics", {})}
        yield from ((record["step"], f"train {k}", v) for k, v in values.items())
        yield record["step"], "gradient norm", record["grad_norm"]
        yield record["step"], "learning rate", record["lr"]


def _details(name: str, run: Overview) -> Iterator[str]:
    yield f"<h2>{_text(name)}</h2>{_table(run.state())}"
    tasks = run.result.get("tasks", {})
    for split in (split for split in ("valid", "test") if split in tasks):
        matrix = tasks[split]["matrix"]
        columns = list(dict.fromkeys(task for row in matrix.values() for task in row))
        yield f"<h3>{split} {_text(tasks['metric'])} on each task, after each task</h3>"
        yield _table(
            ([f"after {k}", *(row.get(c, "") for c in columns)] for k, row in matrix.items()),
            ["", *columns],
        )
        totals = {key: tasks[split][key] for key in ("average", "forgetting")}
        yield f"<p>{_text(format_metrics(totals))}</p>"
    yield f"<h3>Provenance</h3>{_table(run.provenance())}"
    yield f"<h3>To repeat this run</h3><pre>{_text(run.command)}</pre>"
    yield "<p>Give it a new run folder to train again. In this one it resumes.</p>"
    yield (
        "<details><summary>All "
        f"settings</summary>{_table(flatten(run.manifest['config']).items())}</details>"
    )
