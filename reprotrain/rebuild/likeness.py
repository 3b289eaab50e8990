"""Is a trainer that has been built again the one that trained?

Old weights load into a new network without complaint, if only its activation has changed. So each
checkpoint has an inventory of the trainer and its model as they were built. It is taken without the
data sets, which whoever loads the model may not have. A row that differs *matters* to a call if the
code that the call can reach names it.
"""

import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import PurePath
from types import NoneType
from typing import Any

import torch
from torch import nn

from ..credentials import HIDDEN
from ..determinism.digests import digest
from ..program import code
from ..program.inventory import Inventory
from ..program.rows import Row
from ..program.values import CODE, SCALARS, content_digest
from ..settings import options_in
from ..state.changed_rows import SLOW
from ..state.roots import inventory_of
from ..state.state import State
from ..storage.encoding import encode
from ..storage.manifest import Program
from ..storage.rows import differing, is_ignored, is_opaque, without_clocks

# The names by which the user's code is entered for each purpose.
BUILDING = ("build_model", "forward", "__call__")
_ONLY_TO_PREDICT = ("predict", "read_inputs")
PREDICTING = (*BUILDING, *_ONLY_TO_PREDICT)
SCORING = (*BUILDING, *code.EVALUATING, "eval_data")
LAYERS = "the model's layers"  # one row for all, since each checkpoint has the table
_SIMPLE = 32  # characters, up to which a global's value is stored


