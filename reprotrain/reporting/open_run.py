"""This protocol is all that a listener may know of the run that it reports on."""

from typing import Protocol

from ..data.datasets import Data
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.folder import RunFolder
from ..storage.manifest import Manifest
from ..storage.records import Records


class OpenRun(Protocol):
    folder: RunFolder
    manifest: Manifest
    newest: Checkpoint | None
    state: State
    data: Data

    @property
    def home(self) -> RunFolder: ...

    def records(self) -> Records: ...
