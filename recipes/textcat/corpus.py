"""Labelled texts: the user's tables, the named data sets, and a generated one."""

import contextlib
import json
import math
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError
from reprotrain.errors import suggestion
from reprotrain.lines import read_lines

from ..text import sources
from ..text.cache import Notes, Skipped
from ..text.corpus import Corpus
from ..text.fields import TEXT_NAMES, Field
from ..text.rows import Lines
from ..text.synthetic import ADJECTIVES, NOUNS, VERBS, StableRandom
from ..text.tables import read_table
from ..text.vocabulary import normalized
from . import label_lines
from .config import LabelledConfig

LABEL_NAMES = (
    "label",
    "labels",
    "category",
    "categories",
    "class",
    "intent",
    "cats",
    "target",
    "sentiment",
    "topic",
    "tag",
    "tags",
)


class Labelled(NamedTuple):
    line: int
    text: str
    labels: dict[str, float]


def fields_of(config: LabelledConfig) -> list[Field]:
    label = Field("data.label", config.label, LABEL_NAMES, is_label=True)
    return [Field("data.text", config.text, TEXT_NAMES), label]


def find(config: LabelledConfig, split: str, task: str) -> Corpus[LabelledConfig] | None:
    source = sources.locate(config, split, task, lambda split: _named(config.name, split, task))
    return Corpus.of(source, config) if source else None


def records(
    corpus: Corpus[LabelledConfig], notes: Notes, whole_file: bool = False
) -> Iterator[Labelled]:
    source, config = corpus.source, corpus.settings
    skipped = Skipped(notes, "rows with an empty label")

    def labelled() -> Iterator[Labelled]:
        lines = Lines(source.path, config.encoding)
        if label_lines.holds_them(lines, fields_of(config), config):
            rows = label_lines.read(lines, notes)
        else:
            rows = read_table(lines, fields_of(config), config, notes)
        for line, (text, cell) in rows:
            if isinstance(cell, str) and not cell.strip() and not config.multilabel:
                skipped.add(line)
            else:
                yield Labelled(line, text, _labels_in(cell, config, f"{source.path}, line {line}"))

    yield from labelled() if whole_file else source.select(labelled())
    if source.part != "held":
        skipped.report()


def checked_labels(corpus: Corpus[LabelledConfig]) -> tuple[list[str], bool]:
    """The file's labels, and whether some row has more or less than one."""
    labels, line = corpus.value(_all_labels)
    path, known, multilabel = corpus.source.path, set(labels), corpus.settings.multilabel
    if line and multilabel is False:
        raise ReprotrainError(
            f"{path}, line {line}: with data.multilabel=false, a row's labels must add up to 1."
        )
    for mark in (",", ";", "|") if multilabel is None else ():
        joined = (x for x in labels if mark in x and {*map(str.strip, x.split(mark))} <= known)
        if example := next(joined, None):
            raise ReprotrainError(
                f"{path}: '{example}' may be one label or several. Set data.multilabel=false, "
                f"or data.multilabel=true \"data.separator='{mark}'\"."
            )
    return labels, bool(line)


def _all_labels(corpus: Corpus[LabelledConfig]) -> tuple[list[str], int | None]:
    """With the first line whose labels do not add up to 1."""
    labels, several = set[str](), None
    for record in records(corpus, {}, whole_file=True):
        labels.update(record.labels)
        if several is None and abs(math.fsum(record.labels.values()) - 1) > 0.02:
            several = record.line
    return sorted(labels), several


def _is_json(cell: str, config: LabelledConfig) -> bool:
    """With `multilabel=false`, "[0, 10]" is the name of a class, such as a range."""
    is_numbers = config.multilabel is not False and re.fullmatch(r"\s*\[[\d\s,]*\]\s*", cell)
    return bool(is_numbers or re.match(r'\s*[\[{]\s*"', cell))


def _labels_in(cell: Any, config: LabelledConfig, where: str) -> dict[str, float]:
    if isinstance(cell, str) and _is_json(cell, config):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell, parse_int=str, parse_float=str)  # numbers keep their spelling
    if isinstance(cell, str):
        cell = cell.split(config.separator) if config.multilabel else label_lines.in_cell(cell)
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        scores = dict.fromkeys(cell, 1.0) if isinstance(cell, list) else cell
        labels = {normalized(str(k).strip()): float(v) for k, v in scores.items() if str(k).strip()}
        if all(0 <= score <= 1 for score in labels.values()):
            return labels
    raise ReprotrainError(
        f"{where}: a label is a name, a list of names, or an object of names and scores "
        f"from 0 to 1, not {reprlib.repr(cell)}."
    )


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
