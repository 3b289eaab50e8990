"""A stored inventory is a table of digests by path. These functions compare two."""

from collections.abc import Collection, Mapping

OPAQUE = "opaque"  # begins the entry of a value that cannot be read
UNREAD = f"{OPAQUE}, as there was no time to read it"
Digests = Mapping[str, str]


def differing(before: Digests, now: Digests, ignored: Collection[str] = ()) -> list[str]:
    """List the rows that are not known to be equal. An opaque one never is."""
    paths = (path for path in {**before, **now} if not is_ignored(path, ignored))
    return [path for path in paths if not are_equal(before.get(path), now.get(path))]


def are_equal(a: str | None, b: str | None) -> bool:
    """Compare two digests. That of a row with a clock's reading has two parts: "with~without"."""
    if a is None or b is None or is_opaque(a):
        return False
    (exact, _, timeless), (other, _, also_timeless) = a.partition("~"), b.partition("~")
    return exact == other or timeless == also_timeless != ""


def without_clocks(digest: str) -> str:
    """Return the part of a row's digest that is the same at any time."""
    return digest.rpartition("~")[2]


def is_opaque(digest: str | None) -> bool:
    return digest is not None and digest.startswith(OPAQUE)


def is_ignored(path: str, ignored: Collection[str]) -> bool:
    """Tell whether `self.ignore` was given a row, or one that holds it. "self." may be left off."""
    spellings = (spelling for name in ignored for spelling in (name, f"self.{name}"))
    return any(path == each or path.startswith((f"{each}.", f"{each}[")) for each in spellings)
