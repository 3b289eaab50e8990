"""Each process of a sliced run writes its own rows, through `torch.distributed.checkpoint`.

The files are safetensors, and say where their rows belong. So any number of processes can read
them, and a sliced run can read a plain one's. Torch's own exchanges are not used: they would wait
forever for a process that has failed, and the commit is `saver.py`'s.
"""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .. import slices
from ..torch_private import new_dtensor, read_only_these
from .files import checksum, sync_folder, writing


def write_slices(path: Path, tensors: Mapping[str, Any]) -> str:
    """Write this process's rows of sliced tensors to a file, sync it, and return its checksum."""
    scratch, seen, plain = path.with_name(f".{path.name}"), set[int](), {}
    for name, tensor in tensors.items():
        rows = slices.own_rows(tensor).cpu()
        rows = rows.clone() if rows.data_ptr() in seen else rows  # safetensors takes no ties
        seen.add(rows.data_ptr())
        plain[name] = new_dtensor(rows, slices.slice_of(tensor).mesh.device_mesh, tensor.shape)
    with writing(path), _alone():
        writer = dcp.HuggingFaceStorageWriter(str(scratch), save_distributed=True)
        dcp.save(plain, storage_writer=writer, no_dist=True)
        [written] = scratch.glob("*.safetensors")
        _sort_header(written)
        written.replace(path)
        shutil.rmtree(scratch)
        sync_folder(path.parent)
        return checksum(path)


def _sort_header(path: Path) -> None:
    """Give equal slices equal files. safetensors lists its metadata in a random order."""
    with open(path, "r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        os.pwrite(file.fileno(), text.encode().ljust(size), 8)
        os.fsync(file)


def read_slices(files: Sequence[Path], mesh: Any) -> dict[str, Tensor]:
    """Read files of either kind. With a mesh, what has a sliced parameter's shape is sliced."""
    reader, tensors = dcp.HuggingFaceStorageReader(str(files[0].parent)), dict[str, Any]()
    read_only_these(reader, files)
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for name, each in stored.items():
        tensors[name] = torch.empty(each.size, dtype=each.properties.dtype)
        if mesh and each.size in mesh.shapes:
            rows = torch.empty_like(tensors[name][mesh.rows(each.size[0])])
            tensors[name] = new_dtensor(rows, mesh.device_mesh, each.size)
    with _alone():
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return {
        k: t if type(t) is Tensor else mesh.sliced(t.to_local(), t.shape, k)
        for k, t in tensors.items()
    }


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Silence torch's remark that it works without the others, and unwrap what it raises."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None
