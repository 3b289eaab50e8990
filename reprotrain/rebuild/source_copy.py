"""The copy of the user's source in a run folder: keeping it, and importing from it.

Six months on, the script that made a number has been edited, and nobody knows the versions that it
ran with. So a run keeps the user's imported Python files and a requirements file, and nothing else.
"""

import contextlib
import shutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from ..determinism.digests import digest
from ..program.code import is_users
from ..storage.files import replace_text, write_synced, writing
from ..storage.folder import RunFolder
from ..storage.manifest import Manifest

_NO_PACKAGES = ("python", "reprotrain")  # that pip could install


def keep_source(folder: RunFolder, manifest: Manifest, step: int, only_new: bool = False) -> None:
    """After an edit, the copy so far is set aside. The caller writes the manifest."""
    found = {
        name: each
        for name, each in _imported().items()
        if not (only_new and name in manifest.sources)
    }
    copies = {_copy_of(folder, name, file): text for name, (file, text) in found.items()}
    edited = {path for path, text in copies.items() if path.exists() and path.read_bytes() != text}
    with writing(folder.source):
        if edited and step:
            earlier = folder.source.with_name(f"source-until-step-{step}")
            if not earlier.exists():
                shutil.copytree(folder.source, earlier)
        for path, text in copies.items():
            if path in edited or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_synced(partial := folder.source / ".partial", [text])
                partial.replace(path)
    manifest.sources |= {name: file for name, (file, _) in found.items()}
    replace_text(folder.requirements, _requirements(manifest))


def edited_modules(folder: RunFolder, manifest: Manifest) -> dict[str, str]:
    """Those of the run's that are now other than their copies, each with a digest."""
    imported, edited = _imported(), {}
    for name, file in manifest.sources.items():
        text = imported[name][1] if name in imported else _content(Path(file))
        if text != _content(_copy_of(folder, name, file)):
            edited[name] = digest(text)
    return edited


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def import_from_copy(folder: RunFolder, manifest: Manifest) -> None:
    """From now on, in this process, which must not have imported the user's modules."""
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, _Finder(folder, manifest.sources))


class _Finder:
    """A module's `__file__` is where it used to be, so that it finds the data beside it."""

    def __init__(self, folder: RunFolder, sources: dict[str, str]) -> None:
        self.folder, self.sources = folder, sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (file := self.sources.get(name)) is not None:
            loader = SourceFileLoader(name, str(_copy_of(self.folder, name, file)))
            return spec_from_file_location(name, file, loader=loader)
        is_folder = any(other.startswith(f"{name}.") for other in self.sources)
        return ModuleSpec(name, None, is_package=True) if is_folder else None  # with no __init__


def _imported() -> dict[str, tuple[str, bytes]]:
    """By the name that each can be imported as: its file, and its content."""
    found = {}
    for module in list(sys.modules.values()):
        known = getattr(module, "__dict__", {})
        file, spec = known.get("__file__"), known.get("__spec__")
        if isinstance(file, str) and file.endswith(".py") and is_users(file):
            name = spec.name if spec else Path(file).stem
            with contextlib.suppress(OSError):  # the loader's path differs if it is a copy itself
                text = Path(getattr(known.get("__loader__"), "path", file)).read_bytes()
                found[name] = str(Path(file).absolute()), text
    return found


def _copy_of(folder: RunFolder, name: str, file: str) -> Path:
    *packages, last = [*name.split("."), *(["__init__"] if Path(file).stem == "__init__" else [])]
    return folder.source.joinpath(*packages, f"{last}.py")


def _requirements(manifest: Manifest) -> str:
    packages = manifest.environment.packages
    notes = [f"# {name} {packages[name]}" for name in _NO_PACKAGES]
    pins = [f"{name}=={version}" for name, version in packages.items() if name not in _NO_PACKAGES]
    return "\n".join([*notes, *sorted(pins, key=str.lower)]) + "\n"
