"""A run folder keeps a copy of the user's source, which `load` and others can import.

Six months on, the script that made a number has been edited, and nobody knows the versions that it
ran with. So a run keeps the user's imported Python files and a requirements file, and nothing else.
A file that git ignores is not meant for others, and is left out.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pathspec import GitIgnoreSpec

from ..credentials import Secrets
from ..determinism.digests import digest
from ..log import log
from ..program.code import is_users
from ..storage.checkpoint import Checkpoint
from ..storage.files import replace_file, replace_text, writing
from ..storage.folder import RunFolder, run_of
from ..storage.manifest import Manifest, Source, Sources

NOT_ON_PYPI = ("python", "reprotrain")  # so pip cannot be asked for their versions


def keep_source(folder: RunFolder, manifest: Manifest, step: int, only_new: bool = False) -> None:
    """Copy the user's imported modules, and note them in the manifest, which the caller writes.

    After an edit, the copy so far is set aside.
    """
    found = {k: v for k, v in _imported().items() if not (only_new and k in manifest.sources)}
    for name in [name for name, (file, _) in found.items() if _is_ignored_by_git(Path(file))]:
        log.info(f"The run keeps no copy of {found.pop(name)[0]}, which git ignores.")
    copies = {copy_of(folder.source, name, file): text for name, (file, text) in found.items()}
    stale = {path: text for path, text in copies.items() if _content(path) != text}
    earlier = folder.source.with_name(f"source-until-step-{step}")
    with writing(folder.source):
        if step and any(path.exists() for path in stale) and not earlier.exists():
            shutil.copytree(folder.source, earlier)
        for path, text in stale.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, [text])
    manifest.sources |= {name: file for name, (file, _) in found.items()}
    if has_our_requirements(folder, manifest) or not folder.requirements.exists():
        replace_text(folder.requirements, _requirements(manifest))


def has_our_requirements(folder: RunFolder, manifest: Manifest) -> bool:
    """Tell whether we wrote the folder's requirements file. With `run.dir=.` it is the user's."""
    first, *lines = (_content(folder.requirements) or b"\n").decode(errors="replace").splitlines()
    names = {line.removeprefix("# ").replace("==", " ").partition(" ")[0] for line in lines}
    return first.startswith("# python ") and names <= {*manifest.environment.packages}


def imported_sources() -> Sources:
    return {
        name: Source(file=file, sha256=None if _is_ignored_by_git(Path(file)) else sha256(text))
        for name, (file, text) in sorted(_imported().items())
    }


def copies_of(folder: RunFolder) -> "CopiedModules":
    """Return the copies that a run was last started with."""
    sources = folder.existing_manifest().sources.items()
    return CopiedModules({k: (file, copy_of(folder.source, k, file)) for k, file in sources})


def copies_for(checkpoint: Checkpoint) -> "CopiedModules":
    """Return the copies that a checkpoint was made with: all, or none if one is lost or damaged."""
    run, sources = run_of(checkpoint), checkpoint.state["trainer"].get("sources")
    if sources is None:  # an earlier release has written it
        return copies_of(run) if run else CopiedModules({})
    folders, copies = sorted((run or checkpoint).path.glob("source*")), {}
    for name, each in (pair for pair in sources.items() if pair[1]["sha256"]):
        file, wanted = each["file"], each["sha256"]
        paths = (copy_of(folder, name, file) for folder in folders)
        if not (found := [path for path in paths if sha256(_content(path)) == wanted]):
            log.warning(f"{(run or checkpoint).path} has no whole copy of {file}.")
            return CopiedModules({})
        copies[name] = file, found[0]
    return CopiedModules(copies)


def as_copied(file: str) -> bytes | None:
    """Read a file of Python, less the secrets that are typed into it."""
    content = _content(Path(file))
    return content and Secrets().hide_in_source(content)


def sha256(text: bytes | None) -> str:
    """Hash a file's content. Trust rests on this, and our usual hash could be forged."""
    return "absent" if text is None else hashlib.sha256(text).hexdigest()


def copy_of(source: Path, name: str, file: str) -> Path:
    *packages, last = [*name.split("."), *(["__init__"] if Path(file).stem == "__init__" else [])]
    return source.joinpath(*(Path(each).name for each in (*packages, f"{last}.py")))


class CopiedModules:
    """Imports modules from their copies. Each has its original's `__file__`, to find its data."""

    def __init__(self, copies: Mapping[str, tuple[str, Path]]) -> None:
        self.copies = copies  # by module, its file and the copy of that
        self.names = {name.rsplit(".", n)[0] for name in copies for n in range(name.count(".") + 1)}
        self._modules: dict[str, ModuleType] = {}

    def files(self) -> list[Path]:
        return [copy for _, copy in self.copies.values()]

    def edited(self) -> dict[str, str]:
        """Return a digest of each module that now differs from its copy."""
        imported, edited = _imported(), {}
        for name, (file, copy) in self.copies.items():
            text = imported[name][1] if name in imported else as_copied(file)
            if text != _content(copy):
                edited[name] = digest(text)
        return edited

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have them stand for any modules of their names: two projects may each have a `model`."""
        others = self._exchange(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._modules = self._exchange(others)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.copies:
            file, copy = self.copies[name]
            return spec_from_file_location(name, file, loader=_Loader(name, str(copy)))
        if name not in self.names:
            return None
        # A folder with no __init__. It may also have files that were not copied.
        return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)

    def _exchange(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in self.names if name in sys.modules}
        sys.modules.update(modules)
        return taken


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the text, which is what was checked. Bytecode is neither read nor written."""
        return self.source_to_code(self.get_data(self.path), self.path)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _imported() -> dict[str, tuple[str, bytes]]:
    """Return the file and the content of each of the user's modules, by its importable name."""
    found = {}
    for module in list(sys.modules.values()):
        known = getattr(module, "__dict__", {})
        file, spec = known.get("__file__"), known.get("__spec__")
        if isinstance(file, str) and file.endswith(".py") and is_users(file):
            name = spec.name if spec else Path(file).stem
            with contextlib.suppress(OSError):  # the loader's path differs if it is a copy itself
                if (text := as_copied(getattr(known.get("__loader__"), "path", file))) is not None:
                    found[name] = os.path.abspath(file), text
    return found


@functools.cache
def _is_ignored_by_git(file: Path) -> bool:
    """Ask git. A project may have its `.gitignore` without a repository, as in a container."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(file.parent), "check-ignore", "-q", "--", file.name]
        code = subprocess.run(command, capture_output=True, timeout=5, check=False).returncode
        if code in (0, 1):
            return code == 0
    lists = ((folder, _content(folder / ".gitignore") or b"") for folder in file.parents)
    rules = ((at, text.decode("utf-8-sig", "replace").splitlines()) for at, text in lists)
    return any(
        GitIgnoreSpec.from_lines(each).match_file(file.relative_to(at)) for at, each in rules
    )


def _requirements(manifest: Manifest) -> str:
    packages = manifest.environment.packages
    notes = [f"# {name} {packages[name]}" for name in NOT_ON_PYPI]
    pins = [f"{name}=={version}" for name, version in packages.items() if name not in NOT_ON_PYPI]
    return "\n".join([*notes, *sorted(pins, key=str.lower)]) + "\n"
