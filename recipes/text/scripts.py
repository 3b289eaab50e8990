"""Scripts in which no space stands between words."""

from collections.abc import Iterable

import regex

_HAN, _KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}\u30fc"
_UNSPACED = rf"{_HAN}{_KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}"
_OWN_PUNCTUATION = r"\p{Arabic}\p{Devanagari}\p{Bengali}\p{Gurmukhi}\p{Armenian}\p{Ethiopic}"
UNSPACED = regex.compile(rf"[{_UNSPACED}]")
_PIECE = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^{_UNSPACED}]+")


def by_character(word: str) -> list[str]:
    """Each character of such a script, with its marks. What stands between them stays whole."""
    return _PIECE.findall(word)


def bleu_tokenizer(tokens: Iterable[str]) -> str:
    """The one of sacrebleu's that suits a vocabulary. Its default splits only Western text."""
    text = "".join(tokens)

    def share(script: str) -> float:
        return len(regex.findall(f"[{script}]", text)) / max(1, sum(map(str.isalpha, text)))

    if share(_UNSPACED) > 0.2:
        return "zh" if share(_HAN) > 0.98 * share(_UNSPACED) else "char"
    return "intl" if share(_OWN_PUNCTUATION) > 0.2 else "13a"
