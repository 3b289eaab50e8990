"""Which reprotrain this is, and where its files lie."""

from pathlib import Path

VERSION = "0.2.0"
PACKAGE = Path(__file__).parent


def _shipped_folder(name: str) -> Path:
    """Find a folder that lies inside this package once installed, and beside it in a checkout."""
    inside = PACKAGE / name
    return inside if (inside / "__init__.py").exists() else PACKAGE.parent / name


CONFIGS = _shipped_folder("conf")
RECIPES = _shipped_folder("recipes")
UNIVERSAL = _shipped_folder("universal")
SYSTEMS = "reprotrain runs on Linux, and should on macOS. On Windows it needs WSL."
