"""Scripts in which no space stands between words."""

import collections
import itertools
from collections.abc import Callable, Iterable

import regex

_HAN, _KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}\u30fc"
_UNSPACED = rf"{_HAN}{_KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"
_OWN_PUNCTUATION = r"\p{Arabic}\p{Devanagari}\p{Bengali}\p{Gurmukhi}\p{Armenian}\p{Ethiopic}"
UNSPACED = regex.compile(rf"[{_UNSPACED}]")
_WIDE_PUNCTUATION = r"\u3001-\u303f\u30fb\uff01-\uff65"
TIGHT = regex.compile(rf"([{_UNSPACED}{_WIDE_PUNCTUATION}]\p{{M}}*)")
_PHRASE = regex.compile(rf"[{_UNSPACED}]++(?: [{_UNSPACED}]++)*+")
_RUN = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]+|[^{_UNSPACED}\p{{Hangul}}]+")
_CODE_POINT = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]|[^{_UNSPACED}\p{{Hangul}}]+")
_UNIT = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]\p{{M}}*")
_PIECE = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^{_UNSPACED}]+")


def by_character(word: str) -> list[str]:
    """Each character of such a script, with its marks. What stands between them stays whole."""
    return _PIECE.findall(word)


def finest_split(tokens: Iterable[str]) -> Callable[[str], list[str]] | None:
    """How these were split, if into single code points or characters of such a script.

    Korean, which has spaces, is tagged by syllable too.
    """
    own = [token for token in tokens if _UNIT.search(token)]
    if own and all(len(token) == 1 for token in own):
        return _CODE_POINT.findall
    return by_character if own and all(map(_UNIT.fullmatch, own)) else None


def lacks_spaces(texts: Iterable[str]) -> bool:
    """Whether the texts hold such a script, and nobody has put spaces between its words."""
    size = touching = apart = 0
    for text in texts:  # all of them: a file may be sorted by language
        size += len(text)
        for phrase in () if text.isascii() else _PHRASE.findall(text):
            apart += (gaps := phrase.count(" "))
            touching += len(phrase) - 1 - 2 * gaps
    return touching > 0.01 * size and apart < 0.15 * touching


def in_pairs(word: str) -> list[str]:
    """What search engines index in place of words: each two neighbours, and each Han character.

    Korean has spaces, but hangs its particles on the words, and is treated alike.
    """
    terms: list[str] = []
    for run in _RUN.findall(word):
        units = _UNIT.findall(run) if _UNIT.match(run) else [run]
        terms += [*map("".join, itertools.pairwise(units))] or units
        terms += regex.findall(_HAN, run) if len(units) > 1 else []
    return terms


def bleu_tokenizer(texts: Iterable[str]) -> str:
    """The one of sacrebleu's that suits running text. Its default splits only Western text."""
    counts = collections.Counter(itertools.chain.from_iterable(texts))
    letters = max(1, sum(n for character, n in counts.items() if character.isalpha()))

    def share(script: str) -> float:
        return sum(map(counts.__getitem__, regex.findall(f"[{script}]", "".join(counts)))) / letters

    if share(_UNSPACED) > 0.2:
        return "zh" if share(_HAN) > 0.98 * share(_UNSPACED) else "char"
    if share(r"\p{Hangul}") > 0.2:  # its own tokenizer needs a dictionary
        return "char"
    return "intl" if share(_OWN_PUNCTUATION) > 0.2 else "13a"
