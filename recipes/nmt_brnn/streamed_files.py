"""The files of a streamed parallel corpus.

A line that one side lacks spoils every pair after it, and a stream would learn of that only at the
file's end. So small files are counted first, and all are watched while they are read.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines
from reprotrain.log import warn_once

from ..text.blocks import READ_AT_ONCE, is_plain, lines_from
from ..text.streamed_records import Files, Piece, Record, Records, corpus_files, sequential, table
from .config import StreamedParallelConfig
from .data import check_line_counts, fields_of, side_of

_COUNTED = READ_AT_ONCE // 4  # bytes. Lines are read more slowly than blocks
_PACKING = 4  # about how much gzip shrinks text
_WATCHED = 5_000  # pairs at a time
_LEAST_CORRELATION = 0.2  # of their sides' lengths. Translations have about 0.9


def pieces_in(root: Path, data: StreamedParallelConfig) -> list[Piece]:
    """Tables; or files in pairs, if `data.source` and `data.target` are their suffixes."""
    suffixes = [str(data.source), str(data.target)]
    if not root.exists() and data.source is not None:
        return [_pair_of_files(root, suffixes, data.encoding)]
    files = corpus_files(root)
    plain = (Path(str(path).removesuffix(".gz")) for path in files)
    stems = {path.with_suffix("") for path in plain if path.suffix[1:] in suffixes}
    if stems:
        return [_pair_of_files(stem, suffixes, data.encoding) for stem in sorted(stems)]
    return [table(path, fields_of(data), data) for path in files]


def check_small_pairs(records: Records, encoding: str | None) -> None:
    """As many as are quick to read, the smallest first."""
    pieces = records.pieces if isinstance(records, Files) else []
    left = _COUNTED
    for paths in sorted((piece.paths for piece in pieces if len(piece.paths) == 2), key=_size_of):
        if (left := left - _size_of(paths)) >= 0:
            check_line_counts(paths, encoding)


def _size_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size * (_PACKING if path.suffix == ".gz" else 1) for path in paths)


def _pair_of_files(stem: Path, suffixes: list[str], encoding: str | None) -> Piece:
    paths = [side_of(stem, suffix) for suffix in suffixes]
    if missing := [path for path in paths if not path.is_file()]:
        raise ReprotrainError(f"There is no file {missing[0]}.")

    def from_the_start() -> Iterator[Record]:
        sides = (zip(read_lines(path, encoding), itertools.repeat(0)) for path in paths)
        return (pair for _, pair in _watched(_pairs(paths, sides, 0), paths))

    def from_a_place(_: int, place: Any) -> Iterator[tuple[Any, Record]]:
        line, *starts = place or (0, 0, 0)
        return _watched(_pairs(paths, map(lines_from, paths, starts), line), paths)

    if all(is_plain(path, encoding) for path in paths):
        return Piece(paths, 1, from_a_place)
    return sequential(paths, from_the_start)


def _pairs(
    paths: Sequence[Path], sides: Iterable[Iterable[tuple[str, int]]], before: int
) -> Iterator[tuple[list[int], Record]]:
    """A place is the line's number, and where each side's next line begins."""
    for line, both in enumerate(itertools.zip_longest(*sides), before + 1):
        if None not in both:
            texts, ends = zip(*both, strict=True)
            yield [line, *ends], texts
        elif any(side and side[0].strip() for side in both):
            raise ReprotrainError(
                f"{paths[both.index(None)]} has no line {line}, but its other side has. "
                "Parallel files need one line each for every pair."
            )


def _watched(
    pairs: Iterator[tuple[list[int], Record]], paths: Sequence[Path]
) -> Iterator[tuple[list[int], Record]]:
    """Warn once, if the sides' lengths do not go together, but did so or would after a shift."""
    lengths, were_alike = [], False
    for place, pair in pairs:
        yield place, pair
        lengths.append([*map(len, pair)])
        if len(lengths) == _WATCHED:
            (source, target), lengths = np.array(lengths).T, []
            with np.errstate(invalid="ignore"):  # a side of one length has no correlation
                alike = {n: np.corrcoef(source, np.roll(target, n))[0, 1] for n in range(-3, 4)}
            were_alike |= max(alike.values()) > 2 * _LEAST_CORRELATION
            if were_alike and alike[0] < _LEAST_CORRELATION:
                warn_once(
                    f"Before line {place[0]:,}, the lines of {paths[0]} and {paths[1]} stop "
                    "matching in length. One of them may lack a line."
                )
                break
    yield from pairs
