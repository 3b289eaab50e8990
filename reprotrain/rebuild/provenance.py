"""This module records what a run depends on besides its program: packages and the platform.

When a run no longer repeats, the first question is what has changed, and by then nobody remembers.
So each opening writes it down.
"""

import contextlib
import functools
import importlib.metadata
import itertools
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..determinism.flags import fix_cublas_workspace
from ..installation import VERSION
from ..program.code import is_users
from ..torch_private import mkl_mode

_PACKAGES = ("torch", "numpy", "sacrebleu", "sentencepiece", "regex", "bm25s", "PyStemmer")
_NAME = re.compile(r"^Name: *(\S+)", re.MULTILINE)
_MODULE = re.compile(r"^(\w+)(?:[/.][^,\n]*)?\.(?:py|so|pyd)(?:,|$)", re.MULTILINE)


def packages() -> dict[str, str]:
    """Return the version of each distribution that is imported, or that a recipe may import."""
    imported = {name.partition(".")[0] for name in list(sys.modules)}
    names = {name for package in imported for name in distributions().get(package, ())}
    return versions_of(["reprotrain", "python", *_PACKAGES, *sorted(names)])


def versions_of(names: Iterable[str]) -> dict[str, str]:
    return {name: version for name in names if (version := _version(name)) is not None}


@functools.cache
def distributions() -> dict[str, list[str]]:
    """Return the names of the distributions that install each top-level module.

    `packages_distributions` makes a path of every installed file, which doubles a run's start.
    """
    found: dict[str, list[str]] = {}
    for each in importlib.metadata.distributions():
        names = _NAME.findall(each.read_text("METADATA") or each.read_text("PKG-INFO") or "")
        files = each.read_text("RECORD") or each.read_text("SOURCES.txt") or ""
        for module in (each.read_text("top_level.txt") or "").split() or {*_MODULE.findall(files)}:
            found.setdefault(module, []).extend(names[:1])
    return found


@functools.cache
def _version(name: str) -> str | None:
    if name in ("reprotrain", "python"):
        return VERSION if name == "reprotrain" else platform.python_version()
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def hardware(device: torch.device, portable: bool) -> dict[str, Any]:
    """Describe what chooses the kernels. With `portable`, the CPU's make and model do not."""
    if device.type == "cuda":
        name, cudnn = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
        # The CPU counts too: it draws the initial weights, and loads the data.
        libraries = {"cuda": torch.version.cuda, "cudnn": cudnn, "cublas": fix_cublas_workspace()}
        return {"device": name, **libraries, "host": _cpu_name()}
    return {
        "device": "any x86-64 CPU with AVX2" if portable else _cpu_name(),
        "system": f"{platform.system()} {platform.machine()}",
        "kernels": torch.backends.cpu.get_cpu_capability(),
        "mkl_mode": mkl_mode(),
    }


def _cpu_name() -> str:
    fields = dict(_cpu_info())
    if "CPU part" in fields:  # Arm, where a model name is rare, and the same for all cores
        return f"Arm (implementer {fields.get('CPU implementer')}, part {fields['CPU part']})"
    if sys.platform == "darwin":
        return _apples_name()
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


@functools.cache
def _apples_name() -> str:
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _cpu_info() -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        for line in itertools.takewhile(str.strip, file):  # a blank line ends the first core
            key, _, value = line.partition(":")
            yield key.strip(), value.strip()


def git_state(file: str | None) -> tuple[str | None, bool | None]:
    """Return the commit of a file's repository, and whether tracked files differ from it."""
    if file is None or not is_users(file):
        return None, None
    # Without the first option, `git status` would rewrite the repository's index.
    git = ["git", "--no-optional-locks", "-C", str(Path(file).parent)]
    command = [*git, "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = re.match(rb"# branch\.oid ([0-9a-f]{12})", done.stdout)
    is_dirty = any(not line.startswith(b"#") for line in done.stdout.splitlines())
    return (commit[1].decode(), is_dirty) if commit else (None, None)
