"""Is a trainer that has been built again the one that trained?

Old weights load into a new network without complaint, if only its activation has changed. So each
checkpoint has an inventory of the trainer and its model as they were built. It is taken without the
data sets, which whoever loads the model may not have. A row that differs *matters* to a call if the
code that the call can reach names it.
"""

import argparse
import ast
import os
import re
from collections.abc import Collection, Iterable
from pathlib import PurePath

import torch
from torch import nn

from ..determinism.digests import digest
from ..program import code
from ..program.inventory import Inventory
from ..program.rows import Row
from ..program.values import CODE, SCALARS
from ..state.changed_rows import SLOW
from ..state.roots import inventory_of
from ..state.state import State
from ..storage.encoding import encode
from ..storage.manifest import Program
from ..storage.rows import differing, is_opaque, without_clocks

# The names by which the user's code is entered for each purpose.
BUILDING = ("build_model", "forward", "__call__")
PREDICTING = (*BUILDING, "predict", "read_inputs")
SCORING = (*BUILDING, *code.EVALUATING, "eval_data")
LAYERS = "the model's layers"  # one row for all, since each checkpoint has the table
_SIMPLE = 32  # characters, up to which a global's value is stored


class Likeness:
    """Takes the inventory of a state just `built`. That one's large rows are not read again."""

    def __init__(self, state: State, built: Inventory | None = None) -> None:
        self.trainer_class, large = type(state.trainer), _large_rows(built) if built else {}
        self.inventory = inventory = inventory_of(state.trainer, None, state, large)
        digests, rows = inventory.digests, inventory.rows
        digests |= {p: built.digests[row.path] for p, row in large.items() if built and p in rows}
        layers = {p: without_clocks(digests[p]) for p, row in rows.items() if _is_a_layers(row)}
        self.rows = {LAYERS: digest(layers)} | {
            path: each
            for path, each in digests.items()
            if path not in rows or not (rows[path].root == "model" or _may_differ(rows[path]))
        }

    def record_in(self, program: Program, built: Inventory) -> None:
        """Fill in what a checkpoint keeps. `built` is the inventory with the data sets."""
        program["rows"], names = self.rows, self.names([*PREDICTING, *SCORING])
        needed = self.names([*PREDICTING, "collate", "loss", "eval_step", "score"])
        for path, row in self.inventory.rows.items():
            if row.root == "code" and row.key in names and _is_simple(row):
                program["values"][path] = encode(row.value, "", {})
            is_variable = row.parent in ("self", None) and not isinstance(row.value, CODE)
            if is_variable and row.key in needed:
                program["needed"].append(path.removeprefix("self."))
            home = built.homes.get(id(row.value)) if type(row.value) not in SCALARS else None
            if home and home.root == "data" and is_variable:
                program["shared"][home.path] = path

    def differences(self, program: Program, ignored: Collection[str]) -> list[str]:
        """List the rows that are not as recorded. An opaque one has been refused or ignored."""
        stored, left_out = program["rows"], [*ignored, *self.inventory.walk.ignored]
        rows = self.inventory.rows.items()
        left_out += (path for path, row in rows if _may_differ(row))
        paths = differing(stored, self.rows, left_out)
        return [p for p in paths if not (is_opaque(stored.get(p)) and is_opaque(self.rows.get(p)))]

    def of_libraries(self) -> list[str]:
        """List the rows that another version of a library, or another machine, would change."""
        rows, is_users = self.inventory.rows.values(), self.inventory.code.is_users
        objects = (
            row for row in rows if type(row.value).__module__ not in ("builtins", "argparse")
        )
        return [LAYERS, *(row.path for row in objects if not is_users(type(row.value)))]

    def places(self) -> list[str]:
        """List the rows that say where something lies."""
        rows = (r for r in self.inventory.rows.values() if isinstance(r.value, str | PurePath))
        return [row.path for row in rows if os.path.isabs(row.value)]

    def names(self, roots: Iterable[str]) -> set[str]:
        """Find all that a call may name. The inventory lacks `predict`, so read compiled code."""
        waiting, found = list(roots), set[str]()
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                for member in (vars(cls).get(name) for cls in self.trainer_class.__mro__):
                    function = getattr(member, "fget", None) or getattr(member, "func", member)
                    if getattr(function, "__module__", "") != "reprotrain.trainer":
                        compiled = getattr(function, "__code__", None)
                        waiting += code.names_in(compiled) if compiled else ()
        return found | self.inventory.code.functions.names(found)

    def mattering(self, paths: Iterable[str], roots: Iterable[str]) -> list[str]:
        names = self.names(roots)
        return [path for path in paths if path == LAYERS or self._is_named(path, names)]

    def _is_named(self, path: str, names: set[str]) -> bool:
        words = re.findall(r"\w+", re.sub(r"^the \w+ of ", "", path))
        outer = words[1:2] if words[0] == "self" else words if " " in path else words[:2]
        holder = self.inventory.rows.get(path.rpartition(".")[0])
        if holder and isinstance(holder.value, argparse.Namespace) and words[-1] not in names:
            return False  # a script's options have much that is not about the model
        return not names.isdisjoint(outer)


def _large_rows(built: Inventory) -> dict[str, Row]:
    """Find the rows that were slow to read, by the paths that they have without the data sets."""
    first: dict[int, str] = {}
    for row in (row for row in built.rows.values() if row.root != "data"):
        first.setdefault(id(row.value), row.path)
    homes = ((path, built.homes.get(identity)) for identity, path in first.items())
    return {path: row for path, row in homes if row and row.seconds > SLOW and not row.has_rows}


def _is_a_layers(row: Row) -> bool:
    """Tell whether a row is a module of the model, or one of a module's options."""
    is_option = isinstance(row.owner, nn.Module) and type(row.value) in SCALARS
    is_public = is_option and not row.key.startswith("_") and not _may_differ(row)
    return row.path.startswith("model") and (isinstance(row.value, nn.Module) or is_public)


def _may_differ(row: Row) -> bool:
    """Tell whether a row is loaded from the checkpoint, or names the device."""
    is_device = type(row.value) is str and re.fullmatch(r"(cpu|cuda|mps)(:\d+)?", row.value)
    is_loaded = row.covered_by in ("registered", "digest") and not row.has_rows
    return bool(is_device) or is_loaded or isinstance(row.value, torch.device)


def _is_simple(row: Row) -> bool:
    """Tell whether a global is an option, such as a width or a name, that may be stored."""
    if type(row.value) not in (*SCALARS, list, tuple, dict) or row.has_secret:
        return False
    if not 0 < row.size <= 3 * _SIMPLE:  # before `repr` reads a large one
        return False
    try:
        return bool(ast.literal_eval(text := repr(row.value)) == row.value) and len(text) <= _SIMPLE
    except (ValueError, SyntaxError, TypeError):
        return False
