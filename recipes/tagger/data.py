"""Tagged sentences, their vocabularies, and batches of them."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..text import overflow, sources
from ..text.batching import padded
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.labels import header_doubts, report_unseen
from ..text.rows import Lines
from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, StableRandom
from ..text.vocabulary import normalized
from .config import ColumnsConfig
from .conll import Sentence, read_sentences
from .layout import TAG

PAD, UNKNOWN, FIRST = 0, 1, 2
VOCABULARIES = ("forms", "words", "characters")  # forms keep their case, and key the memory
_LONGEST = 32  # a longer word is read as its two ends
_FILES = {
    "ud_ewt": {"train": "en_ewt-ud-dev.conllu", "test": "en_ewt-ud-test.conllu"},
    "wnut17": {
        "train": "wnut17train.conll",
        "valid": "emerging.dev.conll",
        "test": "emerging.test.annotated",
    },
}


class Example(NamedTuple):
    words: list[str]
    tags: list[str]


class Batch(NamedTuple):
    forms: Tensor  # [B, T]
    words: Tensor  # [B, T]
    lengths: Tensor  # [B]
    characters: Tensor  # [B, C], the sentence with a space around each word
    character_counts: Tensor  # [B]
    spaces: Tensor  # [B, T + 1], where those spaces are
    tags: Tensor  # [B, T]; -1 for a tag that training has not seen
    gold: list[list[str]]


def find(config: ColumnsConfig, split: str, task: str) -> Corpus[ColumnsConfig] | None:
    def named(split: str) -> Path | None:
        if config.name == "synthetic":
            return sources.generated(f"{split}.conll", _synthetic(split, task))
        if config.name not in _FILES:
            raise sources.unknown_dataset(config.name, ["synthetic", *_FILES])
        file = _FILES[config.name].get(split)
        return None if file is None else sources.fetch(config.name, file)

    source = sources.locate(config, split, task, named)
    return Corpus.of(source, config) if source else None


def contents(corpus: Corpus[ColumnsConfig]) -> dict[str, list[str]]:
    """The different forms, words, characters and tags of a split."""
    forms, tags = set[str](), set[str]()
    for sentence in sentences_of(corpus, {}):
        forms.update(sentence.words)
        tags.update(sentence.tags)
    found = forms, {form.lower() for form in forms}, set(" ".join([*forms, ""])), tags
    return dict(zip([*VOCABULARIES, "tags"], map(sorted, found), strict=True))


def sentences_of(corpus: Corpus[ColumnsConfig], notes: Notes) -> Iterator[Sentence]:
    lines = Lines(corpus.source.path, corpus.settings.encoding)
    for line, words, tags in corpus.source.select(read_sentences(lines, corpus.settings, notes)):
        yield Sentence(line, [*map(normalized, words)], [*map(normalized, tags)])


def _cut_to_size(
    corpus: Corpus[ColumnsConfig], notes: Notes, labels: list[str], max_len: int
) -> Rows:
    room, policy = max_len - 2, corpus.settings.overflow
    notes.update(tokens=0, truncated=0, tokens_cut=0)
    known, unseen = set(labels), dict[str, int]()
    for line, words, tags in sentences_of(corpus, notes):
        unseen = {tag: line for tag in tags if tag not in known} | unseen
        notes["tokens"] += len(words)
        if len(words) > room and policy == "error":
            raise overflow.too_long(f"{corpus.source.path}, line {line},", len(words), max_len)
        if len(words) > room and policy == "truncate":
            notes["truncated"] += 1
            notes["tokens_cut"] += len(words) - room
        for at in range(0, len(words), room) if policy == "window" else [0]:
            yield ["\t".join(column[at : at + room]).encode() for column in (words, tags)]
    report_unseen(notes, "tags", unseen)


class Sentences(Tokenised):
    noun, compared = "sentences", -2

    def __init__(self, corpus: Corpus[ColumnsConfig], labels: list[str], max_len: int) -> None:
        arrays = corpus.arrays({"words": "B", "tags": "B"}, _cut_to_size, labels, max_len)
        super().__init__(corpus, arrays, lack="no sentences")
        self.report_cut(arrays.notes["tokens"], max_len, can_window=True)
        self.lengths = arrays.columns[0].lengths  # in bytes, which the time follows

    def __getitem__(self, index: int) -> Example:
        return Example(
            *(column[index].tobytes().decode().split("\t") for column in self.arrays.columns)
        )

    def show(self, example: Example) -> str:
        return " ".join(map("{}/{}".format, example.words, example.tags))

    def label_counts(self) -> dict[str, int]:
        return collections.Counter(tag for index in range(len(self)) for tag in self[index].tags)

    def doubts(self) -> Iterator[str]:
        some = [self[index] for index in range(min(len(self), 2000))]
        words, tags = (len({item for example in some for item in example[n]}) for n in (0, 1))
        if tags > (0.7 * words if tags > 20 else words):
            yield f"{words:,} different words have {tags:,} tags. See data.word and data.tag."
        else:
            remedy = "call its columns word and tag, or delete it"
            yield from header_doubts(self.label_counts(), some[0].tags[:1], TAG.names, remedy)

    def stats(self) -> dict[str, int]:
        return {key: self.arrays.notes[key] for key in ("tokens", "truncated", "tokens_cut")}


class Numberer:
    def __init__(self, assets: Mapping[str, Any]) -> None:
        self.ids = {
            key: {item: i for i, item in enumerate(assets[key], FIRST)} for key in VOCABULARIES
        }
        self.tags = {tag: i for i, tag in enumerate(assets["labels"])}

    def batch(self, examples: Sequence[Example]) -> Batch:
        def numbered(key: str, rows: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
            return padded([[self.ids[key].get(item, UNKNOWN) for item in row] for row in rows])

        half = _LONGEST // 2
        spelled = [
            [w if len(w) <= _LONGEST else w[:half] + w[-half:] for w in e.words] for e in examples
        ]
        forms, lengths = numbered("forms", [example.words for example in examples])
        words, _ = numbered("words", [[word.lower() for word in e.words] for e in examples])
        return Batch(
            forms,
            words,
            lengths,
            *numbered("characters", [f" {' '.join(words)} " for words in spelled]),
            padded([np.cumsum([0, *(len(word) + 1 for word in words)]) for words in spelled])[0],
            padded([[self.tags.get(tag, -1) for tag in example.tags] for example in examples])[0],
            [example.tags for example in examples],
        )


def _synthetic(split: str, task: str) -> Iterator[str]:
    """Names are invented, so a new one is known only by its ending and its surroundings."""
    draws, endings = StableRandom("tags", split, task), StableRandom("endings", task).words(3, 1)
    names = [word.capitalize() for word in draws.words(300)]
    for _ in range({"train": 2000, "valid": 200, "test": 200}[split]):
        rows = []
        for role in ("subject", "object", "place")[: 2 + draws.below(2)]:
            rows += {
                "subject": [],
                "object": [f"{draws.pick(VERBS)}s O"],
                "place": [f"{draws.pick(PREPOSITIONS)} O"],
            }[role]
            if draws.chance(0.4):
                adjective = _perhaps(draws, f"{draws.pick(ADJECTIVES)} O")
                rows += ["the O", *adjective, f"{draws.pick(NOUNS)} O"]
            elif role == "place":
                rows.append(f"{draws.pick(names)} B-LOC")
            elif draws.chance(0.3):
                rows.append(f"{draws.pick(names)}{draws.pick(endings)} B-ORG")
            else:
                rows.append(f"{draws.pick(names)} B-PER")
                rows += _perhaps(draws, f"{draws.pick(names)} I-PER")
        yield from [*rows, ". O", ""]


def _perhaps(draws: StableRandom, row: str) -> list[str]:
    return [row] if draws.below(2) else []
