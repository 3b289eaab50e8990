"""What `predict` reads: one input for each line or row, which knows where it stood."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

from reprotrain import ReprotrainError
from reprotrain.pipes import is_open_pipe

from . import objects
from .config import TableConfig
from .fields import Field
from .rows import Lines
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
    lines: Lines, fields: Sequence[Field], answer: Field | None, config: TableConfig
) -> Iterator[Input]:
    """The table may also have a column of answers, as the training file had."""

    def read(lines: Lines, *others: Field) -> objects.Numbered:
        return read_table(lines, [*fields, *others, _ID], config, keeps_empty=True)

    rows = read(lines)
    if answer is not None and lines.path.is_file():
        with contextlib.suppress(ReprotrainError):
            rows = iter(list(read(Lines(lines.path, config.encoding, config.sheet), answer)))
    for number, (_, (text, *more, name)) in enumerate(rows, 1):
        yield Input(text, number, name, more[: len(fields) - 1])


def placed(given: object, answer: Any) -> Any:
    """Put an input's place before its answer."""
    if not isinstance(given, Input):
        return answer
    return given.place | (answer if isinstance(answer, dict) else {"text": answer})
