"""What has changed in the program, and around it, since a run was last opened.

Each change falls into a class, by how much checking it takes to believe that the run
is still the same.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..program import code, edits, late_modules, summary
from ..program.edits import Edit
from ..program.memory import Memory
from ..storage.changes import changes_between
from ..storage.manifest import Environment, Manifest, Program
from ..training.protocol import scope_of
from ..training.state import State
from . import provenance
from .identity import Description

_HOOKS = ("on_epoch_start", "on_step_end", "on_epoch_end")
_NOT_FOR_TRAINING = {"predict", "read_inputs", "on_finish", "__repr__", "__str__", "extra_repr"}
_MOST_DIFF_LINES = 20
# In a config that a model keeps.
_HOW_IT_RUNS = re.compile(r"\.(run|checkpoint)\.|\.trainer\.(epochs|max_steps|edition)$")


@dataclass
class Changes:
    edits: list[str] = field(default_factory=list)  # to what the user's classes compute
    data: list[str] = field(default_factory=list)  # examples that the identity has not sampled
    doubtful: list[str] = field(default_factory=list)  # these may act at any step, or at none
    others: list[str] = field(default_factory=list)  # these act at every step, or at none

    @property
    def every(self) -> list[str]:
        return self.edits + self.data + self.doubtful + self.others


class Present:
    """The program at hand, with a state whose model is as it was built."""

    def __init__(self, state: State, description: Description) -> None:
        self.trainer = trainer = state.trainer
        self.description = description
        classes = {*map(type, state.model.modules())}
        layers = sorted(classes, key=lambda cls: (cls.__module__, cls.__qualname__))
        self.classes = {
            "trainer": provenance.class_digests([type(trainer)]),
            "model": provenance.class_digests(layers),
        }
        bases = [base for cls in (type(trainer), *layers) for base in cls.__mro__]
        self.users_classes = {base.__name__ for base in bases if code.is_users_class(base)}
        self.library_classes = {base.__name__ for base in bases} - self.users_classes
        # The walk from the trainer has found most layers' classes, but not those made by name.
        more = Memory(description.memory.seen).add({str(n): cls for n, cls in enumerate(layers)})
        self.functions = description.memory.functions + more.functions
        self.program = Program(
            sources=summary.sources_of(self.functions),
            bytecode=summary.bytecode_of(self.functions),
            values=summary.values_of(more, [None])
            | description.values
            | _in_the_model(state, more),
            modules=late_modules.digests_of(late_modules.imported_within(self.functions)),
        )
        inherited = description.memory.inherited | more.inherited
        self.implicit = inherited | {name for base in bases for name in _library_names(base)}

    def changes_since(self, manifest: Manifest) -> Changes:
        changes = Changes()
        before, now = manifest.environment, self.description.environment
        is_same_python = before.packages.get("python") == now.packages["python"]
        self._compare_classes(manifest, is_same_python, changes)
        if manifest.program is not None:
            self._compare_functions(manifest, manifest.program, is_same_python, changes)
            values = manifest.program.values, self.program.values
            shared = values[0].keys() & values[1].keys()
            changes.doubtful += [
                str(change)
                for change in changes_between(*values)
                if change.key in shared or change.key.startswith("self.")
            ]
            stored = manifest.program.modules
            late = changes_between(stored, late_modules.digests_of(stored))
            changes.doubtful += [f"the module {change.key}" for change in late]
        changes.data += [
            f"the examples of the {name} data"
            for name, split in self.description.data.items()
            if manifest.data[name].get("content_digest", split["content_digest"])
            != split["content_digest"]
        ]
        modules = changes_between(before.code, now.code, shared_only=True)
        changes.others += [f"the module {change.key}" for change in modules]
        packages = provenance.versions_of(before.packages)
        present = replace(now, code=before.code, packages=packages)
        changes.others += map(str, changes_between(vars(before), vars(present)))
        return changes

    def record_in(self, manifest: Manifest) -> None:
        """Another task has other layers, and another start may import other modules: keep all."""
        before, now = manifest.environment, self.description.environment
        packages = provenance.versions_of(before.packages) | now.packages
        manifest.environment = Environment(
            **vars(now) | {"code": before.code | now.code, "packages": packages}
        )
        manifest.classes = self.classes | {
            "model": manifest.classes["model"] | self.classes["model"]
        }
        if manifest.program is not None:
            self.program.modules |= late_modules.digests_of(manifest.program.modules)
        manifest.program, manifest.data = self.program, self.description.data

    def _compare_classes(self, manifest: Manifest, is_same_python: bool, changes: Changes) -> None:
        """By their digests, which is all that there is of a library's class, or in an older run."""
        before, now = manifest.classes, self.classes
        differing = changes_between(before["trainer"], now["trainer"])
        differing += changes_between(before["model"], now["model"], shared_only=True)
        for change in differing:
            is_shared = (
                change.key in before["trainer"].keys() & now["trainer"] | before["model"].keys()
            )
            text = f"the source of {change.key}"
            if change.key in self.library_classes:
                changes.doubtful.append(text)
            elif not is_shared:
                changes.edits.append(text)
            elif manifest.program is None:  # and the digest follows Python's version
                (changes.edits if is_same_python else changes.doubtful).append(text)

    def _compare_functions(
        self, manifest: Manifest, stored: Program, is_same_python: bool, changes: Changes
    ) -> None:
        labels = stored.sources.keys() | self.program.sources.keys()
        called = self._names_called(labels)
        known = manifest.classes["trainer"].keys() | manifest.classes["model"].keys()
        for label in sorted(labels):
            before, now = stored.sources.get(label, []), self.program.sources.get(label, [])
            owner, _, name = label.partition(".")
            is_method = owner in self.users_classes & known and name.isidentifier()
            if before == now:
                if is_same_python and stored.bytecode[label] != self.program.bytecode[label]:
                    changes.doubtful.append(f"the code of {label}")
                continue
            edit = edits.judge(before, now, may_be_empty=self._is_only_hook(name))
            lacks_source = any(text.startswith(summary.NO_SOURCE) for text in before + now)
            text = f"the source of {label}"
            if edit is Edit.NONE:
                continue
            if is_method and name not in called:
                is_reflective = "getattr" in called
                kind = changes.doubtful if is_reflective else changes.others
                kind.append(f"{text}, which training does not call")
            elif edit is not Edit.REAL:
                kind = changes.others if edit is Edit.HARMLESS else changes.doubtful
                kind.append(f"{text}, in what it prints, logs or annotates")
            elif not is_method or (lacks_source and not is_same_python):
                changes.doubtful.append(text)
            else:
                lines = [] if lacks_source else edits.difference(before, now)[:_MOST_DIFF_LINES]
                changes.edits.append("\n    ".join([text, *lines]))

    def _names_called(self, labels: Iterable[str]) -> set[str]:
        """Libraries call the methods that their classes have, and Python the special ones."""
        special = {label.rpartition(".")[2] for label in labels if label.endswith("__")}
        roots = ((self.implicit | special) - _NOT_FOR_TRAINING) | {"forward"}
        if scope_of(self.trainer).optimizer_names:
            roots.add("phases")
        return code.names_reached(self.functions, roots)

    def _is_only_hook(self, name: str) -> bool:
        """Whether a hook, if it were absent, would be `Trainer`'s, which does nothing."""
        return name in _HOOKS and sum(name in vars(cls) for cls in type(self.trainer).__mro__) <= 2


def _in_the_model(state: State, known: Memory) -> dict[str, str]:
    """The values that the user's own layers hold, which a file may have given them."""
    model, task = state.model, state.progress.task
    root = "model" + (f" of task {task + 1}" if task else "")
    layers = {
        f"{root}.{name}".rstrip("."): layer
        for name, layer in model.named_modules()
        if code.is_users_class(type(layer))
    }
    declared = map(id, [*model.modules(), *model.parameters(), *model.buffers()])
    values = summary.values_of(Memory([*known.seen, *declared]).add(layers, enter=True), layers)
    return {path: value for path, value in values.items() if not _HOW_IT_RUNS.search(path)}


def _library_names(cls: type) -> set[str]:
    """A library class's members and, if it is a recipe, what they may call on a user's model."""
    if code.is_users_class(cls):
        return set()
    is_recipe = cls.__module__.startswith("reprotrain.recipes.")
    codes = [getattr(member, "__code__", None) for member in vars(cls).values() if is_recipe]
    return set(vars(cls)).union(*(code.names_in(each) for each in codes if each))
