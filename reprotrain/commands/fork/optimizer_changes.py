"""This module carries a fork's changes into the stored state of its optimizers and schedules.

A checkpoint holds the learning rate, so loading it would undo `optimizer.lr=...` without a word.
And the rate may come from a setting, from the user's own code, or from a hook. So nothing here
reads a setting. The parent's program and the fork's each build their optimizer and step their
schedule up to the fork. Where the two differ, the stored value follows. All else stays as stored.
"""

import dataclasses
from typing import Any, NamedTuple

from ...data.batches import BatchSource, planned_steps, schedule_reads_length
from ...data.datasets import Data
from ...data.stream import is_indexed
from ...determinism.digests import digest
from ...optim.optimization import Optimization
from ...state.state import State
from ...storage.limits import Limits, limits_of
from ...torch_private import mark_stepped

_RATES = ("lr", "initial_lr")


class OptimizerSetup(NamedTuple):
    kind: str
    groups: list[dict[str, Any]]  # their options
    schedule_kind: str
    schedule: dict[str, Any] | None


class InitialSetup(NamedTuple):
    """Describes what a program builds, before a checkpoint is loaded into it."""

    digests: dict[str, str]  # by part of the state
    optimizers: dict[str, OptimizerSetup]


def initial_setup(blank: State) -> InitialSetup:
    """Describe a newly built state. This steps its scheduler, so do not train it afterwards."""
    digests = blank.capture().digests()
    optimizers = {name: _stepped_forward(blank, each) for name, each in blank.optimizations.items()}
    return InitialSetup(digests, optimizers)


def planned_length(blank: State, data: Data) -> int:
    """Count the steps that this task has had, and those that it has yet to have."""
    progress, trainer, plan = blank.progress, blank.trainer, limits_of(blank.config.trainer)
    first, steps = progress.first_step_of_task(blank.config), progress.step
    is_open, examples = progress.phase == "open" or progress.cut, data.get(progress.task, "train")
    has_length = is_indexed(examples) or blank.config.trainer.steps_per_epoch
    if plan["epochs"] is None or (is_open and not has_length):  # no more is known than at its start
        return planned_steps(trainer, dataclasses.replace(progress, step=first), data)
    if is_open:
        length = BatchSource(trainer, progress, examples).epoch_length(progress.data_pass)
        steps += length - progress.epoch_steps
    later = Limits(
        epochs=max(0, plan["epochs"] - progress.task_epochs), max_steps=plan["max_steps"]
    )
    steps += planned_steps(trainer, progress, data, later)
    return min(steps, plan["max_steps"] or steps) - first


def merged_groups(stored: list[Any], old: OptimizerSetup, new: OptimizerSetup) -> list[Any]:
    """Apply the changes to the stored parameter groups. Those that training has added stay."""
    built = [*map(_merged, stored, old.groups, new.groups)]
    if old.schedule_kind != new.schedule_kind:  # what the old one has done to the rates is void
        for group, fresh in zip(built, new.groups, strict=True):
            group.update({key: fresh[key] for key in _RATES if key in fresh})
    return [*built, *stored[len(old.groups) :]]


def merged_schedule(stored: Any, old: OptimizerSetup, new: OptimizerSetup) -> Any:
    if old.schedule_kind != new.schedule_kind or old.schedule is None or new.schedule is None:
        return new.schedule
    return _merged(stored, old.schedule, new.schedule)


def _merged(stored: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in stored.items() if key in new or key not in old}
    for key, value in new.items():
        if key not in old or digest(value) != digest(old[key]):
            # A hook or a plateau may have lowered the rate, and that still holds.
            is_lowered = key in _RATES and old.get(key) and stored[key] != old[key]
            merged[key] = stored[key] * value / old[key] if is_lowered else value
    return merged


def _stepped_forward(blank: State, optimization: Optimization) -> OptimizerSetup:
    optimizer, scheduler, progress = optimization.optimizer, optimization.scheduler, blank.progress
    steps = progress.step - progress.first_step_of_task(blank.config)
    moves = {
        "step": min(steps, progress.horizon) if schedule_reads_length(blank.trainer) else steps,
        "epoch": progress.task_epochs - (progress.phase == "open" or progress.cut),
    }
    mark_stepped(optimizer)
    count = 0 if optimization.reads_scores else moves.get(str(optimization.interval), 0)
    with blank.calling("schedule"):
        for _ in range(count):
            scheduler.step()
    groups = [{k: v for k, v in each.items() if k != "params"} for each in optimizer.param_groups]
    schedule = scheduler and scheduler.state_dict()
    return OptimizerSetup(type(optimizer).__name__, groups, type(scheduler).__name__, schedule)
