"""A fork refuses the changes that its state cannot take. Each would fail later, or do nothing."""

import dataclasses
from collections.abc import Iterable

from ...config import Config
from ...data.stream import Stream
from ...errors import ReprotrainError
from ...run.changes import changed_settings
from ...run.identity import Description
from ...state.progress import Progress
from ...storage.differences import Change, changes_between, listed
from ...storage.limits import Limits, limits_of
from ...storage.manifest import Identity, Manifest
from ...storage.migrations import FIRST_WITH_INVENTORY
from .optimizer_changes import InitialSetup

_ORDER = ("seed", "trainer.batch_size", "trainer.steps_per_epoch", "examples.{}/train")
_OF_A_STREAM = ("seed", "examples.{}/train")  # it goes on under another batch size
_SCORES = ("validation.metric", "validation.mode", "trainer.ema_decay", "examples.{}/valid")
_AT_THE_START = ("trainer.init_optimizer", "parent")
_PARTS = {
    "model": "weights",
    "buffers": "buffers or frozen layers",
    "registered": "registered state",
}


class Changes:
    """Lists what a fork has that its parent has not."""

    def __init__(self, parent: Manifest, fork: Description, edited: Iterable[str]) -> None:
        config, theirs, ours = fork.trainer.config, parent.identity, fork.identity
        if parent.arithmetic["reprotrain"] < FIRST_WITH_INVENTORY:  # so only counts can be compared
            same = {k: v for k, v in theirs.data.items() if _count(v) == _count(ours.data.get(k))}
            ours = dataclasses.replace(ours, data=ours.data | same, attributes=theirs.attributes)
        before, now = _facts(theirs, parent.limits), _facts(ours, limits_of(config.trainer))
        self.settings = changed_settings(parent, config) + changes_between(before, now)
        self.every = [*map(str, self.settings), *(f"an edit to {name}" for name in edited)]
        self.task = ""  # that is under way at the fork
        self.stream: Stream | None = None  # if that task has one

    def among(self, *keys: str) -> list[Change]:
        keys = tuple(key.format(self.task) for key in keys)
        return [change for change in self.settings if change.key.startswith(keys)]

    @property
    def reorders(self) -> bool:
        return bool(self.among(*(_OF_A_STREAM if self.stream else _ORDER)))

    @property
    def rescores(self) -> bool:
        """Tell whether earlier validations cannot be compared with later ones."""
        return bool(self.among(*_SCORES))

    def check_settings(self, config: Config, progress: Progress) -> None:
        refuse(self.among(*_AT_THE_START), "that is settled when a run begins")
        refuse(self.among("assets."), "the model was built for the assets, such as a vocabulary")
        refuse(self.among("optimizer.name"), "the stored moments are the parent's optimizer's")
        for name, own in (("fp16", "has a loss scale"), ("fp64", "has weights of 64 bits")):
            changes = [c for c in self.among("trainer.precision") if name in (c.before, c.now)]
            refuse(changes, f"only {name} {own}")
        begun = slice(progress.task + 1)
        tasks = [c for c in self.among("trainer.tasks") if c.before[begun] != c.now[begun]]
        refuse(tasks, "those tasks have begun")
        if progress.phase == "open" or progress.cut:
            start = progress.step - progress.epoch_steps
            fixed = self.among("trainer.steps_per_epoch") if self.stream else self.among(*_ORDER)
            refuse(fixed, f"an epoch's order is fixed. This one began after step {start}")
        if self.stream and self.stream.has_lanes:
            refuse(self.among("trainer.shards"), "each lane has been read by its own shard")
        if progress.task:
            refuse(self.among("trainer.epochs"), "that is fixed once the second task has begun")
        if progress.task or (progress.phase == "closed" and progress.task_over(config)):
            fisher = self.among("trainer.ewc_decay", "trainer.ewc_examples", "trainer.ewc_fisher")
            fisher += [change for change in self.among("trainer.ewc_lambda") if not change.before]
            refuse(fisher, "a task has ended without it")

    def check_goes_on(self, config: Config, progress: Progress, was_over: bool) -> None:
        """Refuse limits that end a task here. Only the loop can validate and consolidate it."""
        is_open = progress.phase == "open"
        at_an_end = progress.at_max_steps(config) or progress.stopped_early(config)
        epochs = config.trainer.epochs
        is_past = epochs is not None and progress.task_epochs > epochs
        if is_past or (at_an_end if is_open else progress.task_over(config) and not was_over):
            limits = self.among("trainer.epochs", "trainer.max_steps", "validation.")
            refuse(limits, f"training would have ended by step {progress.step}")

    def check_there_are_none(self, step: int) -> None:
        if self.every:
            raise ReprotrainError(
                f"The run ends at step {step}, so no step would have this change:\n"
                f"{listed(self.every)}\nFork at an earlier --step, or raise trainer.epochs."
            )

    def check_setup(self, old: InitialSetup, new: InitialSetup) -> None:
        changes = self.every or ["another program"]
        for part, noun in _PARTS.items():
            if old.digests[part] != new.digests[part] and not self.among("seed"):
                refuse(changes, f"that gives other {noun} at the start, and the state has its own")
        kinds = [{k: (v.kind, len(v.groups)) for k, v in s.optimizers.items()} for s in (old, new)]
        if kinds[0] != kinds[1]:
            refuse(changes, "the stored moments are those of another optimizer, or of other groups")


def refuse(changes: list[Change] | list[str], reason: str) -> None:
    if changes:
        raise ReprotrainError(
            f"A fork cannot have this change:\n{listed(changes)}\n{reason[0].upper()}{reason[1:]}. "
            "trainer.init_from starts a new run from the weights alone."
        )


def _count(split: str | None) -> str:
    return str(split).partition(",")[0]


def _facts(identity: Identity, limits: Limits) -> dict[str, object]:
    first = identity.settings["trainer.tasks"][0]
    return {
        "trainer": limits,
        "self": identity.attributes,
        "examples": {k if "/" in k else f"{first}/{k}": v for k, v in identity.data.items()},
        "assets": identity.assets,
        "parent": identity.parent,
    }
