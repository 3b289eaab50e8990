"""A run folder keeps a copy of the user's source, which `fork` and `reproduce` can import.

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
from ..storage.files import replace_file, replace_text, writing
from ..storage.folder import RunFolder
from ..storage.manifest import Manifest

NOT_ON_PYPI = ("python", "reprotrain")  # so pip cannot be asked for their versions


def keep_source(folder: RunFolder, manifest: Manifest, step: int, only_new: bool = False) -> None:
    """Copy the user's imported modules, and note them in the manifest, which the caller writes.

    After an edit, the copy so far is set aside.
    """
    found = {k: v for k, v in _imported().items() if not (only_new and k in manifest.sources)}
    copies = {_copy_of(folder, name, file): text for name, (file, text) in found.items()}
    stale = {path: text for path, text in copies.items() if _content(path) != text}
    earlier = folder.source.with_name(f"source-until-step-{step}")
    with writing(folder.source):
        if step and any(path.exists() for path in stale) and not earlier.exists():
            shutil.copytree(folder.source, earlier)
        for path, text in stale.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, [text])
    manifest.sources |= {name: file for name, (file, _) in found.items()}
    replace_text(folder.requirements, _requirements(manifest))


def edited_modules(folder: RunFolder, manifest: Manifest) -> dict[str, str]:
    """Return a digest of each of the run's modules that now differs from its copy."""
    imported, edited = _imported(), {}
    for name, file in manifest.sources.items():
        text = imported[name][1] if name in imported else _content(Path(file))
        if text != _content(_copy_of(folder, name, file)):
            edited[name] = digest(text)
    return edited


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def import_from_copy(folder: RunFolder, manifest: Manifest) -> None:
    """Make this process import the user's modules from the copy. It must have none of them yet."""
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, _Finder(folder, manifest.sources))


class _Finder:
    """Loads a module's copy. Its `__file__` is the original's, so it finds the data beside that."""

    def __init__(self, folder: RunFolder, sources: dict[str, str]) -> None:
        self.folder, self.sources = folder, sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (file := self.sources.get(name)) is not None:
            loader = SourceFileLoader(name, str(_copy_of(self.folder, name, file)))
            return spec_from_file_location(name, file, loader=loader)
        is_folder = any(other.startswith(f"{name}.") for other in self.sources)
        return ModuleSpec(name, None, is_package=True) if is_folder else None  # with no __init__


def _imported() -> dict[str, tuple[str, bytes]]:
    """Return the file and the content of each of the user's modules, by its importable name."""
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
    notes = [f"# {name} {packages[name]}" for name in NOT_ON_PYPI]
    pins = [f"{name}=={version}" for name, version in packages.items() if name not in NOT_ON_PYPI]
    return "\n".join([*notes, *sorted(pins, key=str.lower)]) + "\n"
