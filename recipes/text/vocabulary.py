"""Turning text into ids and back."""

import base64
import collections
import dataclasses
import functools
import io
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import regex
import xxhash

from reprotrain import ReprotrainError

from .config import VocabularyConfig
from .scripts import TIGHT, lacks_spaces

# These have ids and no spelling, so a text that says "<pad>" or "</s>" stays text.
PAD, UNKNOWN, START, END = range(4)
SPECIALS = 4
_WORD = regex.compile(r"\w+(?:['\u2019]\w+)*|&\w+;\w*|<\w+>|\S")
_GAP = "\t"
_SUBWORD_SAMPLE = 1_000_000  # lines that SentencePiece learns from


def normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def split_words(text: str) -> list[str]:
    """Split at white space and around punctuation."""
    return [p for w in text.split() for p in ([w] if w.isalnum() else _WORD.findall(w))]


@functools.lru_cache(maxsize=1 << 16)
def _glued(chunk: str) -> list[str]:
    """Split "(a)," into "( ", "a", " )", " ,": a space marks the side that touched."""
    pieces: list[str] = _WORD.findall(chunk)
    for i in range(1, len(pieces)):
        if pieces[i][0].isalnum():
            pieces[i - 1] += " "
        else:
            pieces[i] = " " + pieces[i]
    return pieces


def _by_character(text: str, reversible: bool) -> list[str]:
    """In a script without spaces, tokens touch unless a `_GAP` stands between them."""
    tokens: list[str] = []
    for chunk in text.split():
        parts = filter(None, TIGHT.split(chunk))
        split = _glued if reversible else _WORD.findall
        pieces = [p for part in parts for p in ([part] if TIGHT.match(part) else split(part))]
        if reversible and tokens and (TIGHT.match(tokens[-1]) or TIGHT.match(pieces[0])):
            tokens.append(_GAP)
        tokens += pieces
    return tokens


class Vocabulary:
    """With `reversible`, words remember how they touched, so `decode` gives readable text."""

    def __init__(self, asset: Mapping[str, Any]) -> None:
        self.asset = asset
        self.kind, self.tokens = asset["kind"], asset["tokens"]
        self.ids = {token: i for i, token in enumerate(self.tokens, SPECIALS)}
        self.pieces: Any = None
        if asset["model"]:
            model = base64.b64decode(asset["model"])
            self.pieces = _sentencepiece().SentencePieceProcessor(model_proto=model)

    def __len__(self) -> int:
        return SPECIALS + len(self.tokens)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(ascii(sorted(self.asset.items())).encode())

    def split(self, text: str) -> Sequence[str]:
        text = normalized(text.lower() if self.asset["lowercase"] else text)
        if self.kind == "characters":
            return text
        if self.kind == "subwords":
            return self.pieces.encode(text, out_type=str)  # type: ignore[no-any-return]
        if self.kind == "spaces":
            return text.split()
        if self.asset.get("unspaced"):
            return _by_character(text, self.asset["reversible"])
        if not self.asset["reversible"]:
            return split_words(text)
        return [p for w in text.split() for p in ([w] if w.isalnum() else _glued(w))]

    def number(self, tokens: Iterable[str]) -> list[int]:
        return list(map(self.ids.get, tokens, itertools.repeat(UNKNOWN)))

    def encode(self, text: str) -> list[int]:
        return self.number(self.split(text))

    def token(self, index: int) -> str:
        return "<unk>" if index < SPECIALS else str(self.tokens[index - SPECIALS])

    def join(self, tokens: Iterable[str]) -> str:
        if self.kind == "characters":
            return "".join(tokens)
        if self.kind == "subwords":
            return "".join(tokens).replace("\u2581", " ").strip()
        if self.asset.get("unspaced"):
            tokens = (f" {t} " if t == _GAP or TIGHT.match(t) else t for t in tokens)
        return regex.sub("  +", "", " ".join(tokens)).replace(_GAP, " ").strip()

    def decode(self, ids: Iterable[int]) -> str:
        return self.join(map(self.token, ids))


def empty_vocabulary(config: VocabularyConfig, reversible: bool = True) -> dict[str, Any]:
    return {
        "kind": config.tokens,
        "lowercase": config.lowercase,
        "reversible": reversible,
        "tokens": [],
        "model": "",
    }


def extended(
    asset: Mapping[str, Any], texts: Callable[[], Iterable[str]], config: VocabularyConfig
) -> dict[str, Any]:
    """Return a vocabulary with the texts' new tokens after the old ones, whose ids stay."""
    if (asset["kind"], asset["lowercase"]) != (config.tokens, config.lowercase):
        raise ReprotrainError(
            f"The parent run has vocabulary.tokens={asset['kind']} and "
            f"lowercase={asset['lowercase']}. Use the same."
        )
    if config.tokens == "subwords" and not asset["model"]:
        asset = {**asset, "model": _learn_subwords(texts(), config)}
        config = dataclasses.replace(config, min_count=1)
    if config.tokens == "words" and lacks_spaces(texts()):
        asset = {**asset, "unspaced": True}
    known = Vocabulary(asset)
    counts = collections.Counter(itertools.chain.from_iterable(map(known.split, texts())))
    frequent = [t for t in by_frequency(counts)[: config.size] if counts[t] >= config.min_count]
    return {**asset, "tokens": [*known.tokens, *(t for t in frequent if t not in known.ids)]}


def by_frequency(counts: Mapping[str, int]) -> list[str]:
    """Ties go by spelling, so that neither the hash seed nor the order of lines matters."""
    return sorted(counts, key=lambda token: (-counts[token], token))


def _sentencepiece() -> Any:
    try:
        import sentencepiece
    except ImportError:
        raise ReprotrainError(
            "vocabulary.tokens=subwords needs a package: pip install sentencepiece"
        ) from None
    return sentencepiece


def _learn_subwords(texts: Iterable[str], config: VocabularyConfig) -> str:
    model = io.BytesIO()
    lines = (normalized(t.lower() if config.lowercase else t) for t in texts if t.strip())
    sample = list(
        itertools.islice((line for text in lines for line in text.split("\n")), _SUBWORD_SAMPLE)
    )
    try:
        _sentencepiece().SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="bpe",
            vocab_size=config.size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            max_sentence_length=1 << 30,
            num_threads=1,  # the pieces depend on the number of threads
            minloglevel=2,
            normalization_rule_name="identity",  # its default, NFKC, would rewrite the text
        )
    except RuntimeError as error:
        raise ReprotrainError(
            f"SentencePiece could not learn {config.size} subwords: {error}"
        ) from None
    return base64.b64encode(model.getvalue()).decode()
