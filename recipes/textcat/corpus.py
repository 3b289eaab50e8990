"""Labelled texts: the user's tables, the named data sets, and a generated one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError
from reprotrain.errors import suggestion
from reprotrain.lines import read_lines

from ..text import sources
from ..text.accounting import Skipped
from ..text.cache import Notes
from ..text.corpus import Corpus
from ..text.fields import Field, text_field
from ..text.rows import Lines
from ..text.synthetic import ADJECTIVES, NOUNS, VERBS, StableRandom
from ..text.tables import read_table
from . import label_lines
from .config import LabelledConfig
from .labels import Labels, census, labels_in

LABEL_NAMES = (
    "label labels category categories class intent cats target sentiment topic tag tags".split()
)


class Labelled(NamedTuple):
    line: int
    texts: list[str]  # one, or a pair
    labels: Labels


def fields_of(config: LabelledConfig) -> list[Field]:
    """The texts, and then the label."""
    pair = [Field("data.text_pair", config.text_pair, ())] if config.text_pair else []
    label = Field("data.label", config.label, LABEL_NAMES, is_label=True)
    return [text_field(config.text), *pair, label]


def find(config: LabelledConfig, split: str, task: str) -> Corpus[LabelledConfig] | None:
    source = sources.locate(config, split, task, lambda split: _named(config.name, split, task))
    return Corpus.of(source, config) if source else None


def records(corpus: Corpus[LabelledConfig], notes: Notes) -> Iterator[Labelled]:
    return corpus.select(lambda notes: _all(corpus, notes), lambda r: " ".join(r.texts), notes)


def _all(corpus: Corpus[LabelledConfig], notes: Notes) -> Iterator[Labelled]:
    source, config = corpus.source, corpus.settings
    lines = Lines(source.path, config.encoding, config.sheet)
    if label_lines.holds_them(lines, fields_of(config), config):
        rows = label_lines.read(lines, notes)
    else:
        rows = read_table(lines, fields_of(config), config, notes)
    unlabelled = Skipped("rows with an empty label", "See data.label and data.delimiter.")
    blank = Skipped("rows with an empty text", "See data.text.")
    for line, (*texts, cell) in rows:
        labels = labels_in(cell, config, f"{source.path}, line {line}")
        may_have_none = config.multilabel or (config.multilabel is None and str(cell).strip())
        if unlabelled.keeps(line, labels or may_have_none) and blank.keeps(
            line, "".join(texts).strip()
        ):
            yield Labelled(line, texts, labels)
    for skipped in unlabelled, blank:
        skipped.report(source, config, notes)


def checked_labels(corpus: Corpus[LabelledConfig]) -> tuple[list[str], bool]:
    """The file's labels, and whether some row has more or less than one."""
    labels, several, doubt = corpus.value(_census)
    if doubt:
        raise ReprotrainError(f"{corpus.source.path}: {doubt}")
    return labels, several


def _census(corpus: Corpus[LabelledConfig]) -> tuple[list[str], bool, str]:
    return census(((row.line, row.labels) for row in _all(corpus, {})), corpus.settings)


def _named(name: str, split: str, task: str) -> Path | None:
    if name == "banking77":
        return None if split == "valid" else sources.fetch(name, f"{split}.csv")
    readers = {"synthetic": _topics, "clinc150": _clinc150, "goemotions": _goemotions}
    if name not in readers:
        raise sources.unknown_dataset(name, sorted([*readers, "banking77"]))
    records = ({"text": text, "label": label} for text, label in readers[name](split, task))
    return sources.generated(f"{name}-{split}.jsonl", map(json.dumps, records))


def _clinc150(split: str, task: str) -> Iterator[tuple[str, Any]]:
    """The in-scope queries: all of them, or those of the domain that the task names."""
    domains = json.loads(sources.fetch("clinc150", "domains.json").read_bytes())
    if task != "main" and task not in domains:
        raise ReprotrainError(f"CLINC150 has no domain '{task}'. {suggestion(task, domains)}")
    splits = json.loads(sources.fetch("clinc150", "data_full.json").read_bytes())
    for text, label in splits["val" if split == "valid" else split]:
        if task == "main" or label in domains[task]:
            yield text, label


def _goemotions(split: str, task: str) -> Iterator[tuple[str, Any]]:
    names = list(read_lines(sources.fetch("goemotions", "labels.txt")))
    for line in read_lines(
        sources.fetch("goemotions", f"{'dev' if split == 'valid' else split}.tsv")
    ):
        text, numbers, _ = line.split("\t")
        yield text, [names[int(number)] for number in numbers.split(",")]


def _topics(split: str, task: str) -> Iterator[tuple[str, Any]]:
    """Each topic has words of its own, among common ones. A word after "not" says nothing."""
    draws, words = (
        StableRandom("topics", split, task),
        StableRandom("topic words", task).words(6 * 30, 3),
    )
    topics = [words[at::6] for at in range(6)]
    for _ in range({"train": 4000, "valid": 400, "test": 400}[split]):
        topic = draws.pick(topics)
        phrases = [draws.pick([*NOUNS, *VERBS, *ADJECTIVES]) for _ in range(3 + draws.below(6))]
        telling, negated = draws.pick(topic), f"not {draws.pick(words)}"
        for phrase in [telling, negated] if draws.chance(0.5) else [telling]:
            phrases.insert(draws.below(len(phrases)), phrase)
        yield " ".join(phrases).capitalize() + ".", topic[0]
