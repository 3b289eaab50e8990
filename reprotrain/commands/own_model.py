"""This module builds a stored run's own model, with all of its checkpoint's state.

The class that can be imported today may have been edited since, or be another project's. So what is
built is compared with what the checkpoint recorded. If it differs, it is built from the folder's
copy of the source instead. The data sets are built only if something cannot be had without them.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from .. import slices
from ..data.datasets import SPLITS, Data
from ..determinism import portable
from ..determinism.flags import deterministic_mode
from ..determinism.keys import generators_restored
from ..errors import Interrupted, ReprotrainError
from ..log import log
from ..program.rows import assign, value_at
from ..program.user_calls import TrainerProtocol, scope_of
from ..rebuild import provenance, trust
from ..rebuild.importing import classes_of, imported_module, name_of
from ..rebuild.likeness import LAYERS, PREDICTING, SCORING, Likeness
from ..rebuild.source_copy import CopiedModules, copies_for
from ..rebuild.trainers import Factory, needs_a_factory, reconfigure
from ..run.resume import resume
from ..settings import with_keywords
from ..state.attributes import Attributes, changed_paths, with_aliases
from ..state.loan import Place, assigned, places_of_copies
from ..state.roots import inventory_of
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.differences import Change, changes_between
from ..storage.encoding import decode
from ..storage.folder import run_of
from ..storage.manifest import Blueprint
from ..storage.rows import is_ignored
from ..training import building
from ..training.held import register_held
from .stored import opened, stored_trainer

OF_THE_DATA = ("train_data(", "eval_data(", "assets[")  # so begin the paths of its rows


@dataclass
class Built:
    """A loaded state, and how it differs from the run's."""

    state: State
    data: Data | None  # if it was built with the data sets
    gone: Exception | None = None  # what kept one of those from being built
    modules: CopiedModules = field(default_factory=lambda: CopiedModules({}))
    variables: list[Place] = field(default_factory=list)  # the globals, as the checkpoint has them
    likeness: Likeness | None = None
    differences: list[str] = field(default_factory=list)

    def differing(self, roots: Iterable[str]) -> list[str]:
        """List the differences that matter to the user's methods of these names."""
        if self.likeness is None or not self.differences:
            return []
        return self.likeness.mattering(self.differences, roots)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            self.modules.in_use(),
            assigned(self.variables),
            slices.using(None),  # in case this is called from a sliced run
            deterministic_mode(self.state.config.trainer, self.state.device),
        ):
            yield


