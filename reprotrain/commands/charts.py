"""This module draws line charts and confusion matrices as SVG."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from ..log import printable

Point = tuple[float, float]
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#777777")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 250, 56, 14, 10, 36
_POINTS = 400
_CELL, _MARGIN, _MOST_CLASSES = 26, 190, 24  # of a matrix


class Curve(NamedTuple):
    name: str
    colour: str
    points: list[Point]
    restarts: Sequence[int] = ()
    group: str = ""  # curves of one group are also shown as their mean and spread
    best: int | None = None  # the step


def chart(title: str, curves: Sequence[Curve]) -> str:
    curves = [c._replace(points=_thinned(c.points)) for c in curves if c.points]
    if not curves:
        return ""
    groups = dict.fromkeys(curve.group for curve in curves)
    bands = [band for group in groups if (band := _band(curves, group))]
    heights = [y for curve in curves for _, y in curve.points]
    heights += [y for band in bands for _, m, s in band for y in (m - s, m + s)]
    xs = _ticks(0, max(5, *(curve.points[-1][0] for curve in curves)))
    ys = _ticks(min(heights), max(heights))

    def across(x: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * x / xs[-1]:.1f}"

    def down(y: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (ys[-1] - y) / (ys[-1] - ys[0]):.1f}"

    def path(points: Sequence[Point]) -> str:
        return " ".join(f"{across(x)},{down(y)}" for x, y in points)

    parts = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 2}" text-anchor="middle">step</text>']
    for y in ys:
        parts.append(f'<polyline class="grid" points="{path([(0, y), (xs[-1], y)])}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{down(y)}" dy="4" text-anchor="end">{y:.4g}</text>')
    for x in xs:
        parts.append(f'<text x="{across(x)}" y="{_HEIGHT - 20}" text-anchor="middle">{x:g}</text>')
    for band in bands:
        outline = [(x, m + s) for x, m, s in band] + [(x, m - s) for x, m, s in reversed(band)]
        parts.append(f'<polygon class="band" points="{path(outline)}"/>')
    for curve in curves:
        name, stroke = f"<title>{escape(curve.name)}</title>", f'stroke="{curve.colour}"'
        parts.append(f'<polyline {stroke} points="{path(curve.points)}">{name}</polyline>')
        for x, y in curve.points if len(curve.points) <= 30 else ():
            dot = f'cx="{across(x)}" cy="{down(y)}" r="2.5" fill="{curve.colour}"'
            parts.append(f"<circle {dot}><title>step {x:g}: {y:.6g}</title></circle>")
        for step in (step for step in curve.restarts if step <= xs[-1]):
            line = f'class="restart" {stroke} points="{path([(step, ys[0]), (step, ys[-1])])}"'
            parts.append(f"<polyline {line}><title>restart at step {step}</title></polyline>")
        if curve.best is not None:
            x, y = min(curve.points, key=lambda point: abs(point[0] - (curve.best or 0)))
            ring = f'class="best" cx="{across(x)}" cy="{down(y)}" r="6" {stroke}'
            parts.append(f"<circle {ring}><title>best: step {curve.best}</title></circle>")
    for band in bands:
        parts.append(f'<polyline class="mean" points="{path([(x, m) for x, m, _ in band])}"/>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{''.join(parts)}</svg></figure>"


def matrix(confusion: Mapping[tuple[str | None, str | None], int]) -> str:
    """Draw how often each class was given, across, where each was due, down."""
    due, wrong = collections.Counter[Any](), collections.Counter[Any]()
    for (wanted, given), count in confusion.items():
        due[wanted] += count
        wrong.update(dict.fromkeys((wanted, given), count * (wanted != given)))
    shown = sorted(dict(wrong.most_common(_MOST_CLASSES)), key=lambda n: (n is None, n))
    names = [printable("(none)" if name is None else name) for name in shown]
    parts, size = [], _MARGIN + _CELL * len(shown)
    for row, (wanted, name) in enumerate(zip(shown, names, strict=True)):
        y, short = _MARGIN + _CELL * row, escape(name[:28])
        middle = y + _CELL / 2 + 4
        parts.append(f'<text x="{_MARGIN - 6}" y="{middle}" text-anchor="end">{short}</text>')
        turned = f"translate({middle} {_MARGIN - 6}) rotate(-90)"
        parts.append(f'<text transform="{turned}">{short}</text>')
        for column, given in enumerate(shown):
            x, count = _MARGIN + _CELL * column, confusion.get((wanted, given), 0)
            depth = 0.15 + 0.55 * count / due[wanted] if count else 0
            box = f'x="{x}" y="{y}" width="{_CELL}" height="{_CELL}" fill-opacity="{depth:.2f}"'
            said = escape(f"{name} taken for {names[column]}: {count:,}")
            colour = COLOURS[wanted != given]
            parts.append(f'<rect class="grid" {box} fill="{colour}"><title>{said}</title></rect>')
            number = count if count < 1000 else f"{count / 1000:.0f}k"
            place = f'x="{x + _CELL / 2}" y="{middle}" text-anchor="middle"'
            parts += [f"<text {place}>{number}</text>"] if count else []
    title = "The class due, down, and the class given, across"
    title += f": the {len(shown)} most confused of {len(wrong)}" * (len(shown) < len(wrong))
    frame = f'width="{size}" viewBox="0 0 {size} {size}"'
    svg = f'<svg class="matrix" {frame} role="img" aria-label="{title}">'
    return f"<figure><figcaption>{title}</figcaption>{svg}{''.join(parts)}</svg></figure>"


def _thinned(points: list[Point]) -> list[Point]:
    """Average equal stretches of points, so that a million steps make a small page."""
    size = math.ceil(len(points) / _POINTS)
    stretches = (points[at : at + size] for at in range(0, len(points), size))
    return [(stretch[-1][0], statistics.fmean(y for _, y in stretch)) for stretch in stretches]


def _band(curves: Sequence[Curve], group: str) -> list[tuple[float, float, float]]:
    """Return each step that a group's curves share, with their mean and standard deviation."""
    members = [dict(curve.points) for curve in curves if curve.group == group]
    shared = [x for x in members[0] if len(members) > 1 and all(x in each for each in members)]
    columns = ((x, [member[x] for member in members]) for x in shared)
    return [(x, statistics.fmean(ys), statistics.stdev(ys)) for x, ys in columns]


def _ticks(low: float, high: float) -> list[float]:
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    stride = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 6 >= high - low)
    return [stride * n for n in range(math.floor(low / stride), math.ceil(high / stride) + 1)]
