"""What `predict` reads: one input for each line or row, which knows where it stood."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, Self

from reprotrain import ReprotrainError
from reprotrain.pipes import is_open_pipe

from . import objects
from .cache import Notes
from .config import TableConfig
from .fields import Field
from .rows import Lines, suffix_of
from .tables import best_merit, is_table, read_table

_ID = Field("id", None, ["id", "_id", "uid", "idx"], is_optional=True)


class Input(str):
    place: dict[str, Any]  # its "row", from 1, and any "id". Its answer begins with them
    more: Sequence[Any]  # the further fields of its row

    def __new__(cls, text: str, row: int = 0, name: Any = "", more: Sequence[Any] = ()) -> Self:
        made = super().__new__(cls, text)
        made.place, made.more = {"row": row} | ({"id": name} if name else {}), more
        return made


def holds_a_table(lines: Lines, fields: Sequence[Field]) -> bool:
    if is_table(lines.path) or objects.holds_them(lines):
        return True
    merit = best_merit(lines, fields)
    return merit.reveals_header and merit.evenness > 0.9 and not is_open_pipe(lines.path)


def read_rows(
    lines: Lines,
    fields: Sequence[Field],
    config: TableConfig,
    answer: Field | None = None,
    known: Container[str] = (),
) -> Iterator[Input]:
    """The table may also have a column of answers, as the training file had.

    In a CSV file without a header that may be the rest of a text, unless it has `known` answers.
    """

    def read(lines: Lines, *others: Field) -> objects.Numbered:
        return read_table(lines, [*fields, *others, _ID], config, notes, keeps_empty=True)

    notes: Notes = {}
    rows = read(lines)
    if answer is not None and lines.path.is_file():
        with contextlib.suppress(ReprotrainError):
            found = list(read(Lines(lines.path, config.encoding, config.sheet), answer))
            is_bare = suffix_of(lines.path) == ".csv" and "'" not in notes.get("columns", {}).get(
                answer.key, ""
            )
            if not is_bare or 2 * sum(str(row[-2]) in known for _, row in found) > len(found):
                rows = iter(found)
    for number, (_, (text, *more, name)) in enumerate(rows, 1):
        yield Input(text, number, name, more[: len(fields) - 1])


def placed(given: object, answer: Any) -> Any:
    """Put an input's place before its answer."""
    if not isinstance(given, Input):
        return answer
    return given.place | (answer if isinstance(answer, dict) else {"text": answer})
