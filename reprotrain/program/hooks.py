"""A layer runs its hooks although no code names them, so names do not show who reads one.

Work that processes share must therefore leave the user's hooks as it has found them. A library's
own are spared: it adds them when they are first needed, which is on each process alike.
"""

import inspect
from typing import Any

from torch.utils.hooks import RemovableHandle

from ..torch_private import global_hook_tables, hook_tables
from .inventory import Inventory

HOOKS_OF = "the hooks of "
CURE = "Add and remove such a hook in build_model, on_epoch_start or on_step_end."


class Hooks:
    """Watches the hooks of the layers and tensors in an inventory, and torch's global ones."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self._found: list[tuple[str, int, dict[int, Any]]] = []
        self._handles = -1  # how many torch had given out by the last search

    def present(self) -> set[tuple[str, int]]:
        """Return each hook's owner and handle."""
        if self._handles != RemovableHandle.next_id:
            self._handles = RemovableHandle.next_id
            owners = {path: hook_tables(row.value) for path, row in self.inventory.rows.items()}
            self._found = [
                (path, handle, table)
                for path, tables in (owners | {"all layers": global_hook_tables()}).items()
                for table in tables
                for handle, hook in table.items()
                if self._is_users(hook)
            ]
        return {(path, handle) for path, handle, table in self._found if handle in table}

    def changed_since(self, before: set[tuple[str, int]]) -> list[str]:
        return sorted({HOOKS_OF + path for path, _ in before ^ self.present()})

    def remove_since(self, before: set[tuple[str, int]]) -> None:
        added = self.present() - before
        for path, handle, table in self._found:
            if (path, handle) in added:
                table.pop(handle, None)

    def _is_users(self, hook: Any) -> bool:
        inner = getattr(hook, "func", hook)  # of a `partial`
        inner = getattr(inner, "__func__", inner)  # of a method
        source = inner if inspect.isfunction(inner) else type(inner)
        return inspect.isbuiltin(inner) or self.inventory.code.is_users(source)
