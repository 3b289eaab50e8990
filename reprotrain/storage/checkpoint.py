"""This module reads a checkpoint folder.

A flipped byte in a file of weights loads without complaint, and trains on. So nothing is read
before it has matched its checksum. Torch is imported only when tensors are asked for.
"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ReprotrainError
from .files import checksum
from .migrations import FORMAT as FORMAT
from .migrations import lifted_state
from .shapes import read_json

if TYPE_CHECKING:
    from torch import Tensor

SHARED_FILE = "state.safetensors"  # for all parts without their own; a name there begins "<part>/"
_LIKE_THE_WEIGHTS = ("model", "optimizer", "average", "ewc")
_NAME = re.compile(r"step-(\d{8,})(-pending)?")
_APART = (
    "is missing. With checkpoint.frozen=once a checkpoint needs its run folder; to move a model "
    "alone, export it"
)


class Damaged(ReprotrainError):
    """A checkpoint's files are not as they were written."""


def name_of(step: int, pending: bool = False) -> str:
    """Name a checkpoint. A `pending` one was saved before its step's validation or task's end."""
    return f"step-{step:08d}-pending" if pending else f"step-{step:08d}"


def own_file_of(part: str) -> str:
    return f"{part}.safetensors"


def step_of(path: Path) -> int:
    return int(path.name.split("-")[1])


def list_checkpoints(folder: Path) -> list[Path]:
    """List the committed checkpoints in a folder, oldest first."""
    found = [path for path in folder.glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: (step_of(path), not path.name.endswith("pending")))


class Checkpoint:
    """Reads a stored snapshot. Each file is compared with its checksum before it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checked: set[str] = set()
        try:
            self.checksums: dict[str, str] = read_json(path / "checksums.json")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            self.checksums = {}
        if not isinstance(self.checksums, dict) or "state.json" not in self.checksums:
            raise self._damaged("checksums.json", "is missing or unreadable")
        self.state: dict[str, Any] = json.loads(self.file("state.json").read_bytes())
        if self.state["format"] > FORMAT:
            raise ReprotrainError(
                f"{path} has format version {self.state['format']}, and this reprotrain reads up "
                f"to {FORMAT}. Install a newer release."
            )
        self.state = lifted_state(self.state)
        self.fingerprint: str = self.state["fingerprint"]
        self.frozen_files: dict[str, str] = self.state["frozen_files"]  # by part. See `frozen.py`
        self.slices: dict[str, list[str]] = dict(self.state.get("slices", {}))  # by part, files

    def check(self) -> "Checkpoint":
        """Check every file now."""
        for name in self.state["files"]:
            self.file(name)
        return self

    def has(self, part: str) -> bool:
        return part in self.state["parts"]

    def tree(self, part: str) -> Any:
        """Return a part's JSON tree, as it is stored."""
        return self.state["parts"][part]

    def file_of(self, part: str) -> str:
        own = own_file_of(part)
        return own if own in self.state["files"] else SHARED_FILE

    def own_files(self, part: str) -> list[str]:
        """List the files that hold nothing but this part's tensors."""
        names = self.frozen_files.get(part), own_file_of(part), *self.slices.get(part, ())
        return [name for name in names if name and name in self.state["files"]]

    def tensors(self, part: str) -> dict[str, "Tensor"]:
        """Read a part's tensors, to the CPU. In a sliced run, those of the weights' shapes are."""
        from safetensors import safe_open

        from .. import slices

        tensors, files = {}, self.own_files(part)
        mesh = slices.current() if part in _LIKE_THE_WEIGHTS else None
        if files and (mesh or part in self.slices):
            from .slice_files import read_slices

            tensors, files = read_slices([*map(self.file, files)], mesh), []
        if self.file_of(part) == SHARED_FILE and SHARED_FILE in self.state["files"]:
            files.append(SHARED_FILE)
        for file in files:
            # Not mapped, which would hold the file in memory beside its tensors.
            with safe_open(self.file(file), "pt", backend="pread") as opened:
                for name in opened.offset_keys():
                    if file != SHARED_FILE or name.partition("/")[0] == part:
                        # As it is read a tensor is unaligned, which can change a kernel's bits.
                        tensors[name] = opened.get_tensor(name).clone()
        return tensors

    def part(self, part: str) -> Any:
        from .encoding import decode

        return decode(self.tree(part), self.tensors(part))

    def progress(self) -> dict[str, Any]:
        """Return where the run stood, with the epochs and validations that still matter."""
        return plain_floats(self.tree("progress"))  # type: ignore[no-any-return]

    def file(self, name: str) -> Path:
        """Return the path of one of the files, checked."""
        path = self.path / name
        if name not in self._checked:
            if not path.is_file():
                is_shared = name.startswith("../")
                raise self._damaged(name, _APART if is_shared else "is missing")
            if checksum(path) != self.checksums.get(name):
                raise self._damaged(name, "does not match its checksum")
            self._checked.add(name)
        return path

    def _damaged(self, name: str, fault: str) -> Damaged:
        return Damaged(f"The checkpoint {self.path} is damaged: {name} {fault}.")


def plain_floats(tree: Any) -> Any:
    """Decode a tree of numbers and text, as `encoding.decode` would, but without torch."""
    if isinstance(tree, list):
        return [plain_floats(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "$float" in tree:
        return float(tree["$float"])
    return {key: plain_floats(item) for key, item in dict(tree.get("$dict", tree)).items()}
