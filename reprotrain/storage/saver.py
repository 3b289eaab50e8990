"""This module writes checkpoints, so that a kill at any moment leaves a whole one to resume from.

`torch.save(state, "last.pt")` overwrites the only good copy, and a kill half-way loses the run. So
a checkpoint is a new folder. It is written under a hidden name, synced to the disk, and renamed.
That rename is the one commit point: before it there is no checkpoint, and after it a whole one.

    step-00000100/
        model.safetensors       tensors. Nothing is pickled, so loading runs no code
        optimizer.safetensors
        state.json              all the rest of the state, and its fingerprint
        checksums.json          of the files above. `checkpoint.py` reads none that does not match
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import ReprotrainError
from ..gpu.transfers import raw_bytes
from .checkpoint import FORMAT, SHARED_FILE, Checkpoint, own_file_of
from .encoding import DTYPES
from .files import chunks_of, sync_folder, wait_until_seen, write_synced, writing
from .snapshot import SliceFiles, Snapshot

_MOST_COPIED = 1 << 30  # bytes of host memory that a save in the background may take
MOST_IN_A_HEADER = 100_000_000  # bytes that the safetensors reader accepts


@contextlib.contextmanager
def committing(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `path` only if the block ends without error."""
    partial = path.with_name(f".partial-{path.name}")
    with writing(path):
        shutil.rmtree(partial, ignore_errors=True)  # what a killed save has left
        try:
            partial.mkdir(parents=True)
            yield partial
            sync_folder(partial)  # else a power cut could keep the rename, and lose the files
            os.rename(partial, path)  # the commit point
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sync_folder(path.parent)  # only now may an older checkpoint be deleted


def write_checkpoint(path: Path, snapshot: Snapshot) -> None:
    """Write a snapshot: its tensors as safetensors files, and all else as `state.json`."""
    files: dict[str, dict[str, Tensor]] = {own_file_of("model"): {}}  # there even if it is empty
    for name, part in snapshot.parts.items():
        if part.tensors:
            file = own_file_of(name) if snapshot.layouts[name].own_file else SHARED_FILE
            files.setdefault(file, {}).update(part.tensors)
    frozen = dict(snapshot.frozen_files.values())  # which checkpoints share. See `frozen.py`
    state = {
        "format": FORMAT,
        "fingerprint": snapshot.fingerprint(),
        "digests": snapshot.digests(),
        "files": sorted([*files, *frozen]),
        "frozen_files": {part: name for part, (name, _) in snapshot.frozen_files.items()},
        "journal_bytes": 0,  # a run in training has notes for these two
        "seconds": 0,
        **snapshot.notes,
        "parts": {name: part.tree for name, part in snapshot.parts.items()},
    }
    chunks = {name: safetensors(held) for name, held in files.items()}
    write_folder(path, chunks, state, frozen, snapshot.write_slices)


def write_folder(
    path: Path,
    files: Mapping[str, Iterable[Any]],
    state: dict[str, Any],
    outside: Mapping[str, str] | None = None,
    write_slices: Callable[[Path], SliceFiles] | None = None,
) -> None:
    """Commit files, a state and their checksums. `outside` has those of files written elsewhere."""
    with committing(path) as partial:
        for name in files:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
        checksums = {name: write_synced(partial / name, chunks) for name, chunks in files.items()}
        checksums |= outside or {}
        for part, name, file_sum in write_slices(partial) if write_slices else ():
            wait_until_seen(partial / name)
            state.setdefault("slices", {}).setdefault(part, []).append(name)
            state["files"].append(name)
            checksums[name] = file_sum
        checksums["state.json"] = write_synced(partial / "state.json", [_readable_json(state)])
        write_synced(partial / "checksums.json", [_readable_json(checksums)])


def copy_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a copy that stands alone: it takes in the files that a run's checkpoints share."""
    files = {Path(f).name: chunks_of(checkpoint.file(f)) for f in checkpoint.state["files"]}
    frozen = {part: Path(name).name for part, name in checkpoint.frozen_files.items()}
    sliced = {part: [Path(f).name for f in names] for part, names in checkpoint.slices.items()}
    named = {"files": sorted(files), "frozen_files": frozen, "slices": sliced}
    write_folder(path, files, checkpoint.state | named)


def delete(path: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that half of one is never taken for a whole."""
    doomed = path.with_name(f".deleted-{path.name}")
    os.rename(path, doomed)
    shutil.rmtree(doomed)


class Saver:
    """Saves beside training. It runs one save at a time, so it holds one copy of the state."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._running: Future[None] | None = None

    def start(self, snapshot: Snapshot, save: Callable[[], None]) -> None:
        """Copy the snapshot's tensors, which the next step will change, and `save` in a thread."""
        self.wait()
        if _is_too_large_to_copy(snapshot):
            save()
        else:
            snapshot.detach(self._buffers)
            self._running = self._thread.submit(save)

    def reserve(self, snapshot: Snapshot) -> None:
        """Touch the buffers beside training, so that the first save is as quick as the rest."""
        if not self._buffers and self._running is None and not _is_too_large_to_copy(snapshot):
            self._running = self._thread.submit(snapshot.detach, self._buffers)

    def poll(self) -> None:
        """Raise the error of a save that has failed."""
        if self._running is not None and self._running.done():
            self.wait()

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._buffers.clear()


def _is_too_large_to_copy(snapshot: Snapshot) -> bool:
    """Tell whether a copy takes too much of the host's memory. A GPU's would be locked there."""
    parts = (part for name, part in snapshot.parts.items() if not snapshot.layouts[name].immutable)
    return sum(t.nbytes for part in parts for t in part.tensors.values()) > _MOST_COPIED


def safetensors(tensors: dict[str, Tensor]) -> Iterator[Any]:
    """Yield a safetensors file in pieces.

    The library's writer refuses tied tensors and gives no checksum. This one passes
    each tensor to the file and the hash from where it lies, with the GIL released.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        span = [end, end + tensor.nbytes]
        end += tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors start at a multiple of 8
    if len(text) > MOST_IN_A_HEADER:
        raise ReprotrainError(
            f"{len(names):,} tensors, such as '{names[0][:80]}', are too many for a checkpoint: no "
            "reader would open it. Stack the small ones into few. The checkpoints so far are kept."
        )
    yield len(text).to_bytes(8, "little") + text
    yield from (raw_bytes(tensors[name]) for name in names if tensors[name].numel())


def _readable_json(entries: dict[str, Any]) -> bytes:
    """Return JSON with one entry on each line, for a person to read."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