class Likeness:
    """Takes the inventory of a state just `built`. That one's large rows are not read again."""

    def __init__(self, state: State, built: Inventory | None = None) -> None:
        self.trainer_class, large = type(state.trainer), _large_rows(built) if built else {}
        methods = [getattr(self.trainer_class, name) for name in _ONLY_TO_PREDICT]
        more = [Row("predict", methods, "code")]
        self.inventory = inventory = inventory_of(state.trainer, None, state, large, more)
        digests, rows, secrets = inventory.digests, inventory.rows, inventory.walk.secrets
        digests |= {p: built.digests[row.path] for p, row in large.items() if built and p in rows}
        # A script's options are compared one by one, since most are not about the model.
        self.options = {path: each for path, row in rows.items() if (each := self._options(row))}
        self.values = {p: row.value for p, row in rows.items() if row.root != "model"}
        layers = {p: without_clocks(digests[p]) for p, row in rows.items() if _is_a_layers(row)}
        self.rows = {LAYERS: digest(layers)} | {
            path: each
            for path, each in digests.items()
            if path not in rows or not (rows[path].root == "model" or _is_loaded(rows[path]))
            if not is_ignored(path, self.options)
        }
        for holder in self.options:
            for key, value in self._named_among(holder).items():
                path, name = (f"{holder}.{key}", key) if key else (holder, str(rows[holder].key))
                hidden = value if inventory.may_decide(name) else secrets.hide(value, name)
                self.values[path], self.rows[path] = value, content_digest(hidden)

    def record_in(self, program: Program, built: Inventory) -> None:
        """Fill in what a checkpoint keeps. `built` is the inventory with the data sets."""
        program["rows"], rows = self.rows, self.inventory.rows
        needed = self.names([*PREDICTING, "collate", "loss", "eval_step", "score"])
        for path, row in ((path, row) for path, row in rows.items() if _is_a_variable(row)):
            if row.key in needed:
                program["needed"].append(path.removeprefix("self."))
            home = built.homes.get(id(row.value)) if type(row.value) not in SCALARS else None
            if home and home.root in ("data", "model"):
                program["shared"][home.path] = path
        of_the_script = (p for p in self.rows if p in self.values and not p.startswith("self"))
        for path in self.mattering(of_the_script, [*PREDICTING, *SCORING]):
            value = self.values[path]
            # Other text may come from a file that git ignores.
            is_option = is_ignored(path, self.options) or str(value) in " ".join(sys.argv)
            is_simple = _is_simple(value) and (is_option or type(value) is not str)
            if is_simple and not self.inventory.walk.secrets.are_in(value, path):
                program["values"][path] = encode(value, "", {})

    def differences(self, program: Program, ignored: Collection[str]) -> list[str]:
        """List the rows that are not as recorded. An opaque one has been refused or ignored."""
        stored, hidden = program["rows"], content_digest(HIDDEN)
        left_out = {path for path, row in self.inventory.rows.items() if _is_loaded(row)}
        left_out |= {path for path, each in stored.items() if each == hidden or is_opaque(each)}
        for path, value in self.values.items():
            # Where a file lies does not count, unless the run's is still there.
            is_a_place = isinstance(value, str | PurePath) and os.path.isabs(value)
            has_moved = is_a_place and not os.path.exists(str(program["values"].get(path)))
            # Code that reads a new value is new itself.
            is_new = path not in stored
            is_secret = self.rows.get(path) == hidden and value != HIDDEN  # and not a copy's gap
            if has_moved or is_new or is_secret or _is_a_device(value):
                left_out.add(path)
        paths = differing(stored, self.rows, [*ignored, *self.inventory.walk.ignored])
        paths = [path for path in paths if path not in left_out]
        if any(path.startswith("the code") and path.endswith(_ONLY_TO_PREDICT) for path in paths):
            return self.mattering(paths, [*SCORING, "prepare", "train_data"])  # a new one is meant
        return paths

    def of_libraries(self) -> list[str]:
        """List the rows that another version of a library, or another machine, would change."""
        rows, is_users = self.inventory.rows.values(), self.inventory.code.is_users
        objects = (row for row in rows if type(row.value).__module__ != "builtins")
        paths = {row.path for row in objects if not is_users(type(row.value))}
        return [LAYERS, *paths - self.options.keys()]

    def names(self, roots: Iterable[str]) -> set[str]:
        """Find all that a call may name."""
        return self.inventory.code.functions.names_through(self.trainer_class.__mro__, roots)

    def mattering(self, paths: Iterable[str], roots: Iterable[str]) -> list[str]:
        names = self.names(roots)
        return [path for path in paths if path == LAYERS or self._is_named(path, names)]

    def _is_named(self, path: str, names: set[str]) -> bool:
        words = re.findall(r"\w+", re.sub(r"^the \w+ of ", "", path))
        outer = words[1:2] if words[0] == "self" else words if " " in path else words[:2]
        for holder in (holder for holder in self.options if path.startswith(f"{holder}.")):
            key = path.removeprefix(f"{holder}.").partition(".")[0]
            return holder.split(".")[-1] in names and key in names
        return not names.isdisjoint(outer)

    def _named_among(self, holder: str) -> dict[str, Any]:
        """Return the options that any code names. A table, whose keys are data, stays whole."""
        options, names = self.options[holder], self.inventory.code.names
        named = {key: value for key, value in options.items() if key.split(".")[0] in names}
        is_a_table = code.LOOKED_UP + holder.split(".")[-1] in names
        numbers = sorted(each for each in options.values() if type(each) is int)
        is_an_index = numbers == [*range(len(options))]  # as a vocabulary is
        return named if named and not (is_a_table or is_an_index) else {"": options}

    def _options(self, row: Row) -> dict[str, Any] | None:
        is_candidate = _is_a_variable(row) and id(row.value) not in self.inventory.walk.declared
        options = options_in(row.value) if is_candidate and not row.covered_by else None
        has_state = any(isinstance(v, nn.Module | torch.Tensor) for v in (options or {}).values())
        return None if has_state else options


def _is_a_variable(row: Row) -> bool:
    """Tell whether a row is an attribute of the trainer, or a global, that is no code."""
    is_outermost = row.parent in ("self", None) and row.owner is not None
    return is_outermost and not isinstance(row.value, CODE)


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
    is_public = is_option and not row.key.startswith("_") and not _is_a_device(row.value)
    is_within = row.root == "model" and row.path.startswith("model")  # and not the optimizer
    return is_within and (isinstance(row.value, nn.Module) or is_public)


def _is_loaded(row: Row) -> bool:
    return row.covered_by in ("registered", "digest") and not row.has_rows


def _is_a_device(value: Any) -> bool:
    is_its_name = type(value) is str and re.fullmatch(r"(cpu|cuda|mps)(:\d+)?", value)
    return bool(is_its_name) or isinstance(value, torch.device)


def _is_simple(value: Any) -> bool:
    """Tell whether a value is an option, such as a width, a name or a file, that may be stored."""
    if type(value) is str:
        return not _is_a_device(value) and (len(value) <= _SIMPLE or os.path.exists(value))
    is_short = type(value) in (list, tuple) and len(value) <= _SIMPLE
    return all(type(v) in (int, float, bool, NoneType) for v in (value if is_short else [value]))
