"""Tagged sentences, their vocabularies, and batches of them."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from reprotrain import ReprotrainError

from ..text import overflow, sources
from ..text.batching import padded
from ..text.cache import Arrays, Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.fields import are_numbers
from ..text.labels import report_unseen
from ..text.rows import Lines
from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, StableRandom
from ..text.vocabulary import normalized
from .config import ColumnsConfig
from .conll import Sentence, read_sentences

PAD, UNKNOWN, FIRST = 0, 1, 2
VOCABULARIES = ("forms", "words", "characters")  # forms keep their case, and key the memory
SHARED_COLUMNS = {"size": "i", "place": "i", "words": "B", "tags": "B"}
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
    place: Sequence[int] = ()  # its sentence's number, and that of its first word there


class Batch(NamedTuple):
    forms: Tensor  # [B, T]
    words: Tensor  # [B, T]
    lengths: Tensor  # [B]
    characters: Tensor  # [B, C], the sentence with a space around each word
    character_counts: Tensor  # [B]
    spaces: Tensor  # [B, T + 1], where those spaces are
    tags: Tensor  # [B, T]; -1 for a tag that training has not seen
    gold: list[Example]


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
    forms, tags, lengths = set[str](), set[str](), set[int]()
    for sentence in sentences_of(corpus, {}):
        forms.update(sentence.words)
        tags.update(sentence.tags)
        lengths.add(len(sentence.words))
    _check(corpus, forms, tags, lengths == {1} and len(forms) > 100)
    found = forms, {form.lower() for form in forms}, set(" ".join([*forms, ""])), tags
    return dict(zip([*VOCABULARIES, "tags"], map(sorted, found), strict=True))


def _check(corpus: Corpus[ColumnsConfig], words: set[str], tags: set[str], are_lone: bool) -> None:
    config, path = corpus.settings, corpus.source.path
    if are_numbers([*tags]) and config.tag_names is None:
        raise ReprotrainError(
            f"{path}: the tags are numbers, which do not show where a span is. Name them from 0 "
            "on, as in data.tag_names=[O,B-PER,I-PER]. If they mark no spans, data.tag_names=[]."
        )
    if are_lone and not config.word:
        raise ReprotrainError(
            f"{path}: each sentence has one word. Call the column that tells sentences apart "
            "sentence_id or, if that is meant, set data.word."
        )
    are_many = len(tags) > (0.7 * len(words) if len(tags) > 20 else len(words))
    if (are_many or are_numbers([*words])) and not (config.word or config.tag):
        raise ReprotrainError(
            f"{path}: {len(words):,} different words, such as '{min(words)[:40]}', have "
            f"{len(tags):,} tags. Name their columns with data.word and data.tag."
        )


def sentences_of(corpus: Corpus[ColumnsConfig], notes: Notes) -> Iterator[Sentence]:
    config, path = corpus.settings, corpus.source.path
    names = {str(number): name for number, name in enumerate(config.tag_names or ())}

    def read(notes: Notes) -> Iterator[Sentence]:
        return read_sentences(Lines(path, config.encoding, config.sheet), config, notes)

    for line, words, tags in corpus.select(read, lambda each: " ".join(each.words), notes):
        if names and (lacking := {*tags} - {*names, *names.values()}):
            raise ReprotrainError(f"{path}, line {line}: data.tag_names lacks {min(lacking)}.")
        yield Sentence(line, [*map(normalized, words)], [normalized(names.get(t, t)) for t in tags])


def windows(pieces: Sequence[Sequence[Any]], room: int) -> Iterator[slice]:
    """Runs of whole words, whose pieces fit the model."""
    start, size = 0, 0
    for at, word in enumerate(pieces):
        if at > start and size + len(word) > room:
            yield slice(start, at)
            start, size = at, 0
        size += len(word)
    if pieces:
        yield slice(start, len(pieces))


def in_windows(
    corpus: Corpus[ColumnsConfig],
    notes: Notes,
    labels: list[str],
    split: Callable[[list[str]], list[Any]],
    max_len: int,
    marks: int,
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield the pieces of each window's words, and its `SHARED_COLUMNS`. All words are scored."""
    policy, known, unseen = corpus.settings.overflow, set(labels), dict[str, int]()
    most = 1 if corpus.cuts_training else None
    for number, (line, words, tags) in enumerate(sentences_of(corpus, notes)):
        unseen = {tag: line for tag in tags if tag not in known} | unseen
        pieces = split(words)
        if (size := sum(map(len, pieces))) > max_len - marks and policy == "error":
            raise overflow.too_long(f"{corpus.source.path}, line {line},", size, max_len, marks)
        for part in [*windows(pieces, max_len - marks)][:most]:
            texts = ("\t".join(column[part]).encode() for column in (words, tags))
            yield pieces[part], [[] if part.start else [size], [number, part.start], *texts]
    report_unseen(notes, "tags", unseen)


def whole_words(words: list[str]) -> list[list[str]]:
    return [[word] for word in words]


def _cut_to_size(
    corpus: Corpus[ColumnsConfig], notes: Notes, labels: list[str], max_len: int
) -> Rows:
    return (row for _, row in in_windows(corpus, notes, labels, whole_words, max_len, 2))


class Sentences(Tokenised):
    noun, compared = "sentences", -2

    def __init__(self, corpus: Corpus[ColumnsConfig], labels: list[str], max_len: int) -> None:
        self._take(corpus, corpus.arrays(SHARED_COLUMNS, _cut_to_size, labels, max_len), max_len, 2)
        self.lengths = self.arrays.columns[-2].lengths  # in bytes, which the time follows

    def _take(
        self, corpus: Corpus[ColumnsConfig], arrays: Arrays, max_len: int, marks: int
    ) -> None:
        super().__init__(corpus, arrays, lack="no sentences")
        room = max_len - marks if corpus.cuts_training else overflow.NO_LIMIT
        self.report_cut(arrays.columns[-4].values, room, max_len, can_window=True)

    def __getitem__(self, index: int) -> Any:
        place, *texts = (column[index] for column in self.arrays.columns[-3:])
        words, tags = (text.tobytes().decode().split("\t") for text in texts)
        return Example(words, tags, place.tolist())

    def show(self, example: Example) -> str:
        return " ".join(map("{}/{}".format, example.words, example.tags))

    def label_counts(self) -> dict[str, int]:
        return collections.Counter(tag for index in range(len(self)) for tag in self[index].tags)

    def stats(self) -> dict[str, int]:
        return {"tokens": self.tokens, **super().stats()}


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
            list(examples),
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
