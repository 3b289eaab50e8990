"""`report` writes an HTML page with no script and nothing to fetch. All text is escaped."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
from markupsafe import Markup

from ..errors import ReprotrainError
from ..log import printable
from ..settings import flatten
from ..storage import journal
from ..storage.files import replace_text
from ..storage.folder import PathLike
from ..tables import format_number, matrix_parts
from .charts import COLOURS, Curve, Point, chart, matrix
from .inspect import Overview
from .listing import all_but_the_seed, differing, format_settings, settings_of

if TYPE_CHECKING:
    from ..findings import Findings

# Each of our pages has one of these.
_MARK = re.compile(b"<h3>(To repeat this run|Where it goes wrong)</h3>")
_WORST = 20  # examples
_HIGHEST = 1e150  # that can be drawn, with its spread
Runs = list[tuple[str, Overview]]  # each with its name on the page


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]


def report(*runs: PathLike, out: PathLike = "report.html", errors: bool | None = None) -> Path:
    """Write a page on one or more runs, and return its path.

    With `errors` each model is loaded and scored again, and the page quotes held-out examples.
    By default that is done for a single run of one of our recipes.
    """
    if not runs:
        raise ReprotrainError("Name at least one run to report on.")
    path, overviews = _free(out), [Overview(run) for run in runs]
    if errors is None:
        module = overviews[0].manifest.trainer["class"]["module"]
        errors = len(runs) == 1 and module.startswith("reprotrain.recipes.")
    names = [run.folder.path.name for run in overviews]
    if len(set(names)) < len(names):
        names = [str(run) for run in runs]
    own = differing([settings_of(run.manifest) for run in overviews])
    labels = [format_settings(settings) for settings in own]
    named = list(zip(names, overviews, strict=True))
    colours = [COLOURS[number % len(COLOURS)] for number in range(len(named))]
    page = _template("report.html").render(
        errors=_errors_of if errors else lambda run: None,
        title=names[0] if len(names) == 1 else f"{len(names)} runs",
        runs=named,
        colours=colours,
        summary=_summary(named, labels),
        seeds=_seeds(named),
        charts=_charts(named, labels, colours),
        matrix_parts=matrix_parts,
        flatten=flatten,
    )
    replace_text(path.absolute(), page)
    return path


def report_findings(findings: "Findings | None", title: str, out: PathLike) -> None:
    if findings is None:
        raise ReprotrainError("Only a recipe shows its errors, and only on data that is at hand.")
    page = _template("evaluation.html").render(title=title, errors=_errors_in(findings))
    replace_text(_free(out).absolute(), page)


def _free(out: PathLike) -> Path:
    path = Path(out)
    is_taken = path.is_file() and path.stat().st_size and not _MARK.search(path.read_bytes())
    if path.is_dir() or is_taken:
        raise ReprotrainError(f"{path} exists, and is no report of ours. Name another with --out.")
    return path


def _errors_of(run: Overview) -> dict[str, Any] | str:
    """Return what `_errors_in` does, or why that cannot be had."""
    from .load import load  # which imports torch

    try:
        _, findings = load(run.folder.path).examine()
    except ReprotrainError as error:
        return str(error)
    return "They need a recipe, and its data." if findings is None else _errors_in(findings)


def _errors_in(findings: "Findings") -> dict[str, Any]:
    worst = findings.worst(_WORST)
    return {
        "headline": findings.headline(),
        "classes": findings.classes(),
        "matrix": Markup(matrix(findings.confusion)),  # which escapes its own text
        "worst": _Table([*worst[0]], [[*texts.values()] for texts in worst]) if worst else None,
    }


def _template(name: str) -> jinja2.Template:
    def as_text(value: Any) -> str:
        return value if isinstance(value, Markup) else printable(format_number(value))

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def _scores(run: Overview) -> dict[str, float]:
    metrics = run.result.get("metrics", {})
    flat = {f"{s} {k}": v for s in ("valid", "test") for k, v in metrics.get(s, {}).items()}
    return {name: value for name, value in flat.items() if ":" not in name and value is not None}


def _summary(runs: Runs, labels: list[str]) -> _Table:
    metrics = dict.fromkeys(run.metric for _, run in runs)
    columns = [f"{split} {metric}" for metric in metrics for split in ("valid", "test")]
    columns = [column for column in columns if any(column in _scores(run) for _, run in runs)]
    facts = ["status", "step", "best step", "fingerprint"]
    rows = []
    for (name, run), label in zip(runs, labels, strict=True):
        result = run.result | {"best step": run.best_step}
        values = [*map(result.get, facts), *map(_scores(run).get, columns)]
        rows.append([name, run.manifest.config["seed"], *values, *([label] if any(labels) else [])])
    return _Table(["run", "seed", *facts, *columns, *(["settings"] if any(labels) else [])], rows)


def _seeds(runs: Runs) -> Iterator[tuple[list[str], _Table]]:
    """Yield the names and the spread of each group of runs that differ in their seed alone."""
    groups: dict[str, dict[str, dict[str, float]]] = {}
    for name, run in runs:
        groups.setdefault(all_but_the_seed(run.manifest), {})[name] = _scores(run)
    for members in (members for members in groups.values() if len(members) > 1):
        rows = []
        for metric in next(iter(members.values())):
            values = [scores[metric] for scores in members.values() if metric in scores]
            if len(values) == len(members):
                rows.append([metric, fmean(values), stdev(values), min(values), max(values)])
        header = ["metric", "mean", "standard deviation", "lowest", "highest"]
        yield list(members), _Table(header, rows)


def _charts(runs: Runs, labels: list[str], colours: list[str]) -> list[Markup]:
    charts: dict[str, list[Curve]] = {}
    for (name, run), label, colour in zip(runs, labels, colours, strict=True):
        label = label if labels.count(label) == 1 else f"{name} {label}".strip()
        series: dict[str, list[Point]] = {"train loss": []}
        for step, title, value in _readings(run):
            if value is not None and abs(value) < _HIGHEST and ":" not in title:
                series.setdefault(title, []).append((step, value))
        label, group = printable(label or name), all_but_the_seed(run.manifest)
        for title, points in series.items():
            curve = Curve(label, colour, points, run.restarts, group, run.best_step)
            charts.setdefault(title, []).append(curve)
    # `chart` escapes its own text.
    return [Markup(chart(printable(title), curves)) for title, curves in charts.items()]


def _readings(run: Overview) -> Iterator[tuple[int, str, float | None]]:
    for validation in run.validations:
        yield from ((validation["step"], f"valid {k}", v) for k, v in validation["metrics"].items())
    for record in journal.read(run.folder.journal):
        values = {"loss": record["loss"], **record.get("metrics", {})}
        yield from ((record["step"], f"train {k}", v) for k, v in values.items())
        yield record["step"], "gradient norm", record["grad_norm"]
        yield record["step"], "learning rate", record["lr"]
