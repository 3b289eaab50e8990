"""Files of a number for each query and document: judgements (qrels) and runs."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.log import log

from ..text.fields import Field
from ..text.rows import BLANKS, Lines
from ..text.tables import DELIMITERS, Table

Scores = dict[str, dict[str, float]]  # by query, then by document
_QUERY = "qid queryid query topic topicid questionid".split()
_DOCUMENT = "docno docid documentid corpusid pid passageid did doc document".split()
_GRADE = "relevance rel grade label score judgement judgment relevant".split()
_LAYOUTS = {3: (0, 1, 2), 4: (0, 2, 3), 6: (0, 2, 4)}  # where those three are, by a row's width
_MARK_AND_SPACE = re.compile(r"\s*+[^\s,;|]++\s*+[,;|]\s")
_NUMBER = r"[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d++)?"


def read_judgements(path: Path, encoding: str | None, warns: bool = True) -> Scores:
    """Rows of `query 0 document grade`, or of `query document grade`, or as a header says."""
    grades, _ = _read(path, encoding, "query 0 document grade", _GRADE, warns)
    if warns and any(grade % 1 for documents in grades.values() for grade in documents.values()):
        log.warning(
            f"{path}: some grades are fractions. The measures take the whole part, "
            "so a grade below 1 is not relevant."
        )
    return grades


def read_run(path: Path, encoding: str | None) -> Scores:
    """Rows of `query Q0 document rank score name`, or MS MARCO's `query document rank`."""
    run, name = _read(path, encoding, "query Q0 document rank score name", ["score", "rank"])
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
    path: Path, encoding: str | None, form: str, names: list[str], warns: bool = True
) -> tuple[Scores, str]:
    """Return the numbers, and their column's name or else the number of columns."""
    scores: Scores = {}
    conflicts, kind = [], ""
    for line, query, document, score, column in _entries(Lines(path, encoding), form, names):
        if scores.setdefault(query, {}).get(document, score) != score:
            conflicts.append(line)
        scores[query][document], kind = score, kind or column
    if not scores:
        raise ReprotrainError(f"{path} is empty.")
    if conflicts and warns:
        log.warning(
            f"{path}: {len(conflicts):,} rows give an earlier pair another number, "
            f"the first on line {conflicts[0]}. The later one counts."
        )
    return scores, kind


def _entries(lines: Lines, form: str, names: list[str]) -> Iterator[tuple[Any, ...]]:
    fields = [Field("", None, usual, is_loose=True) for usual in (_QUERY, _DOCUMENT, names)]
    table, fillers = Table(lines, fields, (BLANKS, *DELIMITERS), None), set[str]()
    header = table.header.cells if table.header else []
    layouts = {n: places for n, places in _LAYOUTS.items() if n in (3, len(form.split()))}
    named = [field.find(header) or 0 for field in fields] if header else None
    for index, (line, cells, text) in enumerate(row for row in table.rows if row.is_filled):
        if text and len(cells) != len(header):  # tabs and spaces may be mixed
            cells = text.split()
        padding = ' \t",;|' if _MARK_AND_SPACE.match(text) else ' \t"'  # an id may end in a comma
        cells = [word for cell in cells if (word := cell.strip(padding)) or header or not text]
        while not header and cells and not cells[-1]:
            cells.pop()
        places = named or layouts.get(len(cells)) or ()
        query, document, value = [cells[at] if at < len(cells) else "" for at in places] or [""] * 3
        is_number = re.fullmatch(_NUMBER, value) and math.isfinite(float(value))
        if cells and cells[0].startswith("#") and not (is_number and cells[0] != "#"):
            continue  # a comment, as in trec_eval; but "#7" may be a query's name
        if not header and not index and not any(map(str.isdigit, "".join(cells))):
            continue  # a title, or a header of unknown names
        if not (query and document and is_number) or (len(cells) == 3 and document in fillers):
            raise ReprotrainError(
                f"{lines.path}, line {line}: expected `{' '.join(header) or form}`, "
                f"not `{' '.join(cells)[:80]}`."
            )
        fillers.update(cells[1:2] if not header and len(cells) > 3 else ())
        column = header[named[2]].lower().strip(" ,;") if named else f"{len(cells)} columns"
        yield line, query, document, float(value), column
