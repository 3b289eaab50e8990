"""A synthetic language pair: a little English, and an invented language.

The target puts the verb last, adjectives after nouns and prepositions after their
phrases. Its articles and adjectives agree with a noun's gender, which English does not
show, and nouns mark their case. So a model has to reorder and to look back.
"""

from collections.abc import Iterator

from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, StableRandom

SIZES = {"train": 8000, "valid": 200, "test": 300}


def sentence_pairs(split: str, task: str) -> Iterator[str]:
    """Yield a header and tab-separated pairs. No sentence is in two splits."""
    english = [*NOUNS, *VERBS, *ADJECTIVES, *PREPOSITIONS]
    lexicon = dict(zip(english, StableRandom("lexicon", task).words(len(english)), strict=True))
    draws, pairs = StableRandom("pairs", task), dict[str, str]()
    names = ["test", "valid", "train"]
    first = sum(SIZES[name] for name in names[: names.index(split)])
    while len(pairs) < first + SIZES[split]:
        subject, subject_out, plural = _phrase(draws, lexicon, "")
        thing, thing_out, _ = _phrase(draws, lexicon, "m")
        verb = draws.pick(VERBS)
        source = [*subject, verb if plural else f"{verb}s", *thing]
        target = [*subject_out, *thing_out, lexicon[verb] + ("nt" if plural else "t")]
        if draws.chance(0.4):
            place, place_out, _ = _phrase(draws, lexicon, "")
            preposition = draws.pick(PREPOSITIONS)
            source, target = (
                [*source, preposition, *place],
                [*place_out, lexicon[preposition], *target],
            )
        pairs[" ".join(source).capitalize() + "."] = " ".join(target).capitalize() + "."
    yield "source\ttarget"
    yield from map("\t".join, list(pairs.items())[first:])


def _phrase(
    draws: StableRandom, lexicon: dict[str, str], case: str
) -> tuple[list[str], list[str], bool]:
    noun, plural = draws.pick(NOUNS), draws.chance(0.4)
    adjectives = [draws.pick(ADJECTIVES) for _ in range(draws.pick([0, 0, 1, 1, 2]))]
    number = "s" if plural else ""
    ending = "oa"[NOUNS.index(noun) % 2] + number
    source = ["the", *adjectives, noun + number]
    target = ["l" + ending, lexicon[noun] + (number or case)]
    return source, target + [lexicon[word][:-1] + "r" + ending for word in adjectives], plural
