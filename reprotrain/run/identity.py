"""A description says which run the program at hand stands for, and all that decides its result.

A command with another rate or other data must not go on from an old run's checkpoints, nor be
served its result. So each opening builds the program, without training it, and writes down its
settings, its inventory and its platform. `changes.py` compares those with a stored run's.
"""

import ast
import math
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from torch import Tensor, nn

from ..config import Config, is_universal
from ..credentials import HIDDEN, Secrets, without_secrets
from ..data.batches import schedule_reads_length
from ..data.datasets import Data
from ..data.summary import Described, describe_data
from ..determinism.arithmetic import ARITHMETIC
from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..program.backup import Backup
from ..program.caches import Additions
from ..program.inventory import Inventory
from ..program.rows import Row
from ..program.user_calls import (
    NOT_COMPARED,
    PROVENANCE,
    TrainerProtocol,
    overrides,
    scope_of,
    secrets_of,
)
from ..program.values import content_digest, is_like_a_path
from ..rebuild import provenance
from ..rebuild.blueprint import header_of
from ..rebuild.likeness import Likeness
from ..rebuild.origin import note_attributes, origin_of
from ..settings import flatten, paths_in, to_plain
from ..state.attributes import Attributes
from ..state.best import maximizes
from ..state.roots import inventory_of
from ..state.state import State
from ..storage.checkpoint import FORMAT, Checkpoint
from ..storage.limits import limits_of
from ..storage.manifest import Environment, Identity, Manifest, Parent, Program
from ..storage.rows import is_ignored, is_opaque, without_clocks
from ..torch_private import tree_leaves
from ..training import building
from ..training.held import register_held
from .init_from import find_parent

METRIC = "the metric "  # begins the row of a `self.log`
_LONGEST_SHOWN = 80
_INITIAL_PARTS = ("model", "buffers", "optimizer", "schedule")


@dataclass
class Description:
    """A run as the program at hand would make it."""

    trainer: TrainerProtocol
    data: Data
    identity: Identity
    environment: Environment
    splits: Described
    parent: Checkpoint | None
    inventory: dict[str, str]
    identifying: set[str]  # the rows that tell one run from another, as settings do
    held_paths: list[str]
    read_metrics: set[str]  # names that a hook may look up in its metrics
    initial_digests: dict[str, str]
    has_code: bool  # of the user's own
    additions: Additions  # to the user's caches, since the program was built
    _untrained: State | None
    spent: list[str] = field(default_factory=list)  # rows that an earlier use has left trained
    opened: State | None = None  # in a sliced run, what this process has made beside process 0

    def untrained_state(self, *, will_train: bool = True) -> State:
        """Hand out the state before the first step. For a second call it is built again."""
        state, self._untrained = self._untrained, None
        if state is None:
            scope = scope_of(self.trainer)
            scope.backup.restore(inventory_of(self.trainer, self.data))
            scope.registry.reset()
            self.additions.forget(rebuilds=True)
            state = building.initial_state(self.trainer, self.data, self.parent)
            self.spent += state.part(Attributes).not_as_built(scope.backup.digests)
        if will_train:
            self.check_unspent()
        return state

    def check_unspent(self) -> None:
        if self.spent:
            raise ReprotrainError(
                f"Steps must be computed from the start, but this trainer has trained already, and "
                f"{', '.join(self.spent)} cannot be put back. Create the trainer anew. If it is "
                "new, add run.recheck=all."
            )


def prepare_data(trainer: TrainerProtocol, data: Data) -> tuple[Checkpoint | None, Described]:
    """Make the assets and the data sets. Return the parent, and each split's counts."""
    parent = find_parent(trainer.config)
    data.prepare(parent.part("assets") if parent else {})
    return parent, describe_data(data)


