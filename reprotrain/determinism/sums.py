"""Sums and running means add floats in one fixed way.

From Python 3.12 `sum` compensates for rounding, which changes the last bit.
"""

from collections.abc import Iterable, Mapping
from typing import SupportsFloat


def added(values: Iterable[float]) -> float:
    """Add floats from left to right."""
    total = 0.0
    for value in values:
        total += value
    return total


# A name, a mean, and what it is a mean over. On a GPU, `float` waits for them.
Reading = tuple[str, SupportsFloat, SupportsFloat]


class Meter(dict[str, tuple[float, float]]):
    """Keeps running means: for each name, a weighted sum and the sum of the weights."""

    def add(self, readings: Iterable[Reading]) -> None:
        for name, value, count in readings:
            if weight := float(count):
                total, weights = self.get(name, (0.0, 0.0))
                self[name] = total + float(value) * weight, weights + weight

    def absorb(self, other: Mapping[str, tuple[float, float]]) -> None:
        for name, (value, weight) in other.items():
            total, weights = self.get(name, (0.0, 0.0))
            self[name] = total + value, weights + weight

    def means(self) -> dict[str, float]:
        return {name: total / weights for name, (total, weights) in self.items()}
