"""The texts of one split: a file's lines or rows, a folder's files, or one stream."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

from ..text import sources
from ..text.cache import remembered
from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, Dice
from ..text.tables import TEXT_NAMES, Field, is_table, read_table
from ..text.vocabulary import empty_vocabulary, extended, normalized
from .config import LanguageModelConfig, WordsConfig

Text = tuple[Path, int, str]  # with its file and first line
_MARKS = {"<S>", "</S>", "<UNK>", "@@UNKNOWN@@", "@@PADDING@@"}  # in ELMo's vocabulary files


class Corpus:
    def __init__(self, source: sources.Source, config: LanguageModelConfig) -> None:
        self.source, self.config, data = source, config, config.data
        self.files, self.document = [source.path], data.document
        if source.path.is_dir():
            found = sorted(path.relative_to(source.path).parts for path in source.path.rglob("*"))
            shown = (source.path.joinpath(*p) for p in found if not any(n[0] == "." for n in p))
            self.files = [path for path in shown if path.is_file()]
            if not self.files:
                raise ReprotrainError(f"The folder {source.path} holds no files.")
        if self.document == "auto":
            self.document = "file" if source.path.is_dir() else "line"
        self.how: list[Any] = [
            source.part,
            source.share,
            self.document,
            [*map(is_table, self.files)],
        ]
        self.how += [data.text, data.encoding, data.header, data.delimiter]

    @classmethod
    def find(cls, config: LanguageModelConfig, split: str, task: str) -> "Corpus | None":
        source = sources.locate(
            config.data, split, task, lambda s: _named(config.data.name, s, task)
        )
        return cls(source, config) if source else None

    def texts(self) -> Iterator[Text]:
        """Yield the documents or, of a stream, the lines."""
        if self.document != "stream":
            return self.source.select(text for text in self._all() if text[2].strip())
        if self.source.part == "all":
            return self._all()
        # A stream holds out its end, since its lines belong together.
        border = (1 - self.source.share) * sum(len(text) + 1 for _, _, text in self._all())
        ends = itertools.accumulate(len(text) + 1 for _, _, text in self._all())
        held = self.source.part == "held"
        return (text for text, end in zip(self._all(), ends, strict=True) if (end > border) == held)

    def _all(self) -> Iterator[Text]:
        data = self.config.data
        for path in self.files:
            if is_table(path) or data.text is not None:
                records = read_table(path, [Field("data.text", data.text, TEXT_NAMES)], data)
                yield from ((path, line, text) for line, (text,) in records)
            elif self.document == "file":
                yield path, 1, _whole(path, data.encoding)
            else:
                yield from (
                    (path, n, text) for n, text in enumerate(read_lines(path, data.encoding), 1)
                )

    def extend(self, asset: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return the vocabulary, with this corpus's new tokens."""
        config = self.config.vocabulary
        old = asset or empty_vocabulary(config)
        if config.file is not None:
            return {
                **old,
                "tokens": list(dict.fromkeys([*old["tokens"], *_listed(config, config.file)])),
            }

        def learn() -> dict[str, Any]:
            return extended(old, lambda: (text for _, _, text in self.texts()), config)

        return dict(remembered(self.files, [self.how, old, config], learn))


def _whole(path: Path, encoding: str | None) -> str:
    lines, size = [], 0
    for line in read_lines(path, encoding):
        lines.append(line)
        if (size := size + len(line)) > MAX_RECORD:
            raise too_long(path, 1)
    return "\n".join(lines).strip("\n")


def _listed(config: WordsConfig, path: Path) -> list[str]:
    if config.tokens == "subwords":
        raise ReprotrainError("vocabulary.file lists words or characters. Subwords are learned.")
    lines = [normalized(line) for line in read_lines(path) if line]
    if config.tokens != "characters":  # a count may follow each word
        lines = [line.split()[0] for line in lines if line.strip()]
    if not lines:
        raise ReprotrainError(f"The vocabulary {path} is empty.")
    return [line for line in lines if line not in _MARKS]


def _named(name: str, split: str, task: str) -> Path | None:
    if name == "synthetic":
        return sources.generated(f"{split}.txt", _stories(split, task))
    if name == "tinyshakespeare":
        return sources.fetch(name, "input.txt") if split == "train" else None
    if name != "wikitext2":
        raise sources.unknown_dataset(name, ["synthetic", "tinyshakespeare", "wikitext2"])
    if split == "valid":  # the published validation file is what we train on
        return None
    text = "\n".join(
        read_lines(sources.fetch(name, "valid.txt" if split == "train" else "test.txt"))
    )
    articles = re.split(r" \n(?= = [^=].* = \n \n)", text)
    return sources.generated(f"wikitext2-{split}.txt", (" ".join(a.split()) for a in articles if a))


def _stories(split: str, task: str) -> Iterator[str]:
    """Little tales in which a name, once given, must be remembered."""
    dice, names = Dice("stories", split, task), Dice("names", task).words(20)
    for _ in range({"train": 4000, "valid": 200, "test": 200}[split]):
        name, noun = dice.pick(names).capitalize(), dice.pick(NOUNS)
        story = [f"{name} is the {dice.pick(ADJECTIVES)} {noun}."]
        for _ in range(1 + dice.below(3)):
            place = f" {dice.pick(PREPOSITIONS)} the {dice.pick(NOUNS)}" * dice.chance(0.3)
            story.append(f"{name} {dice.pick(VERBS)}s the {dice.pick(NOUNS)}{place}.")
        yield " ".join([*story, f"Then the {noun} sleeps."])
