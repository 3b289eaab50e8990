"""Parallel text: two files with a line for each sentence, or two columns of one."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines

from ..text import overflow, sources
from ..text.accounting import Skipped
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.fields import Field, folded
from ..text.tables import read_table
from ..text.vocabulary import Vocabulary, normalized
from .config import ParallelConfig
from .grammar import sentence_pairs

_MULTI30K = {"train": "train", "valid": "val", "test": "test_2016_flickr"}


class Pair(NamedTuple):
    source: NDArray[Any]
    target: NDArray[Any]
    source_text: str
    target_text: str


Parallel = Corpus[ParallelConfig]
_COLUMNS = {"source ids": "i", "target ids": "i", "source text": "B", "target text": "B"}


def find(
    config: ParallelConfig, split: str, task: str, usual: Sequence[str] = ()
) -> Parallel | None:
    source = sources.locate(config, split, task, lambda split: _named(config, split, task))
    if source is None:
        return None
    if source.path.is_file():
        return dataclasses.replace(Corpus.of(source, config), usual=tuple(usual))
    if config.source is None or config.target is None:
        name = source.path.name
        raise ReprotrainError(
            f"There is no file {source.path}. "
            f"For two files such as {name}.en and {name}.de, add data.source=en data.target=de."
        )
    sides = [side_of(source.path, str(suffix)) for suffix in (config.source, config.target)]
    return Corpus.of(source, config, sides)


def pairs(corpus: Parallel, notes: Notes) -> Iterator[tuple[int, str, str]]:
    """Yield each pair's line and its two sides."""

    def whole(notes: Notes) -> Iterator[tuple[int, str, str]]:
        skipped = Skipped("pairs with one side blank", "See data.source and data.target.")
        for line, sides in _read(corpus, notes):
            source, target = (normalized(" ".join(side.split())) for side in sides)
            if (source or target) and skipped.keeps(line, source and target):
                yield line, source, target
        skipped.report(corpus.source, corpus.settings, notes)

    return corpus.select(whole, lambda pair: pair[1], notes)


def length_key(sources: NDArray[Any], targets: NDArray[Any], loss_per: str) -> NDArray[Any]:
    """What to sort by. With like targets the decoder makes fewer steps, and shards take like time.

    Targets grow within one source length and shrink within the next, so a batch that has both
    source lengths has like targets too.
    """
    if loss_per == "token":  # such batches were seen to learn less, by as much as they save
        return sources
    sources, most = sources.astype(np.int64), int(targets.max(initial=0))
    return np.asarray(sources * (most + 1) + np.where(sources % 2, most - targets, targets))


def shown(pair: Pair) -> str:
    return f"{pair.source_text} -> {pair.target_text}"


def fields_of(config: ParallelConfig, trained: Sequence[str] = ()) -> list[Field]:
    """Columns with the names that training's had come first, so `de,en` is not read as `en,de`."""
    sources, targets = "source src input original", "target tgt trg output translation"
    return [
        Field("data.source", config.source, [*trained[:1], *sources.split()], is_text=True),
        Field("data.target", config.target, [*trained[1:], *targets.split()], is_text=True),
    ]


def column_names(corpus: Parallel) -> list[str]:
    next(_read(corpus, notes := Notes()), None)
    shown = notes.get("columns", {}).values()
    return [folded(name[1:-1]).rpartition(".")[2] for name in shown if name[0] == "'"]


