"""A synthetic language pair: a little English, and an invented language.

The target puts the verb last, adjectives after nouns and prepositions after their
phrases. Its articles and adjectives agree with a noun's gender, which English does not
show, and nouns mark their case. So a model has to reorder and to look back.
"""

from collections.abc import Iterator

from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, Dice

SIZES = {"train": 8000, "valid": 200, "test": 300}


def sentence_pairs(split: str, task: str) -> Iterator[str]:
    """Yield a header and tab-separated pairs. No sentence is in two splits."""
    english = [*NOUNS, *VERBS, *ADJECTIVES, *PREPOSITIONS]
    lexicon = dict(zip(english, Dice("lexicon", task).words(len(english)), strict=True))
    dice, pairs = Dice("pairs", task), dict[str, str]()
    names = ["test", "valid", "train"]
    first = sum(SIZES[name] for name in names[: names.index(split)])
    while len(pairs) < first + SIZES[split]:
        subject, subject_out, plural = _phrase(dice, lexicon, "")
        thing, thing_out, _ = _phrase(dice, lexicon, "m")
        verb = dice.pick(VERBS)
        source = [*subject, verb + "s" * (not plural), *thing]
        target = [*subject_out, *thing_out, lexicon[verb] + ("nt" if plural else "t")]
        if dice.chance(0.4):
            place, place_out, _ = _phrase(dice, lexicon, "")
            preposition = dice.pick(PREPOSITIONS)
            source, target = (
                [*source, preposition, *place],
                [*place_out, lexicon[preposition], *target],
            )
        pairs[" ".join(source).capitalize() + "."] = " ".join(target).capitalize() + "."
    yield "source\ttarget"
    yield from map("\t".join, list(pairs.items())[first:])


def _phrase(dice: Dice, lexicon: dict[str, str], case: str) -> tuple[list[str], list[str], bool]:
    noun, plural = dice.pick(NOUNS), dice.chance(0.4)
    adjectives = [dice.pick(ADJECTIVES) for _ in range(dice.pick([0, 0, 1, 1, 2]))]
    ending = "oa"[NOUNS.index(noun) % 2] + "s" * plural
    source = ["the", *adjectives, noun + "s" * plural]
    target = ["l" + ending, lexicon[noun] + "s" * plural + case * (not plural)]
    return source, target + [lexicon[word][:-1] + "r" + ending for word in adjectives], plural
