"""From a text as people type it to words as training had them, and from tags to spans in it."""

import re
from collections.abc import Collection
from typing import Any

from reprotrain.log import log

from ..text.inputs import Input
from ..text.scripts import UNSPACED, by_character, finest_split
from ..text.vocabulary import normalized, split_words
from .spans import scheme_of, spans_of

_LONGEST_WORD = 6  # characters without spaces. More are likely to be several words
_MOST_JOINED = 30  # pieces of one word


def as_input(given: str | list[str], row: int) -> Input:
    if isinstance(given, list):
        return Input(" ".join(given), row, more=given)
    return given if isinstance(given, Input) else Input(given, row)


class Splitter:
    """Splits around punctuation, but for a word that training had, or had the shape of."""

    def __init__(self, forms: Collection[str]) -> None:
        self.forms, self.finest = {*forms}, finest_split(forms)
        # "@paul" stands for "@mary" too. "Mr." must not stand for each sentence's last word.
        self.shapes = {_shape(form) for form in forms if form[-1].isalnum()}

    def words_in(self, inputs: list[Any]) -> list[list[str]]:
        given = [getattr(each, "more", ()) or each for each in inputs]
        return [self._words_of(each) if isinstance(each, str) else each for each in given]

    def _words_of(self, text: str) -> list[str]:
        words = [word for chunk in text.split() for word in self._joined(split_words(chunk))]
        words = [piece for word in words for piece in self.finest(word)] if self.finest else words
        if long := next((w for w in words if _is_several_words(w) and w not in self.forms), None):
            log.warning(
                f"'{long[:40]}' is tagged as one word. Put spaces between the words of such a "
                "text, as the training data has them on lines of their own."
            )
        return words

    def _joined(self, pieces: list[str]) -> list[str]:
        words, start = [], 0
        while start < len(pieces):
            ends = range(min(len(pieces), start + _MOST_JOINED), start + 1, -1)
            end = next((n for n in ends if self._is_one("".join(pieces[start:n]))), start + 1)
            words.append("".join(pieces[start:end]))
            start = end
        return words

    def _is_one(self, word: str) -> bool:
        return normalized(word) in self.forms or _shape(word) in self.shapes


def _shape(word: str) -> str:
    return re.sub(r"[^\W\d]\w*", "a", re.sub(r"\d+", "0", word))


def _is_several_words(word: str) -> bool:
    return bool(UNSPACED.search(word)) and len(by_character(word)) > _LONGEST_WORD


def tagged(given: Any, words: list[str], tags: list[str], labels: list[str]) -> dict[str, Any]:
    """What `predict` gives for a sentence. A list of words counts as joined by spaces."""
    text, starts, at = given if isinstance(given, str) else " ".join(given), [], 0
    for word in words:
        starts.append(text.index(word, at))
        at = starts[-1] + len(word)
    scheme, spans = scheme_of(labels), []
    for start, end, kind in spans_of(tags, scheme):
        first, last = starts[start], starts[end - 1] + len(words[end - 1])
        place = {"start_char": first, "end_char": last, "text": text[first:last]}
        spans += [{"start": start, "end": end, "label": kind, **place}] * bool(
            scheme[tags[start]][0]
        )
    return {"tokens": words, "tags": tags, "spans": spans}
