"""The makings of the generated corpora: a stable random stream and invented words."""

import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class StableRandom:
    """Draws built on `random.random`, the one method whose stream Python promises to keep."""

    def __init__(self, *key: object) -> None:
        self.random = random.Random("/".join(map(str, key))).random

    def below(self, limit: int) -> int:
        return int(self.random() * limit)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def words(self, count: int, syllables: int = 2) -> list[str]:
        """Invent different, pronounceable words."""
        found: dict[str, None] = {}
        while len(found) < count:
            found[
                "".join(self.pick("bdfgklmnprstvz") + self.pick("aeiou") for _ in range(syllables))
            ] = None
        return list(found)


NOUNS = """
    baker pilot farmer doctor sailor painter teacher dancer robot tiger rabbit horse eagle spider
    turtle king queen friend student driver singer giant otter raven
""".split()
VERBS = "see follow help greet find paint call visit trust admire warn feed thank lift".split()
ADJECTIVES = "old young small tall quiet clever brave tired happy green proud gentle".split()
PREPOSITIONS = ["near", "behind", "beside", "without"]
