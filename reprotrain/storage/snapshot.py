"""A snapshot is the whole state at one moment, in the form in which it is stored.

A fingerprint taken of one thing and a checkpoint written from another could disagree. Here both
come from one snapshot, so equal fingerprints mean equal checkpoints.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from ..determinism.digests import digest
from ..gpu.transfers import raw_bytes
from .encoding import decode, encode

SliceFiles = list[tuple[str, str, str]]  # each one's part, name and checksum


@dataclass(frozen=True)
class Layout:
    """Says how a part of the state is stored."""

    own_file: bool = False  # <part>.safetensors; otherwise its tensors' names begin with "<part>/"
    fingerprinted: bool = True
    immutable: bool = False  # its tensors are on the CPU and never change, so need no copy


@dataclass
class Encoded:
    """Holds one part of the state: a JSON tree, and the tensors that it names, uncopied."""

    tree: Any
    tensors: dict[str, Tensor]
    notes: dict[str, Any] = field(default_factory=dict)  # for state.json, outside the fingerprint
    frozen: Collection[str] = ()  # the tensors that training is not expected to change

    @classmethod
    def of(cls, value: Any, part: str) -> Self:
        tensors: dict[str, Tensor] = {}
        return cls(encode(value, part, tensors), tensors)

    @classmethod
    def named(cls, named: Mapping[str, Tensor], tree: Any = None) -> Self:
        """Encode tensors under their own names, for any safetensors reader to find."""
        tensors: dict[str, Tensor] = {}
        for name, tensor in named.items():
            encode(tensor, name, tensors)
        return cls(tree, tensors)

    def decoded_copy(self) -> Any:
        """Return the value as a checkpoint would, but with its tensors on their devices."""
        dense = torch.contiguous_format
        return decode(self.tree, {k: t.clone(memory_format=dense) for k, t in self.tensors.items()})

    def digest(self) -> str:
        hasher = xxhash.xxh3_64(json.dumps(self.tree).encode())
        for name, tensor in sorted(self.tensors.items()):
            hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            hasher.update(raw_bytes(tensor))
        return hasher.hexdigest()


class Snapshot:
    """Holds the encoded parts. It shares the live tensors until it is detached."""

    def __init__(self) -> None:
        self.parts: dict[str, Encoded] = {}
        self.layouts: dict[str, Layout] = {}
        self.notes: dict[str, Any] = {}  # further entries of state.json
        self.frozen_files: dict[str, tuple[str, str]] = {}  # by part, a name and its checksum
        self.write_slices: Callable[[Path], SliceFiles] | None = None  # which the parts then lack
        self._digests: dict[str, str] = {}

    def add(self, name: str, layout: Layout, part: Encoded) -> None:
        self.parts[name], self.layouts[name] = part, layout
        self.notes |= part.notes

    def digests(self) -> dict[str, str]:
        """Return the digest of each part that is in the fingerprint."""
        for name, part in self.parts.items():
            if self.layouts[name].fingerprinted and name not in self._digests:
                self._digests[name] = part.digest()
        return self._digests

    def fingerprint(self) -> str:
        return digest(self.digests())

    def remove_frozen(self) -> dict[str, dict[str, Tensor]]:
        """Return the frozen tensors by part, to be stored apart. The fingerprint stays as it is."""
        self.digests()
        removed = {}
        for name, part in self.parts.items():
            if frozen := {key: t for key, t in part.tensors.items() if key in part.frozen}:
                rest = {key: t for key, t in part.tensors.items() if key not in frozen}
                removed[name], self.parts[name] = frozen, Encoded(part.tree, rest)
        return removed

    def detach(self, buffers: dict[tuple[str, str], Tensor]) -> None:
        """Copy the tensors, so that training may go on while they are written.

        `buffers` is kept from save to save: touching fresh memory takes several times as
        long as the copy itself.
        """
        spare = dict(buffers)
        buffers.clear()
        for name, part in self.parts.items():
            if not self.layouts[name].immutable:
                copies = {k: _copy(t, spare.pop((name, k), None)) for k, t in part.tensors.items()}
                buffers.update({(name, key): copy for key, copy in copies.items()})
                self.parts[name] = Encoded(part.tree, copies)


def _copy(tensor: Tensor, buffer: Tensor | None) -> Tensor:
    if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return buffer.copy_(tensor)
