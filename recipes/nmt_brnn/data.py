"""Parallel text: two files with a line for each sentence, or two columns of one."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines

from ..text import overflow, sources
from ..text.cache import Notes, Skipped, cached, remembered
from ..text.tables import Field, read_table
from ..text.vocabulary import Vocabulary, empty_vocabulary, extended, normalized
from .config import TranslatorConfig
from .grammar import sentence_pairs

_MULTI30K = {"train": "train", "valid": "val", "test": "test_2016_flickr"}


class Pair(NamedTuple):
    source: NDArray[Any]
    target: NDArray[Any]
    source_text: str
    target_text: str


class Corpus:
    """One split's files."""

    def __init__(self, source: sources.Source, config: TranslatorConfig) -> None:
        self.source, self.config, data = source, config, config.data
        self.files = [source.path]
        if not source.path.is_file():
            if data.source is None or data.target is None:
                raise ReprotrainError(
                    f"There is no file {source.path}. "
                    f"For two files such as {source.path.name}.en and "
                    f"{source.path.name}.de, add data.source=en data.target=de."
                )
            self.files = [_side(source.path, str(suffix)) for suffix in (data.source, data.target)]
        self.how = [
            source.part,
            source.share,
            data.source,
            data.target,
            data.encoding,
            data.header,
            data.delimiter,
        ]

    @classmethod
    def find(cls, config: TranslatorConfig, split: str, task: str) -> "Corpus | None":
        def named(split: str) -> Path:
            if config.data.name == "synthetic":
                return sources.generated(f"{split}.tsv", sentence_pairs(split, task))
            if config.data.name != "multi30k":
                raise sources.unknown_dataset(config.data.name, ["synthetic", "multi30k"])
            if {config.data.source, config.data.target} != {"en", "de"}:
                raise ReprotrainError("For multi30k, data.source and data.target are en and de.")
            stem = f"{_MULTI30K[split]}.lc.norm.tok"
            english, german = (sources.fetch("multi30k", f"{stem}.{side}") for side in ("en", "de"))
            if english.parent != german.parent:
                raise ReprotrainError(f"{english} and {german} must be in one folder.")
            return english.with_name(stem)

        source = sources.locate(config.data, split, task, named)
        return cls(source, config) if source else None

    def pairs(self, notes: Notes) -> Iterator[tuple[int, str, str]]:
        skipped = Skipped(notes, "pairs with one side blank")

        def whole() -> Iterator[tuple[int, str, str]]:
            for line, sides in self._rows():
                source, target = (normalized(" ".join(side.split())) for side in sides)
                if source and target:
                    yield line, source, target
                elif source or target:
                    skipped.add(line)

        yield from self.source.select(whole())
        skipped.report()

    def _rows(self) -> Iterator[tuple[int, Any]]:
        data = self.config.data
        if len(self.files) == 1:
            source = Field("data.source", data.source, ("source", "src", "input", "original"))
            target = Field(
                "data.target", data.target, ("target", "tgt", "trg", "output", "translation")
            )
            return read_table(self.files[0], [source, target], data)
        counts = [_count_lines(file, data.encoding) for file in self.files]
        # Blank lines at the end of one file are no mismatch.
        if max(filled for _, filled in counts) > min(lines for lines, _ in counts):
            raise ReprotrainError(
                f"{self.files[0]} has {counts[0][0]} lines, "
                f"but {self.files[1]} has {counts[1][0]}. "
                "Parallel files need one line each for every pair."
            )
        sides = (read_lines(file, data.encoding) for file in self.files)
        return enumerate(itertools.zip_longest(*sides, fillvalue=""), 1)

    def extend(self, assets: Mapping[str, Any]) -> dict[str, Any]:
        """Return both vocabularies, with this corpus's new words."""
        config = self.config.vocabulary
        old = {
            "source": assets.get("source") or empty_vocabulary(config, reversible=False),
            "target": assets.get("target") or empty_vocabulary(config),
        }

        def learn() -> dict[str, Any]:
            return {
                "source": extended(old["source"], lambda: (p[1] for p in self.pairs({})), config),
                "target": extended(old["target"], lambda: (p[2] for p in self.pairs({})), config),
            }

        return dict(remembered(self.files, [self.how, old, config], learn))


class Pairs:
    """A tokenised split."""

    def __init__(self, corpus: Corpus, source_words: Vocabulary, target_words: Vocabulary) -> None:
        def rows(notes: Notes) -> Iterator[tuple[Any, ...]]:
            for line, source, target in corpus.pairs(notes):
                ids = source_words.encode(source), target_words.encode(target)
                if strict and (size := max(map(len, ids))) > max_len - 2:
                    raise overflow.too_long(f"{corpus.source.path}, line {line},", size, max_len)
                yield *ids, source.encode(), target.encode()

        max_len, strict = corpus.config.model.max_len, corpus.config.data.overflow == "error"
        how = [corpus.how, source_words.digest, target_words.digest, strict and max_len]
        self.arrays = cached(corpus.files, how, "iiBB", rows)
        if not len(self):
            raise corpus.source.empty("no sentence pairs")
        self.room = max_len - 2
        sizes = np.stack([column.lengths for column in self.arrays.columns[:2]])
        self.lengths = sizes.clip(max=self.room)
        self.cut = (sizes - self.lengths).sum(0)
        stats = self.stats()
        overflow.report_cut(
            corpus.source.describe(),
            stats["truncated"],
            stats["tokens_cut"],
            int(sizes.sum()),
            max_len,
        )

    def __len__(self) -> int:
        return len(self.arrays.columns[0])

    def __getitem__(self, index: int) -> Pair:
        source, target, *texts = (column[index] for column in self.arrays.columns)
        return Pair(
            source[: self.room], target[: self.room], *(t.tobytes().decode() for t in texts)
        )

    def show(self, pair: Pair) -> str:
        return f"{pair.source_text} -> {pair.target_text}"

    def digest(self) -> str:
        return self.arrays.digest

    def stats(self) -> dict[str, int]:
        cut = {"truncated": int((self.cut > 0).sum()), "tokens_cut": int(self.cut.sum())}
        return {**cut, "skipped": self.arrays.notes.get("skipped", 0)}


def _side(prefix: Path, suffix: str) -> Path:
    plain, zipped = Path(f"{prefix}.{suffix}"), Path(f"{prefix}.{suffix}.gz")
    return zipped if zipped.exists() and not plain.exists() else plain


def _count_lines(path: Path, encoding: str | None) -> tuple[int, int]:
    """The number of lines, and that of the last one that is not blank."""
    number = filled = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        filled = number if line.strip() else filled
    return number, filled