def describe_run(trainer: TrainerProtocol, data: Data) -> Description:
    """Build the program: the assets, the data, the model and the optimizer."""
    config, scope = trainer.config, scope_of(trainer)
    note_attributes(trainer)
    Additions.forget_ended_runs()
    earlier, trained = scope.backup, _undo_training(trainer)
    parent, splits = prepare_data(trainer, data)
    buffers = {f"{name}.into": each.into for name, each in data.rollouts().items()}
    register_held(trainer, vars(trainer) | buffers)
    state = building.initial_state(trainer, data, parent)
    state.parameters()  # refuses what no checkpoint would hold, as does the next line
    initial = state.complete(state.capture()).digests()

    attributes = state.part(Attributes)
    built, inventory = attributes.built, attributes.program()
    spent = [path for path, each in trained.items() if inventory.get(path) == each]
    inventory |= {path: earlier.digests[path] for path in spent if path in earlier.digests}
    inventory |= {f"the initial {part}": initial[part] for part in _INITIAL_PARTS}
    limits = _limits_that_matter(trainer, built) | _paths_that_are_set(config, built)
    inventory |= {
        f"{METRIC}{name}": _digest_of_logs(each) for name, each in built.code.logs.items()
    }
    secrets = Secrets(to_plain(config)).by_name.items()
    inventory |= {f"the secret {k}": digest(each) for k, each in secrets if built.may_decide(k)}
    scope.backup = Backup(built)
    _note_what_is_shared(trainer, data, built)

    for split in splits.values():
        split.setdefault("digest", _digest_of_data(split["row"], built, inventory))
    streams = {split["row"]: split["digest"] for split in splits.values() if split.get("streamed")}
    shown, deciding = _public_attributes(trainer, built), config.validation.metric
    assets = {name: value for name, value in scope.assets.items() if name not in NOT_COMPARED}
    paths = secrets_of(trainer).hide(paths_in(config))
    description = Description(
        trainer,
        data,
        Identity(
            settings=settings_of(config),
            attributes=shown,
            data={name: f"{d['examples']} examples, {d['digest']}" for name, d in splits.items()},
            assets={name: digest(value) for name, value in assets.items()},
            parent=parent.fingerprint if parent else None,
        ),
        Environment(
            paths={k: v for k, v in paths.items() if v and not k.startswith("run.")},
            packages=provenance.packages(),
            hardware=provenance.hardware(trainer.device, config.trainer.portable),
        ),
        splits,
        parent,
        inventory | streams | limits,
        identifying={
            *(path for path, row in built.rows.items() if _is_data(row, inventory)),
            *(f"self.{name}" for name in shown),
            *(path for path, row in built.rows.items() if _is_class_attribute(row, trainer, shown)),
            *streams,
            *limits,
        },
        held_paths=_held_paths(config, attributes),
        read_metrics={name.removeprefix("valid/") for name in (*built.code.names, deciding)},
        initial_digests=initial,
        has_code=bool(built.code.functions),
        additions=Additions(built.caches.values()),
        _untrained=state,
        spent=spent,
    )
    _note_program(description, state)
    return description


def _note_program(description: Description, state: State) -> None:
    """Note what each checkpoint is to say of the program, for `load` to compare with."""
    environment = description.environment
    platform = {"packages": dict(environment.packages), "hardware": environment.hardware}
    built, folder = state.part(Attributes).built, str(state.config.run.dir)
    texts = (row for row in built.rows.values() if isinstance(row.value, str | PurePath))
    program = Program(
        rows={},
        values={},
        shared={},
        needed=[],
        names_the_run=[row.path for row in texts if os.path.abspath(row.value) == folder],
        data=description.identity.data,
        platform=platform,
    )
    if description.has_code:
        Likeness(state, built).record_in(program, built)
    origin_of(state.trainer).program = program


def settings_of(config: Config) -> dict[str, Any]:
    """Return the settings that decide the result, less the limits, the paths and secrets."""
    plain = without_secrets(to_plain(config, paths=False))
    del plain["run"], plain["checkpoint"], plain["trainer"]["epochs"], plain["trainer"]["max_steps"]
    if is_universal(config.trainer):
        del plain["trainer"]["threads"]
    settings = {k: v for k, v in flatten(plain).items() if v != HIDDEN}
    # As text, since JSON has no infinity.
    return {k: repr(v) if v in (math.inf, -math.inf) else v for k, v in settings.items()}


def arithmetic_of(trainer: TrainerProtocol) -> dict[str, int]:
    """Return the library's number, and that of any recipe which the trainer builds on."""
    modules = (cls.__module__.split(".") for cls in type(trainer).__mro__)
    recipes = [parts[:3] for parts in modules if parts[:2] == ["reprotrain", "recipes"]]
    numbers = {r[2]: getattr(sys.modules[".".join(r)], "ARITHMETIC", None) for r in recipes}
    return {"reprotrain": ARITHMETIC} | {name: each for name, each in numbers.items() if each}


def _undo_training(trainer: TrainerProtocol) -> dict[str, str]:
    """Put back what an earlier use has changed, and the user has not since. Return those rows."""
    scope, trained = scope_of(trainer), origin_of(trainer).trained_rows
    if not trained:
        return {}
    now = inventory_of(trainer, None)
    rows = {path: each for path, each in trained.items() if now.digests.get(path) == each}
    scope.backup.restore(now, only=rows)
    return {path: each for path, each in rows.items() if each is not None}


def _note_what_is_shared(trainer: TrainerProtocol, data: Data, built: Inventory) -> None:
    """Note what the trainer and its model both have. A past model is built anew, but not that."""
    scope, rows = scope_of(trainer), (row for row in built.rows.values() if row.root != "model")
    shared = [row for row in rows if (row.alias_of or "").startswith("model.")]
    if plain := [row.path for row in shared if not isinstance(row.value, nn.Module | Tensor)]:
        scope.backup.include(inventory_of(trainer, data), plain)
    layers = (row.value for row in shared if isinstance(row.value, nn.Module))
    scope.shared_layers = [m for m in layers if not any(p.requires_grad for p in m.parameters())]


