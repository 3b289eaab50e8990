"""Files with a label and a text on each line, and only a space between: fastText's, and the like."""

import re
from collections.abc import Iterator
from typing import Any

from reprotrain.log import warn_once

from ..text.cache import Notes
from ..text.rows import Lines
from ..text.tables import is_table
from .config import LabelledConfig

MARKED = re.compile(r"(?<!\S)__label__(\S+)\s*")


def holds_them(lines: Lines, config: LabelledConfig) -> bool:
    sample = [line[:10_000] for line in lines.sample(200)]
    if config.delimiter or config.text or config.label or not sample:
        return config.delimiter == "space"
    if all(re.search(r"(^|[\t,;|])\s*__label__[^\s,;|]+ *([\t,;|]|$)", line) for line in sample):
        # A cell of its own, in a table; unless there is no delimiter, or only the texts' own.
        if any({line.count(mark) for line in sample} == {1} for mark in "\t,;|") or is_table(
            lines.path
        ):
            return False
    if 2 * sum(bool(MARKED.search(line)) for line in sample) > len(sample):
        return True
    is_delimited = any(sum(m in line for line in sample) > 0.9 * len(sample) for m in "\t,;|{")
    are_few = 2 * len({line.split()[0] for line in sample if line.strip()}) <= len(sample)
    if found := are_few and not (is_delimited or is_table(lines.path)):
        warn_once(
            f"{lines.path}: each line's first word is taken for its label. data.delimiter=space says so."
        )
    return found


def read(lines: Lines, notes: Notes) -> Iterator[tuple[int, list[Any]]]:
    is_marked = any(map(MARKED.search, lines.sample(200)))
    notes["columns"] = {"data.label": "each __label__" if is_marked else "the first word"}
    for number, line in enumerate(lines, 1):
        if is_marked and line.strip():
            yield number, [MARKED.sub("", line).strip(), MARKED.findall(line) or ""]
        elif words := line.split(None, 1):
            yield number, ["".join(words[1:]), words[0]]
