"""Every row is read, or counted as skipped with its reason. More than a few are a refusal."""

from reprotrain import ReprotrainError

from .cache import Notes
from .config import FEW, DataConfig
from .sources import Source

_LISTED = 10  # lines that a message names


def is_few(count: int, total: int, share: float = FEW) -> bool:
    """Of a small file, up to three are few too."""
    return count <= max(share * total, min(3, total // 2) if share else 0)


class Skipped:
    """Collects the lines that a reader passes over for one reason."""

    def __init__(self, reason: str, cure: str) -> None:
        self.reason, self.cure, self.count, self.total = reason, cure, 0, 0
        self.first: list[int] = []

    def keeps(self, line: int, is_sound: object) -> bool:
        self.total += 1
        self.count += not is_sound
        if not is_sound and self.count <= _LISTED:
            self.first.append(line)
        return bool(is_sound)

    def report(self, source: Source, config: DataConfig, notes: Notes) -> None:
        lines = ", ".join(f"line {n}" for n in self.first) + ", ..." * (self.count > _LISTED)
        if not is_few(self.count, self.total, config.max_skipped):
            raise ReprotrainError(
                f"{source.path}: {self.count:,} of {self.total:,} are {self.reason}: {lines}. "
                f"{self.cure} To go on without them, set data.max_skipped=1."
            )
        if self.count and source.part != "held":  # the rest of the same file has said it
            notes["skipped"] = notes.get("skipped", 0) + self.count
            warning = f"skipped {self.count:,} {self.reason}: {lines}."
            notes.setdefault("warnings", []).append(warning)
