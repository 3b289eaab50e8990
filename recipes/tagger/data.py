"""Tagged sentences, their vocabularies, and batches of them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..text import overflow, sources
from ..text.batching import padded
from ..text.cache import Notes, cached, remembered
from ..text.labels import report_unseen
from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, Dice
from .config import ColumnsConfig, TaggerConfig
from .conll import Sentence, read_sentences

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


def find(config: ColumnsConfig, split: str, task: str) -> sources.Source | None:
    def named(split: str) -> Path | None:
        if config.name == "synthetic":
            return sources.generated(f"{split}.conll", _synthetic(split, task))
        if config.name not in _FILES:
            raise sources.unknown_dataset(config.name, ["synthetic", *_FILES])
        file = _FILES[config.name].get(split)
        return None if file is None else sources.fetch(config.name, file)

    return sources.locate(config, split, task, named)


def _how(source: sources.Source, config: ColumnsConfig) -> list[Any]:
    return [source.part, source.share, config.word, config.tag, config.encoding]


def _sentences(source: sources.Source, config: ColumnsConfig) -> Iterator[Sentence]:
    return source.select(read_sentences(source.path, config))


def contents(source: sources.Source, config: ColumnsConfig) -> dict[str, list[str]]:
    """The different forms, words, characters and tags of a split."""

    def read() -> dict[str, list[str]]:
        forms, tags = set[str](), set[str]()
        for sentence in _sentences(source, config):
            forms.update(sentence.words)
            tags.update(sentence.tags)
        found = forms, {form.lower() for form in forms}, set(" ".join([*forms, ""])), tags
        return dict(zip([*VOCABULARIES, "tags"], map(sorted, found), strict=True))

    return dict(remembered([source.path], _how(source, config), read))


class Sentences:
    def __init__(self, source: sources.Source, config: TaggerConfig, labels: list[str]) -> None:
        max_len, policy = config.model.max_len, config.data.overflow
        room = max_len - 2

        def rows(notes: Notes) -> Iterator[tuple[Any, ...]]:
            notes.update(tokens=0, truncated=0, tokens_cut=0)
            known, unseen = set(labels), dict[str, int]()
            for line, words, tags in _sentences(source, config.data):
                unseen = {tag: line for tag in tags if tag not in known} | unseen
                notes["tokens"] += len(words)
                if len(words) > room and policy == "error":
                    raise overflow.too_long(f"{source.path}, line {line},", len(words), max_len)
                if len(words) > room and policy == "truncate":
                    notes["truncated"] += 1
                    notes["tokens_cut"] += len(words) - room
                for at in range(0, len(words) if policy == "window" else 1, room):
                    yield tuple(
                        "\t".join(column[at : at + room]).encode() for column in (words, tags)
                    )
            report_unseen(notes, "tags", unseen)

        how = [_how(source, config.data), max_len, policy, labels]
        self.arrays = cached([source.path], how, "BB", rows)
        if not len(self):
            raise source.empty("no sentences")
        notes = self.arrays.notes
        overflow.report_cut(
            source.describe(),
            notes["truncated"],
            notes["tokens_cut"],
            notes["tokens"],
            max_len,
            True,
        )
        self.lengths = self.arrays.columns[0].lengths  # in bytes, which the time follows

    def __len__(self) -> int:
        return len(self.arrays.columns[0])

    def __getitem__(self, index: int) -> Example:
        return Example(
            *(column[index].tobytes().decode().split("\t") for column in self.arrays.columns)
        )

    def show(self, example: Example) -> str:
        return " ".join(map("{}/{}".format, *example))

    def digest(self) -> str:
        return self.arrays.digest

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
    dice, endings = Dice("tags", split, task), Dice("endings", task).words(3, 1)
    names = [word.capitalize() for word in dice.words(300)]
    for _ in range({"train": 2000, "valid": 200, "test": 200}[split]):
        rows = []
        for role in ("subject", "object", "place")[: 2 + dice.below(2)]:
            rows += {
                "subject": [],
                "object": [f"{dice.pick(VERBS)}s O"],
                "place": [f"{dice.pick(PREPOSITIONS)} O"],
            }[role]
            if dice.chance(0.4):
                rows += [
                    "the O",
                    *[f"{dice.pick(ADJECTIVES)} O"] * dice.below(2),
                    f"{dice.pick(NOUNS)} O",
                ]
            elif role == "place":
                rows.append(f"{dice.pick(names)} B-LOC")
            elif dice.chance(0.3):
                rows.append(f"{dice.pick(names)}{dice.pick(endings)} B-ORG")
            else:
                rows += [
                    f"{dice.pick(names)} B-PER",
                    *[f"{dice.pick(names)} I-PER"] * dice.below(2),
                ]
        yield from [*rows, ". O", ""]