class OwnModel:
    """Builds a checkpoint's model, with a `factory` or from the class that it names."""

    def __init__(
        self, checkpoint: Checkpoint, factory: Factory | None, settings: dict[str, Any]
    ) -> None:
        self.checkpoint, self.factory, self.settings = checkpoint, factory, settings
        self.blueprint: Blueprint = checkpoint.state["trainer"]
        self.config, self.program = checkpoint.state["config"], self.blueprint.get("program")
        self.run = run_of(checkpoint)
        self.changed = with_aliases(changed_paths(checkpoint), self.program)
        # These three are known once a trainer has been made.
        self.may_drift = self.has_other_settings = False
        self.platform_changes: list[Change] = []

    def first(self, trust_code: bool) -> Built:
        """Build from the code at hand or, if that is not the run's, from the folder's copy."""
        is_trusted = trust_code or trust.is_own(self.blueprint, self.config)
        file = None if self.factory else self.blueprint["class"]["file"]
        copies = copies_for(self.checkpoint) if file else CopiedModules({})
        if not is_trusted and (asks := trust.untrusted(self.blueprint, self.config, self.factory)):
            raise trust.Untrusted([*copies.files(), *asks])
        chosen = self._attempt(CopiedModules({}))
        if copies.files() and not self.may_drift:
            is_edited, has_rows = bool(copies.edited()), self.program and not self.platform_changes
            module = imported_module(self.blueprint["class"])
            is_another = getattr(module, "__file__", None) != file and os.path.exists(str(file))
            if is_trusted and (_doubts(chosen) or is_another or (is_edited and not has_rows)):
                copied = self._attempt(copies)
                wins_a_tie = has_rows and not is_another and isinstance(chosen, Built)
                chosen = min([chosen, copied] if wins_a_tie else [copied, chosen], key=_doubts)
                if chosen is copied and isinstance(chosen, Built):
                    log.info(f"Running {self.blueprint['class']['name']} as the run has kept it.")
            elif is_edited and (_doubts(chosen) or not self.program):
                raise trust.Untrusted(copies.files())
        if isinstance(chosen, Exception):
            raise chosen
        return chosen

    def build(
        self, modules: CopiedModules, with_data: bool = False, replays: bool = False
    ) -> Built:
        """Build the state. One that `replays` has what the checkpoint has lost, too."""
        shared = self.program["shared"].items() if self.program else ()
        in_the_model = [path for home, path in shared if home.startswith("model.")]
        with modules.in_use():
            trainer = self.trainer()
            with slices.using(None), deterministic_mode(trainer.config.trainer, trainer.device):
                register_held(trainer, vars(trainer))
                variables = _own_copies(trainer, [*self.changed, *in_the_model])
                with assigned(variables):
                    built = self._replayed(trainer) if replays else self._loaded(trainer, with_data)
                    built.variables = [(at, key, value_at(at, key)) for at, key, _ in variables]
        built.modules = modules
        return built

    def trainer(self) -> TrainerProtocol:
        here = {"run.allow_drift": False} | ({"run.dir": self.run.path} if self.run else {})
        trainer = stored_trainer(self.blueprint, self.config, self.factory, here, needs_data=False)
        stored, config = trainer.config, with_keywords(trainer.config, self.settings)
        reconfigure(trainer, config)
        self.may_drift = config.run.allow_drift
        self.has_other_settings = dataclasses.replace(config, run=stored.run) != stored
        if config.trainer.portable:
            with contextlib.suppress(ReprotrainError):  # the weights load all the same
                portable.check_kernels(config.trainer, trainer.device)
        if self.program:
            then = self.program["platform"]
            hardware = provenance.hardware(trainer.device, config.trainer.portable)
            now = {"packages": provenance.versions_of(then["packages"]), "hardware": hardware}
            self.platform_changes = changes_between(then, now)
        return trainer

    def _attempt(self, modules: CopiedModules) -> Built | Exception:
        try:
            if self.factory is None:
                with modules.in_use():
                    self._import(modules)
            try:
                return self.build(modules)
            except Exception:  # `build_model` may read what `train_data` sets
                if not (self.program and self.program["rows"]):
                    raise
                return self.build(modules, with_data=True)
        except Exception as error:
            if self.factory is None and self.blueprint.get("left_out"):
                error.add_note(str(needs_a_factory(self.blueprint)))
            return error

    def _import(self, modules: CopiedModules) -> None:
        """Import the script, with no options: one such as `--overwrite` must not act again."""
        address = self.blueprint["class"]
        try:
            with assigned([(sys, "argv", sys.argv[:1])]), generators_restored(torch.device("cpu")):
                classes_of(self.blueprint)
        except SystemExit as stop:
            if isinstance(stop, Interrupted):
                raise
            raise ReprotrainError(
                f"{address['file']} exits as it is imported. From Python, pass factory=<a function "
                "that returns the trainer>."
            ) from None
        if self.program and name_of(address) in modules.copies:  # which is ours alone
            for path, value in self.program["values"].items():
                if not (os.path.isabs(str(value)) and not os.path.exists(value)):
                    _set_global(imported_module(address), path, decode(value, {}), modules)

    def _loaded(self, trainer: TrainerProtocol, with_data: bool) -> Built:
        checkpoint, scope, given = self.checkpoint, scope_of(trainer), dict(vars(trainer))
        data = Data(trainer) if with_data else None
        scope.assets = checkpoint.part("assets")
        gone = _build_in_order(data) if data else None
        blank = building.blank_state(trainer, checkpoint, trains=False)
        built = Built(blank, data, gone)
        if self.program and self.program["rows"]:
            built.likeness = likeness = Likeness(blank)
            tree = checkpoint.tree(Attributes.name)
            ignored = [*self.changed, *tree["rebuilt"], *tree["by_loop"]]
            ignored += likeness.of_libraries() if self.platform_changes else []
            ignored += [LAYERS] if self.has_other_settings or blank.progress.task else []
            if self.has_other_settings:  # which may be meant to change what is built
                ignored += (k for k, each in vars(trainer).items() if given.get(k) is not each)
            built.differences = likeness.differences(self.program, ignored)
            if data is None:  # these are stored under the data sets' paths
                of_data = [path for path in self.changed if path.startswith(OF_THE_DATA)]
                built.differences += with_aliases(of_data, self.program)[len(of_data) :]
        building.past_state(blank, checkpoint, data)
        return built

    def _replayed(self, trainer: TrainerProtocol) -> Built:
        assert self.run is not None
        with opened(trainer, self.run) as (history, description):
            state = resume(history, self.checkpoint, description)
        state.put_in_for_scoring()
        return Built(state, history.data)


