"""Running the parent's own program: the present one, or after an edit its copy of the source."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...config import Config
from ...errors import ReprotrainError
from ...log import log
from ...rebuild.importing import class_at
from ...rebuild.source_copy import edited_modules, import_from_copy
from ...rebuild.trainers import Factory
from ...settings import flatten, to_plain
from ...storage.folder import RunFolder
from ..verify.fresh import Interpreter
from .parent_state import Point, point_of
from .trainers import later_attributes

T = TypeVar("T")


class Parent:
    def __init__(self, folder: RunFolder, factory: Factory | None) -> None:
        self.folder, self.manifest = folder, folder.existing_manifest()
        self.has_factory, self.factory = factory is not None, factory
        # The fork's factory may make another trainer, so it stands in only where it must.
        with contextlib.suppress(ReprotrainError):
            class_at(self.manifest.trainer["class"])
            self.factory = factory if self.manifest.trainer["arguments"] is None else None
        self.edited = edited_modules(folder, self.manifest)
        self.interpreter: Interpreter | None = None
        if self.edited and self.factory is None:
            log.info(f"The source has changed. The parent's is run from {folder.source}.")
            self.interpreter = Interpreter(hash_seed=0)

    def later_attributes(self) -> dict[str, Any]:
        return {} if self.has_factory else self._call(later_attributes, self.manifest)

    def point(self, step: int, scratch: Path, config: Config) -> Point:
        """The fork's config says where data is that has moved."""
        now, paths = flatten(to_plain(config)), self.manifest.environment.paths.items()
        moved = {k: now[k] for k, old in paths if isinstance(old, str) and not os.path.exists(old)}
        return self._call(point_of, self.folder, step, scratch, self.factory, moved)

    def close(self) -> None:
        if self.interpreter is not None:
            self.interpreter.close()

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.interpreter is None:
            return function(*arguments)
        result: T = self.interpreter.call(_by_the_copy, self.folder, function, arguments)
        return result


def _by_the_copy(folder: RunFolder, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    import_from_copy(folder, folder.existing_manifest())
    return function(*arguments)
