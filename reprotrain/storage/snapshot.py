"""The whole state at one moment, in the form in which it is stored."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor

from ..parts.digests import digest, raw_bytes
from ..parts.encoding import encode

# The parts that make up the fingerprint. Metrics, timings and generators are not among them.
FINGERPRINTED = ("model", "buffers", "optimizer", "schedule", "scaler", "ewc", "registered")
_OWN_FILE = ("model", "ewc", "optimizer")


def file_of(part: str) -> str:
    return f"{part if part in _OWN_FILE else 'state'}.safetensors"


@dataclass
class Snapshot:
    """For each part of the state, a JSON tree and its tensors. They start out uncopied."""

    trees: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)  # further entries of state.json
    _digests: dict[str, str] | None = None

    def add(self, part: str, value: Any) -> None:
        self.tensors[part] = {}
        self.trees[part] = encode(value, part, self.tensors[part])

    def add_named(self, part: str, tensors: dict[str, Tensor], tree: Any = None) -> None:
        """Add tensors that keep their own names, for any safetensors reader to find."""
        self.trees[part], self.tensors[part] = tree, {}
        for name, tensor in tensors.items():
            encode(tensor, name, self.tensors[part])

    def digests(self) -> dict[str, str]:
        if self._digests is None:
            self._digests = {part: self._digest(part) for part in FINGERPRINTED}
        return self._digests

    def fingerprint(self) -> str:
        return digest(self.digests())

    def detach(self, buffers: dict[tuple[str, str], Tensor]) -> None:
        """Copy the tensors, so that training may go on while they are written.

        `buffers` is kept from save to save: touching fresh memory takes several times as
        long as the copy itself.
        """
        spare = dict(buffers)
        buffers.clear()
        for part, tensors in self.tensors.items():
            if part == "ewc":  # already on the CPU, and never changed
                continue
            for name, tensor in tensors.items():
                buffer = spare.pop((part, name), None)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = torch.empty(
                        tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda
                    )
                tensors[name] = buffers[part, name] = buffer.copy_(tensor)

    def _digest(self, part: str) -> str:
        hasher = xxhash.xxh3_64(json.dumps(self.trees[part]).encode())
        for name, tensor in sorted(self.tensors[part].items()):
            hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            hasher.update(raw_bytes(tensor))
        return hasher.hexdigest()