def _doubts(built: Built | Exception) -> float:
    """Count the reasons to think that something built is not the run's."""
    if isinstance(built, Exception):
        return math.inf
    # An edit to the training data counts only if that may have to be built.
    roots = [*PREDICTING, *SCORING]
    return len(built.differing(roots) and built.differing([*roots, "prepare", "train_data"]))


def _build_in_order(data: Data) -> Exception | None:
    """Build the data sets as training did, as far as they are there. Return the first error."""
    scope, config = scope_of(data.trainer), data.trainer.config.trainer
    calls = [functools.partial(data.prepare, scope.assets if config.init_from else {})]
    for task in range(len(config.tasks)):
        calls += (functools.partial(data.get, task, split) for split in SPLITS)
    assets, first = scope.assets, None
    for call in calls:
        try:
            call()
        except Exception as error:  # what is gone shows as a difference, if it matters
            first = first or error
        scope.assets = assets
    return first


def _own_copies(trainer: TrainerProtocol, changed: list[str]) -> list[Place]:
    """Copy what a checkpoint will overwrite, since others may have it too. Return the globals."""
    scope, copies = scope_of(trainer), {id(trainer): trainer}
    scope.registry = scope.registry.untrained_copy(copies)
    rows = [*inventory_of(trainer, None).rows.values()] if changed or scope.registry else []
    outermost = (row for row in rows if row.owner is not None and row.parent in ("self", None))
    written = [row for row in outermost if any(is_ignored(path, [row.path]) for path in changed)]
    for row in written:
        with contextlib.suppress(Exception):  # such as a file, which is then shared
            copy.deepcopy(row.value, copies)
    for place in places_of_copies((row for row in rows if row.root != "code"), copies):
        assign(*place)
    variables = [(row.owner, row.key, row.value) for row in written if row.root == "code"]
    return variables + places_of_copies((row for row in rows if row.root == "code"), copies)


class _Options(dict[str, Any]):
    """Stands for the options that only a script's main program parses."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else object.__getattribute__(self, name)


def _set_global(script: Any, path: str, value: Any, modules: CopiedModules) -> None:
    """Set a variable such as "WIDTH", "sizes.WIDTH" or "args.width", in a copied module."""
    *owners, name = path.split(".")
    with contextlib.suppress(Exception):  # what cannot be set shows as a difference
        for each in owners:
            if isinstance(script, Mapping) or not hasattr(script, each):
                table: Any = script if isinstance(script, Mapping) else vars(script)
                script = table.setdefault(each, _Options())
            else:
                script = getattr(script, each)
            if isinstance(script, ModuleType) and script.__name__ not in modules.names:
                return  # others have this module too
        if isinstance(script, MutableMapping):
            script[name] = value
        else:
            (setattr if isinstance(script, type) else object.__setattr__)(script, name, value)
