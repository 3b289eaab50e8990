"""`verify` returns a `Verdict`."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...tables import format_table


class Check(NamedTuple):
    name: str
    held: bool | None  # None: it does not apply
    detail: str = ""


@dataclass
class Verdict:
    checks: list[Check] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.held is not False for check in self.checks)

    def add(self, name: str, held: bool | None, detail: str = "") -> None:
        self.checks.append(Check(name, held, detail))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        words = {True: "held", False: "FAILED", None: "skipped"}
        table = format_table([check.name, words[check.held], check.detail] for check in self.checks)
        end = "Everything held." if self.ok else "This is not reproducible as it stands."
        return "\n\n".join([table, *dict.fromkeys(self.culprits), *self.notes, end])
