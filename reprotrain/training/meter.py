"""Running means."""

from collections.abc import Iterable, Mapping

Reading = tuple[str, float, float]  # name, mean, what it is a mean over


class Meter(dict[str, tuple[float, float]]):
    """For each name, a weighted sum and the sum of the weights."""

    def add(self, readings: Iterable[Reading]) -> None:
        for name, value, weight in readings:
            if weight:
                total, weights = self.get(name, (0.0, 0.0))
                self[name] = total + value * weight, weights + weight

    def absorb(self, other: Mapping[str, tuple[float, float]]) -> None:
        for name, (value, weight) in other.items():
            total, weights = self.get(name, (0.0, 0.0))
            self[name] = total + value, weights + weight

    def means(self) -> dict[str, float]:
        return {name: total / weights for name, (total, weights) in self.items()}