def _limits_that_matter(trainer: TrainerProtocol, built: Inventory) -> dict[str, str]:
    """Return rows for the limits, unless a shorter run is the beginning of a longer one."""
    config, rule = trainer.config.trainer, trainer.config.validation
    # A run's last epoch is validated in any case, and its hook is shown those scores.
    validates_more = rule.every_epochs != 1 and bool(rule.every_epochs or rule.every_steps)
    has_hook = overrides(trainer, "on_epoch_end") and not built.code.is_idle_hook("on_epoch_end")
    sees_its_end = validates_more and has_hook
    limits = limits_of(config)
    is_read = not built.code.functions.reads().isdisjoint(limits)
    if sees_its_end or schedule_reads_length(trainer) or is_read:
        return {f"trainer.{name}": str(value) for name, value in limits.items()}
    return {"trainer.epochs": str(limits["epochs"])} if len(config.tasks) > 1 else {}


def _digest_of_data(root: str, built: Inventory, inventory: dict[str, str]) -> str:
    """Digest a data set's values. Its classes are code, whose names follow the trainer's file."""
    paths = (path for path, row in built.rows.items() if path in inventory and not row.has_rows)
    return digest([without_clocks(inventory[path]) for path in paths if is_ignored(path, [root])])


def _is_data(row: Row, inventory: dict[str, str]) -> bool:
    is_readable = row.path in inventory and not is_opaque(inventory[row.path])
    return row.root == "data" and is_readable and not any(map(os.path.isabs, row.paths))


def _is_class_attribute(row: Row, trainer: TrainerProtocol, shown: dict[str, str]) -> bool:
    return isinstance(row.owner, type) and isinstance(trainer, row.owner) and row.key in shown


def _public_attributes(trainer: TrainerProtocol, built: Inventory) -> dict[str, str]:
    """Show the plain attributes that the user has set, but for paths and what is left out."""
    shown = {}
    for name, value in (origin_of(trainer).attributes or {}).items():
        row, found = built.rows.get(f"self.{name}"), built.digests.get(f"self.{name}", "")
        is_place = isinstance(value, PurePath) or (row and any(map(os.path.isabs, row.paths)))
        is_left_out = "~" in found or is_ignored(f"self.{name}", built.walk.ignored)
        is_left_out |= bool(row and (row.covered_by or row.has_secret))
        if not (name.startswith("_") or is_place or is_left_out):
            is_brief = not (row and row.size > _LONGEST_SHOWN) and "{" not in repr(value)
            shown[name] = repr(value) if is_brief else f"digest {found or content_digest(value)}"
    return shown


def _named_paths(config: Config, built: Inventory) -> dict[str, Any]:
    """Return the settings that say where something is, if the user's code names them."""
    reads = built.code.functions.reads()
    paths = paths_in(config).items()
    return {k: v for k, v in paths if k.rpartition(".")[2] in reads and not k.startswith("run.")}


def _paths_that_are_set(config: Config, built: Inventory) -> dict[str, str]:
    """Return a row for each. Where a file lies does not count, but whether there is one does."""
    paths = _named_paths(config, built).items()
    return {key: str(len(each) if isinstance(each, list) else 1) for key, each in paths if each}


def _held_paths(config: Config, attributes: Attributes) -> list[str]:
    """List the files that training may name: in values, in code, and in settings."""
    built = attributes.built
    reads = built.code.functions.reads()
    rows = [row for row in built.rows.values() if reads and attributes.matters(row.path)]
    settings = tree_leaves([*_named_paths(config, built).values()])
    texts = [*(path for row in rows for path in row.paths), *sorted(reads), *settings]
    # A file that is not there counts only if the code may ask whether it is.
    may_ask = not reads.isdisjoint(("exists", "isfile", "is_file"))
    return [
        text
        for text in dict.fromkeys(texts)
        if isinstance(text, str) and not text.endswith(".py") and "*" not in text
        if os.path.isfile(text) or (may_ask and is_like_a_path(text))
    ]


def _digest_of_logs(logs: list[Any]) -> str:
    each = ([*map(ast.unparse, statements), *values] for statements, values in logs)
    return digest({*map(content_digest, each)})


def new_manifest(description: Description) -> Manifest:
    """Write down a run that has not begun."""
    trainer, config, parent = description.trainer, description.trainer.config, description.parent
    source = getattr(sys.modules.get(type(trainer).__module__), "__file__", None)
    commit, is_dirty = provenance.git_state(source)
    return Manifest(
        format=FORMAT,
        arithmetic=arithmetic_of(trainer),
        **header_of(trainer),
        identity=description.identity,
        limits=limits_of(config.trainer),
        data=description.splits,
        parent=None if parent is None else _record_of(parent, config.trainer.init_from),
        initial_fingerprint=digest(description.initial_digests),
        initial_digests=description.initial_digests,
        inventory=description.inventory,
        environment=description.environment,
        provenance=provenance_of(description),
        git_commit=commit,
        git_dirty=is_dirty,
        maximizes=maximizes(config),
    )


def _record_of(parent: Checkpoint, run: Path | None) -> Parent:
    return Parent(run=str(run), step=parent.state["step"], fingerprint=parent.fingerprint)


def provenance_of(description: Description) -> dict[str, str]:
    """Return where the assets came from, such as a pretrained model's revision."""
    source = scope_of(description.trainer).assets.get(PROVENANCE, {})
    return dict(without_secrets({str(key): str(value) for key, value in source.items()}))
