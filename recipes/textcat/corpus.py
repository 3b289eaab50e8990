"""Labelled texts: the user's tables, the named data sets, and a generated one."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError
from reprotrain.errors import suggestion
from reprotrain.lines import read_lines

from ..text import sources
from ..text.cache import Notes, Skipped, remembered
from ..text.synthetic import ADJECTIVES, NOUNS, VERBS, Dice
from ..text.tables import TEXT_NAMES, Field, read_table
from ..text.vocabulary import normalized
from .config import LabelledConfig

_LABEL_NAMES = (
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
    label = Field("data.label", config.label, _LABEL_NAMES, is_label=True)
    return [Field("data.text", config.text, TEXT_NAMES), label]


class Corpus:
    def __init__(self, source: sources.Source, config: LabelledConfig) -> None:
        self.source, self.config, self.files = source, config, [source.path]
        self.how = [source.part, source.share, config.text, config.label, config.multilabel]
        self.how += [config.separator, config.encoding, config.header, config.delimiter]

    @classmethod
    def find(cls, config: LabelledConfig, split: str, task: str) -> "Corpus | None":
        source = sources.locate(config, split, task, lambda s: _named(config.name, s, task))
        return cls(source, config) if source else None

    def records(self, notes: Notes, whole_file: bool = False) -> Iterator[Labelled]:
        skipped = Skipped(notes, "rows with an empty label")

        def labelled() -> Iterator[Labelled]:
            for line, (text, cell) in read_table(
                self.source.path, fields_of(self.config), self.config
            ):
                if isinstance(cell, str) and not cell.strip() and not self.config.multilabel:
                    skipped.add(line)
                else:
                    yield Labelled(line, text, self._labels(cell, line))

        yield from labelled() if whole_file else self.source.select(labelled())
        if self.source.part != "held":
            skipped.report()

    def checked_labels(self) -> tuple[list[str], bool]:
        """The file's labels, and whether some row has more or less than one."""

        def read() -> tuple[list[str], int | None]:
            labels, several = set[str](), None
            for record in self.records({}, whole_file=True):
                labels.update(record.labels)
                if several is None and abs(math.fsum(record.labels.values()) - 1) > 0.02:
                    several = record.line
            return sorted(labels), several

        labels, line = remembered(self.files, ["labels", self.how], read)
        path, known = self.source.path, set(labels)
        if line and self.config.multilabel is False:
            raise ReprotrainError(
                f"{path}, line {line}: with data.multilabel=false, a row's labels must add up to 1."
            )
        for mark in (",", ";", "|") if self.config.multilabel is None else ():
            joined = (x for x in labels if mark in x and {*map(str.strip, x.split(mark))} <= known)
            if example := next(joined, None):
                raise ReprotrainError(
                    f"{path}: '{example}' may be one label or several. Set data.multilabel=false, "
                    f"or data.multilabel=true \"data.separator='{mark}'\"."
                )
        return labels, bool(line)

    def _labels(self, cell: Any, line: int) -> dict[str, float]:
        if isinstance(cell, str) and cell.lstrip().startswith(('{"', '["')):
            with contextlib.suppress(ValueError):
                cell = json.loads(cell)
        if isinstance(cell, str):
            cell = cell.split(self.config.separator) if self.config.multilabel else [cell]
        try:
            scores = dict.fromkeys(cell, 1.0) if isinstance(cell, list) else cell
            labels = {
                normalized(str(k).strip()): float(v) for k, v in scores.items() if str(k).strip()
            }
            if all(0 <= score <= 1 for score in labels.values()):
                return labels
        except (TypeError, ValueError):
            pass
        raise ReprotrainError(
            f"{self.source.path}, line {line}: a label is a name, a list of names, or an object of "
            f"names and scores from 0 to 1, not {str(cell)[:80]}."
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
    dice, words = Dice("topics", split, task), Dice("topic words", task).words(6 * 30, 3)
    topics = [words[at::6] for at in range(6)]
    for _ in range({"train": 4000, "valid": 400, "test": 400}[split]):
        topic = dice.pick(topics)
        phrases = [dice.pick([*NOUNS, *VERBS, *ADJECTIVES]) for _ in range(3 + dice.below(6))]
        for phrase in [dice.pick(topic), *[f"not {dice.pick(words)}"] * dice.chance(0.5)]:
            phrases.insert(dice.below(len(phrases)), phrase)
        yield " ".join(phrases).capitalize() + ".", topic[0]
