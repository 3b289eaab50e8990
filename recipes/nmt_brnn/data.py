"""Parallel text: two files with a line for each sentence, or two columns of one."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines

from ..text import overflow, sources
from ..text.cache import Notes, Skipped
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.fields import Field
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


def find(config: ParallelConfig, split: str, task: str) -> Parallel | None:
    source = sources.locate(config, split, task, lambda split: _named(config, split, task))
    if source is None:
        return None
    if source.path.is_file():
        return Corpus.of(source, config)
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
    skipped = Skipped(notes, "pairs with one side blank")

    def whole() -> Iterator[tuple[int, str, str]]:
        for line, sides in _read(corpus, notes):
            source, target = (normalized(" ".join(side.split())) for side in sides)
            if source and target:
                yield line, source, target
            elif source or target:
                skipped.add(line)

    yield from corpus.source.select(whole())
    skipped.report()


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


def fields_of(config: ParallelConfig) -> list[Field]:
    return [
        Field("data.source", config.source, ("source", "src", "input", "original")),
        Field("data.target", config.target, ("target", "tgt", "trg", "output", "translation")),
    ]


class Pairs(Tokenised):
    noun, compared = "pairs", 2

    def __init__(
        self, corpus: Parallel, words: tuple[Vocabulary, Vocabulary], max_len: int
    ) -> None:
        limit = max_len if corpus.settings.overflow == "error" else None
        arrays = corpus.arrays(_COLUMNS, _tokenised, words, limit)
        super().__init__(corpus, arrays, lack="no sentence pairs")
        self.room = max_len - 2
        sizes = np.stack([column.lengths for column in arrays.columns[:2]])
        self.lengths = sizes.clip(max=self.room)
        self.cut = (sizes - self.lengths).sum(0)
        self.vocabulary = f"{len(words[0]):,} source and {len(words[1]):,} target tokens"
        self.report_cut(int(sizes.sum()), max_len)

    def __getitem__(self, index: int) -> Pair:
        source, target, *texts = (column[index] for column in self.arrays.columns)
        source_text, target_text = (text.tobytes().decode() for text in texts)
        return Pair(source[: self.room], target[: self.room], source_text, target_text)

    def show(self, pair: Pair) -> str:
        return shown(pair)

    def doubts(self) -> Iterator[str]:
        some = [self[index] for index in range(min(len(self), 200))]
        if sum(pair.source_text == pair.target_text for pair in some) > 0.9 * len(some):
            yield "the sources and the targets are the same texts. See data.source and data.target."
        elif all(pair.source_text.isdigit() for pair in some):
            yield "the sources are all numbers, as ids are. See data.source and data.target."
        elif _looks_like_names(some[0], some[1:]):
            yield f"if '{shown(some[0])}' is a header, set data.header=true."

    def stats(self) -> dict[str, int]:
        cut = {"truncated": int((self.cut > 0).sum()), "tokens_cut": int(self.cut.sum())}
        return {**cut, "skipped": self.arrays.notes.get("skipped", 0)}


def _tokenised(
    corpus: Parallel, notes: Notes, words: tuple[Vocabulary, Vocabulary], limit: int | None
) -> Rows:
    for line, source, target in pairs(corpus, notes):
        ids = words[0].encode(source), words[1].encode(target)
        if limit and (size := max(map(len, ids))) > limit - 2:
            raise overflow.too_long(f"{corpus.source.path}, line {line},", size, limit)
        yield *ids, source.encode(), target.encode()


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


def _looks_like_names(first: Pair, others: Sequence[Pair]) -> bool:
    """Two short words, above sentences."""
    names = first.source_text, first.target_text
    longer = sum(len(pair.source) + len(pair.target) > 6 for pair in others)
    are_words = all(re.fullmatch(r"\w[\w-]{1,7}", name) for name in names)
    return are_words and len(first.source) + len(first.target) <= 6 and longer > 0.9 * len(others)


def _read(corpus: Parallel, notes: Notes) -> Iterator[tuple[int, Any]]:
    files, config = corpus.files, corpus.settings
    if len(files) == 1:
        return read_table(files[0], fields_of(config), config, notes)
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
