"""This module lists how two records differ, key by key."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..settings import flatten

_ABSENT = "(absent)"
_LONGEST = 80


class Change(NamedTuple):
    key: str  # dotted
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.before)} -> {_shown(self.now)}"


def changes_between(
    before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = ""
) -> list[Change]:
    """List the keys with other values. An empty dict and an absent key count as equal."""
    before, now = flatten(before, prefix), flatten(now, prefix)
    return [
        Change(key, before.get(key, _ABSENT), now.get(key, _ABSENT))
        for key in sorted(before.keys() | now.keys())
        if before.get(key, {}) != now.get(key, {})
    ]


def listed(items: list[Any]) -> str:
    """Put each item on an indented line, for a message."""
    return "\n".join(f"  {item}" for item in items)


def _shown(value: Any) -> str:
    text = "null" if value is None else str(value)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
