"""Lines with only a space between the label and the text: fastText's, and `LABEL text`."""

import re
from collections.abc import Iterator
from typing import Any

from reprotrain.log import warn_once

from ..text.cache import Notes
from ..text.rows import Lines
from ..text.tables import is_table
from .config import LabelledConfig

MARKED = re.compile(r"(?<!\S)__label__(\S+)\s*")
_IN_A_CELL = re.compile(
    r"^\s*__label__[^\s,;|]+([\t,;|]| +[,;|][^,;|]*$)|[\t,;|] *__label__\S+\s*$"
)


def holds_them(lines: Lines, config: LabelledConfig) -> bool:
    if config.delimiter or config.text or config.label or config.header:
        return config.delimiter == "space"
    sample = [line[:10_000] for line in lines.sample(200)]
    if 2 * sum(bool(MARKED.search(x) and not _IN_A_CELL.search(x)) for x in sample) > len(sample):
        return True
    is_delimited = any(sum(m in line for line in sample) > 0.9 * len(sample) for m in "\t,;|{")
    firsts = {word for line in sample for word in line.split()[:1]}
    if found := 0 < 2 * len(firsts) <= len(sample) and not (is_delimited or is_table(lines.path)):
        warn_once(f"{lines.path}: taking each first word for a label. See data.delimiter=space.")
    return found


def read(lines: Lines, notes: Notes) -> Iterator[tuple[int, list[Any]]]:
    is_marked = any(map(MARKED.search, lines.sample(200)))
    notes["columns"] = {"data.label": "each __label__" if is_marked else "the first word"}
    for number, line in enumerate(lines, 1):
        if is_marked and line.strip():
            yield number, [MARKED.sub("", line).strip(), MARKED.findall(line) or ""]
        elif words := line.split(None, 1):
            yield number, ["".join(words[1:]), words[0]]
