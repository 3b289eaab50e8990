"""The texts of one split: a file's lines or rows, a folder's files, or one stream."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.lines import MAX_RECORD, read_lines, too_long

from ..text import sources
from ..text.accounting import Skipped
from ..text.cache import Notes
from ..text.corpus import Corpus, files_in
from ..text.fields import text_field
from ..text.synthetic import ADJECTIVES, NOUNS, PREPOSITIONS, VERBS, StableRandom
from ..text.tables import is_table, read_table
from ..text.vocabulary import empty_vocabulary, extended, normalized
from .config import TextConfig, WordsConfig

Text = tuple[Path, int, str]  # with its file and first line
_MARKS = {"<S>", "</S>", "<UNK>", "@@UNKNOWN@@", "@@PADDING@@"}  # in ELMo's vocabulary files


def find(config: TextConfig, split: str, task: str) -> Corpus[TextConfig] | None:
    source = sources.locate(config, split, task, lambda split: _named(config.name, split, task))
    if source is None:
        return None
    if not (files := files_in(source.path)):
        raise ReprotrainError(f"The folder {source.path} holds no files.")
    if config.document == "auto":
        config = dataclasses.replace(config, document="file" if source.path.is_dir() else "line")
    return Corpus.of(source, config, files)


def texts(corpus: Corpus[TextConfig], notes: Notes) -> Iterator[Text]:
    """Yield the documents or, of a stream, the lines."""
    source = corpus.source
    if corpus.settings.document != "stream":
        return corpus.select(
            lambda notes: (text for text in _all(corpus, notes) if text[2].strip()),
            lambda text: text[2],
            notes,
        )
    if source.part == "all":
        return _all(corpus, notes)
    # A stream holds out its end, since its lines belong together.
    share = sources.USUAL_SHARE if source.share == "auto" else source.share
    border = (1 - share) * sum(len(text) + 1 for _, _, text in _all(corpus, {}))
    ends = itertools.accumulate(len(text) + 1 for _, _, text in _all(corpus, {}))
    held = source.part == "held"
    return (
        text for text, end in zip(_all(corpus, notes), ends, strict=True) if (end > border) == held
    )


def extended_vocabulary(
    corpus: Corpus[TextConfig], asset: Mapping[str, Any] | None, config: WordsConfig
) -> dict[str, Any]:
    """Return the vocabulary, with this corpus's new tokens or those that a file lists."""
    old = dict(asset or empty_vocabulary(config))
    if config.file is None:
        return corpus.value(_learned, old, config)
    return with_listed(old, config)


def with_listed(old: dict[str, Any], config: WordsConfig) -> dict[str, Any]:
    assert config.file is not None
    return old | {"tokens": list(dict.fromkeys([*old["tokens"], *_listed(config, config.file)]))}


def _learned(
    corpus: Corpus[TextConfig], old: dict[str, Any], config: WordsConfig
) -> dict[str, Any]:
    return extended(old, lambda: (text for _, _, text in texts(corpus, {})), config)


def _all(corpus: Corpus[TextConfig], notes: Notes) -> Iterator[Text]:
    config, skipped = corpus.settings, Skipped("rows with an empty text", "See data.text.")
    for path in corpus.files:
        if is_table(path) or config.text is not None:
            for line, (text,) in read_table(path, [text_field(config.text)], config, notes):
                if config.document == "stream" or skipped.keeps(line, text.strip()):
                    yield path, line, text
        elif config.document == "file":
            yield path, 1, whole_text(path, config.encoding)
        else:
            lines = enumerate(read_lines(path, config.encoding), 1)
            yield from ((path, number, text) for number, text in lines)
    skipped.report(corpus.source, config, notes)


def whole_text(path: Path, encoding: str | None) -> str:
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
    draws, names = StableRandom("stories", split, task), StableRandom("names", task).words(20)
    for _ in range({"train": 4000, "valid": 200, "test": 200}[split]):
        name, noun = draws.pick(names).capitalize(), draws.pick(NOUNS)
        story = [f"{name} is the {draws.pick(ADJECTIVES)} {noun}."]
        for _ in range(1 + draws.below(3)):
            place = f" {draws.pick(PREPOSITIONS)} the {draws.pick(NOUNS)}"
            place = place if draws.chance(0.3) else ""
            story.append(f"{name} {draws.pick(VERBS)}s the {draws.pick(NOUNS)}{place}.")
        yield " ".join([*story, f"Then the {noun} sleeps."])
