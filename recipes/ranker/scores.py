"""Files of a number for each query and document: judgements (qrels) and runs."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from reprotrain import ReprotrainError
from reprotrain.lines import read_lines
from reprotrain.log import log

from ..text.rows import Row

Scores = dict[str, dict[str, float]]  # by query, then by document
Places = tuple[int, ...]  # the columns of the query, the document and the number
_QUERY = "qid queryid query topic topicid questionid".split()
_DOCUMENT = "docno docid documentid corpusid pid passageid did doc document".split()
_GRADE = "relevance rel grade label score judgement judgment relevant".split()
_TITLE_ROWS = 10


def read_judgements(path: Path, encoding: str | None, warns: bool = True) -> Scores:
    """Rows of `query 0 document grade`, or of `query document grade`, or as a header says."""
    layouts = {4: (0, 2, 3), 3: (0, 1, 2)}
    grades, _ = _read(path, encoding, layouts, _GRADE, "query 0 document grade", warns)
    if warns and any(grade % 1 for documents in grades.values() for grade in documents.values()):
        log.warning(
            f"{path}: some grades are fractions. The measures take the whole part, "
            "so a grade below 1 is not relevant."
        )
    return grades


def read_run(path: Path, encoding: str | None) -> Scores:
    """Rows of `query Q0 document rank score name`, or MS MARCO's `query document rank`."""
    layouts = {6: (0, 2, 4), 3: (0, 1, 2)}
    run, name = _read(
        path, encoding, layouts, ["score", "rank"], "query Q0 document rank score name"
    )
    counting = all(list(found.values()) == [*range(1, len(found) + 1)] for found in run.values())
    if name == "rank" or (name == "3 columns" and counting):
        return {query: {d: -rank for d, rank in found.items()} for query, found in run.items()}
    return run


def run_lines(query: str, scores: Mapping[str, float]) -> list[str]:
    """Ties go by the document's name, as in trec_eval."""
    ranked = sorted(scores.items(), key=lambda item: item[::-1], reverse=True)
    return [
        f"{query} Q0 {name} {rank} {score!r} reprotrain"
        for rank, (name, score) in enumerate(ranked, 1)
    ]


def _read(
    path: Path,
    encoding: str | None,
    layouts: Mapping[int, Places],
    names: list[str],
    form: str,
    warns: bool = True,
) -> tuple[Scores, str]:
    """Return the numbers, and their column's name or else the number of columns."""
    header, places = _find_header(path, encoding, names)
    rows = _rows(path, encoding, _splitter(header[2]) if header else _cells)
    scores: Scores = {}
    fillers, conflicts, name = set[str](), [], header[1] if header else ""
    for index, (line, cells) in enumerate(rows):
        if header and (line <= header[0] or _folded(cells) == _folded(_cells(header[2]))):
            continue
        if cells[0].startswith("#") and not _holds_a_number(
            cells, places or layouts.get(len(cells))
        ):
            continue  # a comment, as in trec_eval; but "#7" may be a query's name
        if not header and not index and not any(map(str.isdigit, "".join(cells))):
            continue  # a title, or a header of unknown names
        try:
            query, document, value = (cells[place] for place in places or layouts[len(cells)])
            lacks_a_cell = len(cells) == 3 and document in fillers
            if not (query and document and math.isfinite(score := float(value))) or lacks_a_cell:
                raise ValueError
        except (LookupError, ValueError):
            raise ReprotrainError(
                f"{path}, line {line}: expected `{header[2] if header else form}`, "
                f"not `{' '.join(cells)[:80]}`."
            ) from None
        if not places and len(cells) > 3:
            fillers.add(cells[1])
        if scores.setdefault(query, {}).get(document, score) != score:
            conflicts.append(line)
        scores[query][document], name = score, name or f"{len(cells)} columns"
    if not scores:
        raise ReprotrainError(f"{path} is empty.")
    if conflicts and warns:
        log.warning(
            f"{path}: {len(conflicts):,} rows give an earlier pair another number, "
            f"the first on line {conflicts[0]}. The later one counts."
        )
    return scores, name


def _holds_a_number(cells: list[str], places: Places | None) -> bool:
    is_row = cells[0] != "#" and places is not None and places[2] < len(cells)
    return bool(is_row and places and re.fullmatch(r"[-+.\deE]*\d\.?", cells[places[2]]))


def _find_header(
    path: Path, encoding: str | None, names: list[str]
) -> tuple[tuple[int, str, str] | None, Places]:
    """Return the header's line, its name for the number, and its text; and the columns."""
    for line, text in itertools.islice(enumerate(read_lines(path, encoding), 1), _TITLE_ROWS):
        cells = _folded(_splitter(text)(text))
        found = [next((n for n in usual if n in cells), "") for usual in (_QUERY, _DOCUMENT, names)]
        if all(found):
            return (line, found[2], text), tuple(map(cells.index, found))
    return None, ()


def _folded(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]


def _rows(path: Path, encoding: str | None, split: Callable[[str], list[str]]) -> Iterator[Row]:
    rows = ((line, split(text)) for line, text in enumerate(read_lines(path, encoding), 1))
    return ((line, cells) for line, cells in rows if any(cells))


def _splitter(header: str) -> Callable[[str], list[str]]:
    """Split as the header is split, keeping empty cells in their places."""
    delimiter = next((d for d in "\t,;|" if header.count(d) >= 2), None)

    def split(text: str) -> list[str]:
        cells = text.split(delimiter) if delimiter and delimiter in text else _cells(text)
        return [cell.strip().strip('"') for cell in cells]

    return split


def _cells(text: str) -> list[str]:
    spaced = len(text.split()) > 2 and not re.match(r"[^\s,;]+\s*[,;]\s", text)
    cells = text.split() if spaced else re.split(r"\s*[,;|]\s*", text.strip().rstrip(",;|"))
    return [cell.strip('"') for cell in cells]
