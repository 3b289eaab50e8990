"""Both sides' vocabularies, and what else is learned from the training pairs before a step."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..text.config import VocabularyConfig
from ..text.scripts import bleu_tokenizer
from ..text.vocabulary import Vocabulary, empty_vocabulary, extended
from .data import Parallel, pairs

Read = Callable[[], Iterable[tuple[str, str]]]


def extended_vocabularies(
    corpus: Parallel, assets: Mapping[str, Any], config: VocabularyConfig, copies: bool
) -> dict[str, Any]:
    """Return both vocabularies, with this corpus's new words."""
    return vocabularies_of(lambda: (p[1:] for p in pairs(corpus, {})), assets, config, copies)


def vocabularies_of(
    read: Read, assets: Mapping[str, Any], config: VocabularyConfig, copies: bool
) -> dict[str, Any]:
    """Return both vocabularies, with the new words of the pairs that `read` gives.

    If the model `copies` unknown words, some are left out for it to learn that from.
    """
    old = (
        assets.get("source") or empty_vocabulary(config, reversible=False),
        assets.get("target") or empty_vocabulary(config),
    )
    source = extended(old[0], lambda: (text for text, _ in read()), config)
    target = extended(old[1], lambda: (text for _, text in read()), config)
    sides = Vocabulary(source), Vocabulary(target)
    if (stretch := _stretch(read, sides)) > target.get("stretch", 1):
        target["stretch"] = stretch
    if (tokenizer := bleu_tokenizer(text for _, text in read())) != "13a":
        target.setdefault("bleu", tokenizer)
    knows_all = config.tokens in ("words", "spaces") and config.min_count == 1
    if copies and knows_all and (names := _copied_once(read, sides)):
        for asset, before in zip((source, target), old, strict=True):
            new = asset["tokens"][len(before["tokens"]) :]
            asset["tokens"] = [*before["tokens"], *(token for token in new if token not in names)]
        target["copies"] = True
    return {"source": source, "target": target}


def _stretch(read: Read, sides: tuple[Vocabulary, Vocabulary]) -> int:
    """A target's tokens for each of its source's: about 4 from English words to Thai letters."""
    some = list(itertools.islice(read(), 2000))
    source, target = (sum(len(sides[n].split(pair[n])) for pair in some) for n in (0, 1))
    return round(target / max(1, source))


def _copied_once(read: Read, sides: tuple[Vocabulary, Vocabulary]) -> set[str]:
    """Words that stand on both sides of one pair, and nowhere else: names and numbers, mostly.

    A model that knows all its training words never learns to write an unknown one, so
    `search.copy_unknown` could never act. These words are left unknown, for it to learn from.
    """
    counts, copied = collections.Counter[str](), set[str]()
    for pair in read():
        source, target = (set(words.split(text)) for words, text in zip(sides, pair, strict=True))
        counts.update(source | target)
        copied |= source & target
    return {word for word in copied if counts[word] == 1}
