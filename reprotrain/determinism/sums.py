"""Adding floats in one way. From Python 3.12 `sum` compensates, which changes the last bit."""

from collections.abc import Iterable


def added(values: Iterable[float]) -> float:
    total = 0.0
    for value in values:
        total += value
    return total
