"""Writing checkpoints, in the foreground or beside training, and deleting one.

A save that is killed half-way must not look like a checkpoint, nor harm the one before. So it is
written under another name, synced, and renamed: that rename is the one commit point.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from ..determinism.digests import raw_bytes
from ..errors import ReprotrainError
from .checkpoint import FORMAT, SHARED_FILE, Checkpoint, own_file_of
from .encoding import DTYPES
from .files import chunks_of, sync_folder, write_synced, writing
from .snapshot import Snapshot

_MOST_COPIED = 1 << 30  # bytes
MOST_IN_A_HEADER = 100_000_000  # bytes that the safetensors reader accepts


def write_checkpoint(path: Path, snapshot: Snapshot) -> None:
    files: dict[str, dict[str, Tensor]] = {own_file_of("model"): {}}  # there even if it is empty
    for name, part in snapshot.parts.items():
        if part.tensors:
            file = own_file_of(name) if snapshot.layouts[name].own_file else SHARED_FILE
            files.setdefault(file, {}).update(part.tensors)
    elsewhere = dict(snapshot.frozen_files.values())
    state = {
        "format": FORMAT,
        "fingerprint": snapshot.fingerprint(),
        "digests": snapshot.digests(),
        "files": sorted([*files, *elsewhere]),
        "frozen_files": {part: name for part, (name, _) in snapshot.frozen_files.items()},
        "journal_bytes": 0,
        "seconds": 0,
        **snapshot.notes,
        "parts": {name: part.tree for name, part in snapshot.parts.items()},
    }
    contents = {name: safetensors(tensors) for name, tensors in files.items()}
    write_folder(path, contents, state, elsewhere)


def write_folder(
    path: Path,
    files: Mapping[str, Iterable[Any]],
    state: dict[str, Any],
    elsewhere: Mapping[str, str] | None = None,
) -> None:
    """`elsewhere` has the checksums of its files that lie outside it, and are written already."""
    partial = path.with_name(f".partial-{path.name}")
    with writing(path):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            sums = {name: write_synced(partial / name, files[name]) for name in files}
            sums |= elsewhere or {}
            sums["state.json"] = write_synced(partial / "state.json", [_readable(state)])
            write_synced(partial / "checksums.json", [_readable(sums)])
            sync_folder(partial)
            os.rename(partial, path)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        sync_folder(path.parent)


def copy_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """What it shares with its run's other checkpoints comes inside the copy."""
    files = {
        Path(name).name: chunks_of(checkpoint.file(name)) for name in checkpoint.state["files"]
    }
    frozen = {part: Path(name).name for part, name in checkpoint.frozen_files.items()}
    write_folder(path, files, checkpoint.state | {"files": sorted(files), "frozen_files": frozen})


def _readable(entries: dict[str, Any]) -> bytes:
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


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


def delete(path: Path) -> None:
    """Rename first, so that a half-deleted checkpoint is never taken for a whole one."""
    doomed = path.with_name(f".deleted-{path.name}")
    os.rename(path, doomed)
    shutil.rmtree(doomed)


def _is_too_large_to_copy(snapshot: Snapshot) -> bool:
    """A copy would double what the run needs of the host, so training waits for the save."""
    parts = (part for name, part in snapshot.parts.items() if not snapshot.layouts[name].immutable)
    return sum(t.nbytes for part in parts for t in part.tensors.values() if t.is_cpu) > _MOST_COPIED


class Saver:
    """Runs at most one save at a time, so at most one copy of the state is held."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._running: Future[None] | None = None

    def start(self, snapshot: Snapshot, save: Callable[[], None]) -> None:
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
