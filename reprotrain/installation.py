"""Which reprotrain this is, and where its files lie."""

from pathlib import Path

VERSION = "0.2.0"
PACKAGE = Path(__file__).parent


def _shipped_folder(name: str) -> Path:
    """`conf` and `recipes` lie inside this package once installed, and beside it in a checkout."""
    inside = PACKAGE / name
    return inside if (inside / "__init__.py").exists() else PACKAGE.parent / name


CONFIGS = _shipped_folder("conf")
RECIPES = _shipped_folder("recipes")
SYSTEMS = "reprotrain runs on Linux, and should on macOS. On Windows it needs WSL."
