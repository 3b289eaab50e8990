"""A run's inputs are the files and environment variables that the user's code reads as it trains.

What is read while the program is built ends up in its objects, where the inventory sees it. What a
step or a hook reads does not, so it is noted here as it is read. A file is hashed once, and from
then on known by its size and times, as git knows it.
"""

import contextlib
import glob
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, ClassVar

from ..credentials import without_secrets
from ..determinism.digests import digest
from ..storage.files import checksum
from ..storage.inputs import ABSENT, WRITTEN, Input
from .code import is_users, is_users_module

# Python's audit events for files, each with what turns its path into the pattern of a listing.
_EVENTS = {"open": "", "glob.glob": "", "os.listdir": "/*"}
_EVENTS |= {"pathlib.Path.glob": "/{1}", "pathlib.Path.rglob": "/**/{1}"}
_NOT_FOR_THE_USER = ("importlib", "_frozen_importlib", "linecache", "torch._dynamo", "torch._induc")


class Recorder:
    """Notes each input once. `is_training` tells whether we are calling the user's code."""

    active: ClassVar["Recorder | None"] = None  # Python's audit hooks can be added, but not removed
    _is_hooked: ClassVar[bool] = False

    def __init__(self, is_training: Callable[[], bool] = bool) -> None:
        self.is_training = is_training
        self.known: dict[str, Input] = {}
        self.unsaved: list[Input] = []  # process 0 takes them from here
        self._unsent: list[Input] = []
        self.own_files: tuple[str, ...] = ()  # of the run folder

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, ()  # a copy of the trainer has read nothing

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if not Recorder._is_hooked:
            sys.addaudithook(_on_audit_event)
            Recorder._is_hooked = True
        outer, kind = Recorder.active, type(os.environ)
        Recorder.active, os.environ.__class__ = self, _RecordedEnvironment
        try:
            yield
        finally:
            Recorder.active, os.environ.__class__ = outer, kind

    def add(self, inputs: Iterable[Input]) -> None:
        """Take in what this or another process has noted. The first reading is the one to keep."""
        for each in inputs:
            known = self.known.get(each.name)
            if known is None or _rank(each) > _rank(known):
                self.known[each.name] = each
                self.unsaved.append(each)

    def pass_on(self, inputs: list[Input]) -> None:
        self.add(inputs)
        self._unsent += inputs

    def unsent(self) -> list[Input]:
        """Return what has been noted since the last call, for the other processes."""
        unsent, self._unsent = self._unsent, []
        return unsent

    def hold(self, paths: Iterable[str]) -> None:
        """Note the files whose paths the program holds, since C code may read them unseen."""
        self.add(
            file_now(path)._replace(is_held=True) for path in filter(self._is_users_file, paths)
        )

    def release_outputs(self) -> None:
        """Drop the held files and listings that have changed in training: it writes them."""
        unsure = [each for each in self.known.values() if each.is_held or "*" in each.name]
        changed = (each for each in unsure if each.digest != WRITTEN and _has_changed(each))
        self.add(Input(each.name, WRITTEN) for each in changed)

    def note_file(self, path: str, writes: bool) -> None:
        """Note a file that is opened, or the pattern of a listing."""
        known = self.known.get(path)
        is_new = known is None or known.is_held or (writes and known.digest != WRITTEN)
        if is_new and self._is_for_the_user(directly=False) and self._is_users_file(path):
            self._note(lambda: Input(path, WRITTEN) if writes else file_now(path))

    def note_variable(self, name: str) -> None:
        if f"${name}" not in self.known and self._is_for_the_user(directly=True):
            self._note(lambda: _variable_now(name))

    def _note(self, read: Callable[[], Input]) -> None:
        Recorder.active = None  # or our own reading would be noted
        try:
            self.pass_on([read()])
        finally:
            Recorder.active = self

    def _is_users_file(self, path: str) -> bool:
        whole = os.path.abspath(path)
        is_elsewhere = not whole.startswith(("/proc/", "/sys/", *self.own_files))
        return is_elsewhere and is_users.__wrapped__(whole)

    def _is_for_the_user(self, directly: bool) -> bool:
        """Tell whether the user's code has made this call or, unless `directly`, has led to it."""
        frame: FrameType | None = sys._getframe(3) if self.is_training() else None
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if is_users_module(module):
                return True
            is_plumbing = module in ("os", "collections.abc", "_collections_abc")
            if module.startswith((*_NOT_FOR_THE_USER, "reprotrain.")) or (directly > is_plumbing):
                return False
            frame = frame.f_back
        return False


def now(stored: Input, path: str | None = None) -> Input:
    """Read an input again. A file may have moved to `path`."""
    if stored.name.startswith("$"):
        return _variable_now(stored.name[1:])
    path = path or stored.name
    return stored if stored.stamp and _stamp(path) == stored.stamp else file_now(path)


def file_now(path: str) -> Input:
    if "*" in path:
        return Input(path, digest(sorted(glob.glob(path, recursive=True))))
    with contextlib.suppress(OSError):
        if stamp := _stamp(path):
            return Input(path, checksum(path), stamp)
    return Input(path, ABSENT)


def _has_changed(old: Input) -> bool:
    return _stamp(old.name) != old.stamp if old.is_held else file_now(old.name) != old


def _rank(each: Input) -> int:
    """Order what is known of a file: that it is written overrules a read, and that a held path."""
    return 2 if each.digest == WRITTEN else 0 if each.is_held else 1


def _variable_now(name: str) -> Input:
    if name not in os.environ:
        return Input(f"${name}", ABSENT)
    return Input(f"${name}", digest(without_secrets({name: os.environ[name]})[name]))


def _stamp(path: str) -> str | None:
    """Return what changes with a file's content; None for anything but a regular file."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    return None


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if Recorder.active and event in _EVENTS and not isinstance(arguments[0], int | None):
        path = os.fsdecode(arguments[0]) + _EVENTS[event].format(*arguments)
        writes = event == "open" and bool(arguments[2] & (os.O_TRUNC | os.O_CREAT))
        Recorder.active.note_file(path, writes)


class _RecordedEnvironment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        if Recorder.active:
            Recorder.active.note_variable(name)
        return super().__getitem__(name)