class Pairs(Tokenised):
    noun, compared = "pairs", 2

    def __init__(
        self, corpus: Parallel, words: tuple[Vocabulary, Vocabulary], max_len: int
    ) -> None:
        arrays = corpus.arrays(_COLUMNS, _tokenised, words, max_len)
        super().__init__(corpus, arrays, lack="no sentence pairs")
        self.room = max_len - 2
        sizes = np.stack([column.lengths for column in arrays.columns[:2]])
        self.lengths = sizes.clip(max=self.room)
        self.vocabulary = f"{len(words[0]):,} source and {len(words[1]):,} target tokens"
        self.report_cut(sizes.flatten(), self.room, max_len)
        if self.source.is_trained_on and corpus.settings.source is None:
            self._check_sides()

    def __getitem__(self, index: int) -> Pair:
        source, target, *texts = (column[index] for column in self.arrays.columns)
        source_text, target_text = (text.tobytes().decode() for text in texts)
        return Pair(source[: self.room], target[: self.room], source_text, target_text)

    def show(self, pair: Pair) -> str:
        return shown(pair)

    def _check_sides(self) -> None:
        some = [self[index] for index in range(0, len(self), max(1, len(self) // 200))]
        are_equal = all(pair.source_text == pair.target_text for pair in some)
        if are_equal or all(pair.source_text.isdigit() for pair in some):
            found = "the same texts as the targets" if are_equal else "all numbers, as ids are"
            raise ReprotrainError(
                f"{self.source.path}: the sources are {found}. If that is meant, or if other "
                "columns are, name them with data.source and data.target."
            )


def _tokenised(
    corpus: Parallel, notes: Notes, words: tuple[Vocabulary, Vocabulary], max_len: int
) -> Rows:
    """Cut short, a pair's sides would not match, so `data.overflow=auto` does not train on it."""
    policy = corpus.settings.overflow
    skipped = Skipped(f"pairs longer than model.max_len={max_len}", "Raise that.")
    may_skip = policy == "auto" and corpus.source.is_trained_on
    for line, source, target in pairs(corpus, notes):
        ids = words[0].encode(source), words[1].encode(target)
        if (size := max(map(len, ids))) > max_len - 2 and policy == "error":
            raise overflow.too_long(f"{corpus.source.path}, line {line},", size, max_len)
        if skipped.keeps(line, size <= max_len - 2 or not may_skip):
            yield *ids, source.encode(), target.encode()
    skipped.report(corpus.source, corpus.settings, notes)


def _named(config: ParallelConfig, split: str, task: str) -> Path:
    if config.name == "synthetic":
        return sources.generated(f"{split}.tsv", sentence_pairs(split, task))
    if config.name != "multi30k":
        raise sources.unknown_dataset(config.name, ["synthetic", "multi30k"])
    if {config.source, config.target} != {"en", "de"}:
        raise ReprotrainError("For multi30k, data.source and data.target are en and de.")
    stem = f"{_MULTI30K[split]}.lc.norm.tok"
    english, german = (sources.fetch("multi30k", f"{stem}.{side}") for side in ("en", "de"))
    if english.parent != german.parent:
        raise ReprotrainError(f"{english} and {german} must be in one folder.")
    return english.with_name(stem)


def _read(corpus: Parallel, notes: Notes) -> Iterator[tuple[int, Any]]:
    files, config = corpus.files, corpus.settings
    if len(files) == 1:
        return read_table(files[0], fields_of(config, corpus.usual), config, notes)
    check_line_counts(files, config.encoding)
    sides = (read_lines(file, config.encoding) for file in files)
    return enumerate(itertools.zip_longest(*sides, fillvalue=""), 1)


def check_line_counts(files: Sequence[Path], encoding: str | None) -> None:
    counts = [_count_lines(file, encoding) for file in files]
    # Blank lines at the end of one file are no mismatch.
    if max(filled for _, filled in counts) > min(lines for lines, _ in counts):
        raise ReprotrainError(
            f"{files[0]} has {counts[0][0]} lines, but {files[1]} has {counts[1][0]}. "
            "Parallel files need one line each for every pair."
        )


def side_of(prefix: Path, suffix: str) -> Path:
    plain, zipped = Path(f"{prefix}.{suffix}"), Path(f"{prefix}.{suffix}.gz")
    return zipped if zipped.exists() and not plain.exists() else plain


def _count_lines(path: Path, encoding: str | None) -> tuple[int, int]:
    """The number of lines, and that of the last one that is not blank."""
    number = filled = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        filled = number if line.strip() else filled
    return number, filled
