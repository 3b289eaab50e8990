"""Scripts in which no space stands between words."""

import itertools
from collections.abc import Iterable

import regex

_HAN, _KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}\u30fc"
_UNSPACED = rf"{_HAN}{_KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"
_OWN_PUNCTUATION = r"\p{Arabic}\p{Devanagari}\p{Bengali}\p{Gurmukhi}\p{Armenian}\p{Ethiopic}"
UNSPACED = regex.compile(rf"[{_UNSPACED}]")
TIGHT = regex.compile(
    rf"([{_UNSPACED}\u3001-\u303f\u30fb\uff01-\uff65]\p{{M}}*)"
)  # or its punctuation
_RUN = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]+|[^{_UNSPACED}\p{{Hangul}}]+")
_UNIT = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]\p{{M}}*")
_PIECE = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^{_UNSPACED}]+")


def by_character(word: str) -> list[str]:
    """Each character of such a script, with its marks. What stands between them stays whole."""
    return _PIECE.findall(word)


def lacks_spaces(texts: Iterable[str]) -> bool:
    """Whether the texts hold such a script, and nobody has put spaces between its words."""
    sample = "\n".join(text[:1000] for text in itertools.islice(texts, 2000))
    touching, apart = (
        len(regex.findall(rf"[{_UNSPACED}]{gap}(?=[{_UNSPACED}])", sample)) for gap in ("", " ")
    )
    return touching > 0.01 * len(sample) and apart < 0.15 * touching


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


def bleu_tokenizer(tokens: Iterable[str]) -> str:
    """The one of sacrebleu's that suits a vocabulary. Its default splits only Western text."""
    text = "".join(tokens)

    def share(script: str) -> float:
        return len(regex.findall(f"[{script}]", text)) / max(1, sum(map(str.isalpha, text)))

    if share(_UNSPACED) > 0.2:
        return "zh" if share(_HAN) > 0.98 * share(_UNSPACED) else "char"
    if share(r"\p{Hangul}") > 0.2:  # its own tokenizer needs a dictionary
        return "char"
    return "intl" if share(_OWN_PUNCTUATION) > 0.2 else "13a"
