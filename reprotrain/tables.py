"""Numbers and tables as text, for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from .log import printable


def format_number(value: Any) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if abs(value) < 1e4:
        return f"{value:.4g}"
    return f"{value:.0f}" if abs(value) < 1e7 else f"{value:.3e}"


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Show metrics on one line, less the detailed ones, whose names have a colon."""
    return "  ".join(f"{name} {format_number(v)}" for name, v in metrics.items() if ":" not in name)


def format_table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[printable(" ".join(format_number(cell).split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def matrix_parts(summary: Mapping[str, Any]) -> tuple[list[str], list[list[Any]], str]:
    """Return the tasks, a row of their scores after each of them, and a line with the totals."""
    matrix = summary["matrix"]
    tasks = list(dict.fromkeys(task for row in matrix.values() for task in row))
    rows = [[f"after {k}", *(row.get(task, "") for task in tasks)] for k, row in matrix.items()]
    return tasks, rows, format_metrics({name: summary[name] for name in ("average", "forgetting")})


def format_matrix(split: str, metric: str, summary: Mapping[str, Any]) -> str:
    """Show the scores of all tasks after each task."""
    tasks, rows, totals = matrix_parts(summary)
    return f"{format_table([[f'{split} {metric}', *tasks], *rows])}\n{totals}"
